"""Estimates a schedule's time on an H100. `python -m benchmarks.tune` fits the constants."""

import math
from typing import NamedTuple

from jaxquant.kernels.schedule import Loader, Schedule, Sharing, Weights
from jaxquant.packing import STEP

_CYCLES_PER_US = 1750


class Constants(NamedTuple):
    """In cycles, unless the name gives another unit."""

    launch: float = 4500
    chunk: float = 150
    dequantize_step: float = 50
    flush_pixel: float = 2
    l2_bytes_per_cycle: float = 40
    memory_bytes_per_cycle: float = 1650
    latency: float = 1500
    im2col_sweep: float = 200
    gather_sweep: float = 400
    unaligned_sweep: float = 700
    window_sweep: float = 350
    weight_copy: float = 150
    tile: float = 600
    epilogue_pixel: float = 6
    split: float = 1200
    split_pixel: float = 8
    rebuild_element: float = 0.5
    sharpness: float = 4  # how well limits that overlap hide each other


FITTED = Constants()


def microseconds(s: Schedule, c: Constants = FITTED) -> float:
    kernel, work, grid = s.kernel, s.work, s.grid

    def slowest(*times: float) -> float:
        return sum(time**c.sharpness for time in times) ** (1 / c.sharpness)

    tiles = s.tile_rows * s.tile_columns
    blocks = tiles * s.split
    if s.weights != Weights.STREAMED:
        blocks = min(s.tile_rows, max(s.max_blocks // s.tile_columns, 1)) * s.tile_columns
    # Clusters cannot use the multiprocessors left over in each of the chip's partitions.
    usable = s.multiprocessors * (0.91 if s.split * kernel.consumers > 4 else 1)
    together = min(s.occupancy, math.ceil(blocks / usable))
    rounds = math.ceil(
        tiles * s.split / min(blocks, s.max_blocks if s.split == 1 else usable * together)
    )

    # The work of one block on one tile. With few rounds, the longest phase sets the pace.
    balanced = s.weights == Weights.STREAMED
    longest = max(grid.tap_counts)
    taps = max(sum(grid.tap_counts) / len(grid.phases), longest / rounds) if balanced else longest
    taps_per_pass = sum(grid.tap_counts) / len(grid.passes) if grid.passes else 1
    stages = math.ceil(taps / taps_per_pass * s.run_blocks / s.split)
    chunks = stages * taps_per_pass
    steps = s.steps
    sharing = s.width // 64

    products = steps * work.x_bytes * max(kernel.pixels / 2, 16) * (1 + (kernel.sum == "affine"))
    arithmetic = 0.0 if work.is_integer else steps * c.dequantize_step
    if kernel.sum != "plain" and work.scale_group:
        arithmetic += kernel.pixels * c.flush_pixel
    alone = c.chunk + arithmetic + (products if kernel.sum != "plain" or kernel.blocks > 2 else 0)
    x_bytes = s.rows * steps * STEP * work.x_bytes
    w_bytes = s.w_stage_bytes * steps / s.steps if balanced else 0
    sweep = {
        Loader.TMA: 0,
        Loader.IM2COL: c.im2col_sweep,
        Loader.GATHER: c.gather_sweep,
        Loader.UNALIGNED: c.unaligned_sweep,
        Loader.WINDOW: c.window_sweep,
    }
    per_sweep = (
        sweep[s.loader] * (x_bytes / s.rows / (32 if s.loader == Loader.UNALIGNED else 128)) ** 0.7
    )
    loading = stages * math.ceil(s.rows / 96) * per_sweep
    mainloop = slowest(
        chunks * products * sharing * together,
        chunks * arithmetic * sharing * together,
        chunks * alone,
        (stages * x_bytes + chunks * w_bytes) * together / c.l2_bytes_per_cycle,
        loading,
        chunks * balanced * c.weight_copy,
        stages * c.latency / (s.x_stages - 1),
        chunks * balanced * c.latency / s.w_stages,
    )
    epilogue = c.tile + kernel.pixels * c.epilogue_pixel * (sharing * work.out_bytes) ** 0.5
    if s.split > 1:
        epilogue += c.split + kernel.pixels * sharing * c.split_pixel
    if s.cooperative:
        busy = rounds * (mainloop + epilogue / together)
    elif s.sharing == Sharing.INDEPENDENT:
        pair = slowest(
            2 * chunks * products, 2 * loading, chunks * alone + epilogue, mainloop + epilogue
        )
        busy = mainloop + epilogue + (rounds - 1) * pair / 2
    else:
        busy = mainloop + epilogue + (rounds - 1) * slowest(mainloop, (mainloop + epilogue) / 2)
    if s.weights == Weights.REBUILT:
        elements = longest * grid.fold * work.group_in * s.width / kernel.consumers
        busy += elements * c.rebuild_element
    cycles = c.launch + slowest(busy, work.memory_bytes / c.memory_bytes_per_cycle)
    return cycles / _CYCLES_PER_US
