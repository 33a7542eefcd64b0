"""A `QWeight` as plain arrays in the caller's layout, in which no kernel's layout appears."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import packing
from jaxquant.weight_format import Format
from jaxquant.weights import QWeight, assemble, over_stack, with_index


@jax.jit  # with the tables among its results, XLA:CPU would transpose these ten times as slowly
def _stored_codes(w: QWeight) -> jax.Array:
    codes = w.codes
    if w.bits == 4:
        nibbles = codes.reshape(*w.stack_shape, math.prod(w.format.shape)).astype(jnp.uint8) & 15
        nibbles = jnp.pad(nibbles, [(0, 0)] * len(w.stack_shape) + [(0, nibbles.shape[-1] % 2)])
        low, high = jnp.unstack(nibbles.reshape(*w.stack_shape, nibbles.shape[-1] // 2, 2), axis=-1)
        codes = low | high << 4
    return codes


def to_arrays(w: QWeight) -> dict[str, jax.Array]:
    """4-bit codes are flattened, two to a byte, low nibble first."""
    codes = _stored_codes(w)
    zero = None if w.signed_zero is None else w.zero_point
    view = {"codes": codes, "offset": w.offset, "scale": w.scale, "zero_point": zero}
    return {name: array for name, array in view.items() if array is not None}


def describe(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def expected_arrays(form: Format, stack: tuple[int, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    """All that weights may have; the zero point and the offset are optional."""
    codes = jax.ShapeDtypeStruct(stack + form.shape, jnp.uint8 if form.unsigned else jnp.int8)
    if form.bits == 4:
        codes = jax.ShapeDtypeStruct((*stack, (math.prod(form.shape) + 1) // 2), jnp.uint8)
    shape = (*stack, form.scale_groups, form.out_channels)
    table, zero = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.float32, jnp.int32))
    return {"codes": codes, "scale": table, "zero_point": zero, "offset": table}


def from_arrays(arrays: dict[str, Any], form: Format) -> QWeight:
    return with_index(_assembled(arrays, form))


@jax.jit(static_argnums=1)
def _assembled(arrays: dict[str, Any], form: Format) -> QWeight:
    codes, stack = arrays["codes"], arrays["scale"].shape[:-2]
    if form.bits == 4:
        codes = codes if form.unsigned else jax.lax.bitcast_convert_type(codes, jnp.int8)
        codes = packing.nibbles(codes).reshape(*stack, 2 * codes.shape[-1])
        codes = codes[..., : math.prod(form.shape)].reshape(stack + form.shape)
    build = over_stack(functools.partial(assemble, form=form, codes_fit=True), len(stack))
    return build(codes, arrays["scale"], arrays.get("zero_point"), arrays.get("offset"))
