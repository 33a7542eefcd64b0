"""Operands and float64 answers for the tests of the ops that are not contractions."""

import jax
import numpy as np
import oracle

import jaxquant as jq


def _divide_no_nan(a, b):
    return np.where(b == 0, 0, a / b)


FUNCTIONS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "divide_no_nan": _divide_no_nan,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "floor_divide": np.floor_divide,
    "mod": np.mod,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "power": np.power,
    "arctan2": np.arctan2,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "logical_or": np.logical_or,
}


def quantized(codes, *encoding, **options):
    """A QArray whose leaves stay on the host, so that making it compiles nothing."""
    params = jq.QParams(*encoding, dtype=codes.dtype, **options)
    return jq.QArray.unchecked(codes, params.aligned("test", codes.shape))


def random_codes(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def random_params(rng, dtype, shape=(), scale=0.04):
    zero = np.iinfo(dtype).min + rng.integers(64, 192, shape)
    return jq.QParams(scale * rng.uniform(0.5, 1.5, shape), zero, dtype)


def random_operand(rng, shape, dtype=np.int8, encoding_shape=()):
    if dtype not in (np.int8, np.uint8):
        return (2 * rng.normal(size=shape)).astype(dtype)
    params = random_params(rng, dtype, encoding_shape)
    return quantized(random_codes(rng, shape, dtype), params.scale, params.zero_point)


def values(x):
    """The float32 values of an operand, in float64."""
    if isinstance(x, jq.QArray):
        codes, scale, *zero = map(np.asarray, jax.tree.leaves(x))
        x = oracle.dequantize(codes, scale, *zero)
    return np.asarray(x).astype(np.float32).astype(np.float64)


def binary(op, a, b, activation=None):
    with np.errstate(all="ignore"):
        return oracle.activate(np.float64(FUNCTIONS[op](values(a), values(b))), activation)


def assert_matches(result, expected, absolute_error=0.0):
    """`result` is the float64 `expected` in its own form, but for a few float32 roundings."""
    expected = np.asarray(expected, np.float64)
    assert result.shape == expected.shape
    with np.errstate(all="ignore"):
        error = np.where(np.isfinite(expected), 2.0**-21 * np.abs(expected) + absolute_error, 0)
        if isinstance(result, jq.QArray):
            codes, scale, *zero = map(np.asarray, jax.tree.leaves(result))
            code_range = result.params.code_range
            oracle.assert_codes(codes, expected, error, scale, *zero, code_range=code_range)
        elif result.dtype == bool:
            np.testing.assert_array_equal(result, expected)
        else:
            lo, hi = ((expected + side * error).astype(result.dtype) for side in (-1, 1))
            result = np.asarray(result)
            assert ((lo <= result) & (result <= hi) | np.isnan(result) & np.isnan(expected)).all()


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaf, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(leaf), np.asarray(other), strict=True)


def kernels(fn, *args, **options):
    return [row.kernel.partition("_")[2] for row in jq.explain(fn, *args, **options)]
