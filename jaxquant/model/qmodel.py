"""The parameters of a quantized model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant.model.parameters import Skeleton, abstract
from jaxquant.model.schemes import Scheme
from jaxquant.values import Dynamic, QParams
from jaxquant.weights import QWeight
from jaxquant.winograd import WinogradWeight


class Layer(NamedTuple):
    """Weights `[*taps, in, out]` and a bias, with all that was folded into them."""

    weights: QWeight | WinogradWeight
    bias: Any


class Recipe(NamedTuple):
    name: str
    fingerprint: str  # of the float computation that the layer stands for
    scheme: Scheme


class Blueprint(NamedTuple):
    """The static half of a `QModel`."""

    skeleton: Skeleton
    replaced: tuple[tuple[str, tuple[int, ...], str], ...]  # path, shape and dtype of what is gone
    recipes: tuple[Recipe, ...]
    notes: tuple[tuple[str, str], ...]  # by path, why the scheme left a weight in float


@dataclass(frozen=True, eq=False, repr=False)
class QModel:
    """What `quantize_model` returns and `quantized(apply)` takes: a pytree of arrays."""

    layers: dict[str, Layer]
    # `encodings` as bare scales and zero points, which jit flattens without calling Python.
    scales: dict[str, tuple[Any, Any] | None]
    floats: dict[str, Any]  # the parameters that are kept as they were, by path
    blueprint: Blueprint

    @classmethod
    def of(
        cls,
        layers: dict[str, Layer],
        encodings: Mapping[str, QParams | Dynamic],
        floats: dict[str, Any],
        blueprint: Blueprint,
    ) -> "QModel":
        scales = {
            role: (e.scale, e.zero_or_none) if isinstance(e, QParams) else None
            for role, e in encodings.items()
        }
        return cls(layers, scales, floats, blueprint)

    @functools.cached_property
    def encodings(self) -> dict[str, QParams | Dynamic]:
        """Of the int8 activations, by where they are read."""
        return {
            role: Dynamic("row") if pair is None else QParams.unchecked(*pair, np.int8)
            for role, pair in self.scales.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The float model's arrays by path, without their values."""
        gone = {
            p: jax.ShapeDtypeStruct(shape, dtype) for p, shape, dtype in self.blueprint.replaced
        }
        return {path: abstract(array) for path, array in (self.floats | gone).items()}

    def __repr__(self) -> str:
        return f"QModel({len(self.layers)} quantized layers, {len(self.floats)} other arrays)"


jax.tree_util.register_dataclass(QModel, ["layers", "scales", "floats"], ["blueprint"])
