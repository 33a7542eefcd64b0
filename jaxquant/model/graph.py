"""A model as a graph in which transposes, broadcasts and axes of size 1 are views, not ops."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant import arguments

Shape = tuple[int, ...]


@dataclass(eq=False)
class Value:
    """An array as it lies in memory."""

    shape: Shape
    dtype: Any
    node: "Node | None" = None
    fixed: bool = False  # it does not depend on the model's inputs
    learned: bool = False  # it is fixed, and depends on a parameter
    path: str | None = None  # of a parameter
    constant: Any = None
    scalar: float | None = None  # if it is one number, known while tracing
    users: list["Node"] = field(default_factory=list)
    is_result: bool = False  # of its block

    @property
    def view(self) -> "View":
        axes = tuple(None if n == 1 else axis for axis, n in enumerate(self.shape))
        return View(self, axes, self.shape)

    @property
    def is_float(self) -> bool:
        """Of a type that the ops take and give, which 8-bit floats are not."""
        return self.dtype in (*arguments.FLOAT_DTYPES, np.float64)

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


def without_units(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


class View(NamedTuple):
    """A value as an op sees it. Each axis is one of the value's, or None for a broadcast."""

    value: Value
    axes: tuple[int | None, ...]
    shape: Shape

    @property
    def stored_axes(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    @property
    def compact_shape(self) -> Shape:
        return tuple(1 if a is None else n for a, n in zip(self.axes, self.shape, strict=True))

    @property
    def is_permuted(self) -> bool:
        return self.stored_axes != sorted(self.stored_axes)

    @property
    def is_plain(self) -> bool:
        """Whether it has the value's elements in the value's order."""
        return not self.is_permuted and self.compact_shape == self.shape

    @property
    def memory_order(self) -> list[int]:
        """The transposition after which it is no longer permuted."""
        slots = [i for i, axis in enumerate(self.axes) if axis is not None]
        ordered = iter(sorted(slots, key=lambda i: self.axes[i] or 0))
        return [i if axis is None else next(ordered) for i, axis in enumerate(self.axes)]

    def transposed(self, order: Iterable[int]) -> "View":
        order = list(order)
        axes, shape = (tuple(items[i] for i in order) for items in (self.axes, self.shape))
        return View(self.value, axes, shape)  # type: ignore[arg-type]

    def reshaped(self, shape: Shape) -> "View":
        """Adds or removes axes of size 1."""
        kept = (axis for axis, n in zip(self.axes, self.shape, strict=True) if n != 1)
        return View(self.value, tuple(None if n == 1 else next(kept) for n in shape), shape)

    def broadcast(self, shape: Shape, dimensions: Sequence[int]) -> "View":
        placed = dict(zip(dimensions, self.axes, strict=True))
        return View(self.value, tuple(placed.get(i) for i in range(len(shape))), shape)

    def read_compact(self, array: Any) -> Any:
        """The value's `array` in this view, with size 1 where the view broadcasts."""
        if self.is_permuted:
            moved = dict(zip(sorted(self.stored_axes), self.stored_axes, strict=True))
            array = array.transpose([moved.get(i, i) for i in range(array.ndim)])
        if np.shape(array) == self.compact_shape:
            return array
        return (array if hasattr(array, "reshape") else jnp.asarray(array)).reshape(
            self.compact_shape
        )

    def read(self, array: Any) -> Any:
        array = self.read_compact(array)
        return array if self.compact_shape == self.shape else jnp.broadcast_to(array, self.shape)


@dataclass(eq=False)
class Node:
    """A primitive, control flow with its blocks, or "each": one step's slice of a scanned value."""

    op: str
    inputs: list[View]
    params: dict[str, Any]
    primitive: Any = None
    outputs: list[Value] = field(default_factory=list)
    blocks: list["Block"] = field(default_factory=list)
    is_elementwise: bool = False
    has_effects: bool = False
    position: int = 0  # in program order

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_float_cast(self) -> bool:
        is_cast = self.op == "convert_element_type"
        return is_cast and self.inputs[0].value.is_float and self.output.is_float

    def evaluate(self, arrays: Sequence[Any]) -> list[Any]:
        """Binds the primitive, given the arrays of the inputs' values."""
        pairs = zip(self.inputs, arrays, strict=True)
        if self.is_elementwise and self.op not in ("select_n", "clamp"):
            operands = [view.read_compact(a) if view.value.shape else a for view, a in pairs]
        else:
            operands = [view.read(array) for view, array in pairs]
        results = self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))
        if self.is_elementwise:  # scalar operands give a scalar, whatever the rank around them
            return [results.reshape(self.output.shape) if results.ndim == 0 else results]
        return list(results) if self.primitive.multiple_results else [results]


@dataclass(eq=False)
class Block:
    """The model, a branch or a loop's body. It reads fixed values of outer blocks directly."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()
