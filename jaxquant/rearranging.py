"""Carries a scale or a zero point through a reshape or an indexing of its codes."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.arguments import Array, Shape


def broadcast(leaf: Array, shape: Shape) -> Array:
    """Keeps host values on the host, where a zero point of 0 stays recognizable."""
    on_host = isinstance(leaf, np.ndarray) and all(isinstance(n, int) for n in shape)
    return (np if on_host else jnp).broadcast_to(leaf, shape)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts the two shapes of a reshape into the shortest runs of axes of equal size."""
    while old or new:
        i, j = next(
            (i, j)
            for i in range(len(old) + 1)
            for j in range(len(new) + 1)
            if i + j
            and math.prod(old[:i]) == math.prod(new[:j])
            and math.prod(old[i:]) == math.prod(new[j:])
        )
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def reshape(leaf: Array, old: Shape, new: Shape) -> Array:
    """Follows a reshape of the codes, growing only along the runs in which `leaf` varies."""
    before: Shape = ()
    after: Shape = ()
    for old_run, new_run in _matching_runs(old, new):
        varies = any(n != 1 for n in leaf.shape[len(before) : len(before) + len(old_run)])
        before += old_run if varies else (1,) * len(old_run)
        after += new_run if varies else (1,) * len(new_run)
    return broadcast(leaf, before).reshape(after)


def index_entries(key: Any) -> tuple[Any, ...]:
    """Spells an index out so that each entry but None and `...` consumes one axis."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        entry = np.asarray(entry) if isinstance(entry, list) else entry
        is_mask = getattr(entry, "dtype", None) == np.bool_
        entries += jnp.nonzero(entry) if is_mask else [entry]
    return tuple(entries)


def index(leaf: Array, entries: tuple[Any, ...]) -> Array:
    """Follows an indexing of the codes, leaving size 1 where `leaf` does not vary."""
    skipped = leaf.ndim - sum(entry is not None and entry is not ... for entry in entries)
    axis, own = 0, []
    for entry in entries:
        if entry is None or entry is ...:
            axis += skipped if entry is ... else 0
        else:
            if leaf.shape[axis] == 1:
                first = np.zeros((1,) * np.ndim(entry), np.int32)
                entry = slice(None) if isinstance(entry, slice) else first
            elif not isinstance(entry, slice):
                leaf = jnp.asarray(leaf)  # the entry may be traced, or out of bounds
            axis += 1
        own.append(entry)
    return leaf[tuple(own)]
