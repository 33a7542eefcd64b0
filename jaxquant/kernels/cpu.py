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


def contraction_kernel(work: Workload, device: Device) -> str:
    depthwise = work.group_in == work.group_out == 1 and work.groups > 1
    family = "depthwise" if depthwise and work.taps <= _MAX_DEPTHWISE_TAPS else "gemm"
    return f"{device.prefix}_{family}"


def table_threshold(op: str) -> int | None:
    """The elements from which a table of a binary op's results pays, if it ever does."""
    return _TABLE_FROM if op in _SCALAR_FUNCTIONS else None
