"""Random device arrays, made without compiling anything and shared between cases."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import Shape

# Larger arrays repeat the draw. Its length is prime, so rows and tiles still differ.
_DRAW = 1_000_003


@functools.cache
def _draw(kind: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if kind in ("int4", "int8"):
        top = jnp.iinfo(kind).max
        return rng.integers(-top, top, _DRAW, np.int8, endpoint=True)
    return rng.standard_normal(_DRAW, np.float32)


@functools.cache
def random(shape: Shape, kind: str, seed: int = 0, *, stored_as: str | None = None) -> jax.Array:
    """Uniform symmetric codes for "int4" and "int8"; standard normal values for a float dtype."""
    values = _draw(kind, seed)[: math.prod(shape)].astype(jnp.dtype(stored_as or kind))
    return jax.device_put(np.resize(values, shape))


def scales(shape: Shape, typical: float, dtype: str = "float32") -> jax.Array:
    """Positive scales within a quarter of `typical`."""
    values = typical * np.random.default_rng(0).uniform(0.75, 1.25, shape)
    return jax.device_put(np.asarray(values, jnp.dtype(dtype)))


def unit_scale(bits: int, depth: int = 1) -> float:
    """The scale at which a sum of `depth` uniform codes has unit variance."""
    return math.sqrt(3 / depth) / (2 ** (bits - 1) - 1)
