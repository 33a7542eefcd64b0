"""Calibrates a layer's Winograd form, and rounds its weights."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import winograd
from jaxquant.model.rounding import Moments, in_chunks, round_weights
from jaxquant.model.schemes import Scheme
from jaxquant.model.sites import Geometry
from jaxquant.problem import Contraction
from jaxquant.reference.contraction import patches
from jaxquant.weights import QWeight
from jaxquant.winograd import POSITIONS, WinogradWeight

# One channel's extremes rest on few samples, so other inputs pass them often. A channel that was
# quiet still gets half of the input's range, doubled along each axis on which a position adds.
_HEADROOM = 2
_LEAST_REACH = 127 * np.outer([1, 2, 1, 1], [1, 2, 1, 1]).reshape(POSITIONS, 1)
_GAIN_STEPS = 256


@jax.jit(static_argnums=0)
def _transformed(tiles: Contraction, x: jax.Array) -> jax.Array:
    return winograd.transform_input(patches(tiles, x.astype(jnp.float32)))


class TileStatistics:
    """Of a layer's transformed input, in real units: ranges `[16, channels]`, and moments."""

    def __init__(self) -> None:
        self.lo = self.hi = np.zeros((), np.float32)
        self.moments = Moments()

    def add(self, shape: Geometry, x: jax.Array, with_moments: bool) -> None:
        tiles = winograd.as_tiles(shape.problem)
        for part in in_chunks(tiles, x.reshape(shape.x_shape)):
            values = _transformed(tiles, part)
            self.lo = np.minimum(self.lo, np.asarray(values).min(axis=0))
            self.hi = np.maximum(self.hi, np.asarray(values).max(axis=0))
            if with_moments:  # each position is a group of its own
                self.moments.add_rows(values.reshape(len(values), -1), POSITIONS)


def _input_tables(seen: TileStatistics, scale: float, zero: int) -> tuple[np.ndarray, np.ndarray]:
    """A gain of 1 rounds nothing, so it is kept wherever the range fits a byte."""
    # No position can pass what four codes add up to, or two less two others.
    least, most = np.full((POSITIONS, 1), -510.0), np.full((POSITIONS, 1), 510.0)
    least[5], most[5] = 4 * (-128 - zero), 4 * (127 - zero)
    lo, hi = (_HEADROOM * end.astype(np.float64) / scale for end in (seen.lo, seen.hi))
    lo = np.maximum(np.minimum(lo, -_LEAST_REACH), least)
    hi = np.minimum(np.maximum(hi, _LEAST_REACH), most)
    gain = np.floor(_GAIN_STEPS * 255 / np.maximum(hi - lo, 255)) / _GAIN_STEPS
    # Spare codes go to both sides, unless the range cannot go on there.
    lowest = np.clip((lo + hi - 255 / gain) / 2, least, most - 255 / gain)
    return gain.astype(np.float32), np.rint(-128 - lowest * gain).clip(-128, 127).astype(np.float32)


def round_tiles(
    w: np.ndarray, scheme: Scheme, seen: TileStatistics, x_scale: float, x_zero: int
) -> WinogradWeight:
    """Quantizes finite weights `[3, 3, in, out]` for an int8 input with this encoding."""
    x_gain, zeros = _input_tables(seen, x_scale, x_zero)
    channels, out = w.shape[2:]
    tiles = winograd.transform_kernel(w) / x_gain[:, :, None]
    moments = seen.moments if seen.moments.rows else None
    for total in seen.moments.sums:
        total *= x_gain[:, :, None] * x_gain[:, None, :]
    grouped = round_weights(tiles.swapaxes(0, 1).reshape(channels, -1), POSITIONS, scheme, moments)
    codes = np.asarray(grouped.codes).reshape(channels, 4, 4, out).transpose(1, 2, 0, 3)
    # A position with no weights has a stand-in scale, which must not set its channel's.
    is_used = codes.any(axis=2).reshape(POSITIONS, out)
    scales = np.asarray(grouped.scale).reshape(POSITIONS, out) * is_used
    scale = np.where(is_used.any(axis=0), scales.max(axis=0), np.float32(1))
    return WinogradWeight(QWeight.from_codes(codes, scale), x_gain, zeros, scales / scale)
