"""What follows a sum, in jnp: bias, residual, activation, then a cast or a requantization."""

import functools
import math
import numbers
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.arguments import Array
from jaxquant.problem import Activation

IDENTITY = Activation()
_NAMED = {
    "relu": Activation(lo=0.0),
    "relu6": Activation(lo=0.0, hi=6.0),
    "leaky_relu": Activation("leaky_relu", slope=0.01),
    "gelu": Activation("gelu"),
    "silu": Activation("silu"),
    "hard_swish": Activation("hard_swish"),
}


def _static_number(value: Any) -> float:
    """`value` as a float, or NaN if it is not one number known at trace time."""
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return float(value) if is_scalar and not isinstance(value, jax.core.Tracer) else math.nan


def parse_activation(op: str, activation: Any) -> Activation:
    if activation is None:
        return IDENTITY
    if isinstance(activation, str) and activation in _NAMED:
        return _NAMED[activation]
    if isinstance(activation, tuple | list | np.ndarray) and len(activation) == 2:
        first, second = activation
        if isinstance(first, str):
            if first == "leaky_relu" and math.isfinite(slope := _static_number(second)):
                return Activation("leaky_relu", slope=slope)
        else:
            lo = -math.inf if first is None else _static_number(first)
            hi = math.inf if second is None else _static_number(second)
            if lo <= hi:
                return Activation(lo=lo, hi=hi)
    raise ValueError(
        f"jaxquant.{op}: activation must be None, one of {', '.join(map(repr, _NAMED))}, "
        f"('leaky_relu', slope) or a static (lo, hi) clamp with lo <= hi; got {activation!r}."
    )


def activate(y: jax.Array, activation: Activation) -> jax.Array:
    if activation.kind == "leaky_relu":
        return jax.nn.leaky_relu(y, activation.slope)
    if activation.kind != "clamp":
        return getattr(jax.nn, activation.kind)(y)
    # Selects keep NaN, and give the bounds a derivative of 0 as jax.nn.relu does.
    if activation.lo > -math.inf:
        y = jnp.where(y <= activation.lo, activation.lo, y)
    if activation.hi < math.inf:
        y = jnp.where(y >= activation.hi, activation.hi, y)
    return y


def _divide_in_float64(x: jax.Array, divisor: jax.Array) -> jax.Array:
    # No quotient of two float32s is close enough to a rounding boundary for this to misround.
    with jax.enable_x64():
        return (x.astype(jnp.float64) * (1 / divisor.astype(jnp.float64))).astype(jnp.float32)


def _divide_elementwise(x: jax.Array, divisor: jax.Array) -> jax.Array:
    # XLA multiplies by the reciprocal of a constant or broadcast divisor; this one is neither.
    return x / jnp.where(jnp.isnan(x), x, divisor)


def divide(x: Array, divisor: Array) -> jax.Array:
    """The correctly rounded float32 quotient, which XLA's own division is not on a GPU."""
    operands = jnp.asarray(x, jnp.float32), jnp.asarray(divisor, jnp.float32)
    return jax.lax.platform_dependent(
        *operands, cuda=_divide_in_float64, default=_divide_elementwise
    )


def refuse_gradient(op: str) -> NoReturn:
    raise TypeError(
        f"jaxquant.{op}: integer codes have no gradient. Use a float output and jq.fake_quant for "
        "a straight-through gradient, or jax.lax.stop_gradient on the inputs."
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def requantize(
    y: Array, scale: Array, zero: Array | None, dtype: np.dtype, code_range: tuple[int, int]
) -> jax.Array:
    """Divides, rounds half to even, adds the zero point and saturates. NaN becomes the zero point.

    The scale and zero point are scalars or have the rank of `y`.
    """
    steps = jnp.round(divide(y, scale))
    steps = jnp.where(jnp.isnan(steps), 0.0, steps)
    if zero is not None:
        steps = steps + jnp.asarray(zero).astype(jnp.float32)
    return jnp.clip(steps, *map(float, code_range)).astype(dtype)


requantize.defjvp(lambda *_: refuse_gradient("quantize"))
