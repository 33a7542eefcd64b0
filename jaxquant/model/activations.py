"""Recognizes the activations that the ops can fuse, by their arithmetic."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxquant import arguments
from jaxquant.model.graph import Node, Value
from jaxquant.model.parameters import split
from jaxquant.model.tracing import trace

# "x", a number, or (op, *operands).
Formula = Any

_MOST_NODES = 12
_COMMUTATIVE = ("add", "mul", "max", "min")


class Match(NamedTuple):
    activation: Any  # as the ops take it
    nodes: list[Node]


def _formulas(x: Value) -> Iterator[tuple[Formula, list[Node]]]:
    """Each function of `x` alone whose result is all that the rest of the model reads of it."""
    formulas: dict[Value, Formula] = {x: "x"}
    nodes: list[Node] = []
    pending, last = set(x.users), x
    while pending and not last.is_result and len(nodes) < _MOST_NODES:
        node = min(pending, key=lambda node: node.position)
        operands = [
            formulas.get(view.value, view.value.scalar) if view.is_plain else view.value.scalar
            for view in node.inputs
        ]
        if not node.is_elementwise or None in operands or node.op == "stop_gradient":
            return
        if node.op in _COMMUTATIVE:
            operands.sort(key=lambda operand: (isinstance(operand, float), repr(operand)))
        op = f"{node.op}{node.params.get('y', '')}"
        last = node.output
        formulas[last] = operands[0] if node.is_float_cast else (op, *operands)
        nodes.append(node)
        pending.remove(node)
        if not pending:
            yield formulas[last], list(nodes)
        pending.update(last.users)


@functools.cache
def _smooth_activations() -> dict[Formula, str]:
    known = {}
    for name in ("gelu", "silu", "hard_swish"):
        for dtype in arguments.FLOAT_DTYPES:
            x = jax.ShapeDtypeStruct((2,), dtype)
            function = getattr(jax.nn, name)
            graph, _ = trace(lambda _, x, f=function: f(x), split(None)[0], {}, (x,), {})
            *_, (formula, _) = _formulas(graph.block.inputs[0])
            known[formula] = name
    return known


def _clamp(formula: Formula) -> tuple[float, float] | None:
    match formula:
        case "x":
            return -math.inf, math.inf
        case ("max", inner, float(lo)):
            hi = math.inf
        case ("min", inner, float(hi)):
            lo = -math.inf
        case ("clamp", float(lo), inner, float(hi)):
            pass
        case _:
            return None
    bounds = _clamp(inner)
    if bounds is None or not lo <= hi:
        return None
    return min(max(bounds[0], lo), hi), min(max(bounds[1], lo), hi)


def _recognize(formula: Formula) -> Any:
    match formula:
        case "x":
            return None
        case ("select_n", ("ge" | "gt", "x", 0.0), ("mul", "x", float(slope)), "x"):
            return ("leaky_relu", slope) if math.isfinite(slope) else None
    return _clamp(formula) or _smooth_activations().get(formula)


def find_activation(x: Value) -> Match:
    """The longest activation that follows `x`, or None and no nodes."""
    matches = [Match(_recognize(formula), nodes) for formula, nodes in _formulas(x)]
    return next((match for match in reversed(matches) if match.activation), Match(None, []))


def describe(activation: Any) -> str:
    if isinstance(activation, str):
        return activation
    if isinstance(activation[0], str):
        return activation[0]
    return {(0, math.inf): "relu", (0, 6): "relu6"}.get(activation, "clamp")
