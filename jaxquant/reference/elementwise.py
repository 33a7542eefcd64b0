"""Pointwise functions, pooling and concatenation in jnp."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import epilogue
from jaxquant.elementwise_problem import Concatenation, Pooling, Task, Tensors
from jaxquant.values import QArray

_UNLIKE_JNP: dict[str, Callable[..., jax.Array]] = {
    "quantize": lambda x: x,
    "divide": epilogue.divide,
    "divide_no_nan": lambda a, b: jnp.where(b == 0, 0, epilogue.divide(a, jnp.where(b == 0, 1, b))),
    "squared_difference": lambda a, b: jnp.square(a - b),
}


def _values(value: Any) -> jax.Array:
    if not isinstance(value, QArray):
        return value.astype(jnp.float32)
    product = value.dequantize()
    # The select keeps XLA from fusing the product into a sum, under which x - x would not be 0.
    return jnp.where(jnp.isnan(product), np.nan, product)


def _reduce_windows(task: Pooling, x: jax.Array, neutral: int, combine: Any) -> jax.Array:
    leading = x.ndim - 1 - len(task.axes)
    window, strides, padding = zip(
        *[(1, 1, (0, 0))] * leading,
        *((axis.taps, axis.stride, (axis.pad_lo, axis.pad_hi)) for axis in task.axes),
        (1, 1, (0, 0)),
        strict=True,
    )
    return jax.lax.reduce_window(x, np.array(neutral, x.dtype), combine, window, strides, padding)


def _average(task: Pooling, x: QArray) -> jax.Array:
    params = x.aligned_params
    sums = _reduce_windows(task, x.codes.astype(jnp.int32) - params.zero_point, 0, jax.lax.add)
    count: Any = np.prod([axis.taps for axis in task.axes])
    if not task.count_include_pad:
        inside = jnp.ones((*x.shape[-1 - len(task.axes) : -1], 1), jnp.int32)
        count = _reduce_windows(task, inside, 0, jax.lax.add)
        count = jnp.expand_dims(count, range(x.ndim - count.ndim))
    return epilogue.divide(sums, count) * params.scale


def evaluate(task: Task, tensors: Tensors, dtype: np.dtype) -> jax.Array:
    inputs, encoding = tensors
    if isinstance(task, Pooling):
        if task.op == "max_pool":
            return _reduce_windows(task, inputs[0], np.iinfo(dtype).min, jax.lax.max)
        y = _average(task, inputs[0])
    elif isinstance(task, Concatenation):
        y = jnp.concatenate([_values(value) for value in inputs], task.axis)
    else:
        function = _UNLIKE_JNP.get(task.op) or getattr(jnp, task.op)
        y = epilogue.activate(function(*map(_values, inputs)), task.activation)
    if encoding is None:
        return y.astype(dtype)
    return epilogue.requantize(y, encoding.scale, encoding.zero_or_none, dtype, encoding.code_range)
