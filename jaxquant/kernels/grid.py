"""Splits a convolution into phases, passes and taps over a virtual grid; see docs/kernels.md."""

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxquant.kernels.workload import Workload
from jaxquant.problem import Axis

# The room for these tables in a kernel's parameters; see `Grid` in common/grid.h.
MAX_ENTRIES, MAX_TAPS, _MAX_ORIGIN = 184, 256, 2**15 - 1
_MAX_STACK = 16


class Tap(NamedTuple):
    row: int  # where in the pass's rows it starts reading
    weight: int


class Pass(NamedTuple):
    origin: tuple[int, ...]  # the input position under the grid's first point
    taps: tuple[Tap, ...]


class Phase(NamedTuple):
    origin: tuple[int, ...]  # the output position of the grid's first point
    passes: tuple[Pass, ...]

    @property
    def tap_count(self) -> int:
        return sum(len(one.taps) for one in self.passes)


@dataclass(frozen=True)
class Grid:
    pitch: tuple[int, ...]
    phases: tuple[Phase, ...]
    fold: int  # taps of the last axis that are summed as if they were channels
    interleave: int  # phases that the last axis is cut into for the window loader, or else 0
    # For phases that are stacked as if they were channels: the weight under each tap, or -1.
    stacked: tuple[tuple[int, ...], ...] = ()

    @functools.cached_property
    def passes(self) -> tuple[Pass, ...]:
        return tuple(one for phase in self.phases for one in phase.passes)

    @functools.cached_property
    def tap_counts(self) -> tuple[int, ...]:
        return tuple(phase.tap_count for phase in self.phases)

    @functools.cached_property
    def halo(self) -> int:
        """The rows that a stage holds beyond those of its tile."""
        return max((one.taps[-1].row for one in self.passes), default=0)

    def run(self, work: Workload, merged: int) -> int:
        """The elements that one tap sums over, where `merged` groups make up a span."""
        run, unit = merged * work.group_in * self.fold, 16 // work.x_bytes
        if not self.interleave:
            return run
        lead = max((one.origin[-1] * work.group_in % unit for one in self.passes), default=0)
        return -(-(lead + run) // unit) * unit

    def is_identity(self, work: Workload) -> bool:
        """Whether every pass reads the input's pixels as they lie."""
        in_order = self.pitch == work.sizes and all(axis.stride == 1 for axis in work.axes)
        unshifted = not any(any(one.origin) for one in self.passes)
        return in_order and unshifted and self.halo == 0 and self.fold == 1

    def suits_im2col(self, work: Workload) -> bool:
        """Whether the grid is within the limits of TMA's im2col mode."""
        origins = list(zip(*(one.origin for one in self.passes), strict=True))
        if not origins:
            return False
        axes = list(zip(work.axes, work.sizes, self.pitch, origins, strict=True))
        while len(axes) > 1 and axes[0][1:3] == (1, 1) and not any(axes[0][3]):
            del axes[0]
        limit = 2 ** (16 // len(axes) - 1)
        return all(
            axis.stride <= 8
            and -limit <= min(at) < limit
            and -limit <= min(at) + (pitch - 1) * axis.stride - (size - 1) < limit
            and max(at) - min(at) < 2 * limit
            for axis, size, pitch, at in axes
        )

    def words(self) -> list[int]:
        phase_starts = [0, *itertools.accumulate(len(phase.passes) for phase in self.phases)]
        pass_starts = [0, *itertools.accumulate(len(one.taps) for one in self.passes)]
        words = [*self.pitch, len(self.phases), len(self.passes), pass_starts[-1]]
        for entries, starts in ((self.phases, phase_starts), (self.passes, pass_starts)):
            origins = [*(entry.origin for entry in entries), (0, 0, 0)]
            for origin, start in zip(origins, starts, strict=True):
                words += (*origin, start)
        words += (n for one in self.passes for tap in one.taps for n in (tap.weight, tap.row))
        return words + [weight for phase in self.stacked for weight in phase]


def _weights_by_offset(axis: Axis, phase: int) -> dict[int, int]:
    """The taps of a phase, by where in the input they lie for its first output."""
    found = {}
    for tap in range(axis.taps):
        offset, gap = divmod(phase + tap * axis.dilation - axis.pad_lo, axis.input_dilation)
        if not gap:
            found[offset] = axis.taps - 1 - tap if axis.flip else tap
    return found


def _axis_phase(axis: Axis, phase: int, halo: bool) -> Phase:
    """Taps whose inputs lie a whole number of strides apart can share a pass."""
    classes = defaultdict(list)
    for offset, weight in _weights_by_offset(axis, phase).items():
        classes[offset % axis.stride if halo else offset].append((offset, weight))
    passes = (
        Pass((taps[0][0],), tuple(Tap((at - taps[0][0]) // axis.stride, w) for at, w in taps))
        for taps in classes.values()
    )
    return Phase((phase,), tuple(passes))


def _pitch(axis: Axis, size: int, out: int, phases: list[Phase], may_wrap: bool) -> int:
    """The padding after one line can double as the padding before the next."""
    pitch = -(-out // axis.input_dilation)
    for phase in phases:
        outputs = len(range(phase.origin[0], out, axis.input_dilation))
        for (origin,), taps in phase.passes:
            end = outputs + taps[-1].row
            leading = max(-(origin // axis.stride), 0)
            trailing_from = -((origin - size) // axis.stride)
            pitch = max(pitch, min(end, max(end - leading, trailing_from)) if may_wrap else end)
    return pitch


def _combine(parts: tuple[Pass, ...], pitch: list[int], taps: list[int]) -> Pass:
    combined = []
    for along in itertools.product(*(part.taps for part in parts)):
        row = weight = 0
        for tap, length, count in zip(along, pitch, taps, strict=True):
            row, weight = row * length + tap.row, weight * count + tap.weight
        combined.append(Tap(row, weight))
    return Pass(tuple(part.origin[0] for part in parts), tuple(sorted(combined)))


def make_grid(work: Workload, halo_axes: int, folded: bool, interleave: int) -> Grid | None:
    """The grid with a halo along the last `halo_axes` axes, or None if its tables are too large."""
    axes, outs = list(work.axes), work.out_sizes
    last, fold = axes[-1], 1
    if folded:
        axes[-1], fold = replace(last, taps=1), last.taps
    taps = [axis.taps for axis in axes]
    if math.prod(taps) > MAX_TAPS or math.prod(a.input_dilation for a in axes) > MAX_ENTRIES:
        return None
    by_axis = [
        [_axis_phase(a, p, i >= len(axes) - halo_axes) for p in range(min(a.input_dilation, out))]
        for i, (a, out) in enumerate(zip(axes, outs, strict=True))
    ]
    pitch = [
        _pitch(*along, may_wrap=not work.x_zero_by_sample)
        for along in zip(axes, work.sizes, outs, by_axis, strict=True)
    ]
    if interleave:
        pitch[-1] = -(-outs[-1] // interleave)
        by_axis[-1] = [
            Phase((p,), (Pass((p * last.stride - last.pad_lo,), (Tap(0, 0),)),))
            for p in range(min(interleave, outs[-1]))
        ]
    phases = [
        Phase(
            tuple(part.origin[0] for part in parts),
            tuple(_combine(p, pitch, taps) for p in itertools.product(*(q.passes for q in parts))),
        )
        for parts in itertools.product(*by_axis)
    ]
    longest_first = tuple(sorted(phases, key=lambda phase: -phase.tap_count))
    grid = Grid(tuple(pitch), longest_first, fold, interleave)
    return grid if _fits(grid, work) else None


def make_stacked_grid(work: Workload, halo_axes: int) -> Grid | None:
    """A transposed convolution as an ordinary one whose output channels are those of all phases.

    That fills the tensor cores' rows where there are few output channels, as for an image.
    """
    count = math.prod(axis.input_dilation for axis in work.axes)
    even = all(n % a.input_dilation == 0 for a, n in zip(work.axes, work.out_sizes, strict=True))
    is_plain = work.groups == 1 and not work.scale_arrays and work.taps <= MAX_TAPS
    if not (1 < count <= min(_MAX_STACK, 64 // work.group_out) and even and is_plain):
        return None
    phases = [[_weights_by_offset(a, p) for p in range(a.input_dilation)] for a in work.axes]
    spans = [range(min(at), max(at) + 1) for at in (set().union(*along) for along in phases)]
    axes = (
        Axis(
            len(span),
            a.stride,
            1,
            1,
            -span[0],
            (out // a.input_dilation - 1) * a.stride + span[-1] + 1 - size,
        )
        for a, span, size, out in zip(work.axes, spans, work.sizes, work.out_sizes, strict=True)
    )
    grid = make_grid(replace(work, axes=tuple(axes)), halo_axes, folded=False, interleave=0)
    if grid is None or (count + 1) * sum(grid.tap_counts) > MAX_TAPS:
        return None
    offsets = list(itertools.product(*spans))

    def weight(phase: tuple[dict[int, int], ...], tap: Tap) -> int:
        index = 0
        for axis, weights, offset in zip(work.axes, phase, offsets[tap.weight], strict=True):
            if offset not in weights:
                return -1
            index = index * axis.taps + weights[offset]
        return index

    taps = [tap for one in grid.passes for tap in one.taps]
    stacked = tuple(
        tuple(weight(phase, tap) for tap in taps) for phase in itertools.product(*phases)
    )
    return replace(grid, stacked=stacked)


def _fits(grid: Grid, work: Workload) -> bool:
    """Whether the tables, and every index that a kernel derives from them, fit their types."""
    steps = [axis.stride * axis.input_dilation for axis in work.axes]
    steps[-1] *= grid.interleave * work.group_in * work.x_bytes or 1
    reach = (length * step for length, step in zip(grid.pitch, steps, strict=True))
    return (
        len(grid.phases) + len(grid.passes) + 2 <= MAX_ENTRIES
        and sum(grid.tap_counts) <= MAX_TAPS
        and all(abs(at) <= _MAX_ORIGIN for one in grid.passes for at in one.origin)
        and max(*reach, work.batch * math.prod(grid.pitch)) < 2**31 - 2**24
    )


def _folds(work: Workload) -> list[tuple[bool, int]]:
    """The ways to treat the last axis, as `folded` and `interleave`."""
    last, pixel_bytes = work.axes[-1], work.group_in * work.x_bytes
    contiguous = last.taps == 1 or (last.dilation == 1 and not last.flip)
    if not (work.is_compact and work.groups == 1 and last.input_dilation == 1 and contiguous):
        return [(False, 0)]
    # Every window of a phase is then equally far from a 16-byte boundary. The weights shift by
    # that much, behind zeros that an offset or a zero point would fill.
    if work.sizes[-1] * pixel_bytes % 16 == 0 and not (
        work.has_asymmetric_weights or work.x_zero_by_sample
    ):
        return [(False, 0), (True, 0), (True, 16 // math.gcd(last.stride * pixel_bytes, 16))]
    return [(False, 0), (True, 0)]


def grids(work: Workload) -> list[Grid]:
    halos = range(len(work.axes) + 1)
    made = [make_grid(work, halo, *fold) for fold in _folds(work) for halo in halos]
    made += [make_stacked_grid(work, halo) for halo in halos]
    return [grid for grid in dict.fromkeys(made) if grid is not None]
