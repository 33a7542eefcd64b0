"""Chooses the CPU's kernels; docs/cpu.md describes them.

A name starts with "cpu", for the fastest instruction set of the processor that runs the program, or
with the set that was forced. Tiles depend on the number of threads, so the handlers cut them.
"""

import math

from jaxquant import blocks, winograd
from jaxquant.kernels.workload import Workload
from jaxquant.native import Device, instruction_sets
from jaxquant.problem import Axis

_MAX_DEPTHWISE_TAPS = 32768  # as in cpu/kernels/depthwise.h

# Pixels go along the lanes, of which there are up to 64, and each is transposed once.
_BLOCKS_FROM_PIXELS = 48
_BLOCKS_FROM_OUTPUTS = 32
_SINGLES_FROM_DEPTH = 256  # shorter lists of 1x1 blocks cost more to start and end than they save

_EXACT_WINOGRAD_CHANNELS = 1827  # four times the sum fits 32 bits

# These call the C library for each element; vectors beat a table at all other functions.
_SCALAR_FUNCTIONS = ("power", "arctan2", "mod", "floor_divide")
_TABLE_FROM = 2**18


def _phases(work: Workload) -> int:
    return math.prod(axis.input_dilation for axis in work.axes)


def _is_narrow(work: Workload) -> bool:
    """Whether filling the lanes repays decoding the weights, and adding up each result's lanes."""
    outputs = work.group_out
    if work.groups > 1 or work.group_in < 16 or not 0 < outputs <= (6 if work.is_integer else 12):
        return False
    if work.is_integer:
        if work.scale_arrays or work.x_zero_by_sample:
            return False
        # In the widest set, where this kernel gains least, a product takes 64 of its terms and 4 of
        # the GEMM's. Adding up the lanes costs about six products.
        taps = work.taps / _phases(work)
        products = outputs * (taps * -(-work.group_in // 64) + 6)
        is_large = work.out_pixels >= 256 * outputs * _phases(work)
        return is_large and products < taps * work.group_in / 4
    is_deep = work.taps * work.group_in >= 16 * outputs
    return is_deep and work.out_pixels >= 64 * outputs


def _suits_exact_winograd(work: Workload, device: Device) -> bool:
    """AVX2 multiplies codes in 16 bits, which hold Winograd's transforms with no rounding."""
    if (device.instruction_set or instruction_sets()[0]) != "avx2":
        return False
    if not work.is_integer or work.bits != 8 or work.scale_arrays or work.sizes[0] != 1:
        return False
    if work.axes[0] != Axis(1) or winograd.obstacle(work.axes[1:], work.groups, work.group_in):
        return False
    tiles = work.batch * math.prod(-(-size // 2) for size in work.out_sizes)
    # Each tile takes 16 products, and transforming the weights about as long as four tiles do.
    saves = 16 * (tiles + 4) < 0.8 * 9 * work.out_pixels
    return saves and work.group_in <= _EXACT_WINOGRAD_CHANNELS


def _blocks_obstacle(work: Workload, device: Device) -> str | None:
    if not work.is_integer:
        return "it takes a QArray, and the input is float"
    if found := blocks.obstacle(work.taps, work.group_in, work.scale_group is not None):
        return found
    if not work.block_height:
        return "too few blocks are 0, or the weights were made in a trace or split across devices"
    phases = _phases(work)
    if work.out_pixels < _BLOCKS_FROM_PIXELS * phases:
        return f"skipping pays from {_BLOCKS_FROM_PIXELS * phases} rows or output pixels"
    if work.group_out < _BLOCKS_FROM_OUTPUTS:
        return f"skipping pays from {_BLOCKS_FROM_OUTPUTS} output channels in a group"
    if work.block_height == 1 and work.taps * work.group_in < _SINGLES_FROM_DEPTH * phases:
        return f"skipping single weights pays from a depth of {_SINGLES_FROM_DEPTH * phases}"
    if work.block_height == 1 and _suits_exact_winograd(work, device):
        return "Winograd's exact form saves more than skipping single weights"
    return None


def passed_over(work: Workload, device: Device) -> tuple[tuple[str, str], ...]:
    found = _blocks_obstacle(work, device) if work.wants_blocks else None
    return (("blocks", found),) if found else ()


def has_winograd(device: Device) -> bool:
    return device.platform == "cpu" and device.instruction_set != "scalar"


def contraction_kernel(work: Workload, device: Device) -> str:
    if work.is_winograd:
        return f"{device.prefix}_winograd"
    if work.wants_blocks and not _blocks_obstacle(work, device):
        return f"{device.prefix}_blocks"
    if _is_narrow(work):
        return f"{device.prefix}_narrow"
    if _suits_exact_winograd(work, device):
        return f"{device.prefix}_exact_winograd"
    is_depthwise = work.group_in == work.group_out == 1 and work.groups > 1
    if is_depthwise and work.taps <= _MAX_DEPTHWISE_TAPS:
        return f"{device.prefix}_depthwise"
    return f"{device.prefix}_gemm"


def table_threshold(op: str) -> int | None:
    """The elements from which a table of a binary op's results pays, if it ever does."""
    return _TABLE_FROM if op in _SCALAR_FUNCTIONS else None
