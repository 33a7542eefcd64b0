"""Turns what callers bring (lists, NumPy values, float64) into what the ops work on."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# An array that may still be on the host, where its values can be read at trace time.
Array = Any
Shape = tuple[int, ...]

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
CODE_DTYPES = (np.dtype(np.int8), np.dtype(np.uint8))


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def describe(array: Array) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def as_array(op: str, name: str, value: Any) -> Array:
    """`value` as an array of real numbers. Host data stays on the host, in its own dtype."""
    if isinstance(value, jax.Array):
        array: Array = value
    elif isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        array = jnp.asarray(value)
    else:
        array = np.asarray(value)
    if not (is_float(array.dtype) or is_integer(array.dtype)):
        found = array.dtype if hasattr(value, "dtype") else type(value).__name__
        raise TypeError(f"jaxquant.{op}: {name} must be an array of real numbers, got {found}.")
    return array


def as_float(op: str, name: str, value: Any, advice: str = "") -> Array:
    """`value` in float32, bfloat16 or float16. Other float types and lists become float32."""
    if isinstance(value, jax.Array) and value.dtype in FLOAT_DTYPES:
        return value
    array = as_array(op, name, value)
    if hasattr(value, "dtype") and not is_float(array.dtype):
        raise TypeError(f"jaxquant.{op}: {name} must be float, got {array.dtype}.{advice}")
    return array if array.dtype in FLOAT_DTYPES else array.astype(np.float32)


def as_int(op: str, name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"jaxquant.{op}: {name} must be a static integer, got {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"jaxquant.{op}: {name} must be at least {minimum}, got {number}.")
    return number


def concrete(array: Array) -> np.ndarray | None:
    """The values of `array`, or None if it is traced or lives partly in another process."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


def known_to_be(array: Array, value: int) -> bool:
    values = concrete(array)
    return values is not None and bool((values == value).all())


def as_float32(op: str, name: str, value: Any, *, positive: bool = False) -> Array:
    """A scale or an offset in float32, checked if its values are known."""
    given = as_array(op, name, value)
    if (known := concrete(given)) is not None:
        with np.errstate(over="ignore"):
            values = known.astype(np.float32)
        # XLA reads a subnormal number as zero.
        valid = np.isfinite(values) & (values >= np.finfo(np.float32).tiny if positive else True)
        if not valid.all():
            rule = "positive and finite (a normal float32)" if positive else "finite"
            found = known[~valid].flat[0]
            raise ValueError(f"jaxquant.{op}: {name} must be {rule}, got {found}.")
    return given if given.dtype == np.float32 else given.astype(np.float32)


def whole_range(op: str, name: str, array: Array) -> tuple[int, int] | None:
    """The least and greatest of some whole numbers, or None if there are none to be seen."""
    values = concrete(array)
    if values is None and not is_integer(array.dtype):
        raise TypeError(f"jaxquant.{op}: a traced {name} must be an integer, got {array.dtype}.")
    if values is None or values.size == 0:
        return None
    if is_float(values.dtype):
        whole = np.isfinite(values) & (values == np.rint(values))
        if not whole.all():
            found = values[~whole].flat[0]
            raise ValueError(f"jaxquant.{op}: {name} must be whole numbers, got {found}.")
    return int(values.min()), int(values.max())


def as_codes(op: str, name: str, value: Any, code_dtype: np.dtype, dtype: Any) -> Array:
    """Whole numbers within the range of `code_dtype`, as an array of `dtype`."""
    array = as_array(op, name, value)
    info = np.iinfo(code_dtype)
    found = whole_range(op, name, array)
    if found is not None and not info.min <= found[0] <= found[1] <= info.max:
        raise ValueError(
            f"jaxquant.{op}: {name} must lie in [{info.min}, {info.max}] for {code_dtype}, "
            f"got {found[0] if found[0] < info.min else found[1]}."
        )
    return array if array.dtype == dtype else array.astype(dtype)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target`, surplus leading axes of size 1 aside."""
    padded = (1,) * (len(shape) - len(target)) + target
    return all(n in (1, m) for n, m in zip(shape[::-1], padded[::-1], strict=False))


def with_rank(array: Array, rank: int) -> Array:
    """Adds or drops leading axes of size 1."""
    if array.ndim == rank:
        return array
    return array.reshape(((1,) * rank + array.shape)[array.ndim :])
