"""The index of the blocks of weights that are not 0, which `cpu/kernels/blocks.h` reads.

A block is `height` output channels, one or four, by one input channel of one tap. Each `height`
channels have a list of their blocks, tap after tap, each tap padded to a quad of entries.

- `w_block_table`, int32 `[lists, taps + 1, 1 + height]`: where a tap's entries start, and each
  channel's sum of the codes of the taps before it.
- `w_blocks`, uint8: each entry's place along the sum of `packing`, in 16 bits, then the codes as
  `[quads, height, 4]`. Its size depends on the weights' shape and the height, not on their values,
  so that layers that are pruned alike stack, and share a compiled program.
"""

import math

import numpy as np

from jaxquant import packing
from jaxquant.weight_format import Format

OPERANDS = ("w_block_table", "w_blocks")

# By height, the share of blocks, padding included, up to which skipping the others pays.
MOST_KEPT = {4: 0.375, 1: 0.25}

_QUAD = 4
_SLACK = 64  # entries that the kernel's copies may overshoot by


def _pitch(in_channels: int) -> int:
    return -(-in_channels // packing.STEP) * packing.STEP


def obstacle(taps: int, in_channels: int, has_group_scales: bool) -> str | None:
    """Why weights have no index, whatever their values."""
    if has_group_scales:
        return "the weights have group scales"
    if packing.is_compact(in_channels):
        return "a group has at most 16 input channels"
    if taps * _pitch(in_channels) > 2**16:
        return "the sum has over 65,536 terms"
    return None


def _entries(blocks: np.ndarray) -> np.ndarray:
    """Marks the entries of `[..., lists, height, taps, pitch]`: zeros fill each tap's last quad."""
    kept = blocks.any(axis=-3)
    missing = -kept.sum(axis=-1, keepdims=True) % _QUAD
    return kept | (np.cumsum(~kept, axis=-1, dtype=np.int32) <= missing)


def _index(blocks: np.ndarray, marked: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    lists, height, taps, pitch = blocks.shape
    counts = marked.sum(axis=-1)
    table = np.zeros((lists, taps + 1, 1 + height), np.int32)
    table[:, 1:, 0] = counts.cumsum(axis=1)
    table[1:, :, 0] += counts.sum(axis=1).cumsum()[:-1, None].astype(np.int32)
    table[:, 1:, 1:] = blocks.sum(axis=-1).cumsum(axis=-1).swapaxes(1, 2)
    which, tap, channel = np.nonzero(marked)
    places, codes = np.zeros(capacity, "<u2"), np.zeros(capacity * height, np.int8)
    places[: len(which)] = tap * pitch + channel
    quads = blocks[which, :, tap, channel].reshape(-1, _QUAD, height)
    codes[: quads.size] = quads.swapaxes(1, 2).ravel()
    return table, np.concatenate([places.view(np.uint8), codes.view(np.uint8)])


def index(codes: np.ndarray, form: Format) -> dict[str, np.ndarray]:
    """Of signed codes `[*stack, *form.shape]`; empty where skipping would not pay."""
    taps, channels, out = math.prod(form.taps), form.in_channels, form.out_channels
    if not codes.size or obstacle(taps, channels, form.group_size is not None):
        return {}
    stack = codes.shape[: -len(form.shape)]
    codes = codes.reshape(-1, *form.shape).transpose(0, *(1 + axis for axis in form.order))
    codes = np.moveaxis(codes.reshape(-1, taps, channels, out), -1, 1)
    padding = (0, 0), (0, -out % packing.SLAB), (0, 0), (0, _pitch(channels) - channels)
    codes = np.pad(np.ascontiguousarray(codes), padding)

    options = []
    for height, share in MOST_KEPT.items():
        blocks = codes.reshape(len(codes), -1, height, *codes.shape[2:])
        marked, room = _entries(blocks), math.ceil(share * -(-out // height) * taps * channels)
        options.append((marked.sum(axis=(1, 2, 3)).max() / room, room + _SLACK, blocks, marked))
    fullness, capacity, blocks, marked = min(options, key=lambda option: option[0])
    if fullness > 1 or capacity >= 2**31:
        return {}
    layers = (_index(*layer, capacity) for layer in zip(blocks, marked, strict=True))
    arrays = (np.reshape(parts, stack + parts[0].shape) for parts in zip(*layers, strict=True))
    return dict(zip(OPERANDS, arrays, strict=True))
