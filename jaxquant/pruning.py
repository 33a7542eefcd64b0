"""The 2:4 pattern, on weights or codes `[..., in, out]`."""

import jax
import jax.numpy as jnp

from jaxquant.arguments import Array


def _quads(w: Array) -> Array:
    return w.reshape(*w.shape[:-2], w.shape[-2] // 4, 4, w.shape[-1])


def two_largest(score: Array) -> jax.Array:
    """Marks the two largest of every four input channels; the earlier wins a tie.

    Nothing beats a NaN, so it stays to be reported.
    """
    four = jnp.unstack(_quads(score), axis=-2)
    beaten = [
        sum((b >= a if j < i else b > a).astype(jnp.int8) for j, b in enumerate(four) if j != i)
        for i, a in enumerate(four)
    ]
    return (jnp.stack(beaten, axis=-2) < 2).reshape(score.shape)


def crowded_quads(is_nonzero: Array) -> Array:
    """`[..., in / 4, out]`: where the pattern is broken."""
    return _quads(is_nonzero).sum(axis=-2, dtype=jnp.int8) > 2
