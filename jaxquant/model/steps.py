"""The units that a graph runs in, and the ops between layers that can run on int8."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxquant.elementwise_problem import MAX_POOL_TAPS
from jaxquant.model.activations import find_activation
from jaxquant.model.graph import Node, Value, View
from jaxquant.ops import elementwise
from jaxquant.values import QArray

_BINARY = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "max": elementwise.maximum,
    "min": elementwise.minimum,
}


@dataclass(eq=False)
class Step:
    """Nodes that run together, at the place of the last one."""

    nodes: list[Node]

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].outputs

    @property
    def output(self) -> Value:
        return self.nodes[-1].output


@dataclass(eq=False)
class IntegerOp(Step):
    """Nodes that `run(*operands, out=encoding)` replaces if int8 comes in and is wanted out."""

    name: str
    run: Callable[..., QArray]
    keeps_encoding: bool = False  # then it takes no `out`

    @property
    def operands(self) -> list[View]:
        first = self.nodes[0]
        return first.inputs[:1] if self.keeps_encoding else first.inputs


def _pool_options(node: Node) -> dict[str, Any] | None:
    """The arguments of a pooling op, if it has any for this `reduce_window` or `reduce_sum`."""
    shape, params = node.inputs[0].shape, node.params
    if node.op == "reduce_sum":
        window = tuple(n if axis in params["axes"] else 1 for axis, n in enumerate(shape))
        strides, padding = (1,) * len(shape), ((0, 0),) * len(shape)
    elif set(params["base_dilation"] + params["window_dilation"]) != {1}:
        return None
    else:
        window, strides = params["window_dimensions"], params["window_strides"]
        padding = params["padding"]
    axes = list(zip(window, strides, map(tuple, padding), strict=True))
    pooled = [i for i, axis in enumerate(axes) if axis != (1, 1, (0, 0))] or [len(shape) - 2]
    is_possible = (
        max(len(shape) - 4, 0) <= pooled[0]
        and pooled[-1] < len(shape) - 1
        and all(isinstance(n, int) for n in window)
        and math.prod(window) <= MAX_POOL_TAPS
        and all(0 <= pad < n for n, _, pads in axes for pad in pads)
    )
    own = slice(pooled[0], -1)
    options = {"window": window[own], "strides": strides[own], "padding": padding[own]}
    return options if is_possible else None


def _pooling(node: Node) -> IntegerOp | None:
    if (options := _pool_options(node)) is None:
        return None
    if node.op == "reduce_window_max":
        return IntegerOp(
            [node], "max_pool", functools.partial(elementwise.max_pool, **options), True
        )
    division = node.output.only_user
    if division is None or division.op != "div" or not division.inputs[0].is_plain:
        return None
    if division.inputs[1].value.scalar != math.prod(options["window"]):
        return None
    return IntegerOp(
        [node, division], "avg_pool", functools.partial(elementwise.avg_pool, **options)
    )


def _binary(node: Node) -> IntegerOp | None:
    """An op on two activations, or a clamp. A product with parameters is more exact in float."""
    fixed = [view.value for view in node.inputs if view.value.fixed]
    if fixed and not (node.op in ("max", "min") and fixed[0].scalar is not None):
        return None
    activation, nodes = find_activation(node.output)
    op = _BINARY[node.op]
    return IntegerOp([node, *nodes], op.__name__, functools.partial(op, activation=activation))


def _zero_padding(node: Node) -> IntegerOp | None:
    config = node.params["padding_config"]
    if node.inputs[1].value.scalar != 0:
        return None

    def pad(x: QArray) -> QArray:
        zero = jnp.asarray(x.params.zero_point).astype(x.dtype)
        return QArray(node.primitive.bind(x.codes, zero, padding_config=config), x.params)

    return IntegerOp([node], "pad", pad, True)


def find_integer_op(node: Node) -> IntegerOp | None:
    if len(node.outputs) != 1 or node.output.fixed or not node.output.is_float:
        return None
    if node.is_float_cast or (node.op == "reshape" and node.params["dimensions"] is None):
        return IntegerOp([node], "reshape", lambda x: x, True)
    if node.op in ("reduce_window_max", "reduce_window_sum", "reduce_sum"):
        return _pooling(node)
    if node.op in _BINARY and node.is_elementwise:
        return _binary(node)
    if node.op == "pad":
        return _zero_padding(node)
    if node.op == "concatenate":
        axis = node.params["dimension"]
        return IntegerOp(
            [node], "concatenate", lambda *xs, out: elementwise.concatenate(xs, axis, out=out)
        )
    return None
