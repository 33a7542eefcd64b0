"""dense, conv and conv_transpose: their arguments, checked and reduced to one contraction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, checks, geometry
from jaxquant.arguments import Array
from jaxquant.batches import Evaluate
from jaxquant.epilogue import parse_activation
from jaxquant.problem import Axis, Contraction, Operands
from jaxquant.values import Dynamic, QArray, QParams
from jaxquant.weight_format import Format
from jaxquant.weights import QWeight
from jaxquant.winograd import WinogradWeight

# The settings of jax.default_matmul_precision that ask for no more than TF32 gives.
_REDUCED_PRECISIONS = (
    None,
    "default",
    "bfloat16",
    "tensorfloat32",
    "BF16_BF16_F32",
    "TF32_TF32_F32",
)


class _Options(NamedTuple):
    """The static arguments of a call, as given but hashable."""

    op: str
    activation: Any
    axes: Any = 1
    strides: Any = 1
    padding: Any = "SAME"
    dilation: Any = 1
    groups: Any = 1
    output_padding: Any = 0
    convention: Any = "jax"
    channels_first: Any = False


def _hashable(op: str, value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"jaxquant.{op}: geometry and activation must be static, got the traced value {value}."
        )
    value = value.tolist() if hasattr(value, "tolist") else value
    return (
        tuple(_hashable(op, item) for item in value) if isinstance(value, tuple | list) else value
    )


@dataclass(frozen=True, eq=False)
class Contractions:
    """The three ops on one back end: the primitive for `jaxquant`, jnp for `jaxquant.reference`."""

    contract: Evaluate
    quantize: Callable[[Any, Any], QArray]

    def dense(
        self,
        x: Any,
        w: QWeight,
        bias: Any = None,
        *,
        axes: int = 1,
        residual: Any = None,
        activation: Any = None,
        out: Any = None,
    ) -> Any:
        """`activation(x @ w + bias + residual)`, contracting the last `axes` axes of `x`.

        Args:
          x: a float array, which runs weight-only, or a `QArray`, which runs on integers.
          w: a `QWeight` with two axes.
          bias: a float for each output channel, in real units.
          axes: how many trailing axes of `x` are flattened and contracted.
          residual: a float array or a `QArray`, added before the activation.
          activation: None, "relu", "relu6", "leaky_relu", "gelu", "silu", "hard_swish",
            ("leaky_relu", slope) or a (lo, hi) clamp.
          out: None for the dtype of `x` (float32 for a `QArray`), a float dtype, a `QParams`,
            a `Dynamic`, or `jnp.int32` for the exact accumulators.
        """
        return self._call(_Options("dense", activation, axes), x, w, bias, residual, out)

    def conv(
        self,
        x: Any,
        w: QWeight,
        bias: Any = None,
        *,
        strides: Any = 1,
        padding: Any = "SAME",
        dilation: Any = 1,
        groups: int = 1,
        channels_first: bool = False,
        residual: Any = None,
        activation: Any = None,
        out: Any = None,
    ) -> Any:
        """`lax.conv_general_dilated` of the dequantized operands, over 1 to 3 spatial axes.

        `x` is `[batch, *spatial, channels]`, or `[batch, channels, *spatial]` with
        `channels_first`. `padding` is "SAME", "SAME_LOWER", "VALID", an integer, or (lo, hi) pairs,
        which may be negative. See `dense` for the arguments that the two share.
        """
        options = _Options(
            "conv", activation, 1, strides, padding, dilation, groups, 0, "jax", channels_first
        )
        return self._call(options, x, w, bias, residual, out)

    def conv_transpose(
        self,
        x: Any,
        w: QWeight,
        bias: Any = None,
        *,
        strides: Any = 1,
        padding: Any = "SAME",
        dilation: Any = 1,
        groups: int = 1,
        output_padding: Any = 0,
        convention: str = "jax",
        channels_first: bool = False,
        residual: Any = None,
        activation: Any = None,
        out: Any = None,
    ) -> Any:
        """`lax.conv_transpose` of the dequantized operands.

        With `convention="onnx"` it is the ConvTranspose of ONNX and PyTorch: each input scatters
        the kernel, and padding crops the result. `output_padding` extends the high end. See `conv`
        and `dense` for the other arguments.
        """
        window = strides, padding, dilation, groups, output_padding, convention
        options = _Options("conv_transpose", activation, 1, *window, channels_first)
        return self._call(options, x, w, bias, residual, out)

    def _call(self, options: _Options, x: Any, w: Any, bias: Any, residual: Any, out: Any) -> Any:
        """Does what must precede the jit, which makes an eager call one cached dispatch."""
        op = options.op
        options = _Options(*(_hashable(op, value) for value in options))
        x = checks.activation_operand(op, "x", x)
        checks.is_weight(op, w)
        bias = None if bias is None else checks.float_bias(op, bias)
        residual = None if residual is None else checks.activation_operand(op, "residual", residual)
        if isinstance(out, QParams):
            return QArray(_run(self, options, None, x, w, bias, residual, out.simplified()), out)
        out = out if isinstance(out, Dynamic) else checks.out_dtype(op, out, x)
        return _run(self, options, out, x, w, bias, residual, None)


def _spatial_axes(options: _Options, x_shape: tuple[int, ...], form: Format) -> tuple[Axis, ...]:
    op, taps = options.op, form.taps
    window = options.strides, options.padding, options.dilation
    if op == "conv":
        return geometry.conv_axes(op, x_shape[1:-1], taps, *window)
    return geometry.transposed_axes(op, taps, *window, options.output_padding, options.convention)


def _per_sample(params: QParams, spatial: int) -> tuple[Array, Array | None] | None:
    """A scale and zero point `[*batch, channels]`, or None if they vary over the pixels."""
    if any(n != 1 for leaf in jax.tree.leaves(params) for n in leaf.shape[-1 - spatial : -1]):
        return None
    params = params.map(lambda leaf: leaf.squeeze(tuple(range(-1 - spatial, -1))))
    zero = params.zero_or_none
    return params.scale.astype(jnp.float32), None if zero is None else zero.astype(jnp.int32)


def _input_fields(op: str, x: Any, form: Format, spatial: int) -> dict[str, Array]:
    if not isinstance(x, QArray):
        return {"x": x}
    tables = _per_sample(x.aligned_params, spatial)
    scale, zero = checks.constant_along_sum(op, x, form, tables)
    return {"x": x.codes, "x_scale": scale, "x_zero": zero}


def _residual_fields(residual: Any, shape: tuple[int, ...], spatial: int) -> dict[str, Array]:
    fields = {}
    if isinstance(residual, QArray):
        if tables := _per_sample(residual.aligned_params, spatial):
            fields = {"residual_scale": tables[0], "residual_zero": tables[1]}
        residual = residual.codes if tables else residual.dequantize()
    return {"residual": jnp.broadcast_to(residual, shape), **fields}


@jax.jit(static_argnums=(0, 1, 2), inline=True)
def _run(
    backend: Contractions,
    options: _Options,
    out: np.dtype | Dynamic | None,
    x: Any,
    w: QWeight | WinogradWeight,
    bias: Array | None,
    residual: Any,
    out_params: QParams | None,
) -> Any:
    op, form = options.op, checks.single_weight(options.op, w)
    groups = arguments.as_int(op, "groups", options.groups, minimum=1)
    spatial = len(form.taps)
    order = (0, *range(2, spatial + 2), 1) if options.channels_first else None
    axes: tuple[Axis, ...] = ()
    if op == "dense":
        kept = x.ndim - checks.dense_axes(x.shape, form, options.axes)
        x = x.reshape(*x.shape[:kept], form.in_channels)
    else:
        checks.conv_shapes(op, x.shape, form, groups, bool(options.channels_first))
        x = x.transpose(order) if order else x
        axes = _spatial_axes(options, x.shape, form)
    sizes = (axis.output_size(n) for axis, n in zip(axes, x.shape[1:], strict=False))
    shape = (*x.shape[: -1 - spatial], *sizes, form.out_channels)
    callers_shape = tuple(shape[i] for i in np.argsort(order)) if order else shape

    fields = _input_fields(op, x, form, spatial)
    if bias is not None:
        fields["bias"] = checks.bias_vector(op, bias, callers_shape, 1 if order else len(shape) - 1)
    if residual is not None:
        checks.residual_shape(op, residual.shape, callers_shape)
        residual = arguments.with_rank(residual, len(shape))
        fields |= _residual_fields(residual.transpose(order) if order else residual, shape, spatial)
    # What the kernels cannot encode themselves is quantized from a float32 result.
    afterwards = out if isinstance(out, Dynamic) else out_params
    dtype = out if isinstance(out, np.dtype) and out != np.float64 else np.dtype(np.float32)
    clip = None
    if out_params is not None:
        aligned = out_params.aligned(op, callers_shape)
        aligned = aligned.map(lambda leaf: leaf.transpose(order)) if order else aligned
        if tables := _per_sample(aligned, spatial):
            fields |= {"out_scale": tables[0], "out_zero": tables[1]}
            afterwards, dtype, clip = None, aligned.dtype, aligned.code_range

    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    problem = Contraction(
        axes,
        groups,
        form.bits,
        form.group_size,
        parse_activation(op, options.activation),
        dtype,
        clip,
        full_precision=x.dtype == np.float32 and precision not in _REDUCED_PRECISIONS,
        sparsity=form.sparsity,
    )
    weights = checks.weight_leaves(op, w)
    operands = Operands(**weights, **fields)
    if isinstance(w, WinogradWeight):
        checks.winograd_limits(op, problem, operands)
    checks.integer_limits(op, problem, operands)
    y = backend.contract(problem, operands)
    y = y.transpose(np.argsort(order)) if order else y
    if afterwards is None:
        return y.astype(out) if isinstance(out, np.dtype) else y
    quantized = backend.quantize(y, afterwards)
    return quantized if isinstance(afterwards, Dynamic) else quantized.codes
