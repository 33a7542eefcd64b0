"""Names the computation of a fixed value, so that a layer is found again in another trace.

A name does not depend on the float types or on the shapes of the model's inputs. Saved models hold
these names, so a change to any of them needs a new version of the file format.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxquant import arguments
from jaxquant.model.graph import Value, View
from jaxquant.model.origins import Origin
from jaxquant.model.tracing import open_jaxpr


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]


def _name_constant(constant: Any, dtype: Any) -> str:
    array = np.asarray(constant, dtype)
    return _digest(array.astype("<f4" if arguments.is_float(dtype) else dtype).tobytes())


def _spell_jaxpr(closed: Any) -> list[Any]:
    jaxpr = open_jaxpr(closed)
    names: dict[Any, Any] = {variable: index for index, variable in enumerate(jaxpr.invars)}
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
        names[variable] = _name_constant(constant, variable.aval.dtype)

    def spell(atoms: Iterable[Any]) -> list[Any]:
        return [
            _name_constant(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            if isinstance(atom, Literal)
            else names.setdefault(atom, len(names))
            for atom in atoms
        ]

    steps = [
        [_spell_op(e.primitive.name, e.params), spell(e.invars), spell(e.outvars)]
        for e in jaxpr.eqns
    ]
    return [steps, spell(jaxpr.outvars)]


def _spell_param(param: Any) -> Any:
    """None for what has no bearing on the values, such as a sharding."""
    if isinstance(param, int | np.integer):
        return int(param)
    if isinstance(param, float | np.floating):
        return float(param)
    if isinstance(param, np.dtype):
        return None if Value((), param).is_float else param.name
    if hasattr(open_jaxpr(param), "eqns"):
        return _spell_jaxpr(param)
    return [_spell_param(item) for item in param] if isinstance(param, tuple | list) else None


def _spell_op(op: str, params: Mapping[str, Any]) -> str:
    keys = ["jaxpr"] if op == "jit" else sorted(params)
    options = ((key, _spell_param(params[key])) for key in keys)
    return op + "".join(f" {key}={option}" for key, option in options if option is not None)


def fingerprint(origin: Origin) -> str:
    names = {
        value: _digest(value.path) if value.path else _name_constant(value.constant, value.dtype)
        for value in origin.sources
    }

    def spell(view: View, with_units: bool) -> str:
        ranks: dict[Any, int] = {axis: rank for rank, axis in enumerate(sorted(view.stored_axes))}
        axes = zip(view.axes, view.shape, strict=True)
        placed = (f"[{ranks.get(axis, -1)}:{n}]" for axis, n in axes if with_units or n != 1)
        return names[view.value] + "".join(placed)

    for node in origin.nodes:
        if node.is_float_cast or node.op == "stop_gradient":
            names[node.output] = names[node.inputs[0].value]
            continue
        operands = [spell(view, not node.is_elementwise) for view in node.inputs]
        for index, value in enumerate(node.outputs):
            names[value] = _digest(f"{_spell_op(node.op, node.params)}{operands}{index}")
    return _digest(spell(origin.view, True))
