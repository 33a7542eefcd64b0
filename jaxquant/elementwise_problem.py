"""The static descriptions of the ops that are not contractions, and their operands."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.arguments import Shape
from jaxquant.epilogue import IDENTITY
from jaxquant.problem import Activation, Axis
from jaxquant.values import QParams

ARITHMETIC = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "divide_no_nan",
    "minimum",
    "maximum",
    "floor_divide",
    "mod",
    "squared_difference",
    "power",
    "arctan2",
)
PREDICATES = ("greater", "greater_equal", "less", "less_equal", "equal", "not_equal", "logical_or")
FUNCTIONS = ("quantize", *ARITHMETIC, *PREDICATES)

MAX_POOL_TAPS = 2**23  # so that a window's sum fits an int32


@dataclass(frozen=True)
class Pointwise:
    """A function of two broadcast inputs, or for "quantize" the identity of one."""

    op: str
    activation: Activation = IDENTITY


@dataclass(frozen=True)
class Concatenation:
    axis: int  # negative, so that vmap can add leading axes
    op: str = "concatenate"


@dataclass(frozen=True)
class Pooling:
    """A window over the axes just before the last. The maximum is of bare codes."""

    op: Literal["max_pool", "avg_pool"]
    axes: tuple[Axis, ...]
    count_include_pad: bool = True


Task = Pointwise | Concatenation | Pooling


class Tensors(NamedTuple):
    """The inputs, as `QArray`s or plain arrays, and the output's encoding. All have one rank."""

    inputs: tuple[Any, ...]
    encoding: QParams | None = None


def _joined_shape(shapes: list[Shape], axis: int) -> Shape:
    sizes = list(shapes[0])
    sizes[axis] = sum(shape[axis] for shape in shapes)
    return tuple(sizes)


def _pooled_shape(shape: Shape, axes: tuple[Axis, ...]) -> Shape:
    first = len(shape) - 1 - len(axes)
    sizes = (axis.output_size(n) for axis, n in zip(axes, shape[first:-1], strict=True))
    return (*shape[:first], *sizes, shape[-1])


def result_type(task: Task, tensors: Tensors, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    if isinstance(task, Concatenation):
        shape = _joined_shape([value.shape for value in tensors.inputs], task.axis)
    elif isinstance(task, Pooling):
        shape = _pooled_shape(tensors.inputs[0].shape, task.axes)
    else:
        shape = jnp.broadcast_shapes(*(leaf.shape for leaf in jax.tree.leaves(tensors)))
    return jax.ShapeDtypeStruct(shape, dtype)
