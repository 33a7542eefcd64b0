"""Rebuilds a tree from a manifest and its tensors, checking that they agree."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, logical_weights
from jaxquant.files.encoding import VERSION, is_entry
from jaxquant.model.parameters import Skeleton, is_array, named_leaves
from jaxquant.model.qmodel import Blueprint, Layer, QModel, Recipe
from jaxquant.model.schemes import Scheme
from jaxquant.values import Dynamic, QArray, QParams
from jaxquant.weight_format import check_sparsity, make_format
from jaxquant.weights import QWeight
from jaxquant.winograd import POSITIONS, WinogradWeight


class FileError(ValueError):
    """A saved tree cannot be loaded."""


@contextlib.contextmanager
def refusing_damage(source: str) -> Iterator[None]:
    """A manifest can be wrong in any field, so what reading it raises is put down to it."""
    try:
        yield
    except FileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{source} is inconsistent: {cause}") from error


def check_version(source: str, version: int) -> None:
    if version > VERSION:
        raise FileError(
            f"{source} has format version {version}, but this release reads up to version "
            f"{VERSION}. Upgrade jaxquant."
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}.")


def parse(source: str, text: str) -> dict[str, Any]:
    manifest = json.loads(text)
    check_version(source, manifest["version"])
    return manifest


class _Decoder:
    def __init__(self, source: str, tensors: Mapping[str, Any]) -> None:
        self._source, self._tensors = source, tensors

    def _container(self, structure: Any) -> Any:
        match structure:
            case None:
                return None
            case "leaf":
                return 0
            case "custom":
                raise self._needs_like("containers other than dicts, lists and tuples")
            case {"dict": items}:
                return {key: self._container(child) for key, child in items}
            case {"list": children}:
                return [self._container(child) for child in children]
        return tuple(self._container(child) for child in structure["tuple"])

    def _needs_like(self, what: str) -> FileError:
        return FileError(
            f"{self._source} holds {what}. Pass like=params, with real or abstract arrays."
        )

    def _leaves(self, tree: Mapping[str, Any], like: Any) -> tuple[dict[str, Any], Any]:
        """The leaves by path, and the structure."""
        entries = dict(tree["leaves"])
        shell = self._container(tree["structure"]) if like is None else like
        likes, treedef = named_leaves(shell, is_entry)
        if likes.keys() != entries.keys():
            missing, extra = (
                sorted(a.keys() - b)[:5] for a, b in ((entries, likes), (likes, entries))
            )
            if like is None:
                raise ValueError(f"its structure lacks the leaves {missing} and adds {extra}.")
            raise FileError(
                f"{self._source} does not match like, which lacks {missing} and adds {extra}."
            )
        leaves = {}
        for path, own in likes.items():
            leaves[path] = leaf = self._entry(entries[path], None if like is None else own)
            if is_array(own) and getattr(leaf, "shape", own.shape) != own.shape:
                raise FileError(
                    f"{self._source} does not match like: {path} has shape {leaf.shape} in it, "
                    f"and {own.shape} in like."
                )
        return leaves, treedef

    def tree(self, tree: Mapping[str, Any], like: Any) -> Any:
        if tree["structure"] == "leaf":
            return self._entry(tree["leaves"][0][1], like)
        leaves, treedef = self._leaves(tree, like)
        return treedef.unflatten(leaves.values())

    def _entry(self, entry: Mapping[str, Any], like: Any = None) -> Any:
        match entry["type"]:
            case "model":
                return self._model(entry, like)
            case "weights":
                return self._weights(entry)
            case "winograd":
                return self._winograd(entry)
            case "params":
                tables = {key: self._tensors[name] for key, name in entry["tensors"].items()}
                options = entry["dtype"], entry["clip"]
                params = QParams(tables["scale"], tables.get("zero_point"), *options)
                return jax.device_put(params)
            case "codes":
                codes = self._tensors[entry["tensor"]]
                return QArray(codes, self._entry(entry["params"])).reshape(codes.shape)
            case "dynamic":
                return Dynamic(entry["per"], entry["symmetric"], entry["dtype"])
            case "array":
                return _without_loss(self._tensors[entry["tensor"]])
            case "key":
                return jax.random.wrap_key_data(self._tensors[entry["tensor"]], impl=entry["impl"])
            case "replaced":
                return jax.ShapeDtypeStruct(entry["shape"], np.dtype(entry["dtype"]))
            case "scalar":
                return entry["value"]
            case "other" if like is None:
                raise self._needs_like("leaves that are neither arrays nor numbers nor strings")
            case "other":
                return like
        raise ValueError(f"it has an entry of the unknown type {entry['type']!r}.")

    def _weights(self, entry: Mapping[str, Any]) -> QWeight:
        options = entry["layout"], entry["bits"], entry["group_size"], entry.get("sparsity")
        form = make_format("load", tuple(entry["shape"]), *options)
        form = form._replace(unsigned=bool(entry["unsigned"]))
        arrays = {key: self._tensors[name] for key, name in entry["tensors"].items()}
        possible = logical_weights.expected_arrays(form, arrays["scale"].shape[:-2])
        expected = logical_weights.describe({key: possible[key] for key in (*arrays, "codes")})
        if (found := logical_weights.describe(arrays)) != expected:
            raise ValueError(f"{entry['tensors']['scale']} belongs to {expected}, not {found}.")
        check_sparsity("load", form.sparsity, arrays.keys() == {"codes", "scale"})
        weights = logical_weights.from_arrays(arrays, form)
        # A zero point out of range, or 2:4 codes without the pattern, have made the scale NaN.
        arguments.as_float32("load", entry["tensors"]["scale"], weights.scale, positive=True)
        arguments.as_float32("load", "an offset", arrays.get("offset", 0.0))
        return weights

    def _winograd(self, entry: Mapping[str, Any]) -> WinogradWeight:
        tiles, names = self._weights(entry["tiles"]), entry["tensors"]
        form = tiles.format
        if (form.layout, form.taps, form.bits) != ("HWIO", (4, 4), 8) or tiles.unit is not None:
            raise ValueError(f"{names['gain']} needs plain int8 weights of 4x4 taps, not {tiles}.")

        def table(key: str, channels: int, lo: float, hi: float) -> jax.Array:
            array, shape = self._tensors[names[key]], (*tiles.stack_shape, POSITIONS, channels)
            is_within = np.all((array >= lo) & (array <= hi))
            if (array.shape, array.dtype) != (shape, np.float32) or not is_within:
                raise ValueError(f"{names[key]} is not float32{shape} from {lo} to {hi}.")
            return jnp.asarray(array)

        return WinogradWeight(
            tiles,
            table("x_gain", form.in_channels, 0, 1),
            table("x_zero", form.in_channels, -128, 127),
            table("gain", form.out_channels, 0, 1),
        )

    def _layer(self, entry: Mapping[str, Any]) -> Layer:
        is_winograd = entry["weights"]["type"] == "winograd"
        weights = (self._winograd if is_winograd else self._weights)(entry["weights"])
        if entry["bias"] is None:
            return Layer(weights, None)
        bias = self._tensors[entry["bias"]]
        plain = weights.tiles if isinstance(weights, WinogradWeight) else weights
        shape = (*plain.stack_shape, plain.format.out_channels)
        if (bias.shape, bias.dtype) != (shape, np.float32):
            raise ValueError(f"{entry['bias']} is {bias.dtype}{bias.shape}, not float32{shape}.")
        return Layer(weights, jnp.asarray(bias))

    def _model(self, entry: Mapping[str, Any], like: Any) -> QModel:
        if isinstance(like, QModel):
            like = like.blueprint.skeleton.fill(like.shapes)
        leaves, treedef = self._leaves(entry["parameters"], like)
        gone = {p: leaf for p, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)}
        others = tuple((path, leaf) for path, leaf in leaves.items() if not is_array(leaf))
        layers = entry["layers"]
        blueprint = Blueprint(
            Skeleton(treedef, tuple(leaves), others),
            tuple((path, leaf.shape, leaf.dtype.name) for path, leaf in gone.items()),
            tuple(Recipe(e["name"], e["fingerprint"], Scheme(**e["scheme"])) for e in layers),
            tuple((path, note) for path, note in entry["notes"]),
        )
        return QModel.of(
            {layer["name"]: self._layer(layer) for layer in layers},
            {role: self._entry(encoding) for role, encoding in entry["encodings"].items()},
            {path: leaf for path, leaf in leaves.items() if is_array(leaf) and path not in gone},
            blueprint,
        )


def _without_loss(array: Any) -> Any:
    """On the default device, unless JAX would cut its 64 bits to 32."""
    return (
        jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    )


def decode(source: str, manifest: Mapping[str, Any], tensors: Mapping[str, Any], like: Any) -> Any:
    with refusing_damage(source):
        if differences := sorted(set(manifest["tensors"]) ^ tensors.keys()):
            raise ValueError(f"its manifest and its tensors differ in {differences[:5]}.")
        return _Decoder(source, tensors).tree(manifest["tree"], like)
