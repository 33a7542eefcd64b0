"""Prepare and time many calls at once, turning each failure into a row of the results."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

Row = dict[str, Any]
Call = Callable[[], Any]
Timing = tuple[float, list[str]]  # microseconds and the names of the kernels
Timer = Callable[[Sequence[Call]], list[Timing]]
# Compiles and allocates, then returns alternative calls of which the fastest counts.
Prepare = Callable[[], list[Call]]

_NAME_LENGTH = 160


@dataclass(frozen=True)
class Job:
    row: Row
    prepare: Prepare


def run(jobs: Sequence[Job], timer: Timer, threads: int) -> Iterator[Row]:
    """Each job's row, with "us" and "kernels" or else with "error"."""
    with ThreadPoolExecutor(threads) as pool:
        prepared = [pool.submit(job.prepare) for job in jobs]
    ready = []
    for job, future in zip(jobs, prepared, strict=True):
        try:
            calls = future.result()
            for call in calls:
                jax.block_until_ready(call())
        except Exception as error:
            yield {**job.row, "error": f"{type(error).__name__}: {error}"[:400]}
        else:
            ready.append((job, calls))
    timings = iter(timer([call for _, calls in ready for call in calls]))
    for job, calls in ready:
        seen = [timing for timing in (next(timings) for _ in calls) if not math.isnan(timing[0])]
        if seen:
            us, kernels = min(seen)
            yield {**job.row, "us": round(us, 2), "kernels": [k[:_NAME_LENGTH] for k in kernels]}
        else:
            yield {**job.row, "error": "the profiler recorded no kernel"}
