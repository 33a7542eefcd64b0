"""Shapes at the edges of the tensor-core kernels' tiles, loaders and pipelines."""

import random

from jaxquant.kernels.schedule import schedules
from jaxquant.kernels.skinny import Skinny

# name: (op, x's shape, the weights' shape, geometry)
SHAPES = {
    "dense_one_step": ("dense", (3, 32), (32, 24), {}),
    "dense_ragged": ("dense", (267, 416), (416, 200), {}),
    "dense_one_row": ("dense", (1, 1200), (1200, 333), {}),
    "dense_deep": ("dense", (9, 2304), (2304, 80), {}),
    "dense_odd": ("dense", (71, 301), (301, 131), {}),
    "dense_tiny": ("dense", (20, 5), (5, 3), {}),
    "3x3": ("conv", (3, 14, 13, 160), (3, 3, 160, 144), {}),
    "3x3_thin": ("conv", (2, 30, 19, 32), (3, 3, 32, 48), {}),
    "3x3_strided": ("conv", (2, 17, 20, 64), (3, 3, 64, 64), {"strides": 2}),
    "1x1_strided": ("conv", (5, 9, 9, 48), (1, 1, 48, 70), {"strides": 2}),
    "dilated_cropped": (
        "conv", (2, 15, 16, 40), (2, 3, 40, 17), {"dilation": (3, 2), "padding": ((-2, 4), (3, -1))}
    ),
    "1d": ("conv", (2, 300, 96), (7, 96, 32), {"dilation": 3}),
    "3d": ("conv", (2, 5, 6, 7, 32), (3, 2, 3, 32, 40), {"strides": (1, 2, 1)}),
    "odd_channels": ("conv", (2, 9, 11, 35), (3, 3, 35, 33), {}),
    "stem": ("conv", (2, 30, 48, 3), (7, 7, 3, 64), {"strides": 2}),
    "stem_odd": ("conv", (2, 11, 35, 3), (3, 3, 3, 20), {}),
    "gray_1d": ("conv", (3, 400, 1), (40, 1, 72), {"strides": 5, "padding": 7}),
    "grouped": ("conv", (2, 9, 9, 96), (3, 3, 32, 120), {"groups": 3}),
    "small_groups": ("conv", (2, 9, 10, 80), (3, 3, 8, 40), {"groups": 10}),
    "depthwise": ("conv", (2, 12, 9, 144), (3, 3, 1, 144), {"groups": 144}),
    "depthwise_odd": ("conv", (1, 8, 9, 21), (5, 5, 1, 42), {"groups": 21, "strides": 2}),
    "up_4x4": ("conv_transpose", (3, 7, 9, 128), (4, 4, 128, 80), {"strides": 2}),
    "up_3x3": (
        "conv_transpose", (2, 8, 6, 64), (3, 3, 64, 3),
        {"strides": 2, "convention": "onnx", "padding": 1, "output_padding": 1},
    ),
    "up_rgb": ("conv_transpose", (2, 9, 13, 96), (4, 4, 96, 3), {"strides": 2}),
    "up_thin": ("conv_transpose", (2, 70, 8), (7, 8, 16), {"strides": 4}),
    "up_2x2": ("conv_transpose", (2, 9, 8, 96), (2, 2, 96, 64), {"strides": 2}),
    "up_gaps": ("conv_transpose", (2, 40, 32), (2, 32, 32), {"strides": 6, "dilation": 2}),
    "up_depthwise": ("conv_transpose", (2, 6, 7, 32), (4, 4, 1, 32), {"strides": 2, "groups": 32}),
}  # fmt: skip


def traits(schedule):
    """What sets a schedule apart; a sample should show each at least once."""
    s = schedule
    if isinstance(s, Skinny):
        return set(enumerate((s.kernel, min(s.across, 3), min(s.teams, 5), s.split, s.stages)))
    settings = (s.loader, s.weights, s.sharing, s.split, s.merged, s.grid, s.steps, s.kernel)
    return {*enumerate(settings), (s.weights, s.sharing, s.kernel.consumers)}


def varied_schedules(work, device, arch, seed=0, family=schedules):
    """A small set of schedules that between them show every trait."""
    candidates = list(family(work, device, arch))
    random.Random(seed).shuffle(candidates)
    chosen, seen = [], set()
    while best := max(candidates, key=lambda s: len(traits(s) - seen), default=None):
        if traits(best) <= seen:
            break
        chosen.append(best)
        seen |= traits(best)
    return chosen
