"""Winograd's F(2x2, 3x3) on int8: 16 products for four outputs, where the direct sum takes 36.

A tile is 4x4 input pixels, and has 16 positions once transformed. With `d` its codes less their
zero point, and for each position and input channel:

    q = saturate(round(transform_input(d) * x_gain + x_zero))       this rounding is the loss
    m = sum over input channels of (q - x_zero) * code              exact
    y = transform_output(m * gain) * weight scale * input scale     then the usual epilogue
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import packing, pytrees
from jaxquant.arguments import Array
from jaxquant.problem import Axis, Contraction
from jaxquant.weights import QWeight

POSITIONS = 16
MOST_CHANNELS = 4096  # the kernel takes all positions as one exact sum

_OF_KERNEL = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class WinogradWeight:
    """A 3x3 layer's weights in Winograd's form; made by `quantize_model`, and taken by `conv`.

    The float32 tables are `[16, channels]`, and suit the input encoding that they were made for.
    """

    tiles: QWeight  # [4, 4, in, out]
    x_gain: Array  # multiples of 1/256 up to 1, so that rounding is the only inexact step
    x_zero: Array  # whole numbers
    gain: Array  # up to 1: each position's share of its channel's scale

    @property
    def tables(self) -> dict[str, Array]:
        return {"x_gain": self.x_gain, "x_zero": self.x_zero, "gain": self.gain}

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.tiles.stack_shape, 3, 3, *self.tiles.whole.shape[2:])

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        return f"WinogradWeight(shape={self.shape})"


pytrees.register(
    WinogradWeight,
    ("tiles", "x_gain", "x_zero", "gain"),
    lambda w: ((w.tiles, w.x_gain, w.x_zero, w.gain), ()),
    lambda _, children: WinogradWeight(*children),
)


def obstacle(axes: tuple[Axis, ...], groups: int, in_channels: int) -> str | None:
    """Why a contraction cannot take Winograd's form."""
    if [replace(axis, pad_lo=0, pad_hi=0) for axis in axes] != [Axis(3)] * 2 or groups > 1:
        return "Winograd takes a 3x3 convolution with no stride, dilation or groups"
    if packing.is_compact(in_channels) or in_channels > MOST_CHANNELS:
        return f"Winograd takes 17 to {MOST_CHANNELS:,} input channels"
    return None


def as_tiles(problem: Contraction) -> Contraction:
    """The convolution whose windows are the tiles. An odd size cuts off half of the last."""
    axes = tuple(replace(axis, taps=4, stride=2, pad_hi=axis.pad_hi + 1) for axis in problem.axes)
    return replace(problem, axes=axes)


def transform_kernel(w: np.ndarray) -> np.ndarray:
    """`[3, 3, in, out]` to `[16, in, out]`."""
    tiles = np.einsum("ar,bs,rsio->abio", _OF_KERNEL, _OF_KERNEL, w, optimize=True)
    return tiles.reshape(POSITIONS, *w.shape[2:])


def _along_both_axes(line: Any, tiles: jax.Array) -> jax.Array:
    tiles = tiles.reshape(tiles.shape[0], 4, 4, tiles.shape[-1])
    for axis in (1, 2):
        tiles = jnp.stack(line(*jnp.unstack(tiles, axis=axis)), axis)
    return tiles


def transform_input(tiles: jax.Array) -> jax.Array:
    """On `[tiles, 16, channels]`."""
    transformed = _along_both_axes(lambda a, b, c, d: (a - c, b + c, c - b, b - d), tiles)
    return transformed.reshape(tiles.shape)


def transform_output(sums: jax.Array) -> jax.Array:
    """`[tiles, 16, channels]` to `[tiles, 2, 2, channels]`."""
    return _along_both_axes(lambda a, b, c, d: (a + (b + c), b - c - d), sums)
