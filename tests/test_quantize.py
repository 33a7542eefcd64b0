"""Static, dynamic and fake quantization."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from elementwise_cases import (
    assert_identical,
    assert_matches,
    kernels,
    random_operand,
    random_params,
    values,
)

import jaxquant as jq

FLOATS = [np.float32, jnp.bfloat16, np.float16]
ROW_ENCODINGS = [jq.Dynamic("row", s, t) for s in (True, False) for t in (np.int8, np.uint8)]

# "scalar" runs the CUDA kernels' code without a GPU.
pytestmark = pytest.mark.implementations("reference", "native", "scalar")


def ieee_codes(x, scale, zero, dtype):
    codes = np.rint(np.float32(x) / np.float32(scale)) + zero
    return np.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def assert_dynamic(result, x, dynamic):
    """Bit for bit what float32 arithmetic makes of the definition."""
    x = np.float32(x)
    axis = -1 if dynamic.per == "row" and x.ndim else None
    lo, hi = x.min(axis, keepdims=True, initial=0), x.max(axis, keepdims=True, initial=0)
    first = np.iinfo(dynamic.dtype).min
    scale = (
        np.maximum(-lo, hi) / np.float32(127) if dynamic.symmetric else (hi - lo) / np.float32(255)
    )
    scale = np.where(scale == 0, np.float32(1), scale)
    zero = first + (128 if dynamic.symmetric else np.rint(-lo / scale))
    codes, own_scale, *own_zero = map(np.asarray, jax.tree.leaves(result))
    np.testing.assert_array_equal(own_scale, scale, strict=True)
    np.testing.assert_array_equal(own_zero[0] if own_zero else 0, zero)
    np.testing.assert_array_equal(codes, ieee_codes(x, scale, zero, dynamic.dtype), strict=True)


def test_ties_in_vector_body_and_tail(implementation):
    x = np.resize(np.float32([0.5, 1.5, 2.5, -0.5, -1.5, -2.5]), 67)
    codes = jq.quantize(x, jq.QParams(1, 1)).codes
    np.testing.assert_array_equal(codes, np.resize([1, 3, 3, 1, -1, -1], 67))


def test_infinity_saturates_and_nan_is_the_zero_point(implementation):
    x = np.float32([np.inf, -np.inf, 3e9, -3e9, np.nan] * 3)
    assert jq.quantize(x, jq.QParams(1)).codes.tolist() == [127, -128, 127, -128, 0] * 3
    narrow = jq.QParams(1e-3, 9, jnp.uint8, clip=(2, 15))
    assert jq.quantize(x, narrow).codes.tolist() == [15, 2, 15, 2, 9] * 3


@pytest.mark.parametrize("constant", [False, True])
def test_division_is_ieee_around_every_tie(implementation, constant):
    scale = np.float32(np.exp(np.random.default_rng(0).uniform(-70, 70, 2048)))
    scale[:2] = np.nextafter(np.float32([2, 0.125]), np.float32(0))
    ties = np.float32(np.arange(-128, 128)[:, None] + 0.5) * scale
    x = (ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None, None]).view(np.float32)
    params = jq.QParams(scale)
    result = jax.jit(lambda x, given: jq.quantize(x, params if constant else given))(x, params)
    np.testing.assert_array_equal(result.codes, ieee_codes(x, scale, 0, np.int8))


def test_every_input_type_and_encoding_shape(implementation):
    rng = np.random.default_rng(1)
    cases = [
        (random_operand(rng, (37, 20), source), random_params(rng, dtype, shape))
        for source in (*FLOATS, np.int8, np.uint8)
        for dtype, shape in (
            (np.int8, ()),
            (np.uint8, (20,)),
            (np.int8, (37, 1)),
            (np.int8, (37, 20)),
        )
    ]
    results = jax.jit(lambda cases: [jq.quantize(*case) for case in cases])(cases)
    for (x, params), result in zip(cases, results, strict=True):
        assert result.dtype == params.dtype
        assert_matches(result, values(x))


def test_input_as_users_bring_it(implementation):
    params = jq.QParams(0.5)
    for x in ([1, -2.25], np.array([1, -2.25]), (1, -2)):
        assert jq.quantize(x, params).codes.tolist() == [2, -4]
    assert jq.quantize(3, params).codes.tolist() == 6
    assert jq.quantize([1.0], params).params is params


@pytest.mark.parametrize("dtype", FLOATS)
def test_dynamic_encodings(implementation, dtype):
    x = random_operand(np.random.default_rng(2), (3, 5, 203), dtype)
    x[0, 0], x[0, 1], x[0, 2], x[0, 3] = 0, np.abs(x[0, 1]), -np.abs(x[0, 2]), 3
    encodings = ROW_ENCODINGS + [jq.Dynamic("tensor", e.symmetric, e.dtype) for e in ROW_ENCODINGS]
    results = jax.jit(lambda x: [jq.quantize(x, e) for e in encodings])(x)
    for result, dynamic in zip(results, encodings, strict=True):
        assert_dynamic(result, x, dynamic)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.implementations("native", "scalar")
def test_dynamic_kernels_at_every_team_size(implementation, dtype):
    rng = np.random.default_rng(3)
    lengths = [1, 3, 8, 9, 24, 64, 100, 256, 264, 768, 4096, 8200, 14336, 32768, 32777, 150_001]
    shapes = [(rows, n) for n in lengths for rows in (1, 5)]
    shapes += [(), (0, 4), (4, 0), (70_001, 16), (3000, 768), (140, 33_000), (1, 5_000_003)]
    arrays = [np.array(random_operand(rng, shape, dtype)) for shape in shapes]
    for x in arrays[:-7:2]:  # the extremes in the first and last places, which are special
        x[0, 0], x[0, -1] = -20, 30
    dynamic = jq.Dynamic("row", symmetric=False)
    results = jax.jit(lambda arrays: [jq.quantize(x, dynamic) for x in arrays])(arrays)
    for result, x in zip(results, arrays, strict=True):
        assert_dynamic(result, x, dynamic)


def test_dynamic_of_a_qarray(implementation):
    x = random_operand(np.random.default_rng(4), (6, 40), np.uint8, (40,))
    assert_dynamic(jq.quantize(x, jq.Dynamic("row")), values(x), jq.Dynamic("row"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_survive_a_dynamic_scale(implementation, dtype):
    x = np.ones((7, 67), dtype)
    x[0, 20], x[1, 66], x[2, 20], x[3, 0], x[4, 9], x[4, 10] = (
        np.nan,
        -np.nan,
        np.inf,
        -np.inf,
        np.inf,
        np.nan,
    )
    x[5] = 0
    for y in jax.jit(lambda x: [jq.quantize(x, e).dequantize() for e in ROW_ENCODINGS])(x):
        y = np.asarray(y)
        assert np.isnan(y[[0, 1, 4]]).all()
        assert (y[2, 20], y[3, 0]) == (np.inf, -np.inf)
        np.testing.assert_allclose(y[5:], np.float32(x[5:]), rtol=1e-6)


def test_dynamic_at_the_ends_of_float32(implementation):
    x = np.float32(np.outer([3e38, 1e-30, 1e-35, 1e30], np.linspace(-1, 1, 21)))
    for result in jax.jit(lambda x: [jq.quantize(x, e) for e in ROW_ENCODINGS])(x):
        assert (np.abs(values(result) - x) <= np.abs(x[:, :1]) / 250).all()


def test_a_zero_input_gives_exactly_the_bias(implementation):
    w = jq.quantize_weights(np.ones((4, 2), np.float32))
    y = jq.dense(jq.quantize(np.zeros((1, 4)), jq.Dynamic()), w, np.float32([3, -1]))
    assert y.tolist() == [[3, -1]]


def test_blocks_share_only_few_long_rows():
    def chosen(shape, per):
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        device = jq.native.H100
        return jq.kernels.elementwise.choose_dynamic(x, 1 if per == "row" else 2, device).kernel

    assert chosen((1, 14336), "tensor") == chosen((4096, 65536), "row") == "cuda_dynamic_rows"
    assert chosen((64, 4096), "tensor") == chosen((2, 65536), "row") == "cuda_dynamic_grid"


@pytest.mark.gpu
def test_dynamic_past_two_to_the_31_elements():
    rows, columns = 65_539, 32_769

    @jax.jit
    def fn():
        levels = jnp.append(jnp.arange(rows - 1) % 7, 127).astype(jnp.bfloat16)
        x = jnp.broadcast_to(levels[:, None], (rows, columns))
        whole, by_row = jq.quantize(x, jq.Dynamic()), jq.quantize(x, jq.Dynamic("row"))
        return levels, whole.codes.min(1), whole.codes.max(1), by_row.codes.min(1)

    levels, least, greatest, by_row = map(np.float32, fn())
    assert_identical((least, greatest, by_row), (levels, levels, np.float32(127 * (levels > 0))))


@pytest.mark.parametrize("params", [jq.QParams(0.1, 3, clip=(-8, 7)), jq.Dynamic("row", False)])
def test_fake_quant_is_the_round_trip(params):
    x = random_operand(np.random.default_rng(5), (4, 50), jnp.bfloat16)
    assert_identical(jq.fake_quant(x, params), jq.quantize(x, params).dequantize(x.dtype))
    assert kernels(jq.fake_quant, x, params) == []


def test_fake_quant_gradients():
    x = np.float32([0.3, -1.1, 100, -100])

    def total(x, scale):
        return jq.fake_quant(x, jq.QParams(scale, 2)).sum()

    by_x, by_scale = jax.grad(total, (0, 1))(x, np.full(4, 0.5, np.float32))
    assert by_x.tolist() == [1, 1, 0, 0]
    np.testing.assert_allclose(by_scale, [1 - 0.6, -2 + 2.2, 125, -130], rtol=1e-5)
    assert jax.grad(lambda x: jq.fake_quant(x, jq.Dynamic()).sum())(x).tolist() == [1] * 4


@pytest.mark.parametrize("quantize", [jq.quantize, jq.reference.quantize])
@pytest.mark.parametrize("params", [jq.QParams(0.1), jq.Dynamic()])
def test_differentiating_codes_is_an_error(quantize, params):
    x = np.ones(3, np.float32)
    with pytest.raises(TypeError, match="fake_quant"):
        jax.grad(lambda x: quantize(x, params).dequantize().sum())(x)
    stopped = jax.grad(
        lambda x: (x * quantize(jax.lax.stop_gradient(x), params).dequantize()).sum()
    )
    np.testing.assert_allclose(stopped(x), x, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jq.quantize([1.0], 0.1), TypeError, "quantize: params must be a QParams"),
        (lambda: jq.fake_quant([1.0], jq.Dynamic), TypeError, "fake_quant: params must be"),
        (lambda: jq.quantize(np.int8([1]), jq.Dynamic()), TypeError, "x must be float, got int8"),
        (lambda: jq.quantize([1.0], jq.QParams([1, 2])), ValueError, r"a scale of shape \(2,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
