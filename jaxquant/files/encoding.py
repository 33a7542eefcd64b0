"""Turns a tree into named tensors and a JSON manifest."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from jaxquant import logical_weights
from jaxquant.model.parameters import Names, is_array, named_leaves
from jaxquant.model.qmodel import QModel
from jaxquant.values import Dynamic, QArray, QParams
from jaxquant.weights import QWeight
from jaxquant.winograd import WinogradWeight

VERSION = 2

# They are left out where they are unset, and a tree with none of them is written as version 1.
_SINCE_VERSION_2 = ("sparsity", "winograd")


def is_entry(node: Any) -> bool:
    return isinstance(node, QModel | QWeight | WinogradWeight | QArray | QParams | Dynamic)


def _is_json_scalar(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def _structure(treedef: Any) -> Any:
    """Nested dicts, lists and tuples as JSON; "custom" stands for any other container."""
    if (data := treedef.node_data()) is None:
        return "leaf"
    kind, keys = data
    children = [_structure(child) for child in treedef.children()]
    if kind is type(None):
        return None
    if kind is dict and all(type(key) in (str, int) for key in keys):
        return {"dict": [list(item) for item in zip(keys, children, strict=True)]}
    return {kind.__name__: children} if kind in (list, tuple) else "custom"


class _Encoder:
    def __init__(self, op: str) -> None:
        self.tensors: dict[str, Any] = {}
        self.version = 1
        self._op, self._names = op, Names()
        self._names.unique("__metadata__")  # safetensors' own

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if any(fields.get(key) for key in _SINCE_VERSION_2):
            self.version = 2
        return {key: value for key, value in fields.items() if value or key not in _SINCE_VERSION_2}

    def _tensors(self, prefix: str, arrays: dict[str, Any]) -> dict[str, str]:
        present = {key: array for key, array in arrays.items() if array is not None}
        return {key: self._tensor(f"{prefix}/{key}", array) for key, array in present.items()}

    def _tensor(self, name: str, array: Any) -> str:
        if isinstance(array, jax.ShapeDtypeStruct):
            raise TypeError(f"jaxquant.{self._op}: {name} is abstract, so it has no values.")
        name = self._names.unique(name)
        self.tensors[name] = array
        return name

    def tree(self, tree: Any) -> dict[str, Any]:
        leaves, treedef = named_leaves(tree, is_entry)
        entries = [[path, self._entry(path, leaf)] for path, leaf in leaves.items()]
        return {"structure": _structure(treedef), "leaves": entries}

    def _entry(self, path: str, leaf: Any) -> dict[str, Any]:
        if isinstance(leaf, QModel):
            return self._model("" if path == "root" else f"{path}/", leaf)
        if isinstance(leaf, QWeight):
            tensors = self._tensors(path, logical_weights.to_arrays(leaf))
            return {"type": "weights", **self._fields(leaf.format._asdict()), "tensors": tensors}
        if isinstance(leaf, WinogradWeight):
            self.version = 2
            tiles, tables = self._entry(path, leaf.tiles), self._tensors(path, leaf.tables)
            return {"type": "winograd", "tiles": tiles, "tensors": tables}
        if isinstance(leaf, QArray):
            params = self._entry(path, leaf.aligned_params)
            return {"type": "codes", "params": params, "tensor": self._tensor(path, leaf.codes)}
        if isinstance(leaf, QParams):
            tensors = self._tensors(path, {"scale": leaf.scale, "zero_point": leaf._zero})
            return {
                "type": "params",
                "dtype": leaf.dtype.name,
                "clip": leaf.clip,
                "tensors": tensors,
            }
        if isinstance(leaf, Dynamic):
            return {"type": "dynamic", **vars(leaf), "dtype": leaf.dtype.name}
        if not is_array(leaf):
            return {"type": "scalar", "value": leaf} if _is_json_scalar(leaf) else {"type": "other"}
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            tensor = self._tensor(path, jax.random.key_data(leaf))
            return {"type": "key", "impl": str(jax.random.key_impl(leaf)), "tensor": tensor}
        return {"type": "array", "tensor": self._tensor(path, leaf)}

    def _model(self, prefix: str, model: QModel) -> dict[str, Any]:
        skeleton, replaced, recipes, notes = model.blueprint
        entries = {
            path: self._entry(f"{prefix}floats/{path}", leaf)
            for path, leaf in (*model.floats.items(), *skeleton.others)
        }
        for path, shape, dtype in replaced:
            entries[path] = {"type": "replaced", "shape": shape, "dtype": np.dtype(dtype).name}
        layers = []
        for name, fingerprint, scheme in recipes:
            path, (weights, bias) = f"{prefix}layers/{name}", model.layers[name]
            layer = {
                "name": name,
                "fingerprint": fingerprint,
                "scheme": self._fields(dataclasses.asdict(scheme)),
                "weights": self._entry(path, weights),
                "bias": None if bias is None else self._tensor(f"{path}/bias", bias),
            }
            layers.append(layer)
        return {
            "type": "model",
            "parameters": {
                "structure": _structure(skeleton.treedef),
                "leaves": [[path, entries[path]] for path in skeleton.paths],
            },
            "layers": layers,
            "encodings": {
                role: self._entry(f"{prefix}encodings/{role}", encoding)
                for role, encoding in model.encodings.items()
            },
            "notes": notes,
        }


def encode(op: str, tree: Any) -> tuple[str, dict[str, Any], int]:
    """The manifest, the tensors that it names, and the oldest version that can hold them."""
    encoder = _Encoder(op)
    described = encoder.tree(tree)
    manifest = {"version": encoder.version, "tree": described, "tensors": sorted(encoder.tensors)}
    return json.dumps(manifest, separators=(",", ":")), encoder.tensors, encoder.version
