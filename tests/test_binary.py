"""The 19 binary ops against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from elementwise_cases import (
    FUNCTIONS,
    assert_identical,
    assert_matches,
    binary,
    kernels,
    quantized,
    random_operand,
    random_params,
    values,
)

import jaxquant as jq
from jaxquant.kernels import elementwise as choice

PREDICATES = list(FUNCTIONS)[-7:]
BYTES = np.arange(256, dtype=np.uint8)
ROWS, COLUMNS = np.meshgrid(BYTES, BYTES, indexing="ij")

# "scalar" runs the CUDA kernels' code without a GPU.
pytestmark = pytest.mark.implementations("reference", "native", "scalar")


@pytest.fixture
def tables_at_any_size(monkeypatch):
    monkeypatch.setattr(choice, "_TABLE_FROM_COSTLY", 0)
    monkeypatch.setattr(choice, "_TABLE_FROM_CHEAP", 0)
    monkeypatch.setattr(choice.cpu, "table_threshold", lambda op: 0)
    jax.clear_caches()
    with jq.implementation("native"):
        yield
    jax.clear_caches()


def all_ops(a, b, out):
    results = {op: getattr(jq, op)(a, b, out=out) for op in FUNCTIONS}
    return results, {op: getattr(jq, op)(a, b) for op in PREDICATES}


def check_all_ops(a, b, out):
    for results in jax.jit(all_ops)(a, b, out):
        for op, result in results.items():
            assert_matches(result, binary(op, a, b))


def all_pairs():
    """Scales that are powers of two give exact ties and whole exponents; the others do not."""
    for a_scale, b_scale, out_scale in ((0.125, 0.25, 0.5), (0.0371, 0.0213, 0.0457)):
        a, b = quantized(ROWS.view(np.int8), a_scale, -3), quantized(COLUMNS, b_scale, 131)
        yield a, b, jq.QParams(out_scale, 5)


def test_all_code_pairs(implementation):
    for case in all_pairs():
        check_all_ops(*case)


def test_all_code_pairs_by_table(tables_at_any_size):
    for case in all_pairs():
        assert set(kernels(all_ops, *case)) == {"map_table"}
        check_all_ops(*case)


def test_all_code_pairs_to_float(implementation):
    fn = jax.jit(lambda a, b: all_ops(a, b, None)[0])
    for a, b, _ in all_pairs():
        for op, result in fn(a, b).items():
            assert result.dtype == (bool if op in PREDICATES else np.float32)
            assert_matches(result, binary(op, a, b), absolute_error=1e-37)


def test_all_ops_per_channel(implementation):
    rng = np.random.default_rng(0)
    a, b = (random_operand(rng, (301, 24), dtype, (24,)) for dtype in (np.uint8, np.int8))
    check_all_ops(a, b, random_params(rng, np.uint8, (24,)))


@pytest.mark.parametrize("op", ["divide", "floor_divide", "mod", "power", "arctan2"])
@pytest.mark.implementations("native", "scalar")
def test_shortcuts_give_the_codes_of_the_plain_functions(implementation, op):
    """Codes take the shortcuts and floats do not. Each channel has all pairs at its own scales."""
    rng = np.random.default_rng(7)
    a_scale, b_scale, out_scale = np.float32(np.exp2(rng.uniform(-10, 1, (3, 32))))
    a_scale[:4], b_scale[:4], out_scale[:4] = [1, 0.25, 4000, 3], [1, 0.5, 1, 1], [2, 0.5, 999, 1]
    a_scale[4:8], b_scale[4:8] = 1 / 127.01, [20, 250, 1e-9, 0.125]
    a_scale[8:12], b_scale[8:12], out_scale[8:12] = 3e-9, 0.03, [1e-20, 1e20, 1e-7, 1e-3]
    a_scale[12], b_scale[13] = 1e5, 1e5  # beyond the shortcuts
    a, b = (np.repeat(grid.reshape(-1, 1), 32, 1) for grid in (ROWS, COLUMNS))

    @jax.jit
    def both(a, b, out):
        return getattr(jq, op)(a, b, out=out), jq.quantize(getattr(jq, op)(a, b, out=None), out)

    for zero in (0, 128):
        out = jq.QParams(out_scale, zero, np.uint8)
        assert_identical(*both(quantized(a, a_scale, zero), quantized(b, b_scale, 128), out))


def test_exact_ties_round_to_even(implementation):
    a, b = quantized(ROWS, 3.0, 128), quantized(COLUMNS, 3.0, 128)
    expected = np.rint((np.int32(ROWS) + COLUMNS - 256) / 2) + 1
    result = jq.add(a, b, out=jq.QParams(6.0, 1))
    np.testing.assert_array_equal(result.codes, np.clip(expected, -128, 127))


@pytest.mark.parametrize("size", [1, 15, 16, 4099, 5_000_011])
def test_table_at_its_edges(tables_at_any_size, size):
    rng = np.random.default_rng(size)
    a, b = random_operand(rng, (size,), np.uint8), random_operand(rng, (size,))
    fn = functools.partial(jq.subtract, out=random_params(rng, np.uint8), activation="silu")
    assert kernels(fn, a, b) == ["map_table"]
    assert_matches(fn(a, b), binary("subtract", a, b, "silu"), 1e-6)


# The shapes of a, its encoding, b, its encoding, and the output's encoding.
LAYOUTS = {
    "scalars": ((), (), (), (), ()),
    "odd size": ((1003,), (), (1003,), (), ()),
    "long": ((3001, 1000), (1000,), (3001, 1000), (), (1000,)),
    "three channels": ((5, 67, 3), (3,), (5, 67, 3), (3,), (3,)),
    "one row": ((37,), (37,), (37,), (), (37,)),
    "vector": ((9, 50, 6), (), (6,), (6,), ()),
    "scalar first": ((), (), (70, 9), (9,), ()),
    "gate": ((3, 7, 6, 16), (16,), (3, 1, 1, 16), (), (16,)),
    "odd gate": ((3, 7, 5, 7), (7,), (3, 1, 1, 7), (), ()),
    "per row": ((11, 264), (11, 1), (11, 264), (11, 1), ()),
    "rows to channels": ((11, 24), (11, 1), (11, 24), (), (24,)),
    "column": ((13, 40), (), (13, 1), (), ()),
    "outer": ((13, 1), (13, 1), (1, 40), (), ()),
    "channels first": ((2, 5, 6, 6), (5, 1, 1), (2, 5, 6, 6), (), (5, 1, 1)),
    "interleaved": ((2, 1, 3, 1, 2, 1, 4), (3, 1, 1, 1, 1), (3, 1, 2, 1, 5, 4), (), ()),
    "empty": ((0, 5), (5,), (1, 5), (), ()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcasting(implementation, layout):
    rng = np.random.default_rng(1)
    a_shape, a_encoding, b_shape, b_encoding, out_encoding = LAYOUTS[layout]
    a = random_operand(rng, a_shape, np.int8, a_encoding)
    b = random_operand(rng, b_shape, np.uint8, b_encoding)
    x, out = random_operand(rng, a_shape, jnp.bfloat16), random_params(rng, np.int8, out_encoding)

    @jax.jit
    def fn(a, b, x, out):
        return jq.subtract(a, b, out=out), jq.subtract(x, b, out=jnp.float16)

    codes, floats = fn(a, b, x, out)
    assert_matches(codes, binary("subtract", a, b))
    assert_matches(floats, binary("subtract", x, b))


@pytest.mark.implementations("native", "scalar")
def test_random_layouts_on_the_kernels(implementation):
    rng = np.random.default_rng(2)
    types = [np.int8, np.uint8, np.int8, np.uint8, np.float32, np.float16, jnp.bfloat16]

    def some_axes(shape, chance):
        return tuple(n if rng.random() < chance else 1 for n in shape)

    cases = []
    for _ in range(150):
        shape = tuple(rng.choice([1, 2, 3, 4, 6, 8, 20], rng.integers(1, 5)))
        shapes = some_axes(shape, 0.9), some_axes(shape, 0.7)
        a, b = (random_operand(rng, s, types[rng.integers(7)], some_axes(s, 0.2)) for s in shapes)
        encoding_shape = some_axes(np.broadcast_shapes(*shapes), 0.2)
        cases.append((a, b, random_params(rng, types[rng.integers(2)], encoding_shape)))
    results = jax.jit(lambda cases: [jq.subtract(a, b, out=o) for a, b, o in cases])(cases)
    for (a, b, _), result in zip(cases, results, strict=True):
        assert_matches(result, binary("subtract", a, b))


def test_activations_and_output_forms(implementation):
    rng = np.random.default_rng(3)
    a, b = random_operand(rng, (65, 12)), random_operand(rng, (65, 12), np.uint8, (12,))
    activations = ["relu", "relu6", "leaky_relu", ("leaky_relu", 0.3), "gelu", "silu", "hard_swish"]
    cases = [(name, jq.QParams(0.05, -20)) for name in [*activations, (-1.0, 0.5), (50.0, 60.0)]]
    outs = [jnp.bfloat16, jnp.float16, None, jq.Dynamic(), jq.Dynamic("row", False, jnp.uint8)]
    outs += [jq.QParams(0.5, 3, jnp.uint8, clip=(0, 15)), jq.QParams(0.5, -100, clip=(-8, 7))]
    cases += [("relu6", out) for out in outs]
    results = jax.jit(lambda a, b: [jq.add(a, b, out=o, activation=f) for f, o in cases])(a, b)
    for (activation, _), result in zip(cases, results, strict=True):
        assert_matches(result, binary("add", a, b, activation), 1e-6)


@pytest.mark.parametrize("scale", [1e-35, 1e-20, 1e20, 1e35])
def test_extreme_scales(implementation, scale):
    a, b = quantized(ROWS, scale, 100), quantized(COLUMNS, scale * 0.7, 100)
    assert_matches(jq.divide(a, b, out=jq.QParams(0.03)), binary("divide", a, b))
    assert_matches(jq.add(a, b, out=jq.QParams(scale * 1.3)), binary("add", a, b))


def test_relu_against_the_zero_point(implementation):
    x, out = quantized(np.int8([-1, 3, 7]), 1), jq.QParams(0.1, -20)
    assert jq.add(x, 0, out=out, activation="relu").codes.tolist() == [-20, 10, 50]
    assert jq.add(x, 0, out=out, activation="relu6").codes.tolist() == [-20, 10, 40]


def test_values_are_compared_and_not_codes(implementation):
    a, b = quantized(np.int8([100] * 5), 0.01), quantized(np.int8([2] * 5), 1)
    assert jq.maximum(a, b, out=jq.QParams(0.5)).codes.tolist() == [4] * 5
    assert jq.greater(a, b).tolist() == [False] * 5


def test_division_by_zero(implementation):
    a, b = quantized(np.int8([5, -5, 0] * 3), 1), quantized(np.zeros(9, np.int8), 1)
    assert jq.divide(a, b, out=jq.QParams(1)).codes.tolist() == [127, -128, 0] * 3
    assert jq.divide_no_nan(a, b, out=jq.QParams(1)).codes.tolist() == [0] * 9


def test_nan_and_infinity_in_float_operands(implementation):
    special = np.float32([np.nan, np.inf, -np.inf, 0, 1, -2, 0.5, 3])
    a, b = (grid.copy() for grid in np.meshgrid(special, special))
    for op, result in jax.jit(lambda a, b: all_ops(a, b, None)[0])(a, b).items():
        twin = getattr(jnp, op, None)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = twin(a, b) if twin else binary(op, a, b)
        np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=op)
    assert np.isnan(jq.add(a, b, out=None, activation="relu")[0]).all()


def test_a_value_minus_itself_is_zero(implementation):
    a = random_operand(np.random.default_rng(4), (999,))
    assert not np.asarray(jq.subtract(a, a, out=None)).any()


def test_operands_as_users_bring_them(implementation):
    a = random_operand(np.random.default_rng(5), (4, 3))
    for b in (2, 0.5, [1, 2, 3], np.linspace(0, 1, 3), np.float64(3)):
        assert_matches(jq.multiply(b, a, out=jq.QParams(0.1)), values(a) * np.float32(b))


def test_the_reference_module_has_every_op():
    rng = np.random.default_rng(6)
    a, b, out = random_operand(rng, (8,)), random_operand(rng, (8,)), jq.QParams(0.1)
    with jq.implementation("reference"):
        expected = jax.jit(all_ops)(a, b, out)[0]
    twins = jax.jit(
        lambda *x: {op: getattr(jq.reference, op)(*x[:2], out=x[2]) for op in FUNCTIONS}
    )
    assert_identical(twins(a, b, out), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["table", "walk", "strided"])
def test_past_two_to_the_31_elements(layout):
    rows, columns = 65_539, 32_769

    @jax.jit
    def fn():
        codes = jnp.broadcast_to((jnp.arange(rows) % 7).astype(jnp.int8)[:, None], (rows, columns))
        scale = {"table": 1, "walk": np.ones(columns), "strided": np.ones((rows, 1))}[layout]
        x = jq.QArray(codes, jq.QParams(scale))
        y = jq.add(x, x, out=jq.QParams(0.5)).codes
        return y.min(1), y.max(1)

    for extreme in fn():
        np.testing.assert_array_equal(extreme, 4 * (np.arange(rows) % 7))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jq.add(x, np.ones(4), out=None), ValueError, r"add: shapes \(2, 3\) and \(4,\)"),
        (lambda x: jq.add(x, x.codes, out=None), TypeError, "add: b must be float, got int8"),
        (lambda x: jq.add(x, x, out=jnp.int8), TypeError, "add: out must be .* a QParams"),
        (lambda x: jq.mod(x, x, out=jnp.int32), TypeError, "mod: out must be"),
        (lambda x: jq.add(x, x, out=jq.QParams([1, 2])), ValueError, r"add: a scale of shape \(2,"),
        (lambda x: jq.add(x, x, out=None, activation="tanh"), ValueError, "add: activation must"),
        (lambda x: jq.less(x, "1"), TypeError, "less: b must be an array of real numbers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(quantized(np.ones((2, 3), np.int8), 1))
