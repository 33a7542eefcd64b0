"""A view of a tree for checkpoint libraries, in which no kernel's layout appears."""

from typing import Any

import jax
import numpy as np

from jaxquant import logical_weights
from jaxquant.files import decoding, encoding
from jaxquant.model.qmodel import QModel
from jaxquant.weights import QWeight


def _has_view(node: Any) -> bool:
    return isinstance(node, QWeight | QModel)


def _view(node: Any) -> Any:
    if isinstance(node, QModel):
        manifest, tensors, _ = encoding.encode("to_logical", node)
        # Checkpoint libraries make file names of keys, which paths are not fit for.
        numbered = {str(number): tensors[name] for number, name in enumerate(sorted(tensors))}
        return {"manifest": np.frombuffer(manifest.encode(), np.uint8), "tensors": numbered}
    return logical_weights.to_arrays(node) if isinstance(node, QWeight) else node


def _is_model_view(view: Any) -> bool:
    return isinstance(view, dict) and view.keys() == {"manifest", "tensors"}


def _restore_model(view: Any, like: Any) -> Any:
    source = "jaxquant.from_logical: the view"
    with decoding.refusing_damage(source):
        manifest = decoding.parse(source, np.asarray(view["manifest"]).tobytes().decode())
        names = enumerate(manifest["tensors"])
        tensors = {name: view["tensors"][str(number)] for number, name in names}
    return decoding.decode(source, manifest, tensors, like)


def _restore(path: Any, like: Any, view: Any) -> Any:
    if isinstance(like, QModel):
        return _restore_model(view, like)
    if not isinstance(like, QWeight):
        return view
    expected = logical_weights.describe(jax.eval_shape(logical_weights.to_arrays, like))
    found = logical_weights.describe(view) if isinstance(view, dict) else type(view).__name__
    if found != expected:
        raise ValueError(
            f"jaxquant.from_logical: {like} at {jax.tree_util.keystr(path) or 'the root'} needs "
            f"{expected}, got {found}."
        )
    return logical_weights.from_arrays(view, like.format)


def to_logical(tree: Any) -> Any:
    """Replaces each `QWeight` and each quantized model by a dict of plain arrays.

    Codes are in the caller's layout. 4-bit codes are flattened, two to a byte, low nibble first.
    """
    return jax.tree.map(_view, tree, is_leaf=_has_view)


def from_logical(view: Any, like: Any = None) -> Any:
    """Undoes `to_logical`. `like` is a tree of the original structure, real or abstract.

    The view of a quantized model describes itself, and takes `like` as `load` does.
    """
    if _is_model_view(view) and not _is_model_view(like):
        return _restore_model(view, like)
    if like is None:
        raise TypeError("jaxquant.from_logical: only the view of a quantized model needs no like.")
    return jax.tree.map_with_path(_restore, like, view, is_leaf=_has_view)
