"""Inputs that have broken other libraries' quantized kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case, host_weights, random_activation, random_weights
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq

F32 = np.float32

pytestmark = pytest.mark.implementations("reference", "native", "cpu")


def codes(values, zero_point=0, dtype=np.int8, scale=1.0):
    return jq.QArray(np.asarray(values, dtype), jq.QParams(scale, zero_point, dtype))


def both_kinds(values):
    """The same small whole numbers as floats, and as codes around a zero point."""
    return F32(values), codes(np.add(values, 3), 3)


def test_padding_is_the_zero_point(implementation):
    x = codes(np.reshape([[-4, -3], [-2, -1]], (1, 2, 2, 1)), -5)
    y = jq.conv(x, host_weights(np.ones((2, 2, 1, 1))), padding=1)
    assert_array_equal(np.squeeze(np.asarray(y)), [[1, 3, 2], [4, 10, 6], [3, 7, 4]])


@pytest.mark.parametrize(("rows", "depth"), [(1, 2), (1, 64), (17, 2), (17, 64)])
def test_no_16_bit_saturation(implementation, rows, depth):
    x = codes(np.full((rows, depth), 255), dtype=np.uint8)
    y = jq.dense(x, host_weights(np.full((depth, 3), 127)), out=jnp.int32)
    assert_array_equal(y, np.full((rows, 3), 32385 * depth))


@pytest.mark.parametrize(("depth", "x", "zero"), [(33026, 127, -128), (65536, -128, 127)])
def test_sums_past_int32(implementation, depth, x, zero):
    w = host_weights(np.full((depth, 1), 127), zero_point=-128)
    y = jq.dense(codes(np.full((1, depth), x), zero), w)
    assert_array_equal(y, [[F32((x - zero) * 255 * depth)]])


def test_zero_points_cancel_exactly(implementation):
    """Each term of the zero-point correction is near 2**30, and their sum is 1."""
    x, w = np.full((1, 65536), 127), np.full((65536, 1), 127)
    x[0, 5] = w[5, 0] = 126
    assert_array_equal(jq.dense(codes(x, 127), host_weights(w, zero_point=127)), [[1]])


def test_sums_are_not_kept_in_float32(implementation):
    y = jq.dense(
        codes(np.full((1, 1041), 127)), host_weights(np.full((1041, 1), 127)), out=jnp.int32
    )
    assert_array_equal(y, [[16790289]])


def test_ties_round_to_even_before_the_zero_point(implementation):
    w = host_weights(np.resize([1, 3, 5, -1, -3, -5], (1, 67)), 0.5)
    for x in both_kinds([[1]]):
        y = jq.dense(x, w, out=jq.QParams(1.0, 1))
        assert_array_equal(y.codes, np.resize([1, 3, 3, 1, -1, -1], (1, 67)))


@pytest.mark.parametrize(
    ("activation", "expected"), [("relu", [-20, 10, 50]), ("relu6", [-20, 10, 40])]
)
def test_relu_clamps_at_the_zero_point(implementation, activation, expected):
    y = jq.dense(
        codes([1]), host_weights([[-1, 3, 7]]), activation=activation, out=jq.QParams(0.1, -20)
    )
    assert_array_equal(y.codes, expected)


def test_infinities_saturate_and_nan_becomes_the_zero_point(implementation):
    x = F32([[np.inf], [-np.inf], [3e9], [-3e9], [np.nan]])
    y = jq.dense(x, host_weights([[1]]), out=jq.QParams(1.0, 7))
    assert_array_equal(y.codes, [[127], [-128], [127], [-128], [7]])


@pytest.mark.parametrize("dtype", [F32, jnp.bfloat16, np.float16])
def test_nan_and_infinity_survive_a_fused_relu(implementation, dtype):
    x = np.array([[np.nan, 1], [1, 1], [np.inf, 1], [-np.inf, 1]], dtype)
    y = jq.dense(x, host_weights([[1], [1]]), activation="relu")
    assert_array_equal(F32(y), [[np.nan], [2], [np.inf], [0]])


def test_nan_survives_a_dynamic_scale(implementation):
    x = jq.quantize(F32([[np.nan, 1], [127, 127]]), jq.Dynamic("row"))
    assert_array_equal(jq.dense(x, host_weights([[1], [1]]), activation="relu"), [[np.nan], [254]])


@pytest.mark.parametrize("symmetric", [True, False])
def test_an_all_zero_channel_or_input_gives_the_bias(implementation, symmetric):
    w = jq.quantize_weights(F32([[0, 1], [0, -2]]), symmetric=symmetric)
    bias = F32([3, 0.1])
    assert np.asarray(jq.dense(F32([[5, 7]]), w, bias))[0, 0] == 3
    x = jq.quantize(np.zeros((1, 2), F32), jq.Dynamic(symmetric=symmetric))
    assert_array_equal(jq.dense(x, w, bias), [bias])


@pytest.mark.parametrize(("offset", "expected"), [(0, [162, -809]), (0.5, [217.5, -753.5])])
def test_odd_depth_with_int4(implementation, offset, expected):
    w = host_weights([[-8, 7, 1], [1, -1, -8]], bits=4, offset=offset, layout="OI")
    for x in both_kinds([1, 10, 100]):
        assert_array_equal(jq.dense(x, w), expected)


@pytest.mark.parametrize(("depth", "size"), [(33, 16), (4304, 32)])
def test_short_last_group(implementation, depth, size):
    scale = np.resize([1, 2, 4], -(-depth // size))[:, None] * [1, 8]
    w = host_weights(np.ones((depth, 2)), scale, bits=4, group_size=size)
    expected = [52, 416] if depth == 33 else np.repeat(scale, size, axis=0)[:depth].sum(axis=0)
    for x in both_kinds(np.ones(depth)):
        assert_array_equal(jq.dense(x, w), expected)


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.int8), (4, jnp.bfloat16)])
def test_three_input_channels(implementation, bits, dtype):
    Case("conv", (2, 8, 8, 3), (3, 3, 3, 32), dtype, weights={"bits": bits}).check()


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        ({"padding": "VALID"}, [1, 10, 102, 20, 200]),
        ({"padding": "SAME"}, [1, 10, 102, 20]),
        ({"padding": "SAME_LOWER"}, [10, 102, 20, 200]),
        ({"padding": 1, "output_padding": 1}, [10, 102, 20, 200]),
        ({"padding": "SAME", "dilation": 2}, [0, 12, 0, 120]),
    ],
)
def test_the_onnx_convention(implementation, geometry, expected):
    w = host_weights(np.reshape([1, 10, 100], (3, 1, 1)))
    for x in both_kinds([[[1], [2]]]):
        y = jq.conv_transpose(x, w, strides=2, convention="onnx", **geometry)
        assert_array_equal(np.ravel(y), expected)


def test_phases_without_taps_get_the_bias(implementation):
    for x in both_kinds([[[1], [2]]]):
        y = jq.conv_transpose(x, host_weights([[[1]]]), F32([5]), strides=3, padding=0)
        assert_array_equal(np.ravel(y), [6, 5, 5, 7])


@pytest.mark.parametrize("op", [jq.conv, jq.conv_transpose])
def test_channel_multiplier(implementation, op):
    w = host_weights([[[1, 2, 3, 4]]], [1, 2, 1, 2])
    for x in both_kinds([[[1, 10]]]):
        assert_array_equal(np.ravel(op(x, w, groups=2)), [1, 4, 30, 80])


def test_empty_inputs(implementation):
    bias = F32([1, -2, 3])
    for x in both_kinds(np.zeros((0, 4))):
        assert jq.dense(x, host_weights(np.ones((4, 3))), bias).shape == (0, 3)
    for x in both_kinds(np.zeros((2, 0))):
        assert_array_equal(jq.dense(x, jq.quantize_weights(np.zeros((0, 3))), bias), [bias, bias])
    assert jq.dense(F32([[1, 2]]), jq.quantize_weights(np.zeros((2, 0)))).shape == (1, 0)
    y = jq.conv(np.zeros((1, 0, 2), F32), host_weights(np.ones((1, 2, 3))), bias, padding=1)
    assert_array_equal(y, [[bias, bias]])


@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize(("x", "scale"), [(60000, 2.0**-30), (2.0**-14, 2.0**12)])
def test_float16_holds_what_it_can(implementation, x, scale, group_size):
    """The raw sum, the scale or the weight is out of float16's range, but not the result."""
    w = host_weights(np.full((64, 16), 127), scale, group_size=group_size)
    y = jq.dense(np.full((1, 64), x, np.float16), w)
    assert_allclose(F32(y), np.full((1, 16), x * 64 * 127 * scale), rtol=2e-3)


def test_float16_subnormals_are_read(implementation):
    tiny = np.float16([2.0**-20])
    y = jq.dense(tiny, host_weights([[2]]), tiny, residual=tiny, out=F32)
    assert_array_equal(y, [2.0**-18])


def test_small_scales_are_not_lost(implementation):
    """The product of the two scales is subnormal, but the result is not."""
    x, w = codes(np.full((1, 64), 100), scale=1e-20), host_weights(np.full((64, 2), 100), 1e-20)
    for y in (jq.dense(x, w), jax.jit(lambda: jq.dense(x, w))()):
        assert_allclose(y, [[6.4e-35, 6.4e-35]], rtol=1e-6)


@pytest.mark.gpu
def test_a_result_past_two_to_the_31_elements():
    rows, columns = 65537, 32768
    fill = np.arange(rows) % 7
    x, w = (
        codes(np.repeat(fill[:, None], 16, axis=1)),
        host_weights(np.ones((16, columns), np.int8)),
    )

    @jax.jit
    def row_ranges(x, w):
        y = jq.dense(x, w, out=jq.QParams(1.0)).codes
        return y.min(axis=1), y.max(axis=1)

    assert_array_equal(row_ranges(x, w), [16 * fill, 16 * fill])


@pytest.mark.gpu
def test_an_input_past_two_to_the_31_elements():
    rows, depth = 65537, 32768

    @jax.jit
    def row_sums(fill, w):
        x = jq.QArray(jnp.broadcast_to(fill[:, None], (rows, depth)), jq.QParams(1.0))
        return jq.dense(x, w, out=jnp.int32)

    fill = np.arange(rows) % 7
    y = row_sums(np.int8(fill), host_weights(np.ones((depth, 16), np.int8)))
    assert_array_equal(y, np.repeat(depth * fill[:, None], 16, axis=1))


@pytest.mark.gpu
def test_split_sums_give_the_same_bits_every_run():
    case = Case(
        "dense",
        (16, 3584),
        (3584, 512),
        jnp.bfloat16,
        weights={"bits": 4, "group_size": 128},
        out=F32,
    )
    first = np.asarray(case.check())
    for _ in range(20):
        assert np.asarray(case.call(case.args)).tobytes() == first.tobytes()


@pytest.mark.gpu
def test_a_captured_graph_replays_with_new_inputs():
    rng = np.random.default_rng(0)
    x, _ = random_activation(rng, (16, 1024), jnp.bfloat16)
    w = jax.device_put(random_weights(rng, (1024, 1024), bits=4, group_size=128)[0])

    def chain(x, w):
        for _ in range(6):
            x = jq.dense(x, w, activation="leaky_relu")
        return x

    captured = jax.jit(chain, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    uncaptured = jax.jit(chain, compiler_options={"xla_gpu_enable_command_buffer": ""})
    for given in (x, x + x, -x, x):
        assert_array_equal(F32(captured(given, w)), F32(uncaptured(given, w)))
