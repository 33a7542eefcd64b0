"""Quantization of activations in jnp, dynamic and fake."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, epilogue
from jaxquant.elementwise import ElementwiseOps, check_encoding
from jaxquant.reference.elementwise import evaluate
from jaxquant.values import Dynamic, QArray, QParams

_FLOAT32 = np.finfo(np.float32)


def dynamic_params(
    x: jax.Array, dynamic: Dynamic, covered: int, mesh_axes: tuple[str, ...] = ()
) -> QParams:
    """One encoding for each slice over the last `covered` axes, which `mesh_axes` may split."""

    def greatest(values: jax.Array) -> jax.Array:
        axes = tuple(range(x.ndim - covered, x.ndim))
        own = values.astype(jnp.float32).max(axes, keepdims=True, initial=0)
        return jax.lax.pmax(own, mesh_axes) if mesh_axes else own

    first = int(np.iinfo(dynamic.dtype).min)
    if dynamic.symmetric:
        span = greatest(jnp.abs(x))
        scale = epilogue.divide(span, 127)
    else:
        below, above = greatest(-x), greatest(x)
        span = above + below
        # The barrier keeps XLA from factoring out the halves, which would overflow again.
        halved = epilogue.divide(jax.lax.optimization_barrier(above / 2) + below / 2, 127.5)
        scale = jnp.where(jnp.isinf(span), halved, epilogue.divide(span, 255))
    # XLA reads a subnormal scale as zero.
    scale = jnp.where(span == 0, 1, jnp.maximum(scale, _FLOAT32.tiny))
    # Not every back end's reductions keep NaN, across devices least of all.
    scale = jnp.where(greatest(jnp.isnan(x)) > 0, np.nan, scale)
    if dynamic.symmetric:
        zero = jnp.full_like(scale, 128, jnp.int32) if first == 0 else None
    else:
        steps = jnp.where(jnp.isfinite(scale), jnp.round(epilogue.divide(below, scale)), 128)
        zero = steps.astype(jnp.int32) + first
    return QParams.unchecked(scale, zero, dynamic.dtype)


def with_finite_scale(params: QParams) -> QParams:
    """Under this an infinity saturates, and so dequantizes to itself under the infinite scale."""
    scale = jnp.minimum(params.scale, _FLOAT32.max)
    return QParams.unchecked(scale, params.zero_or_none, params.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def quantize_dynamic(x: jax.Array, dynamic: Dynamic, covered: int) -> QArray:
    params = dynamic_params(x, dynamic, covered)
    return QArray.unchecked(quantize(x, with_finite_scale(params)).codes, params)


quantize_dynamic.defjvp(lambda *_: epilogue.refuse_gradient("quantize"))

ops = ElementwiseOps(evaluate, quantize_dynamic)
quantize = ops.quantize


@jax.custom_jvp
def _round_trip(x: jax.Array, params: QParams | Dynamic) -> jax.Array:
    return quantize(x, params).dequantize()


@_round_trip.defjvp
def _straight_through(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, params), (dx, dparams) = primals, tangents
    y = _round_trip(x, params)
    if isinstance(params, Dynamic):
        return y, dx
    steps = epilogue.divide(x, params.scale)
    code = jnp.round(steps) + params.zero_point.astype(jnp.float32)
    lo, hi = params.code_range
    inside = (code >= lo) & (code <= hi)
    by_scale = y / params.scale - jnp.where(inside, steps, 0)
    return y, jnp.where(inside, dx, 0) + by_scale * dparams.scale


def fake_quant(x: Any, params: QParams | Dynamic) -> jax.Array:
    """Quantizes and dequantizes a float array, keeping its dtype.

    Gradients treat rounding as the identity. They reach `x` wherever it does not saturate, and the
    scale of a `QParams`, which can thus be learned. A dynamic scale counts as a constant.
    """
    check_encoding("fake_quant", params)
    x = jnp.asarray(arguments.as_float("fake_quant", "x", x))
    if isinstance(params, QParams):
        params = params.aligned("fake_quant", x.shape)
    return _round_trip(x.astype(jnp.float32), params).astype(x.dtype)
