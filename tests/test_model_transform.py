"""Schemes, fusion, refusals, and a quantized model under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu
from models import (
    DYNAMIC,
    EXACT,
    STATIC,
    assert_agree,
    checked,
    conv,
    normal,
    operations,
    pool,
    signs,
)

import jaxquant as jq
from jaxquant.model.schemes import NAMED

PARAMS = {"body": {"conv": signs(3, 3, 8, 8), "bias": normal(8)}, "head": signs(8, 8)}
X = normal(3, 4, 4, 8)


def net(p, x):
    return relu(conv(x, p["body"]["conv"]) + p["body"]["bias"]) @ p["head"]


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_named_scheme_keeps_no_float_weights(name, dtype):
    params = jax.tree.map(lambda leaf: normal(*leaf.shape).astype(dtype), PARAMS)
    qparams = checked(net, params, X.astype(dtype), scheme=name, decibels=15 if "4" in name else 30)
    assert not qparams.floats
    assert {layer.weights.bits for layer in qparams.layers.values()} == {int(name[1])}


def test_a_channels_first_model_is_in_int8_with_no_transposes_between_layers():
    def apply(p, x):
        def layer(x):
            y = conv(x, p["body"]["conv"], layout=("NCHW", "HWIO", "NCHW"))
            return y + p["body"]["bias"][:, None, None]

        x = pool(relu(layer(x)), lax.max, (1, 1, 2, 2))
        y = relu(layer(x) + x)
        return layer(jnp.concatenate([y, x * y], 2)).mean((2, 3)) @ p["head"]

    x = X.transpose(0, 3, 1, 2)
    qparams = checked(apply, PARAMS, x, scheme=STATIC)
    rows = jq.explain(jq.quantized(apply), qparams, x)
    assert " ".join(row.op for row in rows) == (
        "quantize conv max_pool conv multiply concatenate conv avg_pool dense"
    )
    assert not any("float" in row.operands for row in rows[1:-1])
    assert len(operations(apply, qparams, x)) == len(rows) + 1  # the input's transpose


def test_with_dynamic_scales_no_example_depends_on_another():
    run = jax.jit(jq.quantized(net))
    qparams = checked(net, PARAMS, X, scheme=DYNAMIC)
    loud = X * np.float32([1, 1000, 1])[:, None, None, None]
    np.testing.assert_array_equal(run(qparams, X)[0], run(qparams, loud)[0])


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_a_tied_embedding_is_read_from_the_quantized_layer(mode):
    def apply(table, tokens):
        rows = jnp.take(table, tokens, axis=0, mode=mode, fill_value=7.0)
        return rows, rows @ table.T

    assert not checked(apply, signs(37, 8), np.array([[0, 36, -1], [17, 37, 99]])).floats


def test_the_most_spelled_out_pattern_wins():
    qparams = checked(net, PARAMS, X, scheme={"body": None, "*": "w4"}, decibels=20)
    assert (list(qparams.layers), list(qparams.floats)) == (["head"], ["body/bias", "body/conv"])


def test_a_mix_of_schemes_runs():
    for body, head in ((EXACT, STATIC), (STATIC, DYNAMIC), (None, STATIC)):
        checked(net, PARAMS, X, scheme={"body/c*": body, "head": head})


def test_batches_are_read_once_and_may_differ_in_shape():
    def apply(p, x, extra):
        return net(p, x) + extra["shift"]

    batches = ((x, {"shift": np.float32(1)}) for x in (X[:1] / 10, X, X[:2, :1]))
    qparams = jq.quantize_model(apply, PARAMS, batches, "w8a8")
    assert_agree(apply, PARAMS, qparams, X, {"shift": np.float32(2)}, decibels=30)


def test_a_branch_that_calibration_misses_gets_dynamic_scales_and_a_warning():
    def apply(p, x, flag):
        return lax.cond(flag, lambda: x @ p["head"], lambda: net(p, 50 * x))

    with pytest.warns(UserWarning, match="no calibration batch reached .*body/conv"):
        qparams = jq.quantize_model(apply, PARAMS, [(X, np.True_)], "w8a8")
    assert_agree(apply, PARAMS, qparams, X, np.False_, decibels=30)


@pytest.mark.parametrize("make", [np.zeros_like, np.ones_like])
def test_a_placeholder_batch_does_not_set_the_scales(make):
    with pytest.warns(UserWarning, match="zeros and constants do not count"):
        qparams = jq.quantize_model(net, PARAMS, [make(X)], "w8a8")
    assert_agree(net, PARAMS, qparams, 10 * X, decibels=30)


def test_an_activation_that_calibration_saw_only_as_zeros_gets_a_dynamic_scale():
    def apply(p, x, state):
        return jax.nn.relu(x @ p[0] + state @ p[1]) @ p[2]

    params, x = [normal(8, 8, seed=seed) for seed in range(3)], normal(64, 8)
    with pytest.warns(UserWarning, match=r"reached \['1'\]"):
        qparams = jq.quantize_model(apply, params, [(x, 0 * x)], STATIC)
    assert_agree(apply, params, qparams, x, x / 4, decibels=25)


def test_each_layer_of_a_scanned_stack_has_its_own_scale():
    def apply(stack, x):
        return lax.scan(lambda x, w: (100 * (x @ w), None), x, stack)[0]

    checked(apply, signs(3, 8, 8), X, scheme=STATIC, decibels=30)


def test_it_runs_under_vmap_grad_and_export():
    qparams, run = checked(net, PARAMS, X), jq.quantized(net)
    with jax.default_matmul_precision("highest"):
        mapped = jax.jit(jax.vmap(run, (None, 0)))(qparams, X[:, None])
        np.testing.assert_allclose(mapped[:, 0], net(PARAMS, X), atol=1e-4)
        slope = jax.jit(jax.grad(lambda x: run(qparams, x).sum()))(X)
        np.testing.assert_allclose(slope, jax.grad(lambda x: net(PARAMS, x).sum())(X), atol=1e-4)
        export = jax.export.export(
            jax.jit(lambda x: run(qparams, x)), disabled_checks=jq.export_checks()
        )
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 8"), X.dtype)
        np.testing.assert_allclose(export(shape).call(X), net(PARAMS, X), atol=1e-4)


def test_a_batch_split_over_devices_stays_split():
    qparams, x = checked(net, PARAMS, X, scheme=STATIC), X[[0, 1, 2, 0]]
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "batch")
    run, whole = jax.jit(jq.quantized(net)), jax.NamedSharding(mesh, jax.P())
    y = run(jax.device_put(qparams, whole), jax.device_put(x, whole.update(spec=jax.P("batch"))))
    assert y.addressable_shards[0].data.shape == (1, 4, 4, 8)
    np.testing.assert_allclose(y, run(qparams, x), atol=0.05)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scheme": {"haed": "w8"}}, ValueError, "'haed' matches no layer.*'head'"),
        ({"scheme": {"body/bias": None}}, ValueError, "matches no layer"),
        ({"scheme": {"*": None}}, ValueError, "leaves every layer in float"),
        ({"scheme": "w3"}, ValueError, "a scheme is one of"),
        ({"batches": X}, TypeError, r"pass \[batch\]"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": [X * np.nan]}, ValueError, "body/conv.* holds NaN"),
        ({"apply": lambda p, x: x @ np.eye(8)}, ValueError, "a constant, not a parameter"),
        ({"params": PARAMS | {"head": PARAMS["head"] * np.inf}}, ValueError, "head are not finite"),
        ({"params": jq.quantize_weights(PARAMS["head"])}, TypeError, "some are quantized"),
        ({"params": jax.eval_shape(lambda: PARAMS)}, TypeError, "abstract"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    arguments = {"apply": net, "params": PARAMS, "batches": [X], "scheme": STATIC}
    with pytest.raises(error, match=message):
        jq.quantize_model(**arguments | change)


def test_a_scheme_checks_its_fields():
    with pytest.raises(ValueError, match="rounding must be one of"):
        jq.Scheme(rounding="up")


def test_a_function_that_uses_the_weights_otherwise_is_refused():
    qparams = jq.quantize_model(net, PARAMS, [X], STATIC)
    with pytest.raises(ValueError, match=r"needs \['body/conv'\] in float"):
        jq.quantized(lambda p, x: conv(x, p["body"]["conv"]))(qparams, X)
    with pytest.raises(ValueError, match=r"body/conv.* to constants.*Pass its inputs as arguments"):
        jq.quantized(lambda p: net(p, X))(qparams)
    with pytest.raises(ValueError, match="@2:input was never calibrated"):
        jq.quantized(lambda p, x: net(p, net(p, x)))(qparams, X)
    with pytest.raises(TypeError, match=r"must come from jq\.quantize_model"):
        jq.quantized(net)(PARAMS, X)
