"""The CPU's kernels in every instruction set of this processor, at the edges of their tiles."""

import functools
import os

import elementwise_cases as elementwise
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import Case, host_weights, random_codes, random_weights
from kernel_cases import SHAPES
from test_contraction_properties import random_case
from test_kernels import EPILOGUES, TYPES, make_case

import jaxquant as jq

COUNT = int(os.environ.get("JAXQUANT_RANDOM_CASES", "48"))
VECTOR_SETS = [name for name in jq.instruction_sets() if name != "scalar"]

pytestmark = pytest.mark.usefixtures("on_cpu")


def in_sets(names, fn, *args):
    """The name of each instruction set with its result, from one program."""

    def program(*args):
        results = {}
        for name in names:
            with jq.implementation(name):
                results[name] = fn(*args)
        return results

    return jax.device_get(jax.jit(program)(*args)).items()


def check(assert_right, fn, *args):
    for name, result in in_sets(VECTOR_SETS, fn, *args):
        try:
            assert_right(result)
        except AssertionError as error:
            error.add_note(f"in the instruction set {name}")
            raise


def check_case(case):
    check(case.assert_right, case.call, case.args)


@pytest.mark.parametrize("types", ["w8a8", "w4bf16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(shape, types):
    check_case(make_case(shape, TYPES[types]))


@pytest.mark.parametrize("options", TYPES | EPILOGUES)
@pytest.mark.parametrize("shape", ["dense_odd", "up_depthwise"])
def test_types_and_epilogues(shape, options):
    check_case(make_case(shape, (TYPES | EPILOGUES)[options]))


@pytest.mark.parametrize("seed", range(1000, 1000 + COUNT))
def test_random_geometry(seed):
    check_case(random_case(seed))


def edge_case(seed):
    """Sizes around the kernels' vectors, strips and tiles, mostly with an int8 layer's epilogue."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def near(*sizes):
        return max(pick(*sizes) + pick(-1, 0, 0, 1), 1)

    groups, cin, cout = pick(
        (1, near(4, 16, 32, 64, 128), near(4, 16, 32, 48, 64, 128, 192)),
        (1, near(4, 16, 32, 64, 128), near(4, 16, 32, 48, 64, 128, 192)),
        (near(3, 16, 64, 80), 1, pick(1, 1, 1, 2, 3)),
        (pick(2, 5, 18), pick(2, 4, 8, 16, 20), pick(1, 4, 8, 16, 24, 70)),
    )
    op = pick("conv", "conv", "conv_transpose", *(["dense"] if groups == 1 else []))
    if op == "dense":
        x_shape, taps, geometry = (near(1, 4, 6, 12, 24, 48, 192, 400),), (), {}
    else:
        x_shape = (pick(1, 1, 3), pick(1, 4, 9), near(3, 6, 12, 24, 40))
        taps = (pick(1, 2, 3, 3), pick(1, 3, 3, 4, 7))
        geometry = {"strides": pick(1, 1, 2, (1, 3)), "dilation": pick(1, 1, 2), "groups": groups}
    options = pick(
        {"out": np.int8, "activation": "relu"},
        {"out": np.uint8, "x_dtype": np.uint8, "residual": pick(np.int8, np.uint8)},
        {"out": np.int8, "weights": {"bits": 4}, "x_zero": False},
        {"x_dtype": np.float32, "weights": {"bits": pick(4, 8), "group_size": pick(None, 32)}},
        pick(*TYPES.values()),
    )
    if cin == 1 and groups > 1 and "x_dtype" not in options:
        options = options | {"x_encoding": pick((), (groups,), (x_shape[0], 1, 1, 1))}
    shapes = (*x_shape, cin * groups), (*taps, cin, cout * groups)
    return Case(op, *shapes, geometry=geometry, seed=seed, **options)


@pytest.mark.parametrize("seed", range(2 * COUNT))
def test_tile_edges(seed):
    with jax.default_matmul_precision("highest"):  # the CPU never cuts float32 short
        check_case(edge_case(seed))


@pytest.mark.parametrize("types", ["w8f32", "w4bf16_both", "w8f16_offset"])
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "geometry"),
    [
        ("dense", (709, 181), (181, 11), {}),
        ("conv", (2, 11, 13, 19), (3, 3, 19, 4), {}),
        ("conv", (1, 131, 16), (5, 16, 1), {"strides": 2, "dilation": 3}),
        ("conv_transpose", (2, 5, 7, 64), (2, 4, 64, 3), {"strides": 3}),
    ],
)
def test_few_output_channels(op, x_shape, w_shape, geometry, types):
    case = Case(op, x_shape, w_shape, geometry=geometry, residual=np.int8, **TYPES[types])
    assert elementwise.kernels(case.call, case.args, platform="cpu") == ["narrow"]
    check_case(case)


@pytest.mark.parametrize(
    "options",
    [
        {"out": np.int8, "activation": "relu", "residual": np.int8},
        {"x_dtype": np.uint8, "weights": {"bits": 4}},
        {"x_zero": False, "out": np.uint8, "activation": "silu"},
    ],
    ids=["int8", "uint8_int4", "silu"],
)
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "geometry"),
    [
        ("dense", (1283, 261), (261, 5), {}),
        ("conv", (2, 23, 25, 67), (3, 3, 67, 4), {}),
        ("conv", (1, 531, 17), (7, 17, 1), {"strides": 2, "dilation": 3}),
        ("conv_transpose", (2, 20, 21, 64), (3, 4, 64, 2), {"strides": 2}),
    ],
)
def test_few_output_channels_of_codes(op, x_shape, w_shape, geometry, options):
    case = Case(op, x_shape, w_shape, geometry=geometry, **options)
    assert elementwise.kernels(case.call, case.args, platform="cpu") == ["narrow"]
    check_case(case)


@pytest.mark.parametrize("out", [np.int8, np.float32])
@pytest.mark.parametrize(
    "activation", [("leaky_relu", -3.0), "gelu", "silu", "hard_swish"], ids=str
)
@pytest.mark.parametrize(("channels", "residual"), [(3, None), (77, np.uint8), (174, None)])
def test_activations_of_whole_and_partial_vectors(channels, residual, activation, out):
    options = {"residual": residual, "activation": activation, "out": out}
    check_case(Case("dense", (27, 40), (40, channels), out_encoding=(channels,), **options))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", ["dense_odd", "stem_odd", "small_groups", "depthwise", "up_3x3"])
def test_int32_sums_are_exact(shape, dtype):
    op, x_shape, w_shape, geometry = SHAPES[shape]
    rng = np.random.default_rng(0)
    x, w, zero = (random_codes(rng, s, dtype) for s in (x_shape, w_shape, w_shape[-1:]))
    expected = getattr(oracle, op)(np.int64(x) - 77, np.int64(w) - zero, **geometry)
    check(
        functools.partial(np.testing.assert_array_equal, desired=expected),
        functools.partial(getattr(jq, op), out=jnp.int32, **geometry),
        elementwise.quantized(x, 1.0, 77),
        host_weights(w, zero_point=zero),
    )


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 7])
def test_the_deepest_sum_of_the_largest_codes(rows, bits):
    least = -(2 ** (bits - 1))
    x = elementwise.quantized(np.full((rows, 65536), 127, np.int8), 1.0, -128)
    w = host_weights(np.full((65536, 3), least, np.int8), bits=bits)
    check(lambda y: np.testing.assert_array_equal(y, 255 * least * 65536), jq.dense, x, w)


@pytest.mark.parametrize("weights", [{}, {"bits": 4, "zero": True, "offset": True}], ids=str)
@pytest.mark.parametrize("shape", ["depthwise", "depthwise_odd", "small_groups", "stem_odd", "few"])
def test_infinity_and_nan_reach_only_their_own_outputs(shape, weights):
    few = ("conv", (2, 9, 12, 19), (3, 3, 19, 3), {})
    _, x_shape, w_shape, geometry = (SHAPES | {"few": few})[shape]
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=x_shape))
    x[0, 3, 4, 2], x[-1, -1, -1, -1] = np.inf, np.nan
    w, values = random_weights(rng, w_shape, **weights)
    with np.errstate(invalid="ignore"):
        expected = oracle.conv(np.float64(x), values, **geometry)
    close = functools.partial(np.testing.assert_allclose, desired=expected, rtol=1e-4, atol=1e-4)
    check(close, functools.partial(jq.conv, **geometry), x, w)


@pytest.mark.parametrize("activation", ["relu6", "leaky_relu", "gelu", "silu", "hard_swish"])
def test_activations_over_the_whole_range(activation):
    bias = np.float32([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, *np.linspace(-100, 100, 801)])
    expected = getattr(jax.nn, activation)(bias)[None]
    close = functools.partial(np.testing.assert_allclose, desired=expected, rtol=2e-6, atol=1e-6)
    w = host_weights(np.zeros((1, len(bias)), np.int8))
    check(close, functools.partial(jq.dense, activation=activation), np.float32([[1]]), w, bias)


@pytest.mark.parametrize(
    ("x_scale", "w_scale", "out_scale", "bias", "expected"),
    [
        (1e-25, 1e-12, 1e-37, 0, [5, -1, 3]),
        (1e25, 1e-25, 1, 0, [5, -1, 3]),
        (1, 1, 1e-20, 0, [127, -128, 3]),
        (1, 1, 1, [np.nan, np.inf, -3e9], [3, 127, -128]),
    ],
)
def test_scales_and_biases_that_do_not_fold(x_scale, w_scale, out_scale, bias, expected):
    x = elementwise.quantized(np.int8([[2]]), x_scale)
    w = host_weights(np.int8([[1, -2, 0]]), w_scale)
    check(
        lambda y: np.testing.assert_array_equal(y.codes, [expected]),
        lambda x, w, bias, out: jq.dense(x, w, bias, out=out),
        *(x, w, np.broadcast_to(np.float32(bias), 3), jq.QParams(out_scale, 3)),
    )


@pytest.mark.parametrize(
    ("activation", "scale", "expected"),
    [
        (("leaky_relu", 1e12), 1, [2, -128]),
        (("leaky_relu", -1e12), 1, [2, 127]),
        ("silu", 1e37, [2, 0]),
        ("gelu", 1e15, [2, 0]),
    ],
    ids=str,
)
def test_activations_with_extreme_slopes_and_scales(activation, scale, expected):
    check(
        lambda y: np.testing.assert_array_equal(y.codes, [expected]),
        lambda x, w, out: jq.dense(x, w, activation=activation, out=out),
        elementwise.quantized(np.int8([[2]]), scale),
        host_weights(np.int8([[1, -2]])),
        jq.QParams(scale),
    )


@pytest.mark.parametrize("size", [1, 63, 64, 65, 300_001])
@pytest.mark.parametrize("op", ["add", "subtract", "multiply", "maximum"])
def test_binary_ops_in_vector_body_and_tail(op, size):
    rng = np.random.default_rng(size)
    a, b = (elementwise.random_operand(rng, (size,), dtype) for dtype in (np.int8, np.uint8))
    out = elementwise.random_params(rng, np.uint8 if size % 2 else np.int8)
    expected = elementwise.binary(op, a, b, (-2.0, 3.0))
    fn = functools.partial(getattr(jq, op), out=out, activation=(-2.0, 3.0))
    check(functools.partial(elementwise.assert_matches, expected=expected), fn, a, b)


@pytest.mark.parametrize("channels", [1, 3, 17, 64, 70, 600])
def test_the_other_ops_give_the_same_bits_in_every_set(channels):
    rng = np.random.default_rng(channels)
    shape = (2, 9, 7, channels)
    x = elementwise.random_operand(rng, shape, np.uint8, (channels,))
    floats = [elementwise.random_operand(rng, shape, t) for t in (np.float32, jnp.bfloat16, "f2")]

    def ops(x, floats, out):
        encodings = (out, jq.Dynamic("row"), jq.Dynamic(symmetric=False, dtype=np.uint8))
        return (
            [jq.quantize(v, encoding) for v in floats for encoding in encodings],
            [jq.divide(x, v[0, 0], out=v.dtype) for v in floats],
            jq.greater(x, floats[0]),
            jq.max_pool(x, 3, strides=2, padding="SAME"),
            jq.avg_pool(x, 3, padding="SAME", out=out, count_include_pad=False),
            jq.concatenate([x, floats[1]], -1, out=out),
        )

    out = elementwise.random_params(rng, np.int8)
    results = dict(in_sets(jq.instruction_sets(), ops, x, floats, out))
    for result in results.values():
        elementwise.assert_identical(result, results["scalar"])
