"""The cases of a shapes file."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FAMILIES = ("dense", "conv", "conv_transpose", "binary")
_BINARY_ALIASES = {"div": "divide", "pow": "power", "atan2": "arctan2"}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Contraction:
    """A channels-last convolution or transposed convolution; dense has no spatial axes."""

    family: str
    name: str
    batch: int
    cin: int
    cout: int
    size: Shape = ()
    kernel: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    groups: int = 1
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        if not len(self.size) == len(self.kernel) == len(self.stride) == len(self.dilation):
            raise ValueError(f"{self.name}: size, kernel, stride and dilation differ in length")

    @property
    def reach(self) -> Shape:
        """The extent of the dilated kernel."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def padding(self) -> Shape:
        """The padding on each side under which only the stride changes the size."""
        return tuple(max(r - s + 1, 0) // 2 for r, s in zip(self.reach, self.stride, strict=True))

    @property
    def input_shape(self) -> Shape:
        return (self.batch, *self.size, self.cin)

    @property
    def weight_shape(self) -> Shape:
        return (*self.kernel, self.cin // self.groups, self.cout)

    @property
    def output_shape(self) -> Shape:
        axes = zip(self.size, self.stride, self.padding, self.reach, strict=True)
        if self.family == "conv_transpose":
            return (self.batch, *(n * s for n, s, _, _ in axes), self.cout)
        return (self.batch, *((n + 2 * p - r) // s + 1 for n, s, p, r in axes), self.cout)

    @property
    def depth(self) -> int:
        return math.prod(self.weight_shape[:-1])

    @property
    def operations(self) -> int:
        pixels = self.input_shape if self.family == "conv_transpose" else self.output_shape
        return 2 * math.prod(pixels[:-1]) * self.depth * self.cout


@dataclass(frozen=True)
class Binary:
    """An elementwise op on two int8 arrays of one shape, with "tensor" or "channel" scales."""

    family: str
    name: str
    op: str
    shape: Shape
    scales: str

    @property
    def scale_shape(self) -> Shape:
        return {"tensor": (), "channel": self.shape[-1:]}[self.scales]


Case = Contraction | Binary


def parse(family: str, entry: dict[str, Any]) -> Case:
    """The case that one entry of a shapes file describes."""
    if family not in FAMILIES:
        raise ValueError(f"unknown family {family!r}; the families are {', '.join(FAMILIES)}")
    renamed = {"m": "batch", "k": "cin", "n": "cout"}
    fields: dict[str, Any] = {
        renamed.get(key, key): tuple(value) if isinstance(value, list) else value
        for key, value in entry.items()
    }
    if "op" in fields:
        fields["op"] = _BINARY_ALIASES.get(fields["op"], fields["op"])
    try:
        return Binary(family, **fields) if family == "binary" else Contraction(family, **fields)
    except TypeError as error:
        raise ValueError(f"{entry} is not a {family} case: {error}") from None


def load(path: Path | str) -> list[Case]:
    suite = json.loads(Path(path).read_text())
    return [parse(family, entry) for family, entries in suite.items() for entry in entries]
