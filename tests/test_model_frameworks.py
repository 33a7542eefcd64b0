"""Flax and Equinox models are quantized, fused, saved and loaded as they are."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from models import STATIC, assert_agree, normal, operations

import jaxquant as jq

KEY = jax.random.key(0)


def unsettled(tree):
    """Fresh biases and batch statistics are 0 or 1, which would hide a wrong fold."""
    rng = np.random.default_rng(0)

    def shift(leaf):
        is_vector = eqx.is_inexact_array(leaf) and leaf.ndim == 1
        return leaf + rng.uniform(0, 0.5, leaf.shape).astype(leaf.dtype) if is_vector else leaf

    return jax.tree.map(shift, tree)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(8, (3, 3))(x)))
        x = linen.silu(linen.Conv(8, (3, 3), feature_group_count=8)(x) + x)
        return linen.Dense(5)(x.reshape(len(x), -1))


class EquinoxNet(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    rest: list

    def __init__(self):
        self.conv = eqx.nn.Conv2d(3, 8, 3, padding=1, key=KEY)
        self.norm = eqx.nn.BatchNorm(8, "batch", inference=True, mode="ema")
        self.rest = [
            jax.nn.relu,
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.ConvTranspose2d(8, 8, 2, 2, key=KEY),
            jax.nn.leaky_relu,
            eqx.nn.AvgPool2d(8),
            jnp.ravel,
            eqx.nn.Linear(8, 5, key=KEY),
        ]

    def __call__(self, x, state):
        x, _ = self.norm(self.conv(x), state)
        for layer in self.rest:
            x = layer(x)
        return x


def import_nnx():
    """NNX uses JAX's private names, so it lags behind new releases of JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_module():
    nnx = import_nnx()

    class NnxNet(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(3, 8, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
            self.up = nnx.ConvTranspose(8, 8, (3, 3), 2, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
            self.head = nnx.Linear(8, 5, rngs=rngs)

        def __call__(self, x):
            x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
            x = nnx.avg_pool(nnx.gelu(self.up(x)), (2, 2), (2, 2))
            return self.head(self.dropout(x.mean((1, 2))))

    return lambda model, x: model(x), NnxNet(nnx.Rngs(0)), normal(4, 8, 8, 3)


def nnx_state():
    nnx = import_nnx()
    _, model, x = nnx_module()
    graph, state = nnx.split(model)
    return lambda state, x: nnx.merge(graph, state)(x), state, x


def linen_variables():
    x = normal(4, 8, 8, 3)
    return LinenNet().apply, LinenNet().init(KEY, x), x


def equinox_module():
    def apply(params, x):
        return jax.vmap(params[0], (0, None))(x, params[1])

    return apply, eqx.nn.make_with_state(EquinoxNet)(), normal(4, 3, 8, 8)


@pytest.mark.parametrize(
    ("make", "second", "transposes"),
    [
        (nnx_module, ("bias", "gelu"), 0),
        (nnx_state, ("bias", "gelu"), 0),
        (linen_variables, ("bias", "residual", "silu"), 0),
        (equinox_module, ("bias", "leaky_relu"), 1),  # of the channels-first input
    ],
)
def test_a_network_stays_in_int8_and_comes_back_from_a_file(make, second, transposes, tmp_path):
    apply, params, x = make()
    params = unsettled(params)
    qparams = jq.quantize_model(apply, params, [x], STATIC)
    rows = jq.report(apply, params, qparams, x)
    assert [row.fused for row in rows] == [("scale", "bias", "relu"), second, ("bias",)]
    assert [row.out for row in rows] == ["int8", "int8", "float32"]
    others = [
        op for op in operations(apply, qparams, x) if op not in ("contraction", "elementwise")
    ]
    assert others == ["transpose"] * transposes
    assert all(array.size == 1 for array in qparams.floats.values())

    jq.save(tmp_path / "net.safetensors", qparams)
    loaded = jq.load(tmp_path / "net.safetensors", like=eqx.filter_eval_shape(lambda: params))
    assert jax.tree.structure(loaded) == jax.tree.structure(qparams)
    assert_agree(apply, params, loaded, x[:1], decibels=30)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
        return x + linen.Dense(16)(linen.gelu(linen.Dense(32)(x))), None


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        table = linen.Embed(40, 16)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = linen.scan(linen.remat(Block), **axes)(name="blocks")(table(tokens), None)
        return table.attend(x)


def test_a_scanned_transformer_with_a_tied_embedding_keeps_no_float_matrix():
    tokens, model = np.arange(40).reshape(4, 10), Transformer()
    params = unsettled(jax.jit(model.init)(KEY, tokens))
    qparams = jq.quantize_model(model.apply, params, [tokens], "w8")
    assert len(qparams.layers) == 7
    assert all("LayerNorm" in path for path in qparams.floats)
    assert_agree(model.apply, params, qparams, tokens[:1, :3], decibels=35)
