"""A view of a tree for checkpoint libraries, in which no kernel's layout appears."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.weights import QWeight, assemble, over_stack


def _is_weight(node: Any) -> bool:
    return isinstance(node, QWeight)


@jax.jit
def _view(w: QWeight) -> dict[str, jax.Array]:
    codes = w.codes
    if w.bits == 4:
        nibbles = codes.reshape(*w.stack_shape, math.prod(w.format.shape)).astype(jnp.uint8) & 15
        nibbles = jnp.pad(nibbles, [(0, 0)] * len(w.stack_shape) + [(0, nibbles.shape[-1] % 2)])
        codes = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
    zero = None if w.signed_zero is None else w.zero_point
    view = {"codes": codes, "scale": w.scale, "zero_point": zero, "offset": w.offset}
    return {name: array for name, array in view.items() if array is not None}


def _describe(view: Any) -> Any:
    return jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", view)


def _restore(path: Any, like: Any, view: Any) -> Any:
    if not _is_weight(like):
        return view
    expected = _describe(jax.eval_shape(_view, like))
    if _describe(view) != expected:
        raise ValueError(
            f"jaxquant.from_logical: {like} at {jax.tree_util.keystr(path) or 'the root'} needs "
            f"{expected}, got {_describe(view)}."
        )
    form, codes = like.format, jnp.asarray(view["codes"])
    if form.bits == 4:
        codes = codes if form.unsigned else jax.lax.bitcast_convert_type(codes, jnp.int8)
        pairs = jnp.stack([(codes << 4) >> 4, codes >> 4], axis=-1)
        codes = pairs.reshape(*like.stack_shape, 2 * codes.shape[-1])
        codes = codes[..., : math.prod(form.shape)].reshape(like.shape)
    build = over_stack(functools.partial(assemble, form=form), len(like.stack_shape))
    return build(codes, view["scale"], view.get("zero_point"), view.get("offset"))


def to_logical(tree: Any) -> Any:
    """Replaces each `QWeight` by a dict of plain arrays in the caller's layout.

    4-bit codes are flattened, two to a byte, low nibble first.
    """
    return jax.tree.map(lambda n: _view(n) if _is_weight(n) else n, tree, is_leaf=_is_weight)


def from_logical(view: Any, like: Any) -> Any:
    """Undoes `to_logical`. `like` is a tree of the original structure, real or abstract."""
    return jax.tree.map_with_path(_restore, like, view, is_leaf=_is_weight)
