"""The form in which Hopper's sparse tensor cores read int8 weights with 2:4 sparsity.

It is uint8 `[slabs, runs, double steps, 640]`, with the slabs and runs of `packing`. A double step
is one instruction's operand, 16 channels by 64 elements, already dealt out to a warp's 32 lanes:
16 bytes of kept codes for each lane, then 4 bytes of their positions for each lane. The
positions are stored XOR 0x44, so that the zeros with which kernels pad are valid ones.
"""

import math

import jax
import jax.numpy as jnp

from jaxquant.packing import SLAB, STEP

DEPTH = 2 * STEP
BYTES = SLAB * DEPTH * 5 // 8


def packed_shape(taps: int, in_channels: int, out_channels: int) -> tuple[int, ...]:
    return (-(-out_channels // SLAB), taps, -(-in_channels // DEPTH), BYTES)


def pack(codes: jax.Array) -> jax.Array:
    """Packs int8 codes `[out, *taps, in]` of which at most two in every four are not 0."""
    out, *taps, channels = codes.shape
    slabs, runs, steps, _ = packed_shape(math.prod(taps), channels, out)
    padding = ((0, slabs * SLAB - out), (0, 0), (0, steps * DEPTH - channels))
    quads = jnp.pad(codes.reshape(out, runs, channels), padding)
    a, b, c, d = jnp.unstack(quads.reshape(slabs * SLAB, runs, steps * DEPTH // 4, 4), axis=-1)
    # The positions must differ and ascend, so a quad with fewer codes keeps zeros too.
    first = jnp.where(a != 0, 0, jnp.where(b != 0, 1, 2))
    second = jnp.where((first == 0) & (b != 0), 1, jnp.where((first < 2) & (c != 0), 2, 3))
    kept = jnp.stack(
        [jax.lax.select_n(first, a, b, c), jax.lax.select_n(second - 1, b, c, d)], axis=-1
    )
    nibbles = (first | second << 2).astype(jnp.uint8)

    # [slab, channel pair, parity, run, step, half of the step, lane of the pair, byte]
    kept = kept.reshape(slabs, SLAB // 2, 2, runs, steps, 2, 4, 4).transpose(0, 3, 4, 1, 6, 5, 2, 7)
    positions = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4) ^ 0x44
    positions = positions.reshape(slabs, SLAB // 2, 2, runs, steps, 2, 4)
    parts = (
        jax.lax.bitcast_convert_type(kept, jnp.uint8),
        positions.transpose(0, 3, 4, 1, 5, 2, 6),
    )
    sizes = (BYTES * 4 // 5, BYTES // 5)
    return jnp.concatenate(
        [part.reshape(slabs, runs, steps, n) for part, n in zip(parts, sizes, strict=True)], axis=-1
    )
