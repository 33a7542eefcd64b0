"""report: what became of each layer, and what it cost in accuracy."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.model import activations, parameters, variants
from jaxquant.model.execution import QuantizedRun, call_layer, plan_model, quantize_dynamically
from jaxquant.model.interpreter import Interpreter, Scope
from jaxquant.model.inventory import float_layers
from jaxquant.model.planning import Plan
from jaxquant.model.qmodel import QModel
from jaxquant.model.schemes import Scheme
from jaxquant.model.sites import Site
from jaxquant.model.steps import Step
from jaxquant.ops.quantize import quantize
from jaxquant.values import Dynamic, QArray, QParams
from jaxquant.weights import QWeight
from jaxquant.winograd import WinogradWeight

_HEADERS = ("layer", "op", "scheme", "fused", "out", "SNR dB", "so far dB", "clipped", "note")


class Row(NamedTuple):
    layer: str
    op: str
    scheme: str = "float"
    fused: tuple[str, ...] = ()
    out: str = ""  # the type of its result
    snr: float | None = None  # in dB, of this layer alone on the float model's activations
    total_snr: float | None = None  # of its result in the quantized model
    clipped: float | None = None  # the share of its input that is outside a static range
    note: str = ""  # why it is in float, or differs from its scheme


class Report(tuple[Row, ...]):
    """The rows, in program order. It prints as a table, and shows as one in a notebook."""

    def _table(self, style: str) -> str:
        from tabulate import tabulate  # slower to import than all of jaxquant

        def cells(row: Row) -> list[str]:
            figures = zip((row.snr, row.total_snr, row.clipped), (".1f", ".1f", ".3%"), strict=True)
            numbers = ["" if x is None else format(x, spec) for x, spec in figures]
            return [*row[:3], ", ".join(row.fused), row.out, *numbers, row.note]

        return tabulate(map(cells, self), _HEADERS, style, disable_numparse=True)

    def __repr__(self) -> str:
        return self._table("simple")

    def _repr_html_(self) -> str:
        return str(self._table("html"))

    def worst(self, count: int = 5) -> "Report":
        """The quantized layers with the most error of their own, the worst first."""
        measured = [row for row in self if row.snr is not None]
        return Report(sorted(measured, key=lambda row: row.snr or 0)[:count])

    def plot(self, axes: Any = None) -> Any:
        """Draws each layer's signal-to-noise ratio with Matplotlib, and returns the axes."""
        import matplotlib.pyplot as plt  # an optional dependency, and slow to import

        rows = [row for row in self if row.snr is not None]
        if axes is None:
            _, axes = plt.subplots(figsize=(8, 1.5 + 0.2 * len(rows)), layout="constrained")
        ratios = np.ma.masked_invalid(np.array([(r.snr, r.total_snr) for r in rows], float))
        alone, so_far = ratios.reshape(-1, 2).filled(np.nan).T
        axes.barh(range(len(rows)), alone, label="the layer alone")
        axes.plot(so_far, range(len(rows)), "k.-", label="the model so far")
        axes.set_yticks(range(len(rows)), [row.layer for row in rows], parse_math=False)
        axes.set(xlabel="signal-to-noise ratio (dB)", ylim=(len(rows), -1))
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        return axes


def _energies(expected: np.ndarray, actual: Any) -> np.ndarray:
    """Of the signal and of the noise."""
    actual = np.asarray(actual.dequantize() if isinstance(actual, QArray) else actual, np.float32)
    return np.array([np.square(a, dtype=np.float64).sum() for a in (expected, actual - expected)])


def _decibels(energies: np.ndarray | None) -> float | None:
    if energies is None:
        return None
    with np.errstate(divide="ignore"):
        return math.inf if energies[1] == 0 else float(10 * np.log10(energies[0] / energies[1]))


class _FloatRun(Interpreter):
    """Tries each quantized layer on the float model's activations."""

    def __init__(self, plan: Plan, model: QModel) -> None:
        super().__init__(plan, step_by_step=True)
        self._model = model
        self.results: dict[Site, list[np.ndarray]] = defaultdict(list)
        self.energies: dict[Site, np.ndarray] = {}
        self.clipped: dict[Site, list[float]] = defaultdict(list)

    def run_step(self, step: Step, scope: Scope) -> None:
        super().run_step(step, scope)
        if isinstance(step, Site):
            expected = np.asarray(scope.arrays[step.output], np.float32)
            self.results[step].append(expected)
            found = _energies(expected, self._alone(step, scope))
            self.energies[step] = self.energies.get(step, 0) + found

    def _alone(self, site: Site, scope: Scope) -> Any:
        def at_step(tree: Any, loops: Sequence[Any]) -> Any:
            index = tuple(scope.position[loop] for loop in loops)
            return jax.tree.map(lambda leaf: leaf[index], tree) if index else tree

        recipe, x = self.plan.recipes[site], scope.read(site.geometry.x)
        x = x.reshape(site.geometry.x_shape)
        encoding = self._model.encodings.get(self.plan.input_role(site) or "")
        if isinstance(encoding, QParams):
            encoding = at_step(encoding, scope.program.loops)
            steps = np.rint(np.asarray(x, np.float32) / np.asarray(encoding.scale))
            codes = steps + np.asarray(encoding.zero_point)
            self.clipped[site].append(float(np.mean((codes < -128) | (codes > 127))))
            x = quantize(x, encoding)
        elif recipe.scheme.activations:
            x = quantize_dynamically(site, x)
        layer = at_step(self._model.layers[recipe.name], site.weights.loops)
        return call_layer(site, layer, x, site.residual and scope.read(site.residual), jnp.float32)


class _ComparedRun(QuantizedRun):
    def __init__(self, plan: Plan, expected: dict[Site, list[np.ndarray]]) -> None:
        super().__init__(plan, step_by_step=True)
        self._expected = {site: iter(results) for site, results in expected.items()}
        self.energies: dict[Site, np.ndarray] = {}

    def run_step(self, step: Step, scope: Scope) -> None:
        super().run_step(step, scope)
        # The two runs may take different branches, so one may have results that the other lacks.
        if isinstance(step, Site) and step in self._expected:
            expected = next(self._expected[step], None)
            if expected is not None:
                found = _energies(expected, scope.arrays[step.output])
                self.energies[step] = self.energies.get(step, 0) + found


def _fused(site: Site) -> tuple[str, ...]:
    signs = {sign for sign, _ in site.folds}
    parts = (
        signs & set("*/") and "scale",
        signs & set("+-~") and "bias",
        site.residual and "residual",
        site.activation and activations.describe(site.activation),
    )
    return tuple(part for part in parts if isinstance(part, str))


def _as_applied(scheme: Scheme, weights: QWeight | WinogradWeight) -> Scheme:
    if isinstance(weights, WinogradWeight):
        return scheme
    return replace(scheme, sparsity=scheme.sparsity if weights.sparsity else None, winograd=False)


def _check_parameters(model: QModel, arrays: dict[str, Any]) -> None:
    expected = {path: array.shape for path, array in model.shapes.items()}
    found = {path: array.shape for path, array in arrays.items()}
    if differences := sorted({path for path, _ in expected.items() ^ found.items()}):
        raise ValueError(
            f"jaxquant.report: params are not those that were quantized; see {differences[:5]}."
        )


def report(
    apply: Callable[..., Any], params: Any, qparams: QModel, /, *args: Any, **kwargs: Any
) -> Report:
    """Runs the float and the quantized model on one input, and gives a row for each layer."""
    plan, inputs = plan_model("report", apply, qparams, args, kwargs)
    arrays = parameters.split(params)[1]
    _check_parameters(qparams, arrays)
    exact = _FloatRun(plan, qparams)
    exact.run({path: jnp.asarray(array) for path, array in arrays.items()}, inputs)
    compared = _ComparedRun(plan, exact.results)
    compared.run_model(qparams, inputs)

    steps = [(step, program) for program in plan.programs.values() for step in program.steps]
    tables, obstacles = variants.tied_layers(plan), variants.obstacles(plan)
    rows = {}
    for site, program in steps:
        if not isinstance(site, Site):
            continue
        recipe, encoding = plan.recipes[site], qparams.encodings.get(plan.input_role(site) or "")
        weights = qparams.layers[recipe.name].weights
        scheme = _as_applied(recipe.scheme, weights)
        notes = {
            # Calibration may have had smaller images than these.
            obstacles.get(recipe.name, variants.TOO_SMALL): scheme != recipe.scheme
            and (recipe.name in obstacles or not isinstance(encoding, Dynamic)),
            "skipping blocks would not pay": isinstance(weights, QWeight)
            and weights.sparsity == "blocks"
            and not weights.skipping,
            "calibration never reached it, so its scales are dynamic": isinstance(
                encoding, Dynamic
            ),
            "an embedding reads it too, so it is rounded without GPTQ": recipe.name in tables
            and recipe.scheme.rounding == "gptq",
            "its float weights are kept for another use": site.weights.paths[0] in qparams.floats,
            "this input does not reach it": site not in exact.energies,
        }
        rows[site.nodes[0]] = Row(
            plan.labels[site],
            site.geometry.op,
            str(scheme),
            _fused(site),
            "int8" if site.output in program.held else str(site.output.dtype),
            _decibels(exact.energies.get(site)),
            _decibels(compared.energies.get(site)),
            float(np.mean(exact.clipped[site])) if site in exact.clipped else None,
            "; ".join(note for note, applies in notes.items() if applies),
        )
    for layer in list(float_layers(plan.graph, rows, dict(qparams.blueprint.notes))):
        rows[layer.node] = Row(layer.name, layer.op, note=layer.reason)
    return Report(rows[node] for node in sorted(rows, key=lambda node: node.position))
