"""Where a fixed value comes from: its parameters, its loops and its array."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant.model.graph import Node, Value, View

Position = Mapping[Node, int]  # the step that each enclosing scan is at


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
