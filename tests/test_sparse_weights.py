"""Sparse weights give the dense weights' results, under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import random_codes
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant import two_four

sparsities = pytest.mark.parametrize("sparsity", ["2:4", "blocks"])


def pruned(shape, seed=0):
    """Float weights in which nine of ten blocks are 0."""
    rng = np.random.default_rng(seed)
    kept = (rng.random((*shape[:-1], shape[-1] // 4)) < 0.1).repeat(4, axis=-1)
    return np.float32(rng.normal(size=shape) * kept)


def codes_of(shape):
    return jq.QArray(random_codes(np.random.default_rng(1), shape), jq.QParams(0.1, 3))


def sums(x, w):
    return jq.dense(x, w, out=jnp.int32)


def expected_sums(x, w):
    return (np.asarray(x.codes, np.int64) - 3) @ np.asarray(w.codes, np.int64)


@pytest.mark.parametrize("options", [{}, {"bits": 4, "group_size": 6}, {"layout": "OIW"}])
def test_two_four_keeps_the_two_largest(options):
    w = np.float32(np.random.default_rng(0).choice([-1, 1], (24, 24, 24)))
    w *= np.random.default_rng(1).uniform(0.5, 1, w.shape).astype(np.float32)
    quads = abs(w).reshape(24, 6, 4, 24)
    kept = (quads >= np.sort(quads, axis=2)[:, :, 2:3]).reshape(w.shape)
    q = jq.quantize_weights(w, sparsity="2:4", **options)
    assert q.sparsity == "2:4"
    np.testing.assert_array_equal(q.dequantize() != 0, kept)
    np.testing.assert_array_equal(
        q.dequantize(), jq.quantize_weights(w * kept, **options).dequantize()
    )
    again = jq.quantize_weights(w * kept, sparsity="2:4", **options)
    np.testing.assert_array_equal(again.codes, q.codes)


def test_ties_keep_exactly_two():
    q = jq.quantize_weights(np.ones((8, 1)), sparsity="2:4")
    np.testing.assert_array_equal(q.codes[:, 0], [127, 127, 0, 0] * 2)


def test_blocks_prune_nothing():
    w = pruned((3, 40, 24))
    np.testing.assert_array_equal(
        jq.quantize_weights(w, sparsity="blocks").codes, jq.quantize_weights(w).codes
    )


def test_the_tensor_cores_get_their_form_only_where_they_can_use_it():
    w = np.random.default_rng(0).normal(size=(3, 72, 20))
    q = jq.quantize_weights(w, sparsity="2:4")
    expected = two_four.pack(jnp.moveaxis(q.codes, -1, 0))
    np.testing.assert_array_equal(q.skipping["w_two_four"], expected)
    unsigned = jq.QWeight.from_codes(np.int32(q.codes) + 128, 1.0, zero_point=128, sparsity="2:4")
    np.testing.assert_array_equal(unsigned.skipping["w_two_four"], expected)
    for values, options in ((w, {"bits": 4}), (w, {"group_size": 32}), (w[:, :16], {})):
        assert not jq.quantize_weights(values, sparsity="2:4", **options).skipping


def test_dense_weights_keep_their_tree():
    q = jq.quantize_weights(np.ones((8, 4)))
    structure = jax.tree.structure(q)
    assert q.sparsity is None
    assert len(structure.children()) == 5
    assert structure.node_data()[1] == ((8, 4), "IO", 8, None, False)


ONES = np.ones((8, 2), np.int8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jq.quantize_weights(ONES * 1.0, sparsity="1:4"), "'2:4' or 'blocks', got '1:4'"),
        (lambda: jq.quantize_weights(ONES * 1.0, sparsity=0.8), "got 0.8"),
        (lambda: jq.quantize_weights(np.ones((3, 3, 3, 8)), sparsity="2:4"), "multiple of 4.*3"),
        (lambda: jq.quantize_weights(ONES * 1.0, sparsity="2:4", symmetric=False), "symmetric"),
        (lambda: jq.quantize_weights([[9.0], [9], [9], [np.nan]], sparsity="2:4"), "finite"),
        (lambda: jq.QWeight.from_codes(ONES, 1.0, zero_point=1, sparsity="blocks"), "zero point"),
        (lambda: jq.QWeight.from_codes(ONES, 1.0, sparsity="2:4"), "input channels 0 to 3"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_traced_codes_without_the_pattern_give_nan():
    q = jax.jit(lambda codes: jq.QWeight.from_codes(codes, 1.0, sparsity="2:4"))(ONES)
    assert np.isnan(q.dequantize()).all()


@sparsities
def test_stacks(implementation, sparsity):
    x, floats = codes_of((64, 96)), np.stack([pruned((96, 32), seed) for seed in range(3)])
    layers = [jq.quantize_weights(w, sparsity=sparsity) for w in floats]
    expected = [expected_sums(x, w) for w in layers]
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *layers)
    mapped = jax.vmap(lambda w: jq.quantize_weights(w, sparsity=sparsity))(floats)
    for stack in (stacked, mapped):
        np.testing.assert_array_equal(jax.vmap(sums, (None, 0))(x, stack), expected)
        np.testing.assert_array_equal(jax.lax.map(lambda w: sums(x, w), stack), expected)
        np.testing.assert_array_equal(sums(x, jax.tree.map(lambda a: a[1], stack)), expected[1])


@sparsities
def test_gradient(implementation, sparsity):
    w = jq.quantize_weights(pruned((96, 32)), sparsity=sparsity)
    gradient = jax.grad(lambda x: jq.dense(x, w).sum())(jnp.ones((2, 96)))
    np.testing.assert_allclose(gradient[0], w.dequantize().sum(axis=1), atol=2e-2)


@sparsities
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("depth", [128, 192])
def test_sharding(sparsity, kind, depth):
    types = (AxisType.Auto if kind == "Auto" else AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("in", "out"), types, devices=jax.devices("cpu")[:4])
    x, w = codes_of((64, depth)), jq.quantize_weights(pruned((depth, 32)), sparsity=sparsity)
    expected = expected_sums(x, w)
    # Half of 192 channels would end inside a step of the 2:4 form, so only x is cut there.
    inputs = "in" if depth == 128 else None
    specs = w.partition_specs(inputs=inputs, outputs="out")
    w = jax.device_put(w, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    columns = P(None, inputs if kind == "Manual" else "in")
    codes = jax.device_put(x.codes, NamedSharding(mesh, columns))

    def run(codes, w):
        y = sums(jq.QArray(codes, jq.QParams(0.1, 3)), w)
        return jax.lax.psum(y, "in") if kind == "Manual" and inputs else y

    if kind == "Manual":
        run = jax.shard_map(run, mesh=mesh, in_specs=(columns, specs), out_specs=P(None, "out"))
    np.testing.assert_array_equal(jax.jit(run)(codes, w), expected)


@sparsities
def test_quantizing_sharded_weights(sparsity):
    mesh = jax.make_mesh((2, 2), ("in", "out"), devices=jax.devices("cpu")[:4])
    x, floats = codes_of((64, 128)), pruned((128, 32))
    placed = jax.device_put(floats, NamedSharding(mesh, P("in", "out")))
    expected = expected_sums(x, jq.quantize_weights(floats, sparsity=sparsity))
    np.testing.assert_array_equal(sums(x, jq.quantize_weights(placed, sparsity=sparsity)), expected)


@sparsities
@pytest.mark.usefixtures("on_cpu")
def test_export(sparsity):
    x, w = codes_of((64, 96)), jq.quantize_weights(pruned((96, 32)), sparsity=sparsity)
    export = jax.export.export(jax.jit(sums), platforms=["cpu"], disabled_checks=jq.export_checks())
    restored = jax.export.deserialize(export(x, w).serialize())
    np.testing.assert_array_equal(restored.call(x, w), expected_sums(x, w))
