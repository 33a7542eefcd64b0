"""Lets jnp code that reshapes freely run on arrays whose types carry an Explicit sharding."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def spec_of(array: Any) -> PartitionSpec:
    """The Explicit mesh axes of each axis of `array`."""
    return jax.typeof(array).sharding.spec


def axes_dividing(array: Any, axis: int, pieces: int) -> Any:
    """The Explicit mesh axes of one axis of `array`, if they cut it into a divisor of `pieces`."""
    sharding = jax.typeof(array).sharding
    entry = sharding.spec[axis]
    names = entry if isinstance(entry, tuple) else (entry,)
    parts = math.prod(sharding.mesh.shape[name] for name in names if name is not None)
    return None if pieces % parts else entry


def call_with_free_sharding(fn: Callable[..., Any], *args: Any, out_specs: Any) -> Any:
    """Calls `fn`, leaving the shardings inside it to XLA."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out_specs)(*args)
