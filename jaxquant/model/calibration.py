"""Chooses an activation's encoding from a histogram, which takes the same memory for any data."""

import math
from collections.abc import Callable

import numpy as np

_BINS = 16384
_STEPS = 255
_TAIL = 1e-5  # the share that "percentile" clips at each end
_SHRINKS = np.geomspace(1, 1 / 16, 65)
_TINY = float(np.finfo(np.float32).tiny)


class Histogram:
    """Counts in equal bins over `[-2**exponent, 2**exponent)`. A wider range merges whole bins.

    Zeros are not counted, since every encoding holds them exactly.
    """

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.exponent = -100
        self.lo = self.hi = 0.0

    def add(self, values: np.ndarray) -> None:
        """The values are finite float32 numbers."""
        values = values[values != 0]
        if not values.size:
            return
        self.lo, self.hi = min(self.lo, float(values.min())), max(self.hi, float(values.max()))
        growth = math.frexp(max(-self.lo, self.hi))[1] - self.exponent
        if growth > 0:
            merged = (np.arange(_BINS) - _BINS // 2 >> min(growth, 62)) + _BINS // 2
            self.counts = np.bincount(merged, self.counts, _BINS).astype(np.int64)
            self.exponent += growth
        bins = np.floor(values * np.float32(1 / self.width)).astype(np.intp)
        self.counts += np.bincount(bins + _BINS // 2, minlength=_BINS)

    @property
    def width(self) -> float:
        return 2.0 ** (self.exponent + 1) / _BINS

    @property
    def centres(self) -> np.ndarray:
        return (np.arange(_BINS) - _BINS // 2 + 0.5) * self.width


def _encoding(lo: float, hi: float) -> tuple[float, int]:
    """The scale, and the zero point counted from the least code."""
    scale = max((hi - lo) / _STEPS, _TINY) if hi > lo else 1.0
    return scale, round(-lo / scale)


def _squared_error(centres: np.ndarray, counts: np.ndarray, lo: float, hi: float) -> float:
    scale, zero = _encoding(lo, hi)
    codes = np.clip(np.rint(centres / scale), -zero, _STEPS - zero)
    return float(counts @ np.square(codes * scale - centres))


def _divergence(centres: np.ndarray, counts: np.ndarray, lo: float, hi: float) -> float:
    """Between the clipped values, and those inside the range spread evenly over each code."""
    inside = (centres >= lo) & (centres <= hi)
    if np.count_nonzero(inside) < 2:
        return math.inf
    clipped = counts[inside].astype(np.float64)
    codes = np.rint((centres[inside] - lo) / _encoding(lo, hi)[0]).astype(np.intp)
    spread = np.bincount(codes, clipped)[codes] / np.bincount(codes)[codes]
    clipped[0] += counts[centres < lo].sum()
    clipped[-1] += counts[centres > hi].sum()
    # Both are shares of all the values, so that a range cannot win by holding almost none.
    return float(clipped @ np.log(clipped / spread) / counts.sum())


def _search(histogram: Histogram, loss: Callable[..., float]) -> tuple[float, float]:
    """Moves one end of the range at a time."""
    used = histogram.counts > 0
    centres = np.clip(histogram.centres[used], histogram.lo, histogram.hi)
    counts, lo, hi = histogram.counts[used], histogram.lo, histogram.hi
    if hi:
        hi = min(hi * _SHRINKS, key=lambda end: loss(centres, counts, lo, end))
    if lo:
        lo = min(lo * _SHRINKS, key=lambda end: loss(centres, counts, end, hi))
    return lo, hi


def _percentiles(histogram: Histogram) -> tuple[float, float]:
    below = np.cumsum(histogram.counts)
    first, last = np.searchsorted(below, np.array([_TAIL, 1 - _TAIL]) * below[-1])
    lo, hi = histogram.centres[[first, last]] + np.array([-0.5, 0.5]) * histogram.width
    return float(np.clip(lo, histogram.lo, 0)), float(np.clip(hi, 0, histogram.hi))


def choose_encoding(histogram: Histogram, method: str) -> tuple[float, int]:
    """The scale and the int8 zero point."""
    if method == "minmax":
        lo, hi = histogram.lo, histogram.hi
    elif method == "percentile":
        lo, hi = _percentiles(histogram)
    else:
        lo, hi = _search(histogram, _squared_error if method == "mse" else _divergence)
    scale, zero = _encoding(lo, hi)
    return scale, zero - 128
