"""Runs a model on its quantized parameters."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import packing
from jaxquant.model.graph import Node, View
from jaxquant.model.interpreter import Interpreter, Scope
from jaxquant.model.inventory import float_layers
from jaxquant.model.planning import Lookup, Plan
from jaxquant.model.qmodel import Layer, QModel
from jaxquant.model.sites import NO_INPUT, Site
from jaxquant.model.steps import IntegerOp, Step
from jaxquant.model.tracing import trace
from jaxquant.ops.quantize import quantize
from jaxquant.values import Dynamic, QArray, QParams
from jaxquant.weights import QWeight, weight_values


def _output_rows(w: QWeight, rows: jax.Array) -> jax.Array:
    """The values `[len(rows), in]` of some output channels, unpacking only their slabs."""
    form, count = w.format, rows.shape[0]
    slabs = w.packed[rows // packing.SLAB]
    codes = packing.unpack(slabs, (count * packing.SLAB, form.in_channels), form.bits)
    codes = codes[jnp.arange(count) * packing.SLAB + rows % packing.SLAB]
    tables = (None if t is None else t[:, rows] for t in (w.scale, w.signed_zero, w.offset))
    return weight_values(codes.T, *tables, form.group_size).T  # type: ignore[call-arg, misc]


def _look_up(node: Node, w: QWeight, indices: Any) -> jax.Array:
    rows, params = jnp.asarray(indices).ravel().astype(jnp.int32), node.params
    inside = jnp.clip(rows, 0, w.format.out_channels - 1)
    values = _output_rows(w, inside)
    if params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        values = jnp.where((rows == inside)[:, None], values, params["fill_value"])
    return values.astype(node.output.dtype).reshape(node.output.shape)


def quantize_dynamically(site: Site, x: Any) -> QArray:
    """One scale for each row or sample, so that no example's result depends on another's."""
    if site.geometry.op == "dense":
        return quantize(x, Dynamic("row"))
    return quantize(x.reshape(x.shape[0], math.prod(x.shape[1:])), Dynamic("row")).reshape(x.shape)


def call_layer(site: Site, layer: Layer, x: Any, residual: Any, out: Any) -> Any:
    """Takes `x` and the residual as the site views them; the result has its value's shape."""
    shape = site.geometry
    if residual is not None and shape.op == "dense":
        residual = residual.reshape(*shape.x_shape[:-1], shape.weights_shape[-1])
    y = shape.call(x, *layer, residual=residual, activation=site.activation, out=out)
    if shape.shared_axes:
        y = y.reshape(y.shape[0], shape.groups, y.shape[-1] // shape.groups).transpose(1, 0, 2)
    return y.reshape(site.output.shape)


class QuantizedRun(Interpreter):
    def __init__(self, plan: Plan, step_by_step: bool = False) -> None:
        self._integer_ops = {op for p in plan.programs.values() for op in p.integer_ops}
        self._stacked: dict[Node, list[Any]] = {}
        for site in plan.recipes:
            for loop in site.weights.loops:
                self._stacked.setdefault(loop, []).append(site)
        for program in plan.programs.values():
            for loop in program.loops:
                self._stacked[loop] += [roles[0] for roles in program.roles.values()]
        super().__init__(plan, step_by_step)

    def stacked(self, loop: Node) -> list[Any]:
        return self._stacked.get(loop, [])

    def reads(self, step: Step) -> list[View]:
        if isinstance(step, Site):
            return [view for view in (step.geometry.x, step.residual) if view]
        return step.nodes[0].inputs[1:] if isinstance(step, Lookup) else super().reads(step)

    def run_step(self, step: Step, scope: Scope) -> None:
        if isinstance(step, Site):
            residual = step.residual and scope.read(step.residual)
            x, out = self.layer_input(step, scope), self._out(step, scope)
            result = call_layer(step, scope.arrays[step], x, residual, out)
        elif isinstance(step, Lookup):
            node, weights = step.nodes[0], scope.arrays[step.layer, "table"].weights
            result = _look_up(node, weights, scope.read(node.inputs[1]))
        elif isinstance(step, IntegerOp) and step in self._integer_ops:
            compact = step.nodes[0].is_elementwise
            operands = [scope.read(view, compact) for view in step.operands]
            options = {} if step.keeps_encoding else {"out": self._out(step, scope)}
            result = step.run(*operands, **options).reshape(step.output.shape)
        else:
            return super().run_step(step, scope)
        scope.arrays[step.output] = result

    def _out(self, step: Step, scope: Scope) -> Any:
        value, program = step.output, scope.program
        return scope.arrays[program.roles[value][0]] if value in program.held else value.dtype

    def layer_input(self, site: Site, scope: Scope) -> Any:
        view, shape = site.geometry.x, site.geometry.x_shape
        if view.value in scope.program.held or not self.plan.recipes[site].scheme.activations:
            return scope.read(view).reshape(shape)
        encoding = None
        if self.plan.input_role(site):
            encoding = scope.arrays[scope.program.roles[view.value][0]]
        static = encoding if isinstance(encoding, QParams) else None
        key = view, shape, site.geometry.op == "dense", static is None
        if key not in scope.arrays:  # layers that read the same array share its codes
            x = scope.read(view).reshape(shape)
            scope.arrays[key] = quantize(x, static) if static else quantize_dynamically(site, x)
        return scope.arrays[key]

    def run_model(self, model: QModel, inputs: Sequence[Any]) -> Any:
        self._check_against(model)
        extra: dict[Any, Any] = dict(model.encodings)
        extra |= {site: model.layers[recipe.name] for site, recipe in self.plan.recipes.items()}
        extra |= {(name, "table"): layer for name, layer in model.layers.items()}
        return self.run(model.floats, inputs, extra)

    def _check_against(self, model: QModel) -> None:
        advice = "Quantize the model again, with this function and inputs like these."
        gone = sorted(v.path for v in self.needed if v.path and v.path not in model.floats)
        if gone:
            unquantized = float_layers(self.plan.graph, (), {})
            if any(layer.reason == NO_INPUT and layer.name in gone for layer in unquantized):
                raise ValueError(
                    f"jaxquant.quantized: the function applies {gone[:5]} to constants, and only "
                    "layers that depend on its arguments run quantized. Pass its inputs as "
                    "arguments, rather than closing over them."
                )
            raise ValueError(
                f"jaxquant.quantized: the function needs {gone[:5]} in float, but they went into "
                f"quantized layers when it, or another function, used them differently. {advice}"
            )
        for site in self.plan.recipes:
            if (role := self.plan.input_role(site)) and role not in model.encodings:
                raise ValueError(f"jaxquant.quantized: {role} was never calibrated. {advice}")


def plan_model(
    op: str, apply: Callable[..., Any], model: QModel, args: Any, kwargs: Mapping[str, Any]
) -> tuple[Plan, list[Any]]:
    """The plan of `apply` on a quantized model, and the arrays that are its inputs."""
    if not isinstance(model, QModel):
        raise TypeError(
            f"jaxquant.{op}: the parameters must come from jq.quantize_model or jq.load, "
            f"got {type(model).__name__}."
        )
    blueprint = model.blueprint
    graph, inputs = trace(apply, blueprint.skeleton, model.shapes, args, kwargs)
    return Plan(graph, blueprint.recipes, model.encodings), inputs


def quantized(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `apply(params, *args, **kwargs)` into a function of the result of `quantize_model`.

    Use it under `jax.jit`: each call outside one traces `apply` again.
    """

    @functools.wraps(apply, updated=())
    def run(model: QModel, /, *args: Any, **kwargs: Any) -> Any:
        plan, inputs = plan_model("quantized", apply, model, args, kwargs)
        return QuantizedRun(plan).run_model(model, inputs)

    return run
