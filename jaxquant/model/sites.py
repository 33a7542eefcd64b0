"""Finds the layers of a graph, and what can be folded and fused into each."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxquant import geometry
from jaxquant.epilogue import IDENTITY
from jaxquant.model.activations import find_activation
from jaxquant.model.fingerprints import fingerprint
from jaxquant.model.graph import Node, Shape, Value, View
from jaxquant.model.origins import Origin
from jaxquant.model.steps import Step
from jaxquant.ops.contraction import conv, conv_transpose, dense
from jaxquant.problem import Axis, Contraction

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
NO_INPUT = "neither operand depends on the model's inputs"


class Fold(NamedTuple):
    """`y + v`, `y - v`, `y * v`, `y / v` or ("~") `v - y`, with one fixed `v` for each channel."""

    sign: str
    vector: Origin


class Geometry(NamedTuple):
    """A convolution or a product, as the ops take it."""

    op: str
    x: View
    x_shape: Shape
    weights_shape: Shape  # [*taps, in, out]
    channel_axes: tuple[int, ...]  # of the node's result
    options: dict[str, Any]
    shared_axes: int = 0  # a batched product runs as a convolution with a group for each matrix

    @property
    def groups(self) -> int:
        return self.options.get("groups", 1)

    @property
    def axes(self) -> tuple[Axis, ...]:
        taps = self.weights_shape[:-2]
        if self.op == "dense":
            return ()
        window = (self.options[name] for name in ("strides", "padding", "dilation"))
        if self.op == "conv":
            return geometry.conv_axes(self.op, self.x_shape[1:-1], taps, *window)
        return geometry.transposed_axes(self.op, taps, *window, 0, "jax")  # type: ignore[call-arg]

    @property
    def problem(self) -> Contraction:
        """The bare sum."""
        return Contraction(self.axes, self.groups, 8, None, IDENTITY, np.dtype(np.float32))

    def call(self, *operands: Any, **epilogue: Any) -> Any:
        op: Any = {"dense": dense, "conv": conv, "conv_transpose": conv_transpose}[self.op]
        return op(*operands, **self.options, **epilogue)


@dataclass(eq=False)
class Site(Step):
    """One use of a layer: a contraction with its folds, its residual and its activation."""

    geometry: Geometry
    weights: Origin
    fingerprint: str
    folds: list[Fold] = field(default_factory=list)
    residual: View | None = None
    activation: Any = None


def _convolution(node: Node) -> Geometry:
    (x, weights), params = node.inputs, node.params
    is_transposed = max(params["lhs_dilation"]) > 1
    options = {
        "strides": params["lhs_dilation" if is_transposed else "window_strides"],
        "padding": params["padding"],
        "dilation": params["rhs_dilation"],
        "groups": params["feature_group_count"],
    }
    op = "conv_transpose" if is_transposed else "conv"
    return Geometry(op, x, x.shape, weights.shape, (len(x.shape) - 1,), options)


def _product(node: Node) -> Geometry:
    x, weights = node.inputs
    (summed, _), (shared, _) = node.params["dimension_numbers"]
    rows = range(len(shared), len(x.shape) - len(summed))
    row_shape = tuple(x.shape[axis] for axis in rows)
    depth, out = math.prod(weights.shape[: len(summed)]), math.prod(weights.shape[len(summed) :])
    channels = (*shared, *range(rows.stop, len(node.output.shape)))
    if not shared:
        return Geometry("dense", x, (*row_shape, depth), (depth, out), channels, {})
    groups = math.prod(x.shape[: len(shared)])
    options = {"strides": 1, "padding": 0, "dilation": 1, "groups": groups}
    x, x_shape = x.transposed((*rows, *shared, *summed)), (math.prod(row_shape), 1, groups * depth)
    return Geometry("conv", x, x_shape, (1, depth, out), channels, options, len(shared))


def obstacle(node: Node) -> str | None:
    """Why a contraction cannot be a quantized layer."""
    x, weights = (view.value for view in node.inputs[:2])
    if node.op not in ("conv_general_dilated", "dot_general"):
        return f"there is no quantized {node.op}"
    if x.fixed and weights.fixed:
        return NO_INPUT
    if not weights.learned:
        if x.learned:
            return "the parameters are the convolution's input, not its kernel"
        if x.fixed or weights.fixed:
            return "its matrix or kernel is a constant, not a parameter"
        return "both operands depend on the model's inputs"
    if not all(value.is_float for value in (x, weights, node.output)):
        return f"it multiplies {x.dtype} by {weights.dtype}, not real floats of 16 bits or more"
    if 0 in node.inputs[1].shape:
        return "its weights are empty"
    if node.op == "dot_general":
        return None if node.params["dimension_numbers"][0][0] else "it sums over no axis"
    params = node.params
    if not 1 <= len(params["window_strides"]) <= 3:
        return "it does not have 1 to 3 spatial axes"
    if params["batch_group_count"] != 1:
        return "it has batch groups"
    if max(params["lhs_dilation"]) > 1 and max(params["window_strides"]) > 1:
        return "it has both a stride and an input dilation"
    return None


def _other_operand(user: Node, y: Value, shape: Shape) -> View | None:
    """What a binary op combines with `y`, laid out like a result of `shape`."""
    if user.op not in _SIGNS or not user.is_elementwise:
        return None
    own, other = user.inputs if user.inputs[0].value is y else user.inputs[::-1]
    return other.reshaped(shape) if own.is_plain else None


def _as_fold(user: Node, y: Value, site: Site) -> Fold | None:
    other = _other_operand(user, y, site.nodes[0].output.shape)
    channels = site.geometry.channel_axes
    # A plain number may come from the input's shape, as in a mean, so it cannot be baked in.
    if other is None or not other.value.fixed or not (other.value.learned or other.stored_axes):
        return None
    if any(axis is not None and i not in channels for i, axis in enumerate(other.axes)):
        return None
    sign = _SIGNS[user.op]
    if user.inputs[0].value is not y:
        sign = {"-": "~", "/": ""}.get(sign, sign)
    vector = Origin(other.transposed(channels))
    return Fold(sign, vector) if sign and set(vector.loops) <= set(site.weights.loops) else None


def _cast_after(y: Value) -> Node | None:
    user = y.only_user
    return user if user and user.is_float_cast and user.inputs[0].is_plain else None


def _absorb_casts(site: Site) -> None:
    while cast := _cast_after(site.output):
        site.nodes.append(cast)


def _with_each_fold(node: Node, taken: Container[Node]) -> Iterator[Site]:
    """The bare contraction, then the same with one more fold each time."""
    shape = _product(node) if node.op == "dot_general" else _convolution(node)
    weights = Origin(node.inputs[1])
    kind = f"{shape.op}{'x'.join(map(str, shape.weights_shape))}g{shape.groups}"
    site = Site([node], shape, weights, f"{fingerprint(weights)}:{kind}")
    while True:
        _absorb_casts(site)
        yield site
        user = site.output.only_user
        if user is None or user in taken or not (fold := _as_fold(user, site.output, site)):
            return
        longer = f"{site.fingerprint}{fold.sign}{fingerprint(fold.vector)}"
        site = Site([*site.nodes, user], shape, weights, longer, [*site.folds, fold])


def find_site(node: Node, known: Container[str] | None, taken: Container[Node]) -> Site | None:
    """The longest layer at a contraction: among the `known` fingerprints, if there are any yet."""
    options = [s for s in _with_each_fold(node, taken) if known is None or s.fingerprint in known]
    if not options:
        return None
    site = options[-1]
    user = site.output.only_user
    if user and user.op == "add" and user not in taken and not site.geometry.shared_axes:
        other = _other_operand(user, site.output, node.output.shape)
        if other and other.compact_shape == other.shape:
            site.residual = other
            site.nodes.append(user)
    site.activation, nodes = find_activation(site.output)
    site.nodes += nodes
    _absorb_casts(site)
    return site


def table_fingerprint(node: Node) -> str | None:
    """For a lookup of whole rows of a fixed matrix, that of a layer with those rows as outputs."""
    if node.op != "gather" or not node.inputs[0].value.learned or node.output.fixed:
        return None
    table, numbers = node.inputs[0], node.params["dimension_numbers"]
    takes_rows = (
        len(table.shape) == 2
        and tuple(node.params["slice_sizes"]) == (1, table.shape[1])
        and numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and numbers.offset_dims == (len(node.output.shape) - 1,)
    )
    origin = Origin(table.transposed((1, 0))) if takes_rows else None
    return fingerprint(origin) if origin and not origin.loops else None
