"""Chooses the CPU's kernels; docs/cpu.md describes them.

A name starts with "cpu", for the fastest instruction set of the processor that runs the program, or
with the set that was forced. Tiles depend on the number of threads, so the handlers cut them.
"""

from jaxquant.kernels.workload import Workload
from jaxquant.native import Device

_MAX_DEPTHWISE_TAPS = 32768  # as in cpu/kernels/depthwise.h

# These call the C library for each element; vectors beat a table at all other functions.
_SCALAR_FUNCTIONS = ("power", "arctan2", "mod", "floor_divide")
_TABLE_FROM = 2**18


def _is_narrow(work: Workload) -> bool:
    """Whether filling the lanes repays decoding the weights, and adding up each result's lanes."""
    outputs = work.group_out
    if work.is_integer or work.groups > 1 or not 0 < outputs <= 12:
        return False
    is_deep = work.group_in >= 16 and work.taps * work.group_in >= 16 * outputs
    return is_deep and work.out_pixels >= 64 * outputs


def contraction_kernel(work: Workload, device: Device) -> str:
    is_depthwise = work.group_in == work.group_out == 1 and work.groups > 1
    if is_depthwise and work.taps <= _MAX_DEPTHWISE_TAPS:
        return f"{device.prefix}_depthwise"
    return f"{device.prefix}_{'narrow' if _is_narrow(work) else 'gemm'}"


def table_threshold(op: str) -> int | None:
    """The elements from which a table of a binary op's results pays, if it ever does."""
    return _TABLE_FROM if op in _SCALAR_FUNCTIONS else None
