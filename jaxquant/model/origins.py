"""Where a fixed value comes from: its parameters, its loops, its fingerprint and its array."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant import arguments
from jaxquant.model.graph import Node, Value, View
from jaxquant.model.tracing import inner_ops

Position = Mapping[Node, int]  # the step that each enclosing scan is at


def is_float_cast(node: Node) -> bool:
    return node.op == "convert_element_type" and all(
        arguments.is_float(value.dtype) for value in (node.inputs[0].value, node.output)
    )


def _whole_numbers(param: Any) -> Any:
    """A parameter made of integers, as JSON would hold it; None for any other."""
    if isinstance(param, tuple | list):
        return [_whole_numbers(item) for item in param]
    return int(param) if isinstance(param, int | np.integer) else None


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]


class Origin:
    """All that a view of a fixed value is computed from."""

    def __init__(self, view: View) -> None:
        self.view = view
        nodes: set[Node] = set()
        self.sources: set[Value] = set()
        pending = [view.value]
        while pending:
            value = pending.pop()
            if value.node is None:
                self.sources.add(value)
            elif value.node not in nodes:
                nodes.add(value.node)
                pending += [operand.value for operand in value.node.inputs]
        self.nodes = sorted(nodes, key=lambda node: node.position)

    @property
    def paths(self) -> list[str]:
        """The parameters, the largest first."""
        sized = ((-math.prod(v.shape), v.path) for v in self.sources if v.path is not None)
        return [path for _, path in sorted(sized)]

    @property
    def loops(self) -> tuple[Node, ...]:
        """The scans at each step of which it has another value, the outermost first."""
        return tuple(dict.fromkeys(n.params["loop"] for n in self.nodes if n.op == "each"))

    def fingerprint(self) -> str:
        """Names the computation, whatever the float types and the shapes of the model's inputs.

        Saved models hold fingerprints, so a change here needs a new version of the file format.
        """
        names = {value: _name_source(value) for value in self.sources}

        def spell(view: View, axes: list[int]) -> str:
            ranks = {axis: rank for rank, axis in enumerate(sorted(view.stored_axes))}
            placed = [(ranks.get(view.axes[i], -1), view.shape[i]) for i in axes]  # type: ignore[arg-type]
            return names[view.value] + "".join(f"[{rank}:{size}]" for rank, size in placed)

        for node in self.nodes:
            if is_float_cast(node) or node.op == "stop_gradient":
                names[node.output] = names[node.inputs[0].value]
                continue
            operands = [
                spell(
                    view, [i for i, n in enumerate(view.shape) if n != 1 or not node.is_elementwise]
                )
                for view in node.inputs
            ]
            numbers = {key: _whole_numbers(node.params[key]) for key in sorted(node.params)}
            options = {key: number for key, number in numbers.items() if number is not None}
            inner = [op for op in inner_ops(node.params) if op != "jit"]
            for index, value in enumerate(node.outputs):
                names[value] = _digest(f"{node.op}{options}{inner}{operands}{index}")
        return _digest(spell(self.view, list(range(len(self.view.shape)))))

    def evaluate(self, parameters: Mapping[str, Any], position: Position) -> np.ndarray:
        """The view's float32 array."""
        arrays = {v: v.constant if v.path is None else parameters[v.path] for v in self.sources}
        for node in self.nodes:
            operands = [arrays[view.value] for view in node.inputs]
            if node.op == "each":
                results = [node.inputs[0].read(operands[0])[position[node.params["loop"]]]]
            else:
                results = node.evaluate(operands)
            arrays.update(zip(node.outputs, results, strict=True))
        compact = self.view.read_compact(np.asarray(arrays[self.view.value], np.float32))
        return np.broadcast_to(compact, self.view.shape)


def _name_source(value: Value) -> str:
    if value.path is not None:
        return _digest(value.path)
    array = np.asarray(value.constant, value.dtype)
    return _digest((array.astype("<f4") if arguments.is_float(value.dtype) else array).tobytes())
