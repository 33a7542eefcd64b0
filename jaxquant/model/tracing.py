"""Traces a model, and turns its jaxpr into a graph."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxquant import arguments
from jaxquant.model import layouts
from jaxquant.model.graph import Block, Node, Value, View
from jaxquant.model.parameters import Skeleton, split

CONTRACTIONS = ("conv_general_dilated", "dot_general", "ragged_dot_general")
_CALLS = ("jit", "closed_call", "call", "remat2", "checkpoint")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Graph(NamedTuple):
    block: Block
    parameters: dict[str, Value]
    constants: dict[Value, Any]
    result_tree: Any


def _inner_ops(params: Mapping[str, Any]) -> Iterator[str]:
    """The primitives in all the jaxprs under an equation."""
    for jaxpr in jaxprs_in_params(params):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from _inner_ops(equation.params)


def holds_contraction(params: Mapping[str, Any]) -> bool:
    return any(op in CONTRACTIONS for op in _inner_ops(params))


def _is_transparent(op: str, params: Mapping[str, Any]) -> bool:
    """A custom derivative is kept whole, unless it hides a layer or is a clamp such as ReLU."""
    if op in _CUSTOM_DERIVATIVES:
        is_clamp = set(_inner_ops(params)) - {"jit"} in ({"max"}, {"max", "min"})
        return (is_clamp and op == "custom_jvp_call") or holds_contraction(params)
    return op in _CALLS


def _names_mesh_axes(params: Mapping[str, Any]) -> bool:
    shardings = (params.get(name) for name in ("sharding", "out_sharding"))
    return any(any(getattr(sharding, "spec", ())) for sharding in shardings)


def open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _value_of(variable: Any) -> Value:
    return Value(variable.aval.shape, variable.aval.dtype)


class _Builder:
    def __init__(self) -> None:
        self.constants: dict[Value, Any] = {}
        self._positions = itertools.count()

    def inline(self, block: Block, closed: Any, operands: Sequence[View]) -> list[View]:
        jaxpr = open_jaxpr(closed)
        views = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            views[variable] = self._constant(variable, array)

        def read(atom: Any) -> View:
            return self._constant(atom, atom.val) if isinstance(atom, Literal) else views[atom]

        for equation in jaxpr.eqns:
            results = self._equation(block, equation, [read(atom) for atom in equation.invars])
            views.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, variable: Any, array: Any) -> View:
        value = _value_of(variable)
        self.constants[value] = array
        is_number = not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
        if is_number and not isinstance(array, jax.core.Tracer):
            value.fixed, value.constant = True, array
            is_real = arguments.is_float(value.dtype) or arguments.is_integer(value.dtype)
            if is_real and not value.shape:
                value.scalar = float(np.asarray(array, value.dtype))
        return value.view

    def _add(self, block: Block, node: Node, outputs: list[Value]) -> list[View]:
        node.outputs, node.position = outputs, next(self._positions)
        sources = [view.value for view in node.inputs]
        fixed = not (node.blocks or node.has_effects) and all(value.fixed for value in sources)
        for value in outputs:
            value.node, value.fixed = node, fixed
            value.learned = fixed and any(source.learned for source in sources)
        is_cast = node.op == "convert_element_type" and arguments.is_float(node.output.dtype)
        if is_cast and sources[0].scalar is not None:
            node.output.scalar = float(np.asarray(sources[0].scalar, node.output.dtype))
        block.nodes.append(node)
        return [value.view for value in outputs]

    def _equation(self, block: Block, equation: Any, inputs: list[View]) -> list[View]:
        op, params = equation.primitive.name, equation.params
        if _is_transparent(op, params):
            return self.inline(block, params.get("call_jaxpr") or params["jaxpr"], inputs)
        node = Node(op, inputs, params, equation.primitive, has_effects=bool(equation.effects))
        outputs = [_value_of(variable) for variable in equation.outvars]
        if op in ("scan", "cond", "while") and holds_contraction(params):
            {"scan": self._scan, "cond": self._cond, "while": self._while}[op](node, outputs)
            return self._add(block, node, outputs)
        if len(outputs) != 1 or (_names_mesh_axes(params) and op not in CONTRACTIONS):
            return self._add(block, node, outputs)

        [output], shape = outputs, outputs[0].shape
        if view := layouts.as_view(op, inputs, params, shape):
            return [view]
        node.is_elementwise = op in layouts.ELEMENTWISE
        if node.is_elementwise:
            rewrite = layouts.elementwise(inputs, params, shape)
            output.shape = rewrite.inputs[0].shape
        elif found := layouts.rewrite(op, inputs, params):
            rewrite = found
            output.shape = tuple(shape[axis] for axis in rewrite.order)
        else:
            return self._add(block, node, outputs)
        node.inputs, node.params = rewrite.inputs, rewrite.params
        [view] = self._add(block, node, outputs)
        return [view.transposed(np.argsort(rewrite.order))._replace(shape=shape)]

    def _block(self, closed: Any, captured: Sequence[View], block: Block | None = None) -> Block:
        """Fixed operands are read in place; the others, and any that follow, become inputs."""
        block = block or Block()
        operands = []
        for variable, view in itertools.zip_longest(open_jaxpr(closed).invars, captured):
            if view is None or not view.value.fixed:
                block.inputs.append(_value_of(variable))
                view = block.inputs[-1].view
            operands.append(view)
        block.outputs = self.inline(block, closed, operands)
        return block

    def _cond(self, node: Node, outputs: list[Value]) -> None:
        index, *operands = node.inputs
        node.blocks = [self._block(branch, operands) for branch in node.params["branches"]]
        node.inputs = [index, *_varying(operands)]
        node.params = {}

    def _while(self, node: Node, outputs: list[Value]) -> None:
        params, inputs = node.params, node.inputs
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        for_test, for_body = inputs[:first], inputs[first:second]
        node.blocks = [
            self._block(params["cond_jaxpr"], for_test),
            self._block(params["body_jaxpr"], for_body),
        ]
        node.inputs = [*_varying(for_test), *_varying(for_body), *inputs[second:]]
        node.params = {"counts": (len(_varying(for_test)), len(_varying(for_body)))}

    def _scan(self, node: Node, outputs: list[Value]) -> None:
        # Ranks tell the operands apart in every version of JAX, which the parameters do not.
        closed, inputs = node.params["jaxpr"], node.inputs
        body = open_jaxpr(closed)
        carried = _count_same_rank(body.outvars, outputs)
        unscanned = _count_same_rank(body.invars, inputs)
        shared, stacks = inputs[: unscanned - carried], inputs[unscanned:]
        block = Block()
        slices: list[Any] = [None] * carried
        for variable, stack in zip(body.invars[unscanned:], stacks, strict=True):
            each = Node("each", [stack], {"loop": node})
            slices += (
                self._add(block, each, [_value_of(variable)]) if stack.value.learned else [None]
            )
        node.blocks = [self._block(closed, [*shared, *slices], block)]
        scanned = [stack for stack in stacks if not stack.value.learned]
        node.inputs = [*_varying(shared), *inputs[len(shared) : unscanned], *scanned]
        options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
        node.params = {"counts": (len(_varying(shared)), carried), "options": options}


def _varying(views: Sequence[View]) -> list[View]:
    return [view for view in views if not view.value.fixed]


def _count_same_rank(variables: Sequence[Any], arrays: Sequence[Any]) -> int:
    return sum(v.aval.ndim == len(a.shape) for v, a in zip(variables, arrays, strict=True))


def _prune(block: Block, live: set[Value]) -> None:
    """Drops what no result needs, and notes the users of the rest."""
    for view in block.outputs:
        view.value.is_result = True
        live.add(view.value)
    kept = []
    for node in reversed(block.nodes):
        if node.has_effects or not live.isdisjoint(node.outputs):
            kept.append(node)
            for inner in node.blocks:
                _prune(inner, live)
            for view in node.inputs:
                live.add(view.value)
                view.value.users.append(node)
    block.nodes = kept[::-1]


def trace(
    apply: Callable[..., Any],
    skeleton: Skeleton,
    parameters: Mapping[str, jax.ShapeDtypeStruct],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Graph, list[Any]]:
    """The graph of `apply(params, *args, **kwargs)`, and the arrays that are its inputs."""
    call, inputs = split((args, kwargs))

    def flat(weights: list[Any], arrays: list[Any]) -> Any:
        args, kwargs = call.fill(zip(inputs, arrays, strict=True))
        return apply(skeleton.fill(zip(parameters, weights, strict=True)), *args, **kwargs)

    tracer = jax.make_jaxpr(flat, return_shape=True)
    closed, result = tracer(list(parameters.values()), list(inputs.values()))
    values = [_value_of(variable) for variable in closed.jaxpr.invars]
    named = dict(zip(parameters, values, strict=False))
    for path, value in named.items():
        value.path, value.fixed, value.learned = path, True, True
    builder, block = _Builder(), Block(values[len(named) :])
    block.outputs = builder.inline(block, closed, [value.view for value in values])
    _prune(block, set())
    graph = Graph(block, named, builder.constants, jax.tree.structure(result))
    return graph, list(inputs.values())
