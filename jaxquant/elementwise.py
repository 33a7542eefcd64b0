"""quantize, the binary ops, pooling and concatenation: their arguments, checked and normalized."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, checks, geometry
from jaxquant.elementwise_problem import (
    MAX_POOL_TAPS,
    PREDICATES,
    Concatenation,
    Pointwise,
    Pooling,
    Task,
    Tensors,
    result_type,
)
from jaxquant.epilogue import parse_activation
from jaxquant.values import Dynamic, QArray, QParams


@dataclass(frozen=True, eq=False)
class ElementwiseOps:
    """The ops on one back end: the primitives for `jaxquant`, jnp for `jaxquant.reference`."""

    evaluate: Callable[[Task, Tensors, np.dtype], jax.Array]
    quantize_dynamic: Callable[[jax.Array, Dynamic, int], QArray]  # over some trailing axes

    def quantize(self, x: Any, params: QParams | Dynamic) -> QArray:
        """Quantizes a float array, or gives a `QArray` another encoding.

        It divides by the scale, rounds half to even, adds the zero point and saturates. Codes have
        no gradient; `fake_quant` has a straight-through one.
        """
        check_encoding("quantize", params)
        x = checks.activation_operand("quantize", "x", x)
        return self._call(Pointwise("quantize"), (x,), params)

    def binary(self, op: str) -> Callable[..., Any]:
        """The public function of one of `ARITHMETIC` or `PREDICATES`."""

        def arithmetic(a: Any, b: Any, *, out: Any, activation: Any = None) -> Any:
            """`activation({}(a, b))` on the float32 values of `QArray`s, float arrays or numbers.

            They broadcast as in NumPy. `out` is a `QParams`, a `Dynamic`, a float dtype or None;
            it and `activation` are as in `dense`.
            """
            task = Pointwise(op, parse_activation(op, activation))
            return self._call(task, _broadcastable(op, a, b), out)

        def predicate(a: Any, b: Any, *, out: Any = None) -> Any:
            """`{}(a, b)` on the float32 values of `QArray`s, float arrays or numbers.

            They broadcast as in NumPy. The result is bool, or 0 and 1 in the form that `out` names.
            """
            inputs = _broadcastable(op, a, b)
            if out is None:
                return _run(self, Pointwise(op), np.dtype(bool), Tensors(inputs))
            return self._call(Pointwise(op), inputs, out)

        function: Any = predicate if op in PREDICATES else arithmetic
        function.__name__ = function.__qualname__ = op
        function.__doc__ = function.__doc__ and function.__doc__.format(op)
        return function

    def max_pool(
        self, x: QArray, window: Any, *, strides: Any = 1, padding: Any = "VALID"
    ) -> QArray:
        """The maximum of each window of `[batch, *spatial, channels]`, in the encoding of `x`.

        `window` and `strides` are integers or one for each spatial axis. `padding` is as in `conv`,
        and never wins the maximum.
        """
        task = _pooling("max_pool", x, window, strides, padding)
        return QArray(_run(self, task, x.dtype, Tensors((x.codes,))), x.params)

    def avg_pool(
        self,
        x: QArray,
        window: Any,
        *,
        strides: Any = 1,
        padding: Any = "VALID",
        out: Any = None,
        count_include_pad: bool = True,
    ) -> Any:
        """The mean of each window, in float32 unless `out` says otherwise; see `max_pool`.

        Padding counts as real zeros, as in Flax and PyTorch. With `count_include_pad=False` the
        mean is over the elements inside `x`, as in ONNX and TensorFlow.
        """
        task = _pooling("avg_pool", x, window, strides, padding, bool(count_include_pad))
        return self._call(task, (x.simplified(),), out)

    def concatenate(self, arrays: Sequence[Any], axis: int, *, out: Any) -> Any:
        """Joins `QArray`s or float arrays along `axis`, and brings them to the encoding `out`."""
        op = "concatenate"
        inputs = tuple(checks.activation_operand(op, "each array", array) for array in arrays)
        shapes = [value.shape for value in inputs]
        if not shapes:
            raise ValueError("jaxquant.concatenate: there must be at least one array.")
        rank, axis = len(shapes[0]), arguments.as_int(op, "axis", axis)
        if not -rank <= axis < rank:
            raise ValueError(f"jaxquant.{op}: axis {axis} is out of range for shape {shapes[0]}.")
        axis %= rank
        if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ValueError(
                f"jaxquant.{op}: shapes may differ only along axis {axis}, "
                f"got {', '.join(map(str, shapes))}."
            )
        return self._call(Concatenation(axis - rank), inputs, out)

    def _call(self, task: Task, inputs: tuple[Any, ...], out: Any) -> Any:
        """Does what must precede the jit, which makes an eager call one cached dispatch."""
        if isinstance(out, QParams):
            return QArray(_run(self, task, out.dtype, Tensors(inputs, out.simplified())), out)
        out = out if isinstance(out, Dynamic) else _float_dtype(task.op, out, inputs)
        return _run(self, task, out, Tensors(inputs))


@jax.jit(static_argnums=(0, 1, 2), inline=True)
def _run(backend: ElementwiseOps, task: Task, out: np.dtype | Dynamic, given: Tensors) -> Any:
    rank = max(value.ndim for value in given.inputs)
    tensors = Tensors(tuple(_with_rank(value, rank) for value in given.inputs))
    float32 = np.dtype(np.float32)
    if isinstance(out, Dynamic):
        x = tensors.inputs[0]
        if task.op != "quantize" or isinstance(x, QArray):
            x = backend.evaluate(task, tensors, float32)
        return backend.quantize_dynamic(x, out, min(rank, 1) if out.per == "row" else rank)
    if given.encoding is not None:
        encoding = given.encoding.aligned(task.op, result_type(task, tensors, out).shape)
        tensors = tensors._replace(encoding=_in_kernel_types(encoding))
    return backend.evaluate(task, tensors, float32 if out == np.float64 else out).astype(out)


def _in_kernel_types(params: QParams) -> QParams:
    """Undoes any cast that was mapped over a tree of parameters."""
    zero = params.zero_or_none
    zero = None if zero is None else zero.astype(jnp.int32)
    return QParams.unchecked(params.scale.astype(jnp.float32), zero, params.dtype, params.clip)


def _with_rank(value: Any, rank: int) -> Any:
    if not isinstance(value, QArray):
        return arguments.with_rank(value, rank)
    params = _in_kernel_types(value.aligned_params)
    return jax.tree.map(
        lambda leaf: arguments.with_rank(leaf, rank), QArray.unchecked(value.codes, params)
    )


def check_encoding(op: str, params: Any) -> None:
    if not isinstance(params, QParams | Dynamic):
        raise TypeError(f"jaxquant.{op}: params must be a QParams or a Dynamic, got {params!r}.")


def _float_dtype(op: str, out: Any, inputs: tuple[Any, ...]) -> np.dtype:
    if out is None:
        dtypes = {checks.out_dtype(op, None, value) for value in inputs}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    try:
        if arguments.is_float(dtype := checks.out_dtype(op, out, None)):
            return dtype
    except TypeError:
        pass
    raise TypeError(
        f"jaxquant.{op}: out must be None, a float dtype, a Dynamic, or a QParams for int8 and "
        f"uint8 codes; got {out!r}."
    )


def _broadcastable(op: str, a: Any, b: Any) -> tuple[Any, Any]:
    a, b = checks.activation_operand(op, "a", a), checks.activation_operand(op, "b", b)
    if not all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)):
        raise ValueError(f"jaxquant.{op}: shapes {a.shape} and {b.shape} do not broadcast.")
    return a, b


def _pooling(
    op: Literal["max_pool", "avg_pool"],
    x: Any,
    window: Any,
    strides: Any,
    padding: Any,
    count_include_pad: bool = True,
) -> Pooling:
    if not isinstance(x, QArray):
        raise TypeError(
            f"jaxquant.{op}: x must be a QArray, got {type(x).__name__}. "
            "Quantize it first, or pool floats with jax.lax.reduce_window."
        )
    rank = len(window) if np.ndim(window) else x.ndim - 2
    if not 1 <= rank <= min(3, x.ndim - 1):
        raise ValueError(
            f"jaxquant.{op}: x must be [batch, *spatial, channels] with a window over 1 to 3 "
            f"spatial axes, got shape {x.shape} and window {window!r}."
        )
    taps = geometry.per_axis(op, "window", window, rank)
    if math.prod(taps) > MAX_POOL_TAPS:
        raise ValueError(
            f"jaxquant.{op}: a window holds at most {MAX_POOL_TAPS:,} elements, got {taps}."
        )
    axes = geometry.conv_axes(op, x.shape[-1 - rank : -1], taps, strides, padding)
    if any(max(axis.pad_lo, axis.pad_hi) >= axis.taps for axis in axes):
        raise ValueError(
            f"jaxquant.{op}: padding must be less than the window, or some windows would hold "
            f"nothing else; got padding {padding!r} and window {taps}."
        )
    for leaf in jax.tree.leaves(x.aligned_params):
        if any(n != 1 for n in leaf.shape[-1 - rank : -1]):
            raise ValueError(
                f"jaxquant.{op}: the encoding of x may not vary along a pooled axis, but has shape "
                f"{leaf.shape}. Use jq.quantize to give x one per tensor or per channel."
            )
    return Pooling(op, axes, count_include_pad)
