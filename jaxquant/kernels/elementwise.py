"""Chooses the kernels of the ops that are not contractions, and calls them."""

import math
from typing import Any

import jax
import numpy as np

from jaxquant.elementwise_problem import (
    FUNCTIONS,
    Concatenation,
    Pointwise,
    Pooling,
    Task,
    Tensors,
)
from jaxquant.epilogue import IDENTITY
from jaxquant.kernels import cpu
from jaxquant.kernels.attributes import activation_attribute
from jaxquant.kernels.contraction import Choice
from jaxquant.native import Device
from jaxquant.values import Dynamic, QArray

MAX_AXES = 8

_TABLE_BYTES = 256 * 256
_COSTLY = ("power", "arctan2")
# The elements from which a table repays the launch that builds it.
_TABLE_FROM_COSTLY, _TABLE_FROM_CHEAP = 2**22, 2**23

_PARTIALS_BYTES = 8 * 1024
_BLOCK_BYTES = 64 * 1024  # of a row, in the registers of one block


def _table_threshold(task: Pointwise, device: Device) -> int | None:
    if task.op == "quantize":
        return None
    if device.platform == "cpu":
        return cpu.table_threshold(task.op)
    costly = task.op in _COSTLY or task.activation.kind != "clamp"
    return _TABLE_FROM_COSTLY if costly else _TABLE_FROM_CHEAP


def _table_obstacle(tensors: Tensors, result: Any, enough: int) -> str | None:
    a, b = tensors.inputs
    if not (isinstance(a, QArray) and isinstance(b, QArray)) or result.dtype.itemsize > 1:
        return "an operand or the output is float"
    if not a.shape == b.shape == result.shape:
        return "an operand is broadcast"
    encodings = jax.tree.leaves((a.aligned_params, b.aligned_params, tensors.encoding))
    if any(leaf.size != 1 for leaf in encodings):
        return "an encoding is not per tensor"
    if not isinstance(result.size, int) or result.size < enough:
        return f"it is used from {enough:,} elements"
    return None


def choose(task: Task, tensors: Tensors, result: Any, device: Device) -> Choice:
    if sum(n != 1 for n in result.shape) > MAX_AXES:
        raise ValueError(
            f"jaxquant.{task.op}: the kernels take at most {MAX_AXES} axes longer than 1, "
            f"got shape {result.shape}. Reshape, or use jq.reference."
        )
    if not isinstance(task, Pointwise):
        return Choice(f"{device.prefix}_{task.op}")
    table, direct = f"{device.prefix}_map_table", f"{device.prefix}_map_direct"
    if (enough := _table_threshold(task, device)) is None:
        return Choice(direct)
    if obstacle := _table_obstacle(tensors, result, enough):
        return Choice(direct, passed_over=((table, obstacle),))
    return Choice(table, workspace=_TABLE_BYTES)


def _target_and_settings(task: Task) -> tuple[str, list[int]]:
    if isinstance(task, Concatenation):
        return "jaxquant_concatenate", [task.axis]
    if isinstance(task, Pooling):
        mode = 0 if task.op == "max_pool" else 1 if task.count_include_pad else 2
        fields = (n for a in task.axes for n in (a.taps, a.stride, a.pad_lo, a.pad_hi))
        return "jaxquant_pool", [mode, *fields]
    return "jaxquant_map", [FUNCTIONS.index(task.op)]


def _call(target: str, choice: Choice, results: list[Any], *arrays: Any, **attributes: Any) -> Any:
    scratch = [jax.ShapeDtypeStruct((choice.workspace,), np.uint8)] if choice.workspace else []
    outputs = jax.ffi.ffi_call(target, results + scratch)(
        *arrays, kernel=choice.kernel, **attributes
    )
    return outputs[: len(results)]


def call(choice: Choice, task: Task, tensors: Tensors, result: Any) -> jax.Array:
    target, settings = _target_and_settings(task)
    encodings = [len(jax.tree.leaves(value)) - 1 for value in tensors.inputs]
    encodings.append(len(jax.tree.leaves(tensors.encoding)))
    lo, hi = tensors.encoding.code_range if tensors.encoding else (0, 1)
    return _call(
        target,
        choice,
        [result],
        *jax.tree.leaves(tensors),
        encodings=np.array(encodings, np.int32),
        code_lo=np.int32(lo),
        code_hi=np.int32(hi),
        activation=activation_attribute(getattr(task, "activation", IDENTITY)),
        settings=np.array(settings, np.int64),
    )[0]


def choose_dynamic(x: Any, covered: int, device: Device) -> Choice:
    """Several blocks share a row where rows are too long for one and too few to fill the device."""
    rows, length = math.prod(x.shape[: x.ndim - covered]), math.prod(x.shape[x.ndim - covered :])
    long = not isinstance(length, int) or length * x.dtype.itemsize > _BLOCK_BYTES
    few = not isinstance(rows, int) or rows <= device.multiprocessors
    if device.platform == "cuda" and long and few:
        return Choice("cuda_dynamic_grid", workspace=_PARTIALS_BYTES)
    return Choice(f"{device.prefix}_dynamic_rows")


def call_dynamic(choice: Choice, x: jax.Array, dynamic: Dynamic, results: list[Any]) -> Any:
    return _call("jaxquant_quantize_dynamic", choice, results, x, symmetric=dynamic.symmetric)
