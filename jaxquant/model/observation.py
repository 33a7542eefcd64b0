"""Runs the float model on calibration data, and keeps the statistics that the schemes need."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import jax
import numpy as np

from jaxquant.model.calibration import Histogram
from jaxquant.model.graph import Value
from jaxquant.model.interpreter import Interpreter, Scope
from jaxquant.model.planning import Plan
from jaxquant.model.rounding import Moments
from jaxquant.model.sites import Site
from jaxquant.model.steps import Step
from jaxquant.model.tiles import TileStatistics

Index = tuple[int, ...]  # of a layer in its stack


class Statistics:
    def __init__(self) -> None:
        self.histograms: dict[tuple[str, Index], Histogram] = defaultdict(Histogram)  # by role
        self.moments: dict[tuple[str, Index], Moments] = defaultdict(Moments)  # by layer
        self.tiles: dict[tuple[str, Index], TileStatistics] = defaultdict(TileStatistics)

    def has_range(self, role: str, index: Index) -> bool:
        return (role, index) in self.histograms and bool(self.histograms[role, index].counts.any())


def is_placeholder(inputs: Iterable[Any]) -> bool:
    """Whether a batch is like `jnp.ones(shape)`, which tells nothing about real inputs' ranges."""
    arrays = [x for x in inputs if x.size > 1]
    return bool(arrays) and all(map(_is_uniform, arrays))


def _is_uniform(x: Any) -> bool:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return False
    values = np.asarray(x)
    return bool((values == values.flat[0]).all())


class Observer(Interpreter):
    def __init__(
        self,
        plan: Plan,
        statistics: Statistics,
        gptq_layers: Container[str],
        winograd_layers: Container[str] = (),
    ) -> None:
        super().__init__(plan, step_by_step=True)
        self._statistics, self._gptq_layers = statistics, gptq_layers
        self._winograd_layers = winograd_layers

    def run_step(self, step: Step, scope: Scope) -> None:
        if isinstance(step, Site):
            x, name = step.geometry.x, self.plan.recipes[step].name
            roles = scope.program.roles.get(x.value)
            if (
                x.value not in scope.program.held
                and roles
                and roles[0] == self.plan.input_role(step)
            ):
                self._count(x.value, scope)
            if name in self._gptq_layers or name in self._winograd_layers:
                for total in self._observe_input(step, name, scope).sums:
                    _require_finite(np.einsum("gii->gi", total), f"the input of {name}")
        super().run_step(step, scope)
        for value in step.outputs:
            if value in scope.program.held and value in scope.program.roles:
                self._count(value, scope)

    def _observe_input(self, site: Site, name: str, scope: Scope) -> Moments:
        key = name, tuple(scope.position[loop] for loop in site.weights.loops)
        x = scope.read(site.geometry.x)
        if name in self._winograd_layers:
            self._statistics.tiles[key].add(site.geometry, x, name in self._gptq_layers)
            return self._statistics.tiles[key].moments
        self._statistics.moments[key].add(site.geometry, x)
        return self._statistics.moments[key]

    def _count(self, value: Value, scope: Scope) -> None:
        role = scope.program.roles[value][0]
        values = np.asarray(scope.arrays[value], np.float32)
        _require_finite(values, role)
        index = tuple(scope.position[loop] for loop in scope.program.loops)
        self._statistics.histograms[role, index].add(values)


def _require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"jaxquant.quantize_model: on a calibration batch, {name} holds NaN, infinity or "
            "numbers too large to square."
        )
