"""Registers the package's values as pytrees that `jax.export` can serialize."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def register(
    cls: type,
    keys: Sequence[str],
    flatten: Callable[[Any], tuple[tuple[Any, ...], tuple[Any, ...]]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """`unflatten` must check nothing: JAX also fills trees with axes, specs and placeholders.

    A node may leave out its last children.
    """
    entries = [jax.tree_util.GetAttrKey(key) for key in keys]

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static = flatten(node)
        return list(zip(entries[: len(children)], children, strict=True)), static

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxquant.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda data: _tuples(json.loads(data)),
    )
