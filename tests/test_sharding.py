"""Sharded contractions on four CPU devices: right values, and no operand gathered."""

import functools
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import Case, host_weights, random_weights
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq

F32, I8 = np.float32, np.int8
AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
on_both_meshes = pytest.mark.parametrize("kind", AXIS_TYPES)

W8A8 = Case(
    "dense", (4, 6, 128), (128, 64), residual=I8, activation="relu", out=I8, out_encoding=(64,)
)
W4 = Case(
    "dense", (8, 128), (128, 64), F32, weights={"bits": 4, "group_size": 64}, activation="gelu"
)
CONV = Case("conv", (4, 5, 5, 64), (3, 3, 64, 32), geometry={"strides": 2}, weights={"zero": True})
DEPTHWISE = Case(
    "conv_transpose", (2, 5, 64), (3, 1, 64), I8, {"strides": 2, "groups": 64}, x_encoding=(64,)
)


def make_mesh(*kinds):
    types = tuple(AXIS_TYPES[kind] for kind in (kinds * 2)[:2])
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])


def place(mesh, tree, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def activation_specs(array, batch, channels):
    def spec(leaf):
        names = (batch, *[None] * (leaf.ndim - 2), channels)[-leaf.ndim :]
        return P(*(name if n > 1 else None for name, n in zip(names, leaf.shape, strict=True)))

    return jax.tree.map(spec, array)


def argument_specs(case, batch=None, inputs=None, outputs=None):
    args, grouped = case.args, case.geometry.get("groups", 1) > 1
    return {
        "x": activation_specs(args["x"], batch, outputs if grouped else inputs),
        "w": args["w"].partition_specs(inputs=inputs, outputs=outputs),
        "bias": activation_specs(args["bias"], None, outputs),
        "residual": activation_specs(args["residual"], batch, outputs),
    }


def run(fn, *args):
    """The result, and the kinds of collective in the compiled program."""
    compiled = jax.jit(fn).lower(*args).compile()
    kinds = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return compiled(*args), set(re.findall(kinds, compiled.as_text()))


@on_both_meshes
@pytest.mark.parametrize(
    "case", [W8A8, W4, CONV, DEPTHWISE], ids=["w8a8", "w4", "conv", "depthwise"]
)
def test_batch_and_column_parallel(implementation, kind, case):
    args = place(make_mesh(kind), case.args, argument_specs(case, "data", outputs="model"))
    y, collectives = run(case.call, args)
    case.assert_right(y)
    codes = jax.tree.leaves(y)[0]
    assert not collectives
    assert codes.addressable_shards[0].data.size == codes.size // 4


@on_both_meshes
@pytest.mark.parametrize("case", [W8A8, W4, CONV], ids=["w8a8", "w4", "conv"])
def test_row_parallel(implementation, kind, case):
    args = place(make_mesh(kind), case.args, argument_specs(case, "data", inputs="model"))
    y, collectives = run(case.call, args)
    case.assert_right(y)
    assert collectives == {"all-reduce"}


def test_row_parallel_sums_stay_exact_past_int32(implementation):
    mesh = make_mesh("explicit")
    w = host_weights(np.full((65536, 1), 127), zero_point=-128)
    x = jq.QArray(np.full((1, 65536), 127), jq.QParams(1.0, -128))
    y = jq.dense(x, place(mesh, w, w.partition_specs(inputs=("data", "model"))))
    assert np.asarray(y) == 255 * 255 * 65536


@pytest.mark.parametrize("kinds", [("auto",), ("explicit",), ("explicit", "auto")], ids="-".join)
def test_a_sharded_mlp_and_its_gradient(implementation, kinds):
    rng = np.random.default_rng(0)
    (up, up_values), (down, down_values) = (
        random_weights(rng, s, 4, 32) for s in ((64, 128), (128, 64))
    )
    x, bias = F32(rng.normal(size=(4, 2, 64))), F32(rng.normal(size=128))

    def loss(x, bias, up, down):
        return jq.dense(jq.dense(x, up, bias, activation="relu"), down, residual=x).sum()

    specs = (
        P("data"),
        P("model"),
        up.partition_specs(outputs="model"),
        down.partition_specs(inputs="model"),
    )
    mesh = make_mesh(*kinds)
    with jax.set_mesh(mesh):
        args = place(mesh, (x, bias, up, down), specs)
        (value, (dx, dbias)), collectives = run(jax.value_and_grad(loss, (0, 1)), *args)
    hidden = np.maximum(x @ up_values + bias, 0)
    dhidden = (hidden > 0) * down_values.sum(axis=1)
    np.testing.assert_allclose(value, (hidden @ down_values + x).sum(), rtol=1e-4)
    np.testing.assert_allclose(dx, dhidden @ up_values.T + 1, atol=1e-4)
    np.testing.assert_allclose(dbias, dhidden.sum(axis=(0, 1)), atol=1e-4)
    assert collectives == {"all-reduce"}


@on_both_meshes
def test_vmap_over_sharded_experts(implementation, kind):
    rng = np.random.default_rng(1)
    weights, values = zip(*(random_weights(rng, (32, 16)) for _ in range(4)), strict=True)
    stack, x = (
        jax.tree.map(lambda *leaves: np.stack(leaves), *weights),
        F32(rng.normal(size=(4, 6, 32))),
    )
    args = place(
        make_mesh(kind), (x, stack), (P("model", "data"), stack.partition_specs(stack="model"))
    )
    y, collectives = run(jax.vmap(jq.dense), *args)
    np.testing.assert_allclose(y, x @ np.stack(values), atol=1e-5)
    assert not collectives


@on_both_meshes
def test_shardings_that_the_packing_cannot_follow_stay_right(implementation, kind):
    case = Case("conv", (2, 4, 4, 40), (3, 3, 40, 24), F32)
    specs = argument_specs(case) | {"x": P(None, "data", None, "model"), "bias": P("model")}
    case.assert_right(case.call(place(make_mesh(kind), case.args, specs)))


@on_both_meshes
def test_weights_stay_put_when_the_input_is_split_another_way(kind):
    specs = argument_specs(W4, outputs="model") | {"x": P(None, "model")}
    args = place(make_mesh(kind), W4.args, specs)
    compiled = jax.jit(W4.call).lower(args).compile()
    W4.assert_right(compiled(args))
    moved = re.findall(r"(\w+\[[\d,]*\])\S* all-\w+\(", compiled.as_text())
    assert moved == ["f32[8,128]"]


@on_both_meshes
def test_vmap_over_a_sharded_qarray(kind):
    case, mesh = replace(W8A8, residual=None), make_mesh(kind)
    args = place(mesh, case.args, argument_specs(case, "data"))
    mapped = jax.vmap(lambda x: case.call({**args, "x": x}))
    with jax.set_mesh(mesh):
        y, collectives = run(lambda x: mapped(x.mappable()), args["x"])
    case.assert_right(y)
    assert not collectives


def test_shard_map_column_parallel(implementation):
    case, mesh = replace(W8A8, out=None), make_mesh("auto")
    specs = argument_specs(case, "data", outputs="model")
    fn = jax.shard_map(case.call, mesh=mesh, in_specs=(specs,), out_specs=P("data", None, "model"))
    y, collectives = run(fn, place(mesh, case.args, specs))
    case.assert_right(y)
    assert not collectives


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_row_parallel_with_a_gradient(implementation, check_vma):
    rng, mesh = np.random.default_rng(2), make_mesh("explicit")
    (up, up_values), (down, down_values) = (
        random_weights(rng, s, 4, 32) for s in ((32, 64), (64, 32))
    )
    x, bias = F32(rng.normal(size=(4, 32))), F32(rng.normal(size=64))
    specs = (
        P("data"),
        P("model"),
        up.partition_specs(outputs="model"),
        down.partition_specs(inputs="model"),
    )

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("data"), check_vma=check_vma)
    def mlp(x, bias, up, down):
        return jax.lax.psum(jq.dense(jq.dense(x, up, bias), down), "model")

    with jax.set_mesh(mesh):
        args = place(mesh, (x, bias, up, down), specs)
        (value, (dx, dbias)), collectives = run(
            jax.value_and_grad(lambda *a: mlp(*a).sum(), (0, 1)), *args
        )
    np.testing.assert_allclose(value, ((x @ up_values + bias) @ down_values).sum(), rtol=1e-4)
    np.testing.assert_allclose(dx, np.ones((4, 32)) @ (up_values @ down_values).T, atol=1e-4)
    np.testing.assert_allclose(dbias, 4 * down_values.sum(axis=1), atol=1e-4)
    assert collectives == {"all-reduce"}


@on_both_meshes
def test_shard_map_over_some_of_the_axes(implementation, kind):
    mesh, specs = make_mesh(kind), argument_specs(W4, "data")
    fn = jax.shard_map(
        W4.call, mesh=mesh, in_specs=(specs,), out_specs=P("data"), axis_names={"data"}
    )
    with jax.set_mesh(mesh):
        y, collectives = run(fn, place(mesh, W4.args, argument_specs(W4, "data", outputs="model")))
    W4.assert_right(y)
    # Over the axes left to it, JAX 0.10 gathers any operand, and any JAX those of a custom call
    # if the axes are Auto.
    if jax.__version_info__ >= (0, 11) and (kind, implementation) != ("auto", "native"):
        assert not collectives


@on_both_meshes
def test_sharded_float_weights_quantize_in_place(kind):
    mesh, rng = make_mesh(kind), np.random.default_rng(3)
    floats, x = F32(rng.normal(size=(128, 64))), F32(rng.normal(size=(2, 128)))
    quantize = functools.partial(jq.quantize_weights, bits=4, group_size=32)
    w, collectives = run(quantize, place(mesh, floats, P("data", "model")))
    assert "all-gather" not in collectives
    assert w.packed.addressable_shards[0].data.size == w.packed.size // 4
    values = np.asarray(quantize(floats).dequantize())
    np.testing.assert_array_equal(w.dequantize(), values)
    again = jq.from_logical(jq.to_logical(w), like=w)
    np.testing.assert_array_equal(again.packed, w.packed)
    np.testing.assert_allclose(jq.reference.dense(x, w), x @ values, atol=1e-4)


def test_shard_map_refuses_a_cut_through_a_slab():
    w, mesh = host_weights(np.ones((32, 24))), make_mesh("auto")
    specs = P(), w.partition_specs(outputs="model")
    fn = jax.shard_map(jq.dense, mesh=mesh, in_specs=specs, out_specs=P(None, "model"))
    with pytest.raises(ValueError, match="not a whole part"):
        jax.eval_shape(fn, np.ones((2, 32), F32), w)


def test_explain_shows_one_devices_part():
    args = place(make_mesh("explicit"), W4.args, argument_specs(W4, "data", inputs="model"))
    (row,) = jq.explain(W4.call, args)
    assert row.operands == "float32[4,64], int4[64,64] -> float32"


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    worker = Path(__file__).with_name("distributed_worker.py")
    path = os.pathsep.join(map(str, (Path(jq.__file__).parents[1], *sys.path)))
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    options = {
        "env": environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    processes = [
        subprocess.Popen([sys.executable, worker, address, str(i)], **options) for i in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
