"""Lists the contractions that stay in float, each with the reason."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from jaxquant.model.graph import Node, View
from jaxquant.model.origins import Origin
from jaxquant.model.sites import obstacle
from jaxquant.model.tracing import CONTRACTIONS, Graph, holds_contraction

_PICKS = ("dynamic_slice", "gather")


class FloatLayer(NamedTuple):
    node: Node
    name: str
    op: str
    reason: str


def _largest_parameter(views: list[View]) -> str | None:
    learned = [view for view in views if view.value.learned]
    largest = max(learned, key=lambda view: math.prod(view.value.shape), default=None)
    return Origin(largest).paths[0] if largest else None


def _picked_parameter(view: View) -> str | None:
    """The parameter that an operand is a part of, if an index from the inputs picks that part."""
    node = view.value.node
    while node and node.op in ("convert_element_type", "reshape"):
        node = node.inputs[0].value.node
    return _largest_parameter(node.inputs[:1]) if node and node.op in _PICKS else None


def float_layers(
    graph: Graph, quantized: Container[Node], notes: Mapping[str, str]
) -> Iterator[FloatLayer]:
    """`notes` says why the scheme passed over a path."""
    for node in graph.block.walk():
        if node.op in CONTRACTIONS and node not in quantized:
            path = _largest_parameter(node.inputs)
            reason = obstacle(node) or notes.get(
                path or "", "the function that was quantized did not use it in this way"
            )
            if path is None and (
                path := next(filter(None, map(_picked_parameter, node.inputs)), None)
            ):
                reason = "its weights are picked by an index that is known only at run time"
            op = "conv" if node.op == "conv_general_dilated" else "dense"
            yield FloatLayer(node, path or "(no parameter)", op, reason)
        elif not node.blocks and holds_contraction(node.params):
            path = _largest_parameter(node.inputs)
            reason = f"it is inside {node.op}, which is not looked into"
            yield FloatLayer(node, path or "(no parameter)", node.op, reason)
