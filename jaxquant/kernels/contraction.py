"""Chooses the kernel of a contraction and calls it."""

from dataclasses import astuple, dataclass
from typing import Any

import jax
import numpy as np

from jaxquant.kernels.attributes import activation_attribute
from jaxquant.native import Device
from jaxquant.problem import Contraction, Operands


@dataclass(frozen=True)
class Choice:
    kernel: str
    workspace: int = 0
    passed_over: tuple[tuple[str, str], ...] = ()


def choose(problem: Contraction, operands: Operands[Any], device: Device) -> Choice:
    return Choice(f"{device.platform}_direct")


def _problem_attribute(problem: Contraction, operands: Operands[Any]) -> dict[str, Any]:
    lo, hi = problem.out_clip or (0, 0)
    if problem.out_clip is None and problem.out_dtype in (np.int8, np.uint8):
        lo, hi = np.iinfo(problem.out_dtype).min, np.iinfo(problem.out_dtype).max
    numbers = {
        "present": sum(1 << i for i, operand in enumerate(operands) if operand is not None),
        "groups": problem.groups,
        "bits": problem.bits,
        "group_size": problem.group_size or max(operands.x.shape[-1] // problem.groups, 1),
        "code_lo": lo,
        "code_hi": hi,
    }
    return {
        "axes": np.array([astuple(axis) for axis in problem.axes], np.int32).ravel(),
        "activation": activation_attribute(problem.activation),
        **{name: np.int32(value) for name, value in numbers.items()},
    }


def call(choice: Choice, problem: Contraction, operands: Operands[jax.Array]) -> jax.Array:
    shape = problem.output_shape(operands.x.shape, operands.w_scale.shape[-1])
    target = jax.ffi.ffi_call("jaxquant_contraction", jax.ShapeDtypeStruct(shape, problem.out_dtype))
    return target(
        *(operand for operand in operands if operand is not None),
        kernel=choice.kernel,
        schedule=np.zeros(0, np.int32),
        **_problem_attribute(problem, operands),
    )
