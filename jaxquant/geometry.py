"""Turns strides, dilations and every form of padding into `Axis` descriptions."""

from typing import Any

import numpy as np

from jaxquant.arguments import as_int
from jaxquant.problem import Axis

Padding = str | tuple[tuple[int, int], ...]

_NAMED_PADDINGS = ("SAME", "SAME_LOWER", "VALID")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or np.ndim(value) > 0


def per_axis(op: str, name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """One integer for each of `rank` spatial axes."""
    values = tuple(value) if _is_sequence(value) else (value,) * rank
    if len(values) != rank:
        raise ValueError(
            f"jaxquant.{op}: {name} must be an integer or one for each of the {rank} spatial "
            f"axes, got {value!r}."
        )
    return tuple(as_int(op, name, item, minimum) for item in values)


def parse_padding(op: str, padding: Any, rank: int) -> Padding:
    """A padding's name, or its `(lo, hi)` pair for each axis."""
    if isinstance(padding, str):
        if padding.upper() in _NAMED_PADDINGS:
            return padding.upper()
    else:
        entries = list(padding) if _is_sequence(padding) else [padding] * rank
        if rank == 1 and len(entries) == 2 and not any(map(_is_sequence, entries)):
            entries = [entries]
        pairs = [tuple(entry) if _is_sequence(entry) else (entry, entry) for entry in entries]
        if len(pairs) == rank and all(len(pair) == 2 for pair in pairs):
            return tuple((as_int(op, "padding", lo), as_int(op, "padding", hi)) for lo, hi in pairs)
    raise ValueError(
        f"jaxquant.{op}: padding must be one of {', '.join(map(repr, _NAMED_PADDINGS))}, an "
        f"integer, or a (lo, hi) pair for each of the {rank} spatial axes; got {padding!r}."
    )


def _window(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def _split(total: int, padding: str) -> tuple[int, int]:
    half = total // 2
    return (total - half, half) if padding == "SAME_LOWER" else (half, total - half)


def conv_axes(
    op: str,
    sizes: tuple[int, ...],
    taps: tuple[int, ...],
    strides: Any,
    padding: Any,
    dilation: Any = 1,
) -> tuple[Axis, ...]:
    """The axes of a convolution or a pooling window over an input of spatial `sizes`."""
    rank = len(taps)
    strides, dilation = (
        per_axis(op, "strides", strides, rank),
        per_axis(op, "dilation", dilation, rank),
    )
    padding = parse_padding(op, padding, rank)
    axes = []
    for i in range(rank):
        if not isinstance(padding, str):
            lo, hi = padding[i]
        elif padding == "VALID":
            lo = hi = 0
        else:
            remainder = as_int(op, f"under {padding} padding, size % stride", sizes[i] % strides[i])
            lo, hi = _split(
                max(_window(taps[i], dilation[i]) - (remainder or strides[i]), 0), padding
            )
        axes.append(Axis(taps[i], strides[i], dilation[i], pad_lo=lo, pad_hi=hi))
    return tuple(axes)


def _lax_transpose_padding(window: int, stride: int, padding: str) -> tuple[int, int]:
    total = window + stride - 2
    if padding == "VALID":
        return window - 1, max(window, stride) - 1
    lo = window - 1 if stride >= window else -(-total // 2)
    return lo, total - lo


def transposed_axes(
    op: str,
    taps: tuple[int, ...],
    strides: Any,
    padding: Any,
    dilation: Any,
    output_padding: Any,
    convention: str,
) -> tuple[Axis, ...]:
    """The axes of a transposed convolution, as a convolution over a dilated input."""
    rank = len(taps)
    strides, dilation = (
        per_axis(op, "strides", strides, rank),
        per_axis(op, "dilation", dilation, rank),
    )
    extra = per_axis(op, "output_padding", output_padding, rank, minimum=0)
    padding = parse_padding(op, padding, rank)
    if convention not in ("jax", "onnx"):
        raise ValueError(f'jaxquant.{op}: convention must be "jax" or "onnx", got {convention!r}.')
    if convention == "jax" and padding == "SAME_LOWER":
        raise ValueError(f'jaxquant.{op}: padding="SAME_LOWER" needs convention="onnx".')
    axes = []
    for i in range(rank):
        window = _window(taps[i], dilation[i])
        if not isinstance(padding, str):
            lo, hi = padding[i]
        elif convention == "jax":
            lo, hi = _lax_transpose_padding(window, strides[i], padding)
        elif padding == "VALID":
            lo = hi = 0
        else:
            lo, hi = _split(window + extra[i] - strides[i], padding)
        if convention == "onnx":  # there, padding crops the fully scattered result
            lo, hi = window - 1 - lo, window - 1 - hi
        flip = convention == "onnx"
        axes.append(Axis(taps[i], 1, dilation[i], strides[i], lo, hi + extra[i], flip))
    return tuple(axes)
