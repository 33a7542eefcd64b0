"""Groups a graph into steps, and decides which activations are held in int8.

An activation's encoding is named by its role, such as the input of some layer. Roles, unlike
places in the graph, are the same for every batch size.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxquant.model import sites
from jaxquant.model.graph import Block, Node, Value
from jaxquant.model.parameters import Names
from jaxquant.model.qmodel import Recipe
from jaxquant.model.sites import Site
from jaxquant.model.steps import IntegerOp, Step, find_integer_op
from jaxquant.model.tracing import CONTRACTIONS, Graph
from jaxquant.values import QParams


@dataclass(eq=False)
class Lookup(Step):
    """Rows of an embedding, read from the quantized layer that it is tied to."""

    layer: str


@dataclass(eq=False)
class Program:
    block: Block
    steps: list[Step]
    loops: tuple[Node, ...] = ()  # the scans over stacked layers around it
    integer_ops: set[Step] = field(default_factory=set)
    held: set[Value] = field(default_factory=set)  # in int8 only
    roles: dict[Value, list[str]] = field(default_factory=dict)  # of each value that is quantized


def find_sites(block: Block, known: Mapping[str, Recipe] | None = None) -> list[Site]:
    found: list[Site] = []
    taken: set[Node] = set()
    # Of two layers that meet in a sum, the later takes the earlier as its residual.
    for node in reversed(list(block.walk())):
        is_layer = node.op in CONTRACTIONS and sites.obstacle(node) is None
        if is_layer and (site := sites.find_site(node, known, taken)):
            found.append(site)
            taken.update(site.nodes)
    return found[::-1]


class Plan:
    """How one graph runs on some quantized layers.

    Without `encodings`, as in calibration, every role is taken to have one.
    """

    def __init__(
        self, graph: Graph, recipes: Iterable[Recipe], encodings: Mapping[str, Any] | None
    ) -> None:
        self.graph, self._encodings = graph, encodings
        known = {recipe.fingerprint: recipe for recipe in recipes}
        self.recipes = {site: known[site.fingerprint] for site in find_sites(graph.block, known)}
        uses = Names("@")
        self.labels = {site: uses.unique(recipe.name) for site, recipe in self.recipes.items()}
        self._sites = {site.nodes[0]: site for site in self.recipes}
        self._stacked = {loop for site in self.recipes for loop in site.weights.loops}
        self._tables = {
            fingerprint.partition(":")[0]: recipe.name
            for fingerprint, recipe in known.items()
            if ":dense" in fingerprint and set(fingerprint).isdisjoint("*/~")
        }
        self.programs: dict[Block, Program] = {}
        self._add_program(graph.block, ())

    def input_role(self, site: Site) -> str | None:
        is_static = self.recipes[site].scheme.activations == "static"
        return f"{self.labels[site]}:input" if is_static else None

    def _add_program(self, block: Block, loops: tuple[Node, ...]) -> None:
        steps = [self._sites[node] for node in block.nodes if node in self._sites]
        program = Program(block, list(steps), loops)
        taken = {node for step in steps for node in step.nodes}
        for node in block.nodes:
            if node not in taken:
                step = self._step_at(node)
                program.steps.append(step)
                taken.update(step.nodes)
            for inner in node.blocks:
                self._add_program(inner, (*loops, node) if node in self._stacked else loops)
        program.steps.sort(key=lambda step: step.nodes[-1].position)
        self._hold_in_int8(program)
        self.programs[block] = program

    def _step_at(self, node: Node) -> Step:
        if (table := sites.table_fingerprint(node)) in self._tables:
            return Lookup([node], self._tables[table])
        return find_integer_op(node) or Step([node])

    def _is_static(self, role: str) -> bool:
        return self._encodings is None or isinstance(self._encodings.get(role), QParams)

    def _hold_in_int8(self, program: Program) -> None:
        """A value is held in int8 if every reader takes int8 and its writer can give it."""
        roles: dict[Value, list[str]] = defaultdict(list)  # the last reader's first
        read_as_float = {view.value for view in program.block.outputs}

        def is_wanted(value: Value) -> bool:
            found = roles[value]
            return bool(found) and value not in read_as_float and all(map(self._is_static, found))

        for step in reversed(program.steps):
            if isinstance(step, Site):
                if role := self.input_role(step):
                    roles[step.geometry.x.value].append(role)
                    if step.residual and is_wanted(step.output):
                        roles[step.residual.value].append(f"{self.labels[step]}:residual")
                else:
                    read_as_float.update(v.value for v in (step.geometry.x, step.residual) if v)
            elif isinstance(step, IntegerOp) and is_wanted(step.output):
                after = roles[step.output]
                for index, view in enumerate(step.operands):
                    own = [f"{after[-1]}<{step.name}{index}"]
                    roles[view.value] += after if step.keeps_encoding else own
            else:
                read_as_float.update(view.value for node in step.nodes for view in node.inputs)

        for step in program.steps:
            if isinstance(step, Site):
                x = step.geometry.x.value
                if (role := self.input_role(step)) and x not in program.held:
                    program.roles.setdefault(x, []).append(role)
            elif not isinstance(step, IntegerOp) or program.held.isdisjoint(
                view.value for view in step.operands
            ):
                continue
            if is_wanted(step.output):
                program.held.add(step.output)
                if isinstance(step, IntegerOp):
                    program.integer_ops.add(step)
                if not (isinstance(step, IntegerOp) and step.keeps_encoding):
                    program.roles[step.output] = roles[step.output][::-1]
