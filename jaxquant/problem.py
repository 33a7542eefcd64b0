"""The one contraction behind dense, conv and conv_transpose: its description and operands."""

import math
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Axis:
    """A spatial axis, in the terms of `lax.conv_general_dilated`.

    `stride` and `input_dilation` are never both above 1. Padding may be negative.
    `flip` reads the kernel's taps from last to first.
    """

    taps: int
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    pad_lo: int = 0
    pad_hi: int = 0
    flip: bool = False

    def output_size(self, size: int) -> int:
        dilated = (size - 1) * self.input_dilation + 1 if size else 0
        window = (self.taps - 1) * self.dilation + 1
        return max((dilated + self.pad_lo + self.pad_hi - window) // self.stride + 1, 0)


@dataclass(frozen=True)
class Activation:
    """A pointwise function. No activation, ReLU and ReLU6 are all clamps."""

    kind: Literal["clamp", "leaky_relu", "gelu", "silu", "hard_swish"] = "clamp"
    lo: float = -math.inf
    hi: float = math.inf
    slope: float = 0.0


@dataclass(frozen=True)
class Contraction:
    """All that is static about a call and cannot be read from its operands' shapes and types."""

    axes: tuple[Axis, ...]  # none for dense, at most three
    groups: int
    bits: int
    group_size: int | None  # input channels under one weight scale; None for all of them
    activation: Activation
    out_dtype: np.dtype  # a float type, int8 or uint8 codes, or int32 accumulators
    out_clip: tuple[int, int] | None = None  # the code range of an int8 or uint8 output
    full_precision: bool = False  # float32 activations may not be cut to TF32
    sparsity: str | None = None  # as the weights were asked for, with or without a form that skips

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    def output_shape(self, x_shape: tuple[int, ...], out_channels: int) -> tuple[int, ...]:
        sizes = (a.output_size(n) for a, n in zip(self.axes, x_shape[1:-1], strict=True))
        return (x_shape[0], *sizes, out_channels)


class Operands(NamedTuple, Generic[T]):
    """The arrays of a contraction, in the order of the custom call.

    The scale (float32) and zero point (int32) of an activation have the shape
    `[1 or batch, 1 or channels]`. An absent zero point is 0.
    """

    x: T  # [batch, *spatial, channels]: float32, bfloat16, float16, int8 or uint8
    packed: T  # see `packing.pack`
    w_scale: T  # float32 [scale groups, out]
    w_zero: T | None = None  # int32 [scale groups, out], within the range of the signed codes
    w_offset: T | None = None  # float32 [scale groups, out]
    w_unit: T | None = None  # float32 [out]; see `packing.weight_unit`
    x_scale: T | None = None  # present exactly when x holds codes
    x_zero: T | None = None
    bias: T | None = None  # [out]: float32, bfloat16 or float16
    residual: T | None = None  # the output's shape, in any type that x may have
    residual_scale: T | None = None  # present exactly when the residual holds codes
    residual_zero: T | None = None
    out_scale: T | None = None  # present exactly when the output holds codes
    out_zero: T | None = None
    w_two_four: T | None = None  # the codes of `packed` again; see `two_four.pack`
    w_block_table: T | None = None  # those of them that are not 0; see `blocks`
    w_blocks: T | None = None
    tile_x_gain: T | None = None  # with these three, `packed` has 4x4 taps; see `winograd`
    tile_x_zero: T | None = None
    tile_gain: T | None = None
