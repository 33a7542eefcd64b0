"""Rewrites primitives to work on their operands as those lie in memory.

Convolutions become channels-last, and what follows them keeps that order. A channels-first model
then has no transposes between its layers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant.model.graph import Shape, View, without_units

ELEMENTWISE = frozenset(
    "abs add and atan2 cbrt ceil clamp convert_element_type cos div eq erf erfc exp exp2 "  # noqa: SIM905
    "expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or "
    "pow rem round rsqrt select_n sign sin sqrt square stop_gradient sub tanh xor".split()
)
_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_PER_AXIS_PARAMS = {
    "reduce_window_max": _WINDOW,
    "reduce_window_min": _WINDOW,
    "reduce_window_sum": _WINDOW,
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
}
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")


class Rewrite(NamedTuple):
    """An op's new operands and parameters. Its result has the original axes in `order`."""

    inputs: list[View]
    params: dict[str, Any]
    order: Sequence[int]


def as_view(op: str, inputs: list[View], params: dict[str, Any], shape: Shape) -> View | None:
    """The result of an op that only rearranges axes."""
    if op == "transpose":
        return inputs[0].transposed(params["permutation"])
    if op == "broadcast_in_dim":
        return inputs[0].broadcast(shape, params["broadcast_dimensions"])
    if op == "copy":
        return inputs[0]
    is_reshape = op == "squeeze" or (op == "reshape" and params["dimensions"] is None)
    if is_reshape and without_units(inputs[0].shape) == without_units(shape):
        return inputs[0].reshaped(shape)
    return None


def _leading_order(inputs: list[View]) -> list[int]:
    def weight(view: View) -> tuple[int, bool, bool]:
        return len(view.stored_axes), not view.value.fixed, view.is_permuted

    return max(inputs, key=weight).memory_order


def elementwise(inputs: list[View], params: dict[str, Any], shape: Shape) -> Rewrite:
    """Leaves out the axes along which every operand is a broadcast."""
    full = [view.broadcast(shape, range(len(view.shape))) for view in inputs]
    varies = [any(view.axes[i] is not None for view in full) for i in range(len(shape))]
    compact = tuple(n if used else 1 for n, used in zip(shape, varies, strict=True))
    order = _leading_order(full)
    return Rewrite([v._replace(shape=compact).transposed(order) for v in full], params, order)


def _convolution(inputs: list[View], params: dict[str, Any]) -> Rewrite:
    """The input and the result become `[batch, *spatial, channels]`, weights `[*taps, in, out]`."""
    lhs, rhs, out = params["dimension_numbers"]
    rank = len(lhs)
    channels_last = (0, rank - 1, *range(1, rank - 1))
    taps_first = (rank - 1, rank - 2, *range(rank - 2))
    numbers = lax.ConvDimensionNumbers(channels_last, taps_first, channels_last)
    x = inputs[0].transposed((lhs[0], *lhs[2:], lhs[1]))
    weights = inputs[1].transposed((*rhs[2:], rhs[1], rhs[0]))
    return Rewrite(
        [x, weights], params | {"dimension_numbers": numbers}, (out[0], *out[2:], out[1])
    )


def _product(inputs: list[View], params: dict[str, Any]) -> Rewrite:
    """`[*shared, *rows, *summed]` times `[*summed, *shared, *columns]`, with the weights second."""
    summed, batch = params["dimension_numbers"]
    free = [
        [axis for axis in range(len(view.shape)) if axis not in (*summed[i], *batch[i])]
        for i, view in enumerate(inputs)
    ]
    x, w = (1, 0) if inputs[0].value.learned and not inputs[1].value.fixed else (0, 1)
    weights = inputs[w]
    in_result = [(x, axis) for axis in batch[x]]
    in_result += [(side, axis) for side in (0, 1) for axis in free[side]]
    # Weights that are only repeated along a batch axis are one matrix, whatever the batch size.
    shared = {
        of_x: of_w
        for of_x, of_w in zip(batch[x], batch[w], strict=True)
        if weights.axes[of_w] is not None or not weights.value.learned
    }
    rows = [axis for axis in inputs[x].memory_order if axis not in (*summed[x], *shared)]
    pairs = sorted(zip(summed[w], summed[x], strict=True))
    operands = [
        inputs[x].transposed((*shared, *rows, *(axis for _, axis in pairs))),
        weights.transposed((*(axis for axis, _ in pairs), *shared.values(), *free[w])),
    ]
    rank, depth, count = len(inputs[x].shape), len(pairs), len(shared)
    numbers = (
        (tuple(range(rank - depth, rank)), tuple(range(depth))),
        (tuple(range(count)), tuple(range(depth, depth + count))),
    )
    placed = [(x, axis) for axis in (*shared, *rows)] + [(w, axis) for axis in free[w]]
    order = [in_result.index(item) for item in placed]
    return Rewrite(operands, params | {"dimension_numbers": numbers}, order)


def _with_result_sharding(found: Rewrite) -> Rewrite:
    if (sharding := found.params.get("out_sharding")) is None:
        return found
    spec = dict(enumerate(sharding.spec))
    moved = sharding.update(spec=PartitionSpec(*map(spec.get, found.order)))
    return found._replace(params=found.params | {"out_sharding": moved})


def rewrite(op: str, inputs: list[View], params: dict[str, Any]) -> Rewrite | None:
    """None for an op that must see its operands as the model wrote them."""
    if op == "conv_general_dilated":
        return _with_result_sharding(_convolution(inputs, params))
    if op == "dot_general":
        return _with_result_sharding(_product(inputs, params))
    if op not in (*_PER_AXIS_PARAMS, *_REDUCTIONS, "concatenate"):
        return None
    order = _leading_order(inputs)
    inputs = [view.transposed(order) if view.shape else view for view in inputs]
    if op == "concatenate":
        return Rewrite(inputs, params | {"dimension": order.index(params["dimension"])}, order)
    if op in _REDUCTIONS:
        axes = tuple(sorted(order.index(axis) for axis in params["axes"]))
        kept = [axis for axis in order if axis not in params["axes"]]
        return Rewrite(inputs, params | {"axes": axes}, np.argsort(np.argsort(kept)).tolist())
    names = (name for name in _PER_AXIS_PARAMS[op] if params[name] is not None)
    permuted = {name: tuple(params[name][axis] for axis in order) for name in names}
    return Rewrite(inputs, params | permuted, order)
