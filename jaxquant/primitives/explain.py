"""Says which kernel runs each quantized op of a function, without running it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxquant import arguments
from jaxquant.primitives import selection, sharding
from jaxquant.primitives.base import QuantizedPrimitive


class Row(NamedTuple):
    op: str
    operands: str
    kernel: str = "reference"
    workspace: int = 0  # bytes
    passed_over: tuple[tuple[str, str], ...] = ()  # faster kernel families, each with the reason


class Explanation(tuple[Row, ...]):
    """The rows, in program order. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no quantized ops"
        lines = [("op", "operands", "kernel", "workspace", "passed over")]
        for row in self:
            reasons = "; ".join(f"{family}: {reason}" for family, reason in row.passed_over)
            lines.append((row.op, row.operands, row.kernel, f"{row.workspace:,} B", reasons))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


_rows: ContextVar[list[Row] | None] = ContextVar("rows", default=None)


def describe(*arrays: Any) -> str:
    return ", ".join(map(arguments.describe, arrays))


def record(op: str, operands: str, choice: Any = None) -> None:
    """Notes a kernel choice (`.kernel`, `.workspace`, `.passed_over`); None is the reference."""
    if (rows := _rows.get()) is not None:
        details = () if choice is None else (choice.kernel, choice.workspace, choice.passed_over)
        rows.append(Row(op, operands, *details))


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _trace_one_device(primitive: QuantizedPrimitive, equation: JaxprEqn, platform: str) -> None:
    params = dict(equation.params)
    device = selection.device_for(platform, params.pop("implementation"))
    avals: Sequence[Any] = [variable.aval for variable in equation.invars]
    factors = primitive.factors(*avals, **params)
    splits = factors.assign(avals)
    parts = [
        jax.ShapeDtypeStruct(sharding.local_shape(aval.shape, dims, splits), aval.dtype)
        for aval, dims in zip(avals, factors.operands, strict=True)
    ]
    mesh = equation.outvars[0].aval.sharding.mesh  # type: ignore[attr-defined]
    local = functools.partial(primitive.evaluate, device, splits, **params)
    jax.make_jaxpr(local, axis_env=list(mesh.shape.items()))(*parts)


def explain(
    fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any
) -> Explanation:
    """Lists each quantized op of `fn(*args, **kwargs)` with its kernel; print it for a table.

    Arguments may be `jax.ShapeDtypeStruct`s. `platform` is "cuda" or "cpu", by default JAX's own.
    """
    if platform is None:
        platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
    if platform not in ("cuda", "cpu", "tpu"):
        raise ValueError(f'jaxquant.explain: platform must be "cuda" or "cpu", got {platform!r}.')
    jaxpr = jax.make_jaxpr(fn)(*args, **kwargs).jaxpr
    rows: list[Row] = []
    token = _rows.set(rows)
    try:
        for equation in _equations(jaxpr):
            if isinstance(equation.primitive, QuantizedPrimitive):
                _trace_one_device(equation.primitive, equation, platform)
    finally:
        _rows.reset(token)
    return Explanation(rows)
