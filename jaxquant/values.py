"""Activation encodings and quantized activations."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, meshes, pytrees, rearranging
from jaxquant.arguments import Array, Shape


def _code_dtype(op: str, dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in arguments.CODE_DTYPES:
        raise TypeError(
            f"jaxquant.{op}: dtype must be int8 or uint8, got {np.dtype(dtype)}. "
            "For fewer bits, narrow the code range with QParams(..., clip=(lo, hi))."
        )
    return np.dtype(dtype)


def _clip_range(clip: Any, dtype: np.dtype) -> tuple[int, int]:
    info = np.iinfo(dtype)
    if np.shape(clip) == (2,):
        lo, hi = (arguments.as_int("QParams", "clip", bound) for bound in clip)
        if info.min <= lo <= hi <= info.max:
            return lo, hi
    raise ValueError(
        f"jaxquant.QParams: clip must be (lo, hi) with {info.min} <= lo <= hi <= {info.max} "
        f"for {dtype}, got {clip!r}."
    )


def _brief(leaf: Any) -> str:
    """A single number if it is known, and otherwise the type and shape."""
    if not hasattr(leaf, "shape"):  # JAX also fills trees with specs and placeholders
        return repr(leaf)
    is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.shape == ()
    if is_number and (value := arguments.concrete(leaf)) is not None:
        return f"{value.item():.4g}"
    return arguments.describe(leaf)


class QParams:
    """An activation encoding: a value is `scale * (code - zero_point)`.

    `scale` and `zero_point` broadcast against the array and are pytree leaves. `zero_point=None`
    means 0 and is no leaf, so kernels skip the correction even if the encoding is a jit argument.
    `clip=(lo, hi)` narrows the code range.
    """

    __slots__ = ("_zero", "clip", "dtype", "scale")
    scale: Array
    _zero: Array | None
    dtype: np.dtype
    clip: tuple[int, int] | None

    def __init__(
        self, scale: Any, zero_point: Any = 0, dtype: Any = jnp.int8, clip: Any = None
    ) -> None:
        self.dtype = _code_dtype("QParams", dtype)
        self.clip = None if clip is None else _clip_range(clip, self.dtype)
        self.scale = arguments.as_float32("QParams", "scale", scale, positive=True)
        self._zero = None
        if zero_point is not None:
            zero = arguments.as_codes("QParams", "zero_point", zero_point, self.dtype, np.int32)
            self._zero = np.zeros(zero.shape, np.int32) if arguments.known_to_be(zero, 0) else zero

    @classmethod
    def unchecked(
        cls, scale: Any, zero_point: Any, dtype: Any, clip: tuple[int, int] | None = None
    ) -> "QParams":
        """Wraps a float32 scale and an int32 zero point (or None) without reading them."""
        self = object.__new__(cls)
        self.scale, self._zero, self.dtype, self.clip = scale, zero_point, np.dtype(dtype), clip
        return self

    @property
    def zero_point(self) -> Array:
        return np.zeros((), np.int32) if self._zero is None else self._zero

    @property
    def zero_or_none(self) -> Array | None:
        """The zero point, or None if it is known to be 0 without asking a device."""
        on_host = isinstance(self._zero, np.ndarray | np.generic)
        return None if on_host and not np.count_nonzero(self.zero_point) else self._zero

    @property
    def code_range(self) -> tuple[int, int]:
        return self.clip or ((-128, 127) if self.dtype == np.int8 else (0, 255))

    def map(self, fn: Callable[[Array], Array]) -> "QParams":
        """Applies a change of shape to the scale and the zero point."""
        zero = None if self._zero is None else fn(self._zero)
        return QParams.unchecked(fn(self.scale), zero, self.dtype, self.clip)

    def simplified(self) -> "QParams":
        """Drops a zero point known to be 0, so that the fact survives a jit boundary."""
        return QParams.unchecked(self.scale, self.zero_or_none, self.dtype, self.clip)

    def aligned(self, op: str, shape: Shape) -> "QParams":
        """This encoding with the rank of an array of `shape`, which it must broadcast against."""
        for name, leaf in (("scale", self.scale), ("zero_point", self._zero)):
            if leaf is not None and not arguments.broadcasts_to(leaf.shape, shape):
                raise ValueError(
                    f"jaxquant.{op}: a {name} of shape {leaf.shape} does not broadcast against "
                    f"an array of shape {shape}. A vector runs along the last axis."
                )
        return self.map(lambda leaf: arguments.with_rank(leaf, len(shape)))

    def __repr__(self) -> str:
        return f"QParams({self._summary()}, dtype={self.dtype})"

    def _summary(self) -> str:
        zero = "" if self._zero is None else f", zero_point={_brief(self._zero)}"
        return f"scale={_brief(self.scale)}{zero}{f', clip={self.clip}' if self.clip else ''}"


@dataclass(frozen=True)
class Dynamic:
    """An encoding taken from the data at run time, per tensor or per vector of the last axis."""

    per: Literal["tensor", "row"] = "tensor"
    symmetric: bool = True
    dtype: Any = jnp.int8

    def __post_init__(self) -> None:
        if self.per not in ("tensor", "row"):
            raise ValueError(f'jaxquant.Dynamic: per must be "tensor" or "row", got {self.per!r}.')
        object.__setattr__(self, "symmetric", bool(self.symmetric))
        object.__setattr__(self, "dtype", _code_dtype("Dynamic", self.dtype))


class QArray:
    """A quantized activation: int8 or uint8 codes and their encoding.

    As pytree leaves, the scale and zero point have the rank of the codes. Otherwise a scalar scale
    stacked by `vmap` or `scan` would come back as a vector, and be read as one scale per channel.
    """

    __slots__ = ("_given", "_leaves", "codes")
    codes: Array
    _leaves: QParams
    _given: QParams | None

    def __init__(self, codes: Any, params: QParams) -> None:
        if not isinstance(params, QParams):
            raise TypeError(
                f"jaxquant.QArray: params must be a QParams, got {type(params).__name__}."
            )
        if not (isinstance(codes, jax.Array) and codes.dtype == params.dtype):
            codes = _as_codes(codes, params.dtype)
        self.codes, self._given = codes, params
        self._leaves = params.aligned("QArray", codes.shape)

    @classmethod
    def unchecked(cls, codes: Any, params: QParams) -> "QArray":
        """Wraps codes and an encoding that already has their rank."""
        self = object.__new__(cls)
        self.codes, self._leaves, self._given = codes, params, None
        return self

    @property
    def params(self) -> QParams:
        """The encoding. A per-tensor scale is a scalar and a per-channel one a vector."""
        return self._given or self._leaves.map(_squeeze)

    @property
    def aligned_params(self) -> QParams:
        """The encoding, with a scale and zero point of the codes' rank."""
        return self._leaves.aligned("QArray", self.shape)

    @property
    def shape(self) -> Shape:
        return tuple(self.codes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._leaves.dtype

    @property
    def T(self) -> "QArray":
        return self.transpose()

    def simplified(self) -> "QArray":
        """See `QParams.simplified`."""
        return QArray.unchecked(self.codes, self._leaves.simplified())

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        if not arguments.is_float(dtype):
            raise TypeError(f"jaxquant.dequantize: dtype must be float, got {np.dtype(dtype)}.")
        params = self.aligned_params
        return decode(self.codes, params.scale, params.zero_or_none).astype(dtype)

    def mappable(self, axis: int = 0) -> "QArray":
        """Repeats the encoding along `axis`, so that vmap, scan or shard_map can split there."""
        sharding = jax.typeof(self.codes).sharding

        def repeat(leaf: Array) -> Array:
            shape, spec = list(leaf.shape), list(meshes.spec_of(leaf))
            shape[axis], spec[axis] = self.shape[axis], sharding.spec[axis]
            if spec[axis] is None:
                return rearranging.broadcast(leaf, tuple(shape))
            return jnp.broadcast_to(leaf, shape, out_sharding=sharding.update(spec=jax.P(*spec)))

        return self._rearranged(self.codes, repeat)

    def reshape(self, *shape: Any) -> "QArray":
        codes = self.codes.reshape(*shape)
        return self._rearranged(
            codes, lambda leaf: rearranging.reshape(leaf, self.shape, codes.shape)
        )

    def transpose(self, *axes: Any) -> "QArray":
        return self._rearranged(self.codes.transpose(*axes), lambda leaf: leaf.transpose(*axes))

    def __getitem__(self, index: Any) -> "QArray":
        entries = rearranging.index_entries(index)
        codes = self.codes[entries]
        return self._rearranged(codes, lambda leaf: rearranging.index(leaf, entries))

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator["QArray"]:
        return (self[i] for i in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("jaxquant.QArray: not a plain array; use .dequantize() or .codes.")

    def __repr__(self) -> str:
        codes = arguments.describe(self) if hasattr(self.codes, "shape") else self.codes
        return f"QArray({codes}, {self.params._summary()})"

    def _rearranged(self, codes: jax.Array, fn: Callable[[Array], Array]) -> "QArray":
        return QArray.unchecked(codes, self.aligned_params.map(fn))


def decode(codes: Array, scale: Array, zero: Array | None) -> jax.Array:
    """The float32 values of codes. The scale and zero point have their rank."""
    centred = jnp.asarray(codes).astype(jnp.int32)
    if zero is not None:
        centred = centred - jnp.asarray(zero, jnp.int32)
    return centred.astype(jnp.float32) * jnp.asarray(scale, jnp.float32)


def _as_codes(codes: Any, dtype: np.dtype) -> jax.Array:
    array = arguments.as_array("QArray", "codes", codes)
    unreadable = arguments.concrete(array) is None and array.dtype not in (jnp.int4, jnp.uint4)
    if array.dtype != dtype and (unreadable or array.dtype in arguments.CODE_DTYPES):
        raise TypeError(
            f"jaxquant.QArray: the codes are {array.dtype}, but params.dtype is {dtype}. "
            "Give QParams the codes' dtype, or use jq.quantize for real values."
        )
    return jnp.asarray(arguments.as_codes("QArray", "codes", array, dtype, dtype))


def _squeeze(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array | np.ndarray) or any(n != 1 for n in leaf.shape[:-1]):
        return leaf
    return arguments.with_rank(leaf, 0 if leaf.size == 1 else 1)


pytrees.register(
    QParams,
    ("scale", "zero_point"),
    lambda params: ((params.scale, params._zero), (params.dtype.char, params.clip)),
    lambda static, leaves: QParams.unchecked(*leaves, *static),
)
pytrees.register(
    Dynamic,
    (),
    lambda dynamic: ((), (dynamic.per, dynamic.symmetric, dynamic.dtype.char)),
    lambda static, _: Dynamic(*static),
)
pytrees.register(
    QArray,
    ("codes", "params"),
    lambda array: ((array.codes, array._leaves), ()),
    lambda _, children: QArray.unchecked(*children),
)
