"""Differentiates the contraction. Only the packed weights are saved for the backward pass."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxquant import epilogue, meshes
from jaxquant.batches import over_batches, result_shape
from jaxquant.primitives.contraction import (
    SUM_OPERANDS,
    Names,
    bare,
    contract,
    contraction_p,
    named,
    op_name,
    sum_only,
)
from jaxquant.problem import Contraction, Operands
from jaxquant.reference import contraction as reference


def _total_tangent(
    problem: Contraction,
    operands: Operands[jax.Array],
    tangents: dict[str, jax.Array],
) -> jax.Array:
    """The tangent ahead of the activation. That of `x` has been through the sum already."""
    shape = result_shape(problem, operands)
    tangents = dict(tangents)
    terms = [tangents.pop(name) for name in ("x", "residual") if name in tangents]
    if "bias" in tangents:
        terms.append(jnp.expand_dims(tangents.pop("bias"), range(-1 - len(problem.axes), -1)))
    if tangents:

        def of_scales(scales: dict[str, jax.Array]) -> jax.Array:
            return over_batches(reference.contract, problem, operands._replace(**scales))

        scales = {name: getattr(operands, name) for name in tangents}
        terms.append(jax.jvp(of_scales, (scales,), (tangents,))[1])
    return functools.reduce(
        jnp.add, (jnp.broadcast_to(t.astype(jnp.float32), shape) for t in terms)
    )


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    problem: Contraction,
    names: Names,
    **params: Any,
) -> tuple[list[jax.Array], list[Any]]:
    operands = named(names, primals)
    moving = {
        name: tangent
        for name, tangent in zip(names, tangents, strict=True)
        # The unit only sets how a kernel counts; the result does not depend on it.
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.float0 and name != "w_unit"
    }
    if not moving or problem.out_dtype == np.int32:  # no float operand enters the accumulators
        y = contract(problem, operands, **params)
        return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]
    if operands.out_scale is not None:
        epilogue.refuse_gradient(op_name(problem))
    linear = bare(problem)
    is_linear = problem.activation == epilogue.IDENTITY
    y = contract(problem if is_linear else linear, operands, **params)
    if "x" in moving:
        moving["x"] = contract(linear, sum_only(operands)._replace(x=moving["x"]), **params)
    total = functools.partial(_total_tangent, linear)
    tangent = meshes.call_with_free_sharding(total, operands, moving, out_specs=meshes.spec_of(y))
    if not is_linear:
        y, tangent = jax.jvp(lambda y: epilogue.activate(y, problem.activation), (y,), (tangent,))
    return [y.astype(problem.out_dtype)], [tangent.astype(problem.out_dtype)]


def _float_product(problem: Contraction, o: Operands[jax.Array]) -> jax.Array:
    """The sum as XLA's own float op, as precise as the forward pass has to be."""
    dtype = jnp.bfloat16 if o.x.dtype == jnp.bfloat16 else jnp.float32
    precision = jax.lax.Precision.HIGHEST if problem.full_precision else jax.lax.Precision.DEFAULT

    @jax.checkpoint  # a loop over stacked weights would keep each one dequantized
    def product(o: Operands[jax.Array]) -> jax.Array:
        weights = reference.dequantized(problem, o).astype(dtype)
        return reference.float_sum(problem, o.x.astype(dtype), weights, precision)

    return product(o).astype(problem.out_dtype)


@jax.jit(static_argnums=0)
def _input_cotangent(problem: Contraction, o: Operands[jax.Array], cotangent: Any) -> jax.Array:
    def pull_back(o: Operands[jax.Array], cotangent: jax.Array) -> jax.Array:
        _, vjp = jax.vjp(lambda x: over_batches(_float_product, problem, o._replace(x=x)), o.x)
        return vjp(cotangent)[0]

    return meshes.call_with_free_sharding(pull_back, o, cotangent, out_specs=meshes.spec_of(o.x))


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, problem: Contraction, names: Names, **params: Any
) -> list[Any]:
    linear_in = [name for name, a in zip(names, arrays, strict=True) if ad.is_undefined_primal(a)]
    is_affine = not set(names) <= set(SUM_OPERANDS)
    if linear_in != ["x"] or is_affine or problem.activation != epilogue.IDENTITY:
        raise TypeError(
            f"jaxquant.{op_name(problem)}: only a call without bias, residual or activation is "
            "linear, and only in x. Use jax.vjp."
        )
    gradient = None
    if not isinstance(cotangents[0], ad.Zero):
        operands = named(names, [ad.zeros_like_aval(arrays[0].aval), *arrays[1:]])
        gradient = _input_cotangent(problem, operands, cotangents[0])
    return [gradient, *(None for _ in arrays[1:])]


ad.primitive_jvps[contraction_p] = _jvp
ad.primitive_transposes[contraction_p] = _transpose
