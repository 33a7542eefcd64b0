"""The device time of calls on an NVIDIA GPU, from CUPTI's records, with a cold L2 cache."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence

import cupy
import jax
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.jobs import Call, Timing

_WARM_UPS = 3
_CALLS_PER_SESSION = 128
_MARKER, _EVICT = "benchmark_marker_", "benchmark_evict_l2"
_EVICTED_WORDS = 64 << 20  # 256 MiB, five times the L2 of an H100

# Evicting by reading leaves no dirty lines for the timed kernel to write back. Each marker is an
# empty kernel whose name says which call the records after it belong to.
_KERNELS = cupy.RawModule(
    code=f"""
    extern "C" __global__ void {_EVICT}(int* words) {{
      int seen = 0;
      for (int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x); i < {_EVICTED_WORDS};
           i += 4 * gridDim.x * blockDim.x)
        seen |= words[i];
      if (seen != 1) words[0] = 1;  // never true, but keeps the loads alive
    }}
    """
    + "".join(
        f'extern "C" __global__ void {_MARKER}{index}(int* words) {{}}\n'
        for index in range(_CALLS_PER_SESSION)
    )
)
_WORDS = cupy.ones(_EVICTED_WORDS, cupy.int32)


def device_times(calls: Sequence[Call], repeats: int = 9) -> list[Timing]:
    """For each call, the median microseconds of all its kernels together, and their names.

    A call of which the profiler saw nothing gets NaN and no names.
    """
    timings = []
    for start in range(0, len(calls), _CALLS_PER_SESSION):
        session = calls[start : start + _CALLS_PER_SESSION]
        timings += _attribute(_record(session, repeats), len(session))
    return timings


def _finish(call: Call) -> None:
    jax.block_until_ready(call())
    torch.cuda.synchronize()


def _record(calls: Sequence[Call], repeats: int) -> list[tuple[str, int]]:
    """The name and nanoseconds of everything that ran on the device, in order."""
    evict = _KERNELS.get_function(_EVICT)
    markers = [_KERNELS.get_function(f"{_MARKER}{index}") for index in range(len(calls))]
    for call in calls:
        for _ in range(_WARM_UPS):
            _finish(call)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for marker, call in zip(markers, calls, strict=True):
            for _ in range(repeats):
                marker((1,), (1,), (_WORDS,))
                evict((2048,), (256,), (_WORDS,))
                torch.cuda.synchronize()
                _finish(call)
    events = [e for e in trace.profiler.kineto_results.events() if "CUDA" in str(e.device_type())]
    return [(e.name(), e.duration_ns()) for e in sorted(events, key=lambda e: e.start_ns())]


def _attribute(records: Iterable[tuple[str, int]], count: int) -> list[Timing]:
    runs: list[list[list[tuple[str, int]]]] = [[] for _ in range(count)]
    run: list[tuple[str, int]] = []
    for name, nanoseconds in records:
        if marker := re.search(rf"{_MARKER}(\d+)", name):
            run = []
            runs[int(marker[1])].append(run)
        elif _EVICT not in name:
            run.append((name, nanoseconds))
    return [_median([run for run in of_call if run]) for of_call in runs]


def _median(runs: list[list[tuple[str, int]]]) -> Timing:
    if not runs:
        return math.nan, []
    total = statistics.median(sum(nanoseconds for _, nanoseconds in run) for run in runs)
    return total / 1e3, [name for name, _ in max(runs, key=len)]
