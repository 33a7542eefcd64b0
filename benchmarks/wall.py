"""The wall time of a whole model."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def wall_seconds(call: Callable[[], Any], calls: int = 20, repeats: int = 9) -> float:
    """Seconds per call when `calls` are dispatched back to back; the median of `repeats`."""
    jax.block_until_ready(call())
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(calls)])
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples)
