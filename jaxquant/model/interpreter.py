"""Runs a plan in float, as the model was written. Subclasses watch it or replace its steps."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.model.graph import Block, Node, Value, View
from jaxquant.model.planning import Plan, Program
from jaxquant.model.steps import Step
from jaxquant.values import QArray


class Scope(NamedTuple):
    """One run of a block."""

    program: Program
    arrays: ChainMap[Any, Any]  # by value; also what `Interpreter.stacked` names
    position: Mapping[Node, int]  # in the enclosing scans, when they run step by step

    def read(self, view: View, compact: bool = False) -> Any:
        arrange, array = view.read_compact if compact else view.read, self.arrays[view.value]
        if isinstance(array, QArray):
            return QArray(arrange(array.codes), array.params)
        return arrange(array)


class Interpreter:
    """With `step_by_step`, control flow runs in Python, so that every array can be looked at."""

    def __init__(self, plan: Plan, step_by_step: bool) -> None:
        self.plan, self._step_by_step = plan, step_by_step
        self._schedules: dict[Block, list[tuple[Step, set[Value]]]] = {}
        self.needed = self._schedule(plan.graph.block)

    def reads(self, step: Step) -> list[View]:
        return [view for node in step.nodes for view in node.inputs]

    def stacked(self, loop: Node) -> list[Any]:
        """The keys of the arrays, other than values, of which each step of a scan takes a slice."""
        return []

    def run_step(self, step: Step, scope: Scope) -> None:
        for node in step.nodes:
            if node.blocks:
                control = {"scan": self._scan, "cond": self._cond, "while": self._while}[node.op]
                with self._unless_step_by_step(jit=False):
                    results = control(node, scope, [scope.read(view) for view in node.inputs])
            elif node.op == "each":  # the scan has put it there
                continue
            else:
                results = node.evaluate([scope.arrays[view.value] for view in node.inputs])
            scope.arrays.update(zip(node.outputs, results, strict=True))

    def run(self, parameters: Mapping[str, Any], inputs: Sequence[Any], extra: Any = ()) -> Any:
        graph = self.plan.graph
        arrays = ChainMap[Any, Any](graph.constants | dict(extra))
        arrays.update((graph.parameters[path], array) for path, array in parameters.items())
        scope = Scope(self.plan.programs[graph.block], arrays, {})
        results = self._run_block(graph.block, scope, [jnp.asarray(x) for x in inputs])
        return graph.result_tree.unflatten(map(jnp.asarray, results))

    def _schedule(self, block: Block) -> set[Value]:
        """Lists the steps that are needed, each with what dies after it; returns what comes in."""
        live = {view.value for view in block.outputs}
        schedule = []
        for step in reversed(self.plan.programs[block].steps):
            if step.nodes[0].has_effects or not live.isdisjoint(step.outputs):
                read = {view.value for view in self.reads(step)}
                read.update(*map(self._schedule, step.nodes[0].blocks))
                written = {value for node in step.nodes for value in node.outputs}
                schedule.append((step, (read | written) - live))
                live |= read
                live -= written
        self._schedules[block] = schedule[::-1]
        return live - set(block.inputs)

    @contextlib.contextmanager
    def _unless_step_by_step(self, jit: bool) -> Iterator[None]:
        with jax.disable_jit(not jit) if self._step_by_step else contextlib.nullcontext():
            yield

    def _run_block(self, block: Block, outer: Scope, inputs: Sequence[Any]) -> list[Any]:
        own = dict(zip(block.inputs, inputs, strict=True))
        scope = Scope(self.plan.programs[block], outer.arrays.new_child(own), outer.position)
        with self._unless_step_by_step(jit=True):
            for step, dead in self._schedules[block]:
                self.run_step(step, scope)
                for value in dead:
                    own.pop(value, None)
            return [scope.read(view) for view in block.outputs]

    def _function(self, block: Block, scope: Scope, shared: list[Any]) -> Callable[..., list[Any]]:
        return lambda operands: self._run_block(block, scope, [*shared, *operands])

    def _cond(self, node: Node, scope: Scope, operands: list[Any]) -> list[Any]:
        branches = [self._function(block, scope, []) for block in node.blocks]
        return lax.switch(operands[0], branches, operands[1:])

    def _while(self, node: Node, scope: Scope, operands: list[Any]) -> list[Any]:
        first, second = np.cumsum(node.params["counts"])
        test = self._function(node.blocks[0], scope, operands[:first])
        body = self._function(node.blocks[1], scope, operands[first:second])
        return lax.while_loop(lambda carry: test(carry)[0], body, operands[second:])

    def _scan(self, node: Node, scope: Scope, operands: list[Any]) -> list[Any]:
        [block], (shared, carried), options = (
            node.blocks,
            node.params["counts"],
            node.params["options"],
        )
        slices = [step.nodes[0] for step, _ in self._schedules[block] if step.nodes[0].op == "each"]
        stacks = {each.output: scope.read(each.inputs[0]) for each in slices}
        stacks |= {key: scope.arrays[key] for key in self.stacked(node)}

        def body(carry: list[Any], step: Any) -> tuple[list[Any], list[Any]]:
            index, parts, xs = step
            inner = scope._replace(
                arrays=scope.arrays.new_child(dict(zip(stacks, parts, strict=True))),
                position={} if index is None else {**scope.position, node: int(index)},
            )
            results = self._run_block(block, inner, [*operands[:shared], *carry, *xs])
            return results[:carried], results[carried:]

        indices = np.arange(options["length"]) if self._step_by_step else None
        scanned = indices, list(stacks.values()), operands[shared + carried :]
        carry, ys = lax.scan(body, operands[shared : shared + carried], scanned, **options)
        return [*carry, *ys]
