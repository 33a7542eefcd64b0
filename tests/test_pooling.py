"""Pooling and concatenation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from elementwise_cases import (
    assert_matches,
    quantized,
    random_operand,
    random_params,
    values,
)

import jaxquant as jq

# "scalar" runs the CUDA kernels' code without a GPU.
pytestmark = pytest.mark.implementations("reference", "native", "scalar")


def windows(x, window, strides, padding):
    """The float64 values under each window along a new last axis, with NaN for padding."""
    rank = len(window)
    axes = tuple(range(x.ndim - 1 - rank, x.ndim - 1))
    pairs = [(0, 0)] * axes[0] + list(padding) + [(0, 0)]
    x = np.pad(x, np.maximum(pairs, 0), constant_values=np.nan)
    x = x[*(slice(max(-lo, 0), min(hi, 0) or None) for lo, hi in pairs)]
    view = np.lib.stride_tricks.sliding_window_view(x, window, axes)
    view = view[*[slice(None)] * axes[0], *(slice(None, None, s) for s in strides)]
    return view.reshape(*view.shape[: x.ndim], -1)


# Shape, window, strides, padding as given and as pairs.
GEOMETRIES = {
    "stem": ((2, 12, 11, 32), (3, 3), (2, 2), "SAME", [(0, 1), (1, 1)]),
    "halving": ((3, 9, 8, 12), (2, 2), (2, 2), "VALID", [(0, 0), (0, 0)]),
    "global": ((3, 7, 7, 48), (7, 7), (1, 1), "VALID", [(0, 0), (0, 0)]),
    "wide": ((1, 5, 150, 3), (4, 101), (1, 30), 2, [(2, 2), (2, 2)]),
    "1-D": ((2, 33, 5), (4,), (5,), "SAME_LOWER", [(1, 0)]),
    "3-D": ((2, 5, 6, 7, 4), (2, 3, 3), (1, 2, 3), 1, [(1, 1)] * 3),
    "cropped": ((2, 9, 9, 16), (3, 2), (1, 1), [(-2, 1), (1, -3)], [(-2, 1), (1, -3)]),
    "no batch": ((6, 6, 1), (3, 3), (1, 1), "SAME", [(1, 1), (1, 1)]),
    "many": ((8, 100, 100, 16), (3, 3), (1, 1), "SAME", [(1, 1), (1, 1)]),
}


@pytest.mark.parametrize("name", GEOMETRIES)
def test_pooling(implementation, name):
    shape, window, strides, padding, pairs = GEOMETRIES[name]
    rng = np.random.default_rng(0)
    dtype = np.uint8 if shape[1] % 2 else np.int8
    x, out = random_operand(rng, shape, dtype, shape[-1:]), random_params(rng, np.int8, shape[-1:])

    @jax.jit
    def fn(x, out):
        options = {"strides": strides, "padding": padding}
        return (
            jq.max_pool(x, window, **options),
            jq.avg_pool(x, window, **options, out=out),
            jq.avg_pool(x, window, **options, count_include_pad=False),
            jq.avg_pool(x, window, **options, out=jnp.bfloat16),
        )

    greatest, mean, mean_inside, short_mean = fn(x, out)
    taps = windows(values(x), window, strides, pairs)
    np.testing.assert_array_equal(values(greatest), np.nanmax(taps, -1))
    assert_matches(mean, np.nan_to_num(taps).mean(-1), 1e-6)
    assert_matches(mean_inside, np.nanmean(taps, -1), 1e-6)
    assert_matches(short_mean, np.nan_to_num(taps).mean(-1), 1e-6)


def test_padding_is_real_zero_and_never_the_maximum(implementation):
    x = quantized(np.int8([-9, -7]).reshape(1, 2, 1), 1, -5)
    assert jq.max_pool(x, 2, padding=1).codes.ravel().tolist() == [-9, -7, -7]
    assert jq.avg_pool(x, 2, padding=1).ravel().tolist() == [-2, -3, -1]
    assert jq.avg_pool(x, 2, padding=1, count_include_pad=False).ravel().tolist() == [-4, -3, -2]


def test_pooling_with_a_scale_for_each_sample(implementation):
    x = random_operand(np.random.default_rng(1), (3, 4, 4, 16), np.int8, (3, 1, 1, 1))
    mean = jq.avg_pool(x, 4, out=jq.Dynamic("row"))
    assert_matches(mean, values(x).mean((1, 2), keepdims=True), 1e-6)
    np.testing.assert_array_equal(values(jq.max_pool(x, 4)), values(x).max((1, 2), keepdims=True))


def test_empty_pooling(implementation):
    assert jq.max_pool(quantized(np.ones((0, 4, 3), np.int8), 1), 2).shape == (0, 3, 3)
    assert jq.avg_pool(quantized(np.ones((2, 1, 3), np.int8), 1), 2).shape == (2, 0, 3)


@pytest.mark.parametrize(
    ("axis", "sizes"), [(-1, (16, 32, 8)), (2, (3, 8, 1)), (1, (1, 0, 5)), (0, (2, 1, 3))]
)
def test_concatenate(implementation, axis, sizes):
    rng = np.random.default_rng(2)
    shapes = [
        tuple(size if i == axis % 3 else n for i, n in enumerate((3, 10, 8))) for size in sizes
    ]
    arrays = [
        random_operand(rng, shape, dtype, shape[-1:])
        for shape, dtype in zip(shapes, (np.int8, np.float16, np.uint8), strict=True)
    ]
    expected = np.concatenate([values(x) for x in arrays], axis)
    outs = [
        random_params(rng, np.int8, shape) for shape in ((), expected.shape[-1:], expected.shape)
    ]
    outs += [None, jq.Dynamic()]
    for result in jax.jit(lambda xs: [jq.concatenate(xs, axis, out=out) for out in outs])(arrays):
        assert_matches(result, expected)


def test_concatenate_keeps_codes_that_already_have_the_encoding(implementation):
    x = quantized(np.arange(256, dtype=np.uint8), 0.0173, 41)
    codes = jq.concatenate([x, x], 0, out=x.params).codes
    np.testing.assert_array_equal(codes, np.tile(x.codes, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jq.max_pool(x.codes, 2), TypeError, "max_pool: x must be a QArray"),
        (lambda x: jq.max_pool(x[0], 2), ValueError, r"1 to 3 spatial axes, got shape \(4, 3\)"),
        (lambda x: jq.avg_pool(x, 0), ValueError, "avg_pool: window must be at least 1, got 0"),
        (lambda x: jq.avg_pool(x, 2**24), ValueError, "a window holds at most 8,388,608"),
        (
            lambda x: jq.max_pool(x, 2, padding=2),
            ValueError,
            "padding must be less than the window",
        ),
        (lambda x: jq.max_pool(jq.quantize(x, jq.Dynamic("row")), 2), ValueError, "a pooled axis"),
        (lambda x: jq.concatenate([], 0, out=None), ValueError, "at least one array"),
        (lambda x: jq.concatenate([x], 3, out=None), ValueError, "axis 3 is out of range"),
        (lambda x: jq.concatenate([x, x[:1]], 1, out=None), ValueError, "differ only along axis 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(quantized(np.ones((2, 4, 3), np.int8), 1))
