"""Quantization of activations, in jnp."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, epilogue
from jaxquant.values import Dynamic, QArray, QParams


def reduced_axes(dynamic: Dynamic, rank: int) -> tuple[int, ...]:
    """The axes that one scale of a dynamic encoding covers."""
    return tuple(range(rank))[-1 if dynamic.per == "row" else 0 :]


def _dynamic_params(x: jax.Array, dynamic: Dynamic, axes: tuple[int, ...]) -> QParams:
    first = int(np.iinfo(dynamic.dtype).min)
    # Not every back end's reductions keep NaN, across devices least of all.
    has_nan = jnp.isnan(x).any(axes, keepdims=True)
    if dynamic.symmetric:
        span = jnp.abs(x).max(axes, keepdims=True, initial=0)
        scale = epilogue.divide(span, 127)
    else:
        lo, hi = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
        span = hi - lo
        halved = epilogue.divide(hi / 2 - lo / 2, 127.5)
        scale = jnp.where(jnp.isinf(span), halved, epilogue.divide(span, 255))
    # XLA reads a subnormal scale as zero.
    scale = jnp.where(span == 0, 1, jnp.maximum(scale, np.finfo(np.float32).tiny))
    scale = jnp.where(has_nan, np.nan, scale)
    if dynamic.symmetric:
        zero = jnp.full(scale.shape, 128, jnp.int32) if first == 0 else None
    else:
        steps = jnp.where(jnp.isfinite(scale), jnp.round(epilogue.divide(-lo, scale)), 128)
        zero = steps.astype(jnp.int32) + first
    return QParams.unchecked(scale, zero, dynamic.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def quantize_dynamic(x: jax.Array, dynamic: Dynamic, axes: tuple[int, ...]) -> QArray:
    """Quantizes floats with one scale for each slice along `axes`."""
    x = x.astype(jnp.float32)
    params = _dynamic_params(x, dynamic, axes)
    # An infinity saturates even under an infinite scale, so that it dequantizes to itself.
    divisor = jnp.where(jnp.isinf(x) & jnp.isinf(params.scale), 1, params.scale)
    codes = epilogue.requantize(x, divisor, params.zero_or_none, params.dtype, params.code_range)
    return QArray.unchecked(codes, params)


quantize_dynamic.defjvp(lambda *_: epilogue.refuse_gradient("quantize"))


def _check_encoding(op: str, params: Any) -> None:
    if not isinstance(params, QParams | Dynamic):
        raise TypeError(
            f"jaxquant.{op}: params must be a jq.QParams or a jq.Dynamic, got {params!r}."
        )


def _as_float(op: str, x: Any) -> jax.Array:
    advice = " Wrap codes in a jq.QArray, or cast whole numbers to a float type."
    return jnp.asarray(arguments.as_float(op, "x", x, advice))


def quantize(x: Any, params: QParams | Dynamic) -> QArray:
    """Quantizes a float array, or gives a `QArray` another encoding."""
    _check_encoding("quantize", params)
    values = x.dequantize() if isinstance(x, QArray) else _as_float("quantize", x)
    if isinstance(params, Dynamic):
        return quantize_dynamic(values, params, reduced_axes(params, values.ndim))
    aligned = params.aligned("quantize", values.shape)
    codes = epilogue.requantize(
        values, aligned.scale, aligned.zero_or_none, params.dtype, params.code_range
    )
    return QArray(codes, params)


@jax.custom_jvp
def _round_trip(x: jax.Array, params: QParams | Dynamic) -> jax.Array:
    return quantize(x, params).dequantize()


@_round_trip.defjvp
def _straight_through(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, params), (dx, dparams) = primals, tangents
    y = _round_trip(x, params)
    if isinstance(params, Dynamic):
        return y, dx
    steps = epilogue.divide(x, params.scale)
    code = jnp.round(steps) + params.zero_point.astype(jnp.float32)
    lo, hi = params.code_range
    inside = (code >= lo) & (code <= hi)
    by_scale = y / params.scale - jnp.where(inside, steps, 0)
    return y, jnp.where(inside, dx, 0) + by_scale * dparams.scale


def fake_quant(x: Any, params: QParams | Dynamic) -> jax.Array:
    """Quantizes and dequantizes a float array, keeping its dtype.

    Gradients treat rounding as the identity. They reach `x` wherever it does not saturate, and the
    scale of a `QParams`, which can thus be learned. A dynamic scale counts as a constant.
    """
    _check_encoding("fake_quant", params)
    x = _as_float("fake_quant", x)
    if isinstance(params, QParams):
        params = params.aligned("fake_quant", x.shape)
    return _round_trip(x.astype(jnp.float32), params).astype(x.dtype)
