"""The contractions under JAX's transformations, on the reference and on the kernels."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import Case, assert_result, host_weights, random_activation, random_codes, random_weights
from jax.experimental.compilation_cache import compilation_cache
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq

F32, I8 = np.float32, np.int8
FULL = Case(
    "conv",
    (2, 5, 5, 40),
    (3, 3, 40, 16),
    weights={"bits": 4, "group_size": 32, "zero": True, "offset": True},
    bias=jnp.bfloat16,
    residual=np.uint8,
    activation="gelu",
    out=I8,
)
FLOAT = Case("dense", (6, 64), (64, 64), jnp.bfloat16, residual=jnp.bfloat16, activation="relu")


@pytest.fixture(autouse=True)
def float32_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def stacked_weights(rng, count, shape, **kwargs):
    weights, values = zip(
        *(random_weights(rng, shape, **kwargs) for _ in range(count)), strict=True
    )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *weights), np.stack(values)


def test_vmap_over_the_input_is_one_launch(implementation, rng):
    x, (w, values) = F32(rng.normal(size=(2, 3, 6, 8))), random_weights(rng, (3, 8, 5))
    fn = jax.vmap(lambda x: jq.conv(x, w, residual=x[..., :5]), in_axes=1, out_axes=1)
    expected = oracle.conv(np.float64(x).reshape(6, 6, 8), values).reshape(2, 3, 6, 5) + x[..., :5]
    assert_allclose(fn(x), expected, atol=1e-5)
    (row,) = jq.explain(fn, x)
    assert row.operands.startswith("float32[6,6,8]")


def test_vmap_of_a_dynamic_scale_is_one_launch(implementation, rng):
    x, (w, values) = (
        F32(rng.normal(size=(3, 2, 6, 8)) * [[[[1]]], [[[9]]], [[[99]]]]),
        random_weights(rng, (3, 8, 5)),
    )

    def fn(x):
        q = jq.quantize(x, jq.Dynamic(symmetric=False))
        return q, jq.conv(q, w)

    q, y = jax.tree.map(np.asarray, jax.jit(jax.vmap(fn))(x))
    inputs = oracle.dequantize(q.codes, q.params.scale, q.params.zero_point).reshape(6, 6, 8)
    assert_allclose(y, oracle.conv(inputs, values).reshape(y.shape), rtol=1e-5, atol=1e-4)
    assert [row.operands[:11] for row in jq.explain(jax.vmap(fn), x) if row.op == "conv"] == [
        "int8[6,6,8]"
    ]


def test_vmap_over_a_qarray_and_the_output_scale(implementation, rng):
    (x, x_values), (w, values) = (
        random_activation(rng, (4, 3, 32), I8),
        random_weights(rng, (32, 4)),
    )
    fn = jax.vmap(lambda x, scale: jq.dense(x, w, out=jq.QParams(scale)))
    y = fn(x.mappable(), F32([0.01, 0.02, 0.03, 0.04]))
    assert y.params.scale.shape == (4, 1, 1)
    assert_result(y, x_values @ values, 1e-5)


@pytest.mark.parametrize("x_axis", [None, 0])
def test_vmap_over_weights(implementation, rng, x_axis):
    stack, values = stacked_weights(rng, 3, (64, 24), bits=4, group_size=32)
    x, bias = (
        F32(rng.normal(size=(5, 64) if x_axis is None else (3, 5, 64))),
        F32(rng.normal(size=(3, 24))),
    )
    fn = jax.jit(jax.vmap(jq.dense, (x_axis, 0, 0)))
    assert_allclose(fn(x, stack, bias), x @ values + bias[:, None], atol=1e-5)
    text = fn.lower(x, stack, bias).as_text()
    assert "3x64x24xf32" not in text
    assert ("64x24xf32" in text) == (implementation == "reference")


def test_nested_vmaps_with_a_gradient(implementation, rng):
    (stack, values), x = stacked_weights(rng, 3, (8, 4)), F32(rng.normal(size=(2, 8)))
    fn = jax.vmap(jax.vmap(jq.dense, (None, 0)), (0, None))
    y, dx = jax.jit(lambda x: (fn(x, stack), jax.grad(lambda x: fn(x, stack).sum())(x)))(x)
    assert_allclose(y, np.einsum("mk,ekn->men", x, values), atol=1e-5)
    assert_allclose(dx, np.tile(values.sum(axis=(0, 2)), (2, 1)), atol=1e-5)


def test_scan_over_stacked_weights_with_a_qarray_carry(implementation, rng):
    (stack, values), params = stacked_weights(rng, 3, (32, 32)), jq.QParams(0.02, -5)
    x = jq.QArray(random_codes(rng, (3, 32)), params)

    def layer(h, w):
        h = jq.dense(h, w, out=params)
        return h, h

    _, layers = jax.lax.scan(layer, x, stack)
    inputs = oracle.dequantize(
        np.concatenate([np.asarray(x.codes)[None], np.asarray(layers.codes)[:-1]]), F32(0.02), -5
    )
    assert_result(layers, inputs @ values, 1e-5)


def test_cond(implementation):
    def fn(take, args):
        return jax.lax.cond(take, FLOAT.call, lambda args: args["x"], args)

    FLOAT.assert_right(jax.jit(fn)(True, FLOAT.args))


def test_donation(implementation):
    args = {**FLOAT.args, "x": None, "residual": None}
    x, residual = jax.device_put((FLOAT.args["x"], FLOAT.args["residual"]))
    fn = jax.jit(
        lambda x, residual: FLOAT.call({**args, "x": x, "residual": residual}), donate_argnums=1
    )
    FLOAT.assert_right(fn(x, residual))
    assert residual.is_deleted()


def test_eval_shape():
    y = jax.eval_shape(FULL.call, jax.eval_shape(lambda args: args, FULL.args))
    assert (y.shape, y.codes.dtype) == ((2, 5, 5, 16), I8)


def test_x64_with_strict_promotion(implementation):
    args = FULL.args
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        FULL.assert_right(jax.jit(FULL.call)(args))
        w = jq.quantize_weights(np.full((2, 1), 127.0), symmetric=False)
        y = jq.dense(jnp.ones((1, 2), jnp.float64), w, jnp.ones(1), out=jnp.float64)
        dx = jax.grad(lambda x: jq.dense(x, w, x[0, :1], activation="relu6").sum())(
            np.full((1, 2), 0.01, np.float16)
        )
    assert y.dtype == np.float64
    assert_array_equal(y, [[255]])
    assert_array_equal(dx, [[128, 127]])


def test_with_jit_disabled(implementation):
    with jax.disable_jit():
        FLOAT.check()


def test_new_scales_and_zero_points_do_not_retrace(rng):
    w, traces = random_weights(rng, (8, 8))[0], []

    @jax.jit
    def fn(x, out):
        traces.append(None)
        return jq.dense(x, w, out=out)

    for scale, zero in ((0.5, 0), (np.float64(0.25), 3), (1, np.int8(-7))):
        params = jq.QParams(scale, zero)
        assert fn(jq.QArray(random_codes(rng, (2, 8)), params), params).params.zero_point == zero
    assert len(traces) == 1


@pytest.fixture
def cache_hits(tmp_path):
    """Turns the persistent compilation cache on, and collects its hits."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    before, hits = {name: getattr(jax.config, name) for name in settings}, []

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def listen(event, **_):
        hits.extend([event] if event.endswith("/cache_hits") else [])

    apply(settings)
    jax.monitoring.register_event_listener(listen)
    yield hits
    jax.monitoring.unregister_event_listener(listen)
    apply(before)


def test_the_persistent_compilation_cache(implementation, cache_hits):
    args = FLOAT.args
    for expected_hits in (0, 1):
        FLOAT.assert_right(jax.jit(lambda args: FLOAT.call(args))(args))
        assert len(cache_hits) == expected_hits


@pytest.mark.parametrize("op", ["dense", "conv"])
def test_export_with_a_symbolic_batch(implementation, rng, op):
    w, values = random_weights(rng, (32, 16) if op == "dense" else (3, 32, 16), bits=4)
    out = jq.QParams(0.05, 2, clip=(-100, 100))

    @jax.jit
    def fn(codes, w, out):
        return getattr(jq, op)(jq.QArray(codes, jq.QParams(0.02, 1)), w, out=out)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 32"), I8)
    exported = jax.export.export(fn, disabled_checks=jq.export_checks())(spec, w, out)
    restored = jax.export.deserialize(exported.serialize())
    for batch in (1, 37):
        codes = random_codes(rng, (batch, 4, 32))
        expected = getattr(oracle, op)(oracle.dequantize(codes, F32(0.02), 1), values)
        assert_result(restored.call(codes, w, out), expected, 1e-5)


def test_an_export_runs_in_a_fresh_process(tmp_path):
    w = host_weights([[1], [2]])
    with jq.implementation("native"):
        export = jax.export.export(
            jax.jit(lambda x: jq.dense(x, w)), disabled_checks=jq.export_checks()
        )
        (tmp_path / "program").write_bytes(export(F32([0, 0])).serialize())
    script = (
        "import sys, jax, jaxquant as jq; jq.load_kernels();"
        "program = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read()));"
        "print(program.call(jax.numpy.array([3.0, 4.0])))"
    )
    command = [sys.executable, "-c", script, tmp_path / "program"]
    run = subprocess.run(command, cwd=Path(jq.__file__).parents[1], capture_output=True, text=True)
    assert run.stdout.strip() == "[11.]", run.stderr


GRADIENT_CASES = {
    "dense": Case(
        "dense",
        (2, 3, 40),
        (40, 8),
        F32,
        weights={"bits": 4, "group_size": 16, "offset": True},
        residual=F32,
        activation="silu",
    ),
    "conv": Case(
        "conv",
        (2, 6, 5, 8),
        (3, 2, 4, 6),
        F32,
        {"strides": 2, "groups": 2, "padding": ((-1, 2), (1, 0))},
        residual=F32,
        activation="relu",
    ),
    "transposed": Case(
        "conv_transpose",
        (2, 4, 3),
        (4, 3, 5),
        F32,
        {"strides": 3, "convention": "onnx"},
        residual=F32,
    ),
}


@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_derivatives_match_finite_differences(implementation, rng, name):
    case = GRADIENT_CASES[name]
    w, floats = case.args["w"], {name: case.args[name] for name in ("x", "bias", "residual")}
    tangents = jax.tree.map(lambda array: F32(rng.normal(size=array.shape)), floats)
    cotangent = F32(rng.normal(size=floats["residual"].shape))

    @jax.jit
    def derivatives(floats):
        def fn(floats):
            return case.call({**floats, "w": w})

        return jax.jvp(fn, (floats,), (tangents,)), jax.vjp(jax.checkpoint(fn), floats)[1](
            cotangent
        )[0]

    def slope(direction):
        def at(step):
            moved = {
                name: np.float64(floats[name]) + step * np.float64(direction.get(name, 0))
                for name in floats
            }
            y = getattr(oracle, case.op)(moved["x"], np.float64(w.dequantize()), **case.geometry)
            return oracle.activate(y + moved["bias"] + moved["residual"], case.activation)

        return (at(1e-7) - at(-1e-7)) / 2e-7

    (y, dy), gradients = derivatives(floats)
    case.assert_right(y)
    assert_allclose(dy, slope(tangents), atol=1e-4)
    for name, tangent in tangents.items():
        assert_allclose(
            np.vdot(gradients[name], tangent), np.vdot(cotangent, slope({name: tangent})), atol=1e-3
        )


def test_lora_on_a_quantized_base_saves_no_dequantized_weights(implementation, rng):
    w, values = random_weights(rng, (96, 80), bits=4, group_size=32)
    x, a, b = (rng.normal(size=s).astype(jnp.bfloat16) for s in ((4, 96), (96, 2), (2, 80)))
    y, backward = jax.vjp(jax.jit(lambda x, b: jq.dense(x, w, residual=(x @ a) @ b)), x, b)
    assert all(np.size(leaf) < 96 * 80 for leaf in jax.tree.leaves(backward))
    dx, db = backward(np.ones(y.shape, y.dtype))
    x, a, b = map(np.float64, (x, a, b))
    assert_allclose(F32(dx), np.ones((4, 80)) @ (values + a @ b).T, rtol=0.03, atol=0.3)
    assert_allclose(F32(db), (x @ a).T @ np.ones((4, 80)), rtol=0.03, atol=0.3)


def test_second_derivatives(implementation, rng):
    w, values = random_weights(rng, (4, 3))
    hessian = jax.jit(jax.hessian(lambda x: (jq.dense(x, w) ** 2).sum()))(np.ones(4, F32))
    assert_allclose(hessian, 2 * values @ values.T, atol=1e-5)


def test_gradients_reach_the_scales_and_the_bias_of_an_integer_op(implementation, rng):
    x, codes = random_codes(rng, (3, 8)), random_codes(rng, (8, 2))

    def total(x_scale, w_scale, bias):
        return jq.dense(
            jq.QArray(x, jq.QParams(x_scale)), jq.QWeight.from_codes(codes, w_scale), bias
        ).sum()

    dx_scale, dw_scale, dbias = jax.jit(jax.grad(total, (0, 1, 2)))(0.5, F32([2, 3]), F32([0, 0]))
    sums = (np.int64(x) @ codes).sum(axis=0)
    assert_allclose(dx_scale, sums @ [2, 3])
    assert_allclose(dw_scale, sums * 0.5)
    assert_array_equal(dbias, [3, 3])


@pytest.mark.parametrize("module", [jq, jq.reference], ids=["primitive", "jnp"])
@pytest.mark.parametrize("out", [jq.QParams(0.1), jq.Dynamic()], ids=["static", "dynamic"])
def test_a_gradient_through_codes_is_an_error(module, out, rng):
    layer = functools.partial(module.dense, w=random_weights(rng, (4, 4))[0], out=out)
    with pytest.raises(TypeError, match=r"no gradient.*fake_quant"):
        jax.eval_shape(jax.grad(lambda x: layer(x).dequantize().sum()), np.ones(4, F32))
    frozen = jax.grad(lambda x: (x * layer(jax.lax.stop_gradient(x)).dequantize()).sum())
    assert jax.eval_shape(frozen, np.ones(4, F32)).shape == (4,)
