"""The layout that kernels read weights in; `common/packing.h` is the same map, element by element.

The packed form is uint8 `[slabs, runs, steps, bytes]`. A slab is 16 output channels, a run is the
input channels of one tap, and a step is 32 elements of a run. Short slabs and steps hold code 0.

A step is made of the 8x8 matrices of 16-bit units that `ldmatrix.trans` reads. That instruction
takes one address per row, so this one layout yields the tensor cores' A fragment for 8-bit, 16-bit
and 32-bit activations alike. Even and odd channels lie in matrices of their own, which leaves each
thread with two adjacent output channels.
"""

import math

import jax
import jax.numpy as jnp

LAYOUT_TAG = "slab16_step32"
SLAB = 16
STEP = 32

# How a step's [channel pair, parity, *depth] splits, and the order of those axes in memory.
_SPLIT = {8: (8, 2, 2, 8, 2), 4: (8, 2, 4, 8)}
_ORDER = {8: (2, 1, 3, 0, 4), 4: (1, 3, 0, 2)}


def is_compact(in_channels: int) -> bool:
    """Whether all taps share one run, because a step for each tap would be mostly padding."""
    return in_channels <= STEP // 2


def packed_shape(taps: int, in_channels: int, out_channels: int, bits: int) -> tuple[int, ...]:
    runs, length = (1, taps * in_channels) if is_compact(in_channels) else (taps, in_channels)
    return (-(-out_channels // SLAB), runs, -(-length // STEP), SLAB * STEP * bits // 8)


def _step_order(bits: int) -> tuple[int, ...]:
    return (0, 1, 2, *(3 + axis for axis in _ORDER[bits]))


def nibbles(stored: jax.Array) -> jax.Array:
    """The low and the high half of each byte along a new last axis, signed if the bytes are."""
    # Not a constant array, which custom_partitioning would refuse.
    shifts = 4 - 4 * jax.lax.broadcasted_iota(stored.dtype, (1,) * stored.ndim + (2,), stored.ndim)
    return (stored[..., None] << shifts) >> 4


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Packs signed int8 codes of shape `[out, *taps, in]`."""
    out, *taps, channels = codes.shape
    shape = slabs, runs, steps, _ = packed_shape(math.prod(taps), channels, out, bits)
    length = math.prod(taps) * channels // runs
    padding = ((0, slabs * SLAB - out), (0, 0), (0, steps * STEP - length))
    tiles = jnp.pad(codes.reshape(out, runs, length), padding)
    tiles = tiles.reshape(slabs, SLAB, runs, steps, STEP).transpose(0, 2, 3, 1, 4)
    tiles = tiles.reshape(slabs, runs, steps, *_SPLIT[bits]).transpose(_step_order(bits))
    stored = jax.lax.bitcast_convert_type(tiles, jnp.uint8)
    if bits == 4:
        stored = (stored[..., 0::2] & 15) | (stored[..., 1::2] << 4)
    return stored.reshape(shape)


def unpack(packed: jax.Array, shape: tuple[int, ...], bits: int) -> jax.Array:
    """The signed int8 codes of shape `[out, *taps, in]` that `packed` holds."""
    out, *taps, channels = shape
    slabs, runs, steps, _ = packed.shape
    tiles = jax.lax.bitcast_convert_type(packed, jnp.int8)
    if bits == 4:
        tiles = nibbles(tiles)
    order = _step_order(bits)
    tiles = tiles.reshape(slabs, runs, steps, *(_SPLIT[bits][axis] for axis in _ORDER[bits]))
    tiles = tiles.transpose([order.index(axis) for axis in range(len(order))])
    tiles = tiles.reshape(slabs, runs, steps, SLAB, STEP).transpose(0, 3, 1, 2, 4)
    tiles = tiles.reshape(slabs * SLAB, runs, steps * STEP)
    return tiles[:out, :, : math.prod(taps) * channels // runs].reshape(shape)


def weight_unit(scale: jax.Array, offset: jax.Array | None, bits: int) -> jax.Array:
    """Per output channel, the power of two in which its weights reach at most 2**15.

    Kernels that dequantize in registers count in this unit, so that float16 neither overflows nor
    loses a small scale. Weights need one when they have group scales, a zero point or an offset.
    """
    bound = jnp.abs(scale) * 2.0 ** (bits - 15)
    if offset is not None:
        bound = bound + jnp.abs(offset) * 2.0**-15
    largest = jnp.max(bound, axis=0, initial=2.0**-120)
    exponent = jax.lax.bitcast_convert_type(largest, jnp.int32) >> 23
    return jax.lax.bitcast_convert_type((exponent + 1) << 23, jnp.float32)
