"""quantize_model: from a float model and some inputs to quantized parameters."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxquant.model import parameters, variants
from jaxquant.model.calibration import choose_encoding
from jaxquant.model.execution import QuantizedRun
from jaxquant.model.graph import Node
from jaxquant.model.inventory import float_layers
from jaxquant.model.observation import Index, Observer, Statistics, is_placeholder
from jaxquant.model.planning import Plan, find_sites
from jaxquant.model.qmodel import Blueprint, Layer, QModel, Recipe
from jaxquant.model.rounding import round_weights
from jaxquant.model.schemes import Rules, Scheme
from jaxquant.model.sites import Site
from jaxquant.model.tiles import round_tiles
from jaxquant.model.tracing import Graph, trace
from jaxquant.values import Dynamic, QParams
from jaxquant.weights import QWeight, with_index

_OP = "jaxquant.quantize_model"
_SHAPES_KEPT = 16  # plans for batches of different shapes


def _calls(batches: Any) -> Iterator[tuple[Any, ...]]:
    if parameters.is_array(batches) or isinstance(batches, Mapping | str):
        raise TypeError(
            f"{_OP}: batches must be an iterable of inputs, got one {type(batches).__name__}. "
            "For a single batch, pass [batch]."
        )
    return (batch if type(batch) is tuple else (batch,) for batch in batches)


def _choose_layers(graph: Graph, rules: Rules) -> tuple[list[Recipe], dict[str, str]]:
    """The layers to quantize, and why the scheme passes over the weights of others."""
    sites = {site.fingerprint: site for site in find_sites(graph.block)}
    if not sites:
        reasons = dict.fromkeys(layer.reason for layer in float_layers(graph, {}, {}))
        raise ValueError(
            f"{_OP}: apply has no convolution or product with weights from params that can be "
            f"quantized.{''.join(f' In one, {reason}.' for reason in reasons)}"
        )
    paths = [site.weights.paths[0] for site in sites.values()]
    rules.check_all_match(paths + [layer.name for layer in float_layers(graph, {}, {})])
    names, recipes, notes = parameters.Names(), [], {}
    for fingerprint, path in zip(sites, paths, strict=True):
        if scheme := rules.scheme_for(path):
            recipes.append(Recipe(names.unique(path), fingerprint, scheme))
        elif (pattern := rules.pattern_for(path)) is None:
            notes[path] = "no pattern matches it"
        else:
            notes[path] = f"the scheme of {pattern!r} is None"
    if not recipes:
        raise ValueError(f"{_OP}: the scheme leaves every layer in float.")
    return recipes, notes


def _indices(loops: Sequence[Node]) -> tuple[tuple[int, ...], list[Index]]:
    shape = tuple(loop.params["options"]["length"] for loop in loops)
    return shape, list(np.ndindex(shape))


def fold(site: Site, arrays: Mapping[str, Any], index: Index) -> tuple[np.ndarray, np.ndarray]:
    """A layer's float weights and bias, with its folds applied."""
    position = dict(zip(site.weights.loops, index, strict=True))
    shape = site.geometry.weights_shape
    gain, bias = np.ones(shape[-1]), np.zeros(shape[-1])
    for sign, origin in site.folds:
        vector = origin.evaluate(arrays, position).ravel()
        if sign in "*/":
            factor = vector if sign == "*" else 1 / vector.astype(np.float64)
            gain, bias = gain * factor, bias * factor
        elif sign == "~":
            gain, bias = -gain, vector - bias
        else:
            bias = bias + vector if sign == "+" else bias - vector
    weights = site.weights.evaluate(arrays, position).reshape(shape)
    return weights * gain.astype(np.float32), bias.astype(np.float32)


def _stacked(parts: Sequence[Any], stack: tuple[int, ...]) -> Any:
    if isinstance(parts[0], QWeight) and parts[0].sparsity == "blocks":
        # The layers of a stack share one height of block, or all run dense.
        return with_index(_stacked_leaves([replace(w, skipping={}) for w in parts], stack))
    return _stacked_leaves(parts, stack)


def _stacked_leaves(parts: Sequence[Any], stack: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(stack + leaves[0].shape), *parts)


def _make_layer(
    site: Site, recipe: Recipe, arrays: Mapping[str, Any], statistics: Statistics, encoding: Any
) -> Layer:
    stack, indices = _indices(site.weights.loops)
    is_winograd = isinstance(encoding, QParams) and (recipe.name, indices[0]) in statistics.tiles
    has_bias = any(sign in "+-~" for sign, _ in site.folds)
    layers = []
    for index in indices:
        with np.errstate(all="ignore"):
            weights, bias = fold(site, arrays, index)
        if not np.isfinite(weights).all():
            raise ValueError(
                f"{_OP}: the weights of {recipe.name} are not finite, or the scale that follows "
                "them is not."
            )
        rounded: Any
        if is_winograd:
            scale, zero = (
                np.asarray(a)[index].item() for a in (encoding.scale, encoding.zero_point)
            )
            tiles = statistics.tiles.pop((recipe.name, index))
            rounded = round_tiles(weights, recipe.scheme, tiles, scale, zero)
        else:
            seen = statistics.moments.pop((recipe.name, index), None)
            rounded = round_weights(weights, site.geometry.groups, recipe.scheme, seen)
        layers.append(Layer(rounded, bias if has_bias else None))
    if not stack:
        return layers[0]
    return Layer(*(_stacked(parts, stack) for parts in zip(*layers, strict=True)))


def _make_encodings(plan: Plan, statistics: Statistics) -> dict[str, QParams | Dynamic]:
    methods = {label: plan.recipes[site].scheme.calibration for site, label in plan.labels.items()}
    encodings: dict[str, QParams | Dynamic] = {}
    for program in plan.programs.values():
        stack, indices = _indices(program.loops)
        for roles in program.roles.values():
            encoding: QParams | Dynamic = Dynamic("row")
            if all(statistics.has_range(roles[0], index) for index in indices):
                method = methods[roles[0].rpartition(":")[0]]
                found = [
                    choose_encoding(statistics.histograms[roles[0], i], method) for i in indices
                ]
                scale, zero = (np.reshape(column, stack) for column in zip(*found, strict=True))
                encoding = QParams(scale, zero)
            encodings |= dict.fromkeys(roles, encoding)
    return encodings


def _gptq_layers(plan: Plan) -> set[str]:
    """GPTQ trades the error of each weight for that of the sums, which would spoil a lookup."""
    tables = variants.tied_layers(plan)
    return {r.name for r in plan.recipes.values() if r.scheme.rounding == "gptq"} - tables


def _warn_of_unreached(plan: Plan, statistics: Statistics, encodings: Mapping[str, Any]) -> None:
    gptq_layers, observed = _gptq_layers(plan), statistics.moments.keys() | statistics.tiles
    unreached = [
        plan.labels[site]
        for site, recipe in plan.recipes.items()
        if isinstance(encodings.get(plan.input_role(site) or ""), Dynamic)
        or (
            recipe.name in gptq_layers
            and any((recipe.name, i) not in observed for i in _indices(site.weights.loops)[1])
        )
    ]
    if unreached:
        warnings.warn(
            f"{_OP}: no calibration batch reached {unreached} with real data; zeros and constants "
            "do not count. Where a scheme asks for static scales or GPTQ, they get dynamic scales "
            'and "mse" rounding.',
            stacklevel=3,
        )


def quantize_model(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    scheme: str | Scheme | Mapping[str, str | Scheme | None] = "w8a8",
    *,
    progress: bool | None = None,
) -> QModel:
    """Quantizes the convolutions and products of `apply(params, *batch)`; see `quantized`.

    Args:
      apply: a pure JAX function that takes the parameters first.
      params: any pytree. It is not changed.
      batches: calibration inputs, each an array, a pytree or a tuple of arguments. They are read
        once, and only the first if no scheme needs data.
      scheme: "w8", "w4", "w8a8", "w8a8-dynamic", "w4a8-dynamic", a `Scheme`, or a dict from
        patterns of parameter paths to those or to None, which keeps a layer in float.
      progress: whether to show progress bars; by default, once the work has taken two seconds.
    """
    rules, calls = Rules(scheme), _calls(batches)
    if any(map(parameters.is_quantized, jax.tree.leaves(params, parameters.is_quantized))):
        raise TypeError(f"{_OP}: params must be the float model's, but some are quantized.")
    skeleton, arrays = parameters.split(params)
    if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays.values()):
        raise TypeError(f"{_OP}: params are abstract or traced. Call it outside jit, on arrays.")
    shapes = {path: parameters.abstract(array) for path, array in arrays.items()}
    if (first := next(calls, None)) is None:
        raise ValueError(f"{_OP}: batches is empty; at least one is needed to trace the model.")
    graph, _ = trace(apply, skeleton, shapes, first, {})
    recipes, notes = _choose_layers(graph, rules)
    plan, statistics = Plan(graph, recipes, None), Statistics()
    gptq_layers, plain = _gptq_layers(plan), variants.obstacles(plan)
    winograd_layers = {r.name for r in recipes if r.scheme.winograd} - plain.keys()
    bar = functools.partial(
        tqdm, disable=progress is False, delay=0 if progress else 2, leave=False
    )

    if gptq_layers or any(map(plan.input_role, plan.recipes)):

        @functools.lru_cache(_SHAPES_KEPT)
        def observer(call: parameters.Skeleton, inputs: tuple[Any, ...]) -> Observer:
            graph, _ = trace(apply, skeleton, shapes, call.fill(inputs), {})
            return Observer(Plan(graph, recipes, None), statistics, gptq_layers, winograd_layers)

        on_device = {path: jnp.asarray(array) for path, array in arrays.items()}
        total = len(batches) if isinstance(batches, Sized) else None
        for args in bar(itertools.chain([first], calls), "calibrating", total, unit="batch"):
            call, inputs = parameters.split(args)
            if is_placeholder(inputs.values()):
                continue
            types = tuple((path, parameters.abstract(x)) for path, x in inputs.items())
            observer(call, types).run(on_device, list(inputs.values()))
        del on_device

    encodings = _make_encodings(plan, statistics)
    _warn_of_unreached(plan, statistics, encodings)
    sites = {recipe: site for site, recipe in plan.recipes.items()}
    layers = {}
    for recipe in bar(recipes, "rounding", unit="layer"):
        site = sites[recipe]
        if recipe.name in plain:
            recipe = recipe._replace(scheme=replace(recipe.scheme, sparsity=None))
        encoding = encodings.get(plan.input_role(site) or "")
        layers[recipe.name] = _make_layer(site, recipe, arrays, statistics, encoding)

    def paths_read(run: Any) -> set[str]:
        return {value.path for value in run.needed if value.path is not None}

    gone = paths_read(Observer(plan, statistics, ())) - paths_read(QuantizedRun(plan))
    gone = {path for path in gone if isinstance(shapes[path].dtype, np.dtype)}  # keys are kept
    replaced = tuple((p, s.shape, s.dtype.name) for p, s in shapes.items() if p in gone)
    floats = {path: array for path, array in arrays.items() if path not in gone}
    blueprint = Blueprint(skeleton, replaced, tuple(recipes), tuple(notes.items()))
    return jax.device_put(QModel.of(layers, encodings, floats, blueprint))
