"""The ops in NumPy int64 and float64, written from their definitions. It imports no jaxquant.

Inputs are channels-last values and weights are `[*taps, in, out]`. Integer arrays stay integers.
"""

import math

import numpy as np


def _each(value, rank):
    return [int(v) for v in np.broadcast_to(value, (rank,))]


def _pairs(padding, rank):
    return np.broadcast_to(padding, (rank, 2)).tolist()


def _pad_or_crop(x, pairs):
    """Pads the spatial axes with zeros; negative amounts crop."""
    x = np.pad(x, [(0, 0), *((max(lo, 0), max(hi, 0)) for lo, hi in pairs), (0, 0)])
    crops = [
        slice(max(-lo, 0), max(n + min(hi, 0), 0))
        for n, (lo, hi) in zip(x.shape[1:-1], pairs, strict=True)
    ]
    return x[:, *crops]


def _grouped_product(x, w, groups):
    pairs = zip(np.split(x, groups, axis=-1), np.split(w, groups, axis=-1), strict=True)
    return np.concatenate([dense(x_part, w_part) for x_part, w_part in pairs], axis=-1)


def _under_tap(tap, dilation, strides, counts):
    steps = zip(tap, dilation, strides, counts, strict=True)
    return (slice(None), *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps))


def dense(x, w):
    # Sums of 8-bit products are far below 2**53, and float64 products are much the quicker.
    return (x.astype(np.float64) @ w.astype(np.float64)).astype(np.result_type(x, w))


def conv(x, w, *, strides=1, padding="SAME", dilation=1, groups=1):
    taps, rank = w.shape[:-2], w.ndim - 2
    strides, dilation = _each(strides, rank), _each(dilation, rank)
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    if isinstance(padding, str):
        totals = [
            0 if padding == "VALID" else max((math.ceil(n / s) - 1) * s + span - n, 0)
            for n, s, span in zip(x.shape[1:-1], strides, spans, strict=True)
        ]
        first = math.ceil if padding == "SAME_LOWER" else math.floor
        padding = [(first(total / 2), total - first(total / 2)) for total in totals]
    x = _pad_or_crop(x, _pairs(padding, rank))
    sizes = [
        len(range(0, n - span + 1, s))
        for n, span, s in zip(x.shape[1:-1], spans, strides, strict=True)
    ]
    y = np.zeros((len(x), *sizes, w.shape[-1]), np.result_type(x, w))
    for tap in np.ndindex(*taps):
        y += _grouped_product(x[_under_tap(tap, dilation, strides, sizes)], w[tap], groups)
    return y


def _transposed_crop(convention, padding, span, stride, extra):
    """What comes off each end of the fully scattered result."""
    if convention == "onnx":
        if padding == "VALID":
            return 0, 0
        if isinstance(padding, str):
            total = span + extra - stride
            lo = total // 2 if padding == "SAME" else total - total // 2
            return lo, total - lo
        return padding
    if padding == "VALID":
        return 0, min(span - stride, 0)
    if padding == "SAME":
        lo = max(span - stride, 0) // 2
        return lo, span - stride - lo
    return span - 1 - padding[0], span - 1 - padding[1]


def conv_transpose(
    x, w, *, strides=1, padding="SAME", dilation=1, groups=1, output_padding=0, convention="jax"
):
    taps, rank = w.shape[:-2], w.ndim - 2
    strides, dilation, extra = (_each(v, rank) for v in (strides, dilation, output_padding))
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    if convention == "jax":
        w = np.flip(w, tuple(range(rank)))
    counts = x.shape[1:-1]
    sizes = [(n - 1) * s + span for n, s, span in zip(counts, strides, spans, strict=True)]
    y = np.zeros((len(x), *sizes, w.shape[-1]), np.result_type(x, w))
    for tap in np.ndindex(*taps):
        y[_under_tap(tap, dilation, strides, counts)] += _grouped_product(x, w[tap], groups)
    paddings = [padding] * rank if isinstance(padding, str) else _pairs(padding, rank)
    crops = [
        _transposed_crop(convention, *axis)
        for axis in zip(paddings, spans, strides, extra, strict=True)
    ]
    return _pad_or_crop(y, [(-lo, more - hi) for (lo, hi), more in zip(crops, extra, strict=True)])


def weights(codes, scale, zero_point=0, offset=0.0, group_size=None):
    """The float64 values of codes `[*taps, in, out]`, from tables of `[groups, out]` or less."""
    channels, out = codes.shape[-2:]
    group = np.arange(channels) // (group_size or max(channels, 1))

    def spread(table):
        return np.broadcast_to(np.float64(table), (group.max(initial=0) + 1, out))[group]

    return (codes.astype(np.float64) - spread(zero_point)) * spread(scale) + spread(offset)


def dequantize(codes, scale, zero_point=0):
    return (np.float64(codes) - np.float64(zero_point)) * np.float64(scale)


def _sigmoid(y):
    return (1 + np.tanh(y / 2)) / 2


def activate(y, activation):
    match activation:
        case None:
            return y
        case "relu":
            return np.maximum(y, 0)
        case "relu6":
            return np.clip(y, 0, 6)
        case "leaky_relu":
            return activate(y, ("leaky_relu", 0.01))
        case ("leaky_relu", slope):
            return np.where(y >= 0, y, slope * y)
        case "gelu":
            return y * _sigmoid(2 * math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))
        case "silu":
            return y * _sigmoid(y)
        case "hard_swish":
            return y * (np.clip(y + 3, 0, 6) / 6)
        case (lo, hi):
            return np.clip(y, lo, hi)
    raise ValueError(activation)


def quantize(y, scale, zero_point=0, code_range=(-128, 127)):
    steps = np.rint(np.float64(y) / np.float64(scale))
    steps = np.where(np.isnan(steps), 0, steps)
    return np.clip(steps + np.float64(zero_point), *code_range).astype(np.int64)


def assert_within(actual, expected, error):
    """Each value is within its own bound `error` of the float64 result."""
    actual = np.asarray(actual).astype(np.float64)
    assert actual.shape == expected.shape
    wrong = ~(np.abs(actual - expected) <= error)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} values are off, the first at {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][0]} for {expected[wrong][0]}"
    )


def assert_codes(actual, y, error, scale, zero_point=0, code_range=(-128, 127)):
    """The codes are those of `y`, except where a rounding tie lies within `error` of it."""
    lo, hi = (quantize(y + side * error, scale, zero_point, code_range) for side in (-1, 1))
    assert_within(actual, (lo + hi) / 2, (hi - lo) / 2)
