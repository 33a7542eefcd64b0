"""Takes a tree apart into arrays, named by their paths, and all that is static."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant.values import QArray, QParams
from jaxquant.weights import QWeight


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_quantized(node: Any) -> bool:
    return isinstance(node, QWeight | QParams | QArray)


class Names:
    """Hands out names, numbering those that were already taken."""

    def __init__(self, separator: str = "#") -> None:
        self._separator, self._counts = separator, Counter[str]()

    def unique(self, name: str) -> str:
        self._counts[name] += 1
        count = self._counts[name]
        return name if count == 1 else self.unique(f"{name}{self._separator}{count}")


def named_leaves(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[dict[str, Any], Any]:
    """The leaves by paths such as "blocks/0/kernel", and the tree's structure."""
    leaves, treedef = jax.tree.flatten_with_path(tree, is_leaf)
    names = Names()
    paths = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
    unique = [names.unique(path or "root") for path in paths]
    return dict(zip(unique, (leaf for _, leaf in leaves), strict=True)), treedef


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


class Skeleton(NamedTuple):
    """A tree without its arrays. Other leaves, such as Equinox's functions, are part of it."""

    treedef: Any
    paths: tuple[str, ...]
    others: tuple[tuple[str, Any], ...]

    def fill(self, arrays: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Any:
        leaves = dict(self.others) | dict(arrays)
        return self.treedef.unflatten(leaves[path] for path in self.paths)


def split(tree: Any) -> tuple[Skeleton, dict[str, Any]]:
    leaves, treedef = named_leaves(tree)
    others = tuple((path, leaf) for path, leaf in leaves.items() if not is_array(leaf))
    arrays = {path: leaf for path, leaf in leaves.items() if is_array(leaf)}
    return Skeleton(treedef, tuple(leaves), others), arrays
