"""The rules that the arguments of a contraction must meet."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, blocks, winograd
from jaxquant.arguments import Array
from jaxquant.epilogue import IDENTITY
from jaxquant.problem import Contraction, Operands
from jaxquant.values import QArray
from jaxquant.weight_format import Format
from jaxquant.weights import QWeight
from jaxquant.winograd import WinogradWeight

MAX_INTEGER_DEPTH = 65_536


def _describe(form: Format) -> str:
    return f"weights of shape {form.shape} in layout {form.layout}"


def activation_operand(op: str, name: str, value: Any) -> Any:
    if isinstance(value, QArray):
        return value.simplified()
    return arguments.as_float(op, name, value, " Wrap integer codes in jq.QArray(codes, params).")


def is_weight(op: str, w: Any) -> None:
    if not isinstance(w, QWeight | WinogradWeight):
        found = f"a {w.dtype} array" if isinstance(w, jax.Array | np.ndarray) else type(w).__name__
        raise TypeError(
            f"jaxquant.{op}: w must be a QWeight, got {found}. "
            "Make one with jq.quantize_weights or jq.QWeight.from_codes."
        )


def single_weight(op: str, w: QWeight | WinogradWeight) -> Format:
    if isinstance(w, WinogradWeight):
        form = single_weight(op, w.tiles)
        return form._replace(shape=(3, 3, *form.shape[2:]))
    if w.stack_shape:
        raise ValueError(
            f"jaxquant.{op}: w is a stack of shape {w.stack_shape}. "
            "Map over it with jax.vmap or jax.lax.scan."
        )
    return w.format


def weight_leaves(op: str, w: QWeight | WinogradWeight) -> dict[str, Array]:
    if isinstance(w, WinogradWeight):
        return weight_leaves(op, w.tiles) | {f"tile_{name}": t for name, t in w.tables.items()}
    floats = (leaf for leaf in (w.scale, w.offset, w.unit) if leaf is not None)
    if w.packed.dtype != np.uint8 or any(leaf.dtype != np.float32 for leaf in floats):
        found = ", ".join(str(leaf.dtype) for leaf in jax.tree.leaves(w))
        raise TypeError(
            f"jaxquant.{op}: a QWeight holds uint8 codes and float32 scales, got {found}. "
            "Leave QWeights out when casting a tree of parameters."
        )
    unusable = () if w.format == w.whole else blocks.OPERANDS  # they index the whole
    return {
        "packed": w.packed,
        "w_scale": w.scale,
        "w_zero": w.signed_zero,
        "w_offset": w.offset,
        "w_unit": w.unit,
        **{name: leaf for name, leaf in w.skipping.items() if name not in unusable},
    }


def float_bias(op: str, bias: Any) -> Array:
    bias = arguments.as_array(op, "bias", bias)
    advice = " Convert an integer bias with bias * input_scale * weight_scale."
    return arguments.as_float(op, "bias", bias, advice)


def out_dtype(op: str, out: Any, x: Any) -> np.dtype:
    if out is None:
        return np.dtype(np.float32) if isinstance(x, QArray) else x.dtype
    try:
        dtype = np.dtype(out) if isinstance(out, type | str | np.dtype) else None
    except TypeError:
        dtype = None
    if dtype is None or dtype not in (*arguments.FLOAT_DTYPES, np.float64, np.int32):
        raise TypeError(
            f"jaxquant.{op}: out must be None, a float dtype, jnp.int32, a Dynamic, or a QParams "
            f"for int8 and uint8 codes; got {out!r}."
        )
    return jax.dtypes.canonicalize_dtype(dtype)


def dense_axes(shape: tuple[int, ...], form: Format, axes: Any) -> int:
    if form.taps:
        raise ValueError(
            f"jaxquant.dense: weights must have two axes, got {_describe(form)}. "
            "Reshape them to [in, out] before quantizing."
        )
    axes = arguments.as_int("dense", "axes", axes, minimum=1)
    fitting = [n for n in range(1, len(shape) + 1) if math.prod(shape[-n:]) == form.in_channels]
    if axes in fitting:
        return axes
    hint = ""
    if fitting:
        hint = f" Did you mean axes={fitting[0]}?"
    elif math.prod(shape[-axes:]) == form.out_channels:
        hint = f" Did you mean to quantize them with layout={form.layout[::-1]!r}?"
    found = f"{math.prod(shape[-axes:])} features" if axes <= len(shape) else "too few axes"
    raise ValueError(
        f"jaxquant.dense: with axes={axes}, an input of shape {shape} has {found}, "
        f"but {_describe(form)} take {form.in_channels}.{hint}"
    )


def conv_shapes(
    op: str, shape: tuple[int, ...], form: Format, groups: int, channels_first: bool
) -> None:
    if not form.taps:
        raise ValueError(
            f"jaxquant.{op}: weights need 1 to 3 spatial axes, got {_describe(form)}. "
            "Use jq.dense for a matrix."
        )
    if len(shape) != len(form.shape):
        raise ValueError(
            f"jaxquant.{op}: {_describe(form)} take an input with {len(form.shape)} axes (batch, "
            f"{len(form.taps)} spatial, channels), got shape {shape}."
        )
    channels, other_end = (shape[1], shape[-1]) if channels_first else (shape[-1], shape[1])
    wanted = form.in_channels * groups
    if channels != wanted:
        hint = ""
        if op == "conv_transpose" and groups > 1 and channels == form.in_channels:
            hint = " Grouped ONNX and PyTorch weights need jq.regroup_transposed_weights first."
        elif other_end == wanted:
            hint = f" Did you mean channels_first={not channels_first}?"
        elif form.in_channels and channels and channels % form.in_channels == 0:
            hint = f" Did you mean groups={channels // form.in_channels}?"
        raise ValueError(
            f"jaxquant.{op}: the input has {channels} channels, but {_describe(form)} "
            f"with groups={groups} take {wanted}.{hint}"
        )
    if form.out_channels % groups:
        raise ValueError(
            f"jaxquant.{op}: groups={groups} must divide the {form.out_channels} output channels "
            f"of {_describe(form)}."
        )


def bias_vector(op: str, bias: Array, shape: tuple[int, ...], channel_axis: int) -> Array:
    """The bias as `[out]`; it may also come shaped to broadcast against a result of `shape`."""
    out = shape[channel_axis]
    per_channel = tuple(out if i == channel_axis else 1 for i in range(len(shape)))
    if bias.shape != (out,) and not arguments.broadcasts_to(bias.shape, per_channel):
        raise ValueError(
            f"jaxquant.{op}: bias must have one value for each of the {out} output channels, "
            f"got shape {bias.shape}. Pass anything larger as residual."
        )
    return jnp.broadcast_to(bias.ravel(), (out,))


def residual_shape(op: str, shape: tuple[int, ...], result: tuple[int, ...]) -> None:
    if len(shape) > len(result) or not arguments.broadcasts_to(shape, result):
        raise ValueError(
            f"jaxquant.{op}: a residual of shape {shape} does not broadcast to the result's "
            f"shape {result}."
        )


def constant_along_sum(
    op: str, x: QArray, form: Format, tables: tuple[Array, Array | None] | None
) -> tuple[Array, Array | None]:
    if tables is not None:
        per_channel = any(table.shape[-1] != 1 for table in tables if table is not None)
        if not per_channel or form.in_channels == 1:
            return tables
    params = x.params
    raise ValueError(
        f"jaxquant.{op}: the input's scale and zero point must not vary along the sum, but with "
        f"shapes {params.scale.shape} and {params.zero_point.shape} against channels-last codes of "
        f"shape {x.shape} they vary per {'pixel' if tables is None else 'channel'}. "
        "Requantize per tensor with jq.quantize, or pass x.dequantize()."
    )


def largest_product(problem: Contraction, operands: Operands[Any]) -> int:
    """A bound on the magnitude of one term of an integer sum, zero points removed."""
    largest_x = 128 if operands.x.dtype == np.int8 and operands.x_zero is None else 255
    return largest_x * (2 ** (problem.bits - 1) if operands.w_zero is None else 2**problem.bits - 1)


def integer_depth(problem: Contraction, operands: Operands[Any]) -> int:
    """The number of terms under one weight scale."""
    channels = operands.x.shape[-1] // problem.groups
    return math.prod(problem.taps) * min(problem.group_size or channels, channels)


def winograd_limits(op: str, problem: Contraction, operands: Operands[Any]) -> None:
    found = winograd.obstacle(problem.axes, problem.groups, operands.x.shape[-1])
    if operands.x_scale is None or problem.out_dtype == np.int32:
        found = "Winograd takes a QArray, and has no int32 sums"
    if found:
        raise ValueError(
            f"jaxquant.{op}: these weights are in Winograd's form, but {found}. "
            "Quantize the layer without winograd=True."
        )


def integer_limits(op: str, problem: Contraction, operands: Operands[Any]) -> None:
    depth = integer_depth(problem, operands)
    if operands.x_scale is not None and depth > MAX_INTEGER_DEPTH:
        raise ValueError(
            f"jaxquant.{op}: integer sums are exact up to a depth of {MAX_INTEGER_DEPTH:,} (taps "
            f"times input channels under one scale), got {depth:,}. "
            "Quantize the weights with a group_size."
        )
    if problem.out_dtype != np.int32:
        return
    obstacles = {
        "a float input": operands.x_scale is None,
        "a bias": operands.bias is not None,
        "a residual": operands.residual is not None,
        "an activation": problem.activation != IDENTITY,
        "a weight offset": operands.w_offset is not None,
        "group scales": problem.group_size is not None,
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise ValueError(
            f"jaxquant.{op}: out=int32 gives the bare integer sums, which do not exist with "
            f"{' or '.join(found)}. Use a float output."
        )
    limit = (2**31 - 1) // largest_product(problem, operands)
    if depth > limit:
        raise ValueError(
            f"jaxquant.{op}: with these types and zero points, int32 sums can overflow past a "
            f"depth of {limit:,}, got {depth:,}. Use a float output."
        )
