"""The static description of quantized weights."""

import math
from typing import Any, NamedTuple

from jaxquant import arguments, packing, two_four

SPARSITIES = (None, "2:4", "blocks")

_DEFAULT_LAYOUTS = {2: "IO", 3: "WIO", 4: "HWIO", 5: "DHWIO"}


class Format(NamedTuple):
    """The static half of a `QWeight`."""

    shape: tuple[int, ...]  # in the caller's layout
    layout: str
    bits: int
    group_size: int | None
    unsigned: bool = False  # the caller's codes were; the packed ones never are
    sparsity: str | None = None

    @property
    def in_channels(self) -> int:
        return self.shape[self.layout.index("I")]

    @property
    def out_channels(self) -> int:
        return self.shape[self.layout.index("O")]

    @property
    def order(self) -> tuple[int, ...]:
        """The caller's axes in the order `[*taps, in, out]`."""
        spatial = (i for i, name in enumerate(self.layout) if name not in "IO")
        return (*spatial, self.layout.index("I"), self.layout.index("O"))

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(self.shape[i] for i in self.order[:-2])

    @property
    def scale_groups(self) -> int:
        return -(-self.in_channels // self.group_size) if self.group_size else 1

    @property
    def shift(self) -> int:
        """What turns a packed code into the caller's."""
        return 2 ** (self.bits - 1) if self.unsigned else 0

    @property
    def packed_shape(self) -> tuple[int, ...]:
        taps = math.prod(self.taps)
        return packing.packed_shape(taps, self.in_channels, self.out_channels, self.bits)

    @property
    def has_two_four(self) -> bool:
        """Whether the weights also come in the form that the sparse tensor cores read."""
        is_plain = self.bits == 8 and self.group_size is None
        return self.sparsity == "2:4" and is_plain and not packing.is_compact(self.in_channels)

    def out_pieces(self) -> int:
        """Into how many equal parts, at most, the packed output channels can be cut."""
        slabs, rest = divmod(self.out_channels, packing.SLAB)
        return 1 if rest else max(slabs, 1)

    def in_pieces(self) -> int:
        """Likewise for the input channels, which are cut between steps and scale groups."""
        step = two_four.DEPTH if self.has_two_four else packing.STEP
        pieces, rest = divmod(self.in_channels, math.lcm(step, self.group_size or 1))
        return 1 if rest else max(pieces, 1)

    def resized(self, in_channels: int, out_channels: int) -> "Format":
        sizes = {"I": in_channels, "O": out_channels}
        shape = tuple(sizes.get(name, n) for name, n in zip(self.layout, self.shape, strict=True))
        return self._replace(shape=shape)


def check_layout(op: str, shape: tuple[int, ...], layout: str | None) -> str:
    if len(shape) not in _DEFAULT_LAYOUTS:
        raise ValueError(
            f"jaxquant.{op}: weights have 2 to 5 axes, got shape {shape}. "
            "Use jax.vmap for a stack of them."
        )
    layout = _DEFAULT_LAYOUTS[len(shape)] if layout is None else layout
    names = set(layout) if isinstance(layout, str) else set()
    if not ({"I", "O"} <= names and len(names) == len(layout) == len(shape)):
        raise ValueError(
            f"jaxquant.{op}: layout must name each axis of shape {shape} once, with 'I' and 'O' "
            f"among them, as {_DEFAULT_LAYOUTS[len(shape)]!r} does; got {layout!r}."
        )
    return layout


def check_sparsity(op: str, sparsity: Any, symmetric: bool = True) -> None:
    if not isinstance(sparsity, str | None) or sparsity not in SPARSITIES:
        raise ValueError(
            f"jaxquant.{op}: sparsity must be None, '2:4' or 'blocks', got {sparsity!r}."
        )
    if sparsity and not symmetric:
        raise ValueError(
            f"jaxquant.{op}: sparsity={sparsity!r} needs symmetric weights, with no zero point or "
            "offset, so that a pruned weight is code 0."
        )


def make_format(
    op: str, shape: tuple[int, ...], layout: Any, bits: Any, group_size: Any, sparsity: Any = None
) -> Format:
    check_sparsity(op, sparsity)
    if (bits := arguments.as_int(op, "bits", bits)) not in (4, 8):
        raise ValueError(f"jaxquant.{op}: bits must be 8 or 4, got {bits}.")
    form = Format(tuple(shape), check_layout(op, shape, layout), bits, None, sparsity=sparsity)
    if sparsity == "2:4" and form.in_channels % 4:
        raise ValueError(
            f"jaxquant.{op}: sparsity='2:4' needs a multiple of 4 input channels, but weights of "
            f"shape {form.shape} in layout {form.layout} have {form.in_channels}."
        )
    if 0 in form.taps:
        raise ValueError(f"jaxquant.{op}: each spatial axis needs a tap, got shape {shape}.")
    if group_size is None:
        return form
    group_size = arguments.as_int(op, "group_size", group_size, minimum=1)
    return form._replace(group_size=group_size) if group_size < form.in_channels else form
