"""quantize, the binary ops, pooling and concatenation under JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from elementwise_cases import (
    assert_identical,
    assert_matches,
    kernels,
    quantized,
    random_operand,
    values,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.kernels.attributes import activation_attribute
from jaxquant.problem import Activation

OUT = jq.QParams(0.0625, -3)
NATIVE_KERNELS = [
    *["map_direct", "dynamic_rows", "dynamic_rows", "map_direct", "map_direct"],
    *["max_pool", "avg_pool", "concatenate"],
]


def every_kind(x, scale):
    """One call of each kind on `[batch, width, channels]` floats, with a scale for each channel."""
    q = jq.quantize(x, jq.QParams(scale, 7))
    rows = jq.quantize(x, jq.Dynamic("row", symmetric=False))
    results = (
        jq.quantize(x, jq.Dynamic()),
        jq.add(q, rows, out=OUT, activation="relu"),
        jq.less(q, 0.5),
        jq.max_pool(q, 2),
        jq.avg_pool(q, 3, padding="SAME", out=OUT),
        jq.concatenate([q, rows, x], 1, out=OUT),
    )
    return [r.codes if isinstance(r, jq.QArray) else r for r in (q, rows, *results)]


def inputs(*leading):
    rng = np.random.default_rng(0)
    scale = np.float32(rng.uniform(0.02, 0.04, (*leading, 8)))
    return random_operand(rng, (*leading, 4, 6, 8), np.float32), scale


def custom_calls(lowered):
    return lowered.as_text().count("custom_call @jaxquant_")


def test_kernels_give_the_bits_of_the_reference():
    with jq.implementation("reference"):
        expected = jax.jit(every_kind)(*inputs())
    with jq.implementation("native"):
        assert kernels(every_kind, *inputs()) == NATIVE_KERNELS
        assert_identical(jax.jit(every_kind)(*inputs()), expected)
        assert_identical(every_kind(*inputs()), expected)


@pytest.mark.parametrize("mapped", [(0, 0), (2, None), (None, 0)])
def test_vmap_is_one_call_for_each_op(implementation, mapped):
    stacks = inputs(3)
    arguments = [
        stack[0] if axis is None else np.moveaxis(stack, 0, axis)
        for stack, axis in zip(stacks, mapped, strict=True)
    ]
    fn, single = jax.jit(jax.vmap(every_kind, mapped)), jax.jit(every_kind)
    results = jax.device_get(fn(*arguments))
    for i in range(3):
        own = (stack[0 if axis is None else i] for stack, axis in zip(stacks, mapped, strict=True))
        assert_identical([result[i] for result in results], single(*own))
    assert custom_calls(fn.lower(*arguments)) == (8 if implementation == "native" else 0)


def test_vmap_over_an_encoding_alone(implementation):
    codes, scales = np.int8([[[1], [3]]]), np.float32([1, 2, 4])

    def fn(scale):
        x, fixed = jq.QArray(codes, jq.QParams(scale)), quantized(codes, 1)
        joined = jq.concatenate([fixed, fixed], 1, out=jq.QParams(1 / scale))
        return jq.add(x, fixed, out=None), jq.avg_pool(x, 2), joined.codes

    sums, means, joined = (np.reshape(y, (3, -1)).tolist() for y in jax.vmap(fn)(scales))
    assert (sums, means) == ([[2, 6], [3, 9], [5, 15]], [[2], [4], [8]])
    assert joined == [[1, 3] * 2, [2, 6] * 2, [4, 12] * 2]


def test_x64_and_strict_promotion(implementation):
    x, scale = inputs()
    expected = jax.jit(every_kind)(x, scale)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_identical(jax.jit(every_kind)(np.float64(x), np.float64(scale)), expected)
        assert jq.add(x, 1, out=jnp.float64).dtype == np.float64
        gradient = jax.grad(lambda x: jq.fake_quant(x, jq.QParams(scale)).sum())(np.float64(x))
        assert gradient.dtype == np.float64


def test_export_with_a_symbolic_batch(implementation):
    x, scale = inputs()
    spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), 6, 8), np.float32)
    exported = jax.export.export(jax.jit(every_kind), disabled_checks=jq.export_checks())(
        spec, scale
    )
    assert_identical(exported.call(x, scale), jax.jit(every_kind)(x, scale))


@pytest.mark.parametrize("spec", [P("a", None, "b"), P(("a", "b"))])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_gathers_nothing(implementation, axis_type, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    x, scale = inputs()
    expected = jax.jit(every_kind)(x, scale)
    sharding = NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, sharding)
        compiled = jax.jit(every_kind).lower(x, scale).compile()
        results = compiled(x, scale)
    assert_identical(results, expected)
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert all(result.sharding.is_equivalent_to(sharding, 3) for result in results)


def test_shard_map_runs_each_shard_by_itself(implementation):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x, scale = inputs()
    fn = jax.shard_map(every_kind, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    results = jax.device_get(jax.jit(fn)(x, scale))
    assert_identical([result[3:] for result in results], jax.jit(every_kind)(x[3:], scale))


def test_gradients_reach_float_operands(implementation):
    rng = np.random.default_rng(1)
    q, x = random_operand(rng, (5, 8)), random_operand(rng, (8,), np.float32)

    def loss(x):
        product = jq.multiply(q, x, out=None, activation="relu")
        return jq.concatenate([q, product], 0, out=None).sum() + jq.greater(q, x).sum()

    assert_matches(jax.grad(loss)(x), (values(q) * (values(q) * x > 0)).sum(0), 1e-5)
    with pytest.raises(TypeError, match=r"jaxquant\.add: .*fake_quant"):
        jax.grad(lambda x: jq.add(q, x, out=OUT).dequantize().sum())(x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, x: jq.quantize(x, OUT).codes,
        lambda q, x: jq.quantize(x, jq.Dynamic("row")),
        lambda q, x: jq.add(q, q, out=OUT, activation="relu").codes,
        lambda q, x: jq.multiply(q, 2, out=jnp.bfloat16),
        lambda q, x: jq.max_pool(q, 2).codes,
        lambda q, x: jq.avg_pool(q, 2, out=OUT).codes,
        lambda q, x: jq.concatenate([q, q], -1, out=OUT).codes,
    ],
)
def test_an_op_compiles_to_one_custom_call(fn):
    x = inputs()[0]
    q = random_operand(np.random.default_rng(2), x.shape, np.int8, (8,))
    with jq.implementation("native"):
        text = jax.jit(fn).lower(q, x).compile().as_text()
    ops = re.findall(r"\s([a-z-]+)\(", text[text.index("ENTRY") :])
    free = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
    assert [op for op in ops if op not in free] == ["custom-call"]


@pytest.mark.gpu
def test_graph_replay():
    def chain(x, scale):
        whole = jq.quantize(jnp.tile(x, (512, 48, 1)), jq.Dynamic())
        return every_kind(x, scale), whole, jq.power(whole, whole, out=OUT)

    x, scale = inputs()
    assert {"dynamic_grid", "map_table"} < set(kernels(chain, x, scale))
    captured = jax.jit(chain, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    plain = jax.jit(chain, compiler_options={"xla_gpu_enable_command_buffer": ""})
    for factor in (1, 2, -1, 1):
        assert_identical(captured(x * factor, scale), plain(x * factor, scale))


@pytest.mark.parametrize(
    ("target", "shapes", "settings", "message"),
    [
        ("map", [(4,), (5,), (5,)], [1], "does not broadcast"),
        ("map", [(4,), (4,)], [1], "takes 2 inputs"),
        ("map", [(4,), (4,)], [99], "unknown function"),
        ("concatenate", [(4,), (4,), (6,)], [-1], "does not broadcast"),
        ("concatenate", [(4,), (4,), (9,)], [-1], "add up to 8, not 9"),
        ("pool", [(1, 4, 2), (1, 4, 2)], [0, 2, 1, 0, 0], "does not follow from the window"),
    ],
)
def test_handlers_check_their_buffers(target, shapes, settings, message):
    jq.native.device_for("cuda" if jax.default_backend() == "gpu" else "cpu")
    call = jax.ffi.ffi_call(f"jaxquant_{target}", jax.ShapeDtypeStruct(shapes[-1], np.int8))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(
            *(np.ones(shape, np.int8) for shape in shapes[:-1]),
            encodings=np.zeros(len(shapes), np.int32),
            code_lo=np.int32(-128),
            code_hi=np.int32(127),
            activation=activation_attribute(Activation()),
            settings=np.int64(settings),
            kernel="",
        ).block_until_ready()
