"""The transform finds the layers in awkward jaxprs, and keeps the model's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu
from models import EXACT, STATIC, assert_agree, conv, normal, pool, signs

import jaxquant as jq

PARAMS = {
    "a": signs(8, 8),
    "b": signs(8, 8, seed=1),
    "stack": signs(3, 8, 8),
    "deep": signs(2, 3, 8, 8),
    "heads": signs(8, 2, 4),
    "kernel": signs(3, 3, 8, 8),
    "grouped": signs(3, 3, 2, 8),
    "bias": normal(8),
    "gain": 2 + normal(8, seed=1) / 3,
    "biases": normal(3, 8),
    "place": normal(4, 4, 8),
    "alpha": np.float32(-1.5),
}
NCHW = ("NCHW", "OIHW", "NCHW")


def second_consumer_of_the_sum(p, x):
    y = x @ p["a"]
    return relu(y * p["gain"]) @ p["b"] + y


def second_consumer_before_the_activation(p, x):
    y = x @ p["a"] + p["bias"]
    return relu(y) @ p["b"], y


def second_consumer_inside_the_activation(p, x):
    y = x @ p["a"]
    gate = jax.nn.sigmoid(y)
    return (y * gate) @ p["b"], gate


def second_consumer_in_float(p, x):
    y = relu(x @ p["a"])
    return y @ p["b"] + jnp.sin(y)


def second_consumer_of_a_pooled_sum(p, x):
    total = relu(x @ p["a"]).sum((1, 2))
    return (total / 16) @ p["b"], total


def two_layers_claim_one_sum(p, x):
    return relu(conv(x, p["kernel"]) * p["gain"] + x @ p["a"]) @ p["b"]


def added_to_itself(p, x):
    y = x @ p["a"]
    return (y + y) @ p["b"]


def residual_with_swapped_axes(p, x):
    return relu(x @ p["a"] + x.swapaxes(1, 2)) @ p["b"]


def residual_that_broadcasts(p, x):
    return relu(x @ p["a"] + x[:, :1]) @ p["b"] + p["place"]


def result_that_broadcasts(p, x):
    return x[:, :1] @ p["a"] + x


def affine_chain(p, x):
    return p["alpha"] * (p["bias"] - (x @ p["a"] - p["bias"]) / p["gain"])


def reciprocal_is_not_affine(p, x):
    return p["gain"] / (x @ p["a"] + 50 * p["gain"])


def vector_along_another_axis(p, x):
    return (x.reshape(-1, 2, 8, 8) @ p["a"]) * p["gain"][:, None] + p["bias"][:, None]


def scale_after_the_activation(p, x):
    return relu(x @ p["a"]) * p["alpha"] + p["bias"]


def scale_from_the_batch_size(p, x):
    return (x @ p["a"] / len(x)).sum(0) * len(x)


def batch_norm_in_training(p, x):
    y = conv(x, p["kernel"])
    return (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2))) * p["gain"]


def clamps(p, x):
    y = jnp.clip(x @ p["a"], -0.5, 2) @ p["b"]
    return jnp.minimum(jnp.maximum(y, 1), 0.5) + jax.nn.hard_tanh(y), jnp.maximum(x @ p["a"], x)


def lookalike_activations(p, x):
    y, z = x @ p["a"], x @ p["b"]
    return jnp.where(y >= 0, 0.3 * y, y), z * jax.nn.sigmoid(1.7 * z)


def shared_layer(p, x):
    return relu(relu(x @ p["a"]) @ p["a"] * 9) @ p["a"]


def shared_weights_with_other_folds(p, x):
    return (x @ p["a"] * p["gain"]) @ p["a"].T + (x @ p["a"] + p["bias"])


def weights_that_are_also_read(p, x):
    return x @ p["a"] + p["a"][0] * jnp.square(p["a"]).sum()


def weights_through_two_custom_functions(p, x):
    def scaled(factor):
        function = jax.custom_jvp(lambda w: w * factor)
        function.defjvps(lambda tangent, *_: tangent)
        return function(p["a"])

    return x @ scaled(2.0), x @ scaled(3.0)


def weights_through_two_casts(p, x):
    w = p["a"] * 1000
    return [x @ w.astype(jnp.int16).astype(t).astype(x.dtype) for t in (jnp.int8, jnp.int32)]


def weights_through_float8(p, x):
    w = p["a"] * 1.2
    return x @ w, x @ w.astype(jnp.float8_e5m2).astype(x.dtype)


def result_in_float8(p, x):
    return (jnp.sign(x) @ p["a"]).astype(jnp.float8_e4m3fn)


def normalized_weights(p, x):
    return x @ (p["gain"] * p["a"] / jnp.linalg.norm(p["a"], axis=0))


def slices_of_a_stack(p, x):
    return (x @ p["stack"][0]) @ p["stack"][2]


def weights_on_the_left(p, x):
    return jax.vmap(lambda v: p["a"] @ v + p["bias"])(x.reshape(-1, 8))


def weights_broadcast_over_the_batch(p, x):
    w = jnp.broadcast_to(p["a"], (len(x), 4, 8, 8))
    return jnp.einsum("bhwi,bhio->bhwo", x, w) + p["bias"], w @ x.swapaxes(2, 3)


def attention_projections(p, x):
    heads = jnp.einsum("bhwd,dnk->bnhwk", x, p["heads"]) + p["bias"].reshape(2, 1, 1, 4)
    return jnp.einsum("bnhwk,dnk->bwhd", heads, p["heads"])


def experts(p, x):
    y = jnp.einsum("bhei,eio->ebho", x[:, :, :3], p["stack"]) + p["biases"][:, None, None]
    return jnp.einsum("ebhi,eoi->bheo", relu(y), p["stack"])


def vector_of_weights(p, x):
    return x @ p["a"][0] + p["alpha"]


def resize_is_no_layer(p, x):
    return jax.image.resize(x @ p["a"], (len(x), 8, 8, 8), "linear")


def convolutions(p, x):
    x = conv(x, p["grouped"], 1, ((2, 3), (-1, 4)), feature_group_count=4, rhs_dilation=(1, 2))
    x = lax.conv_transpose(relu(x), p["kernel"], (2, 3), "SAME", transpose_kernel=True)
    return conv(x, p["kernel"], 2, "VALID")


def channels_first(p, x):
    x, kernel = x.transpose(0, 3, 1, 2), p["kernel"].transpose(3, 2, 0, 1)
    y = relu(conv(x, kernel, layout=NCHW) * p["gain"][:, None, None] + x)
    y = jnp.concatenate([pool(y, lax.max, (1, 1, 2, 2)), y[:, :, 1:3, :2]], 2)
    return y.reshape(len(y), 8, 8) @ p["a"], y.max(2), jnp.cumsum(y, 1)


def pools_and_pads(p, x):
    y = jnp.pad(x @ p["a"], ((0, 0), (1, 0), (0, 1), (0, 0)))
    most, mean = pool(y, lax.max, padding="SAME"), pool(y, lax.add, padding="SAME") / 4
    return jnp.concatenate([most - mean, jnp.maximum(most, mean)], 1) @ p["b"]


def gating(p, x):
    y = relu(x @ p["a"])
    return (y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True) @ p["b"])) @ p["stack"][0]


def calls(p, x):
    layer = jax.custom_vjp(lambda w, x: x @ w)
    layer.defvjp(lambda w, x: (x @ w, None), lambda _, g: (None, g))
    opaque = jax.custom_vjp(jnp.tanh)
    opaque.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g,))
    inner = jax.checkpoint(jax.jit(lambda x: relu(x @ p["a"])))
    return jax.nn.softplus(layer(p["b"], opaque(inner(x))))


def scan_over_layers(p, x):
    def block(x, layer):
        y = x + relu(x @ layer[0] + layer[1]) @ p["a"] * layer[2]
        return y, y[..., 0]

    return lax.scan(block, x, (p["stack"], p["biases"], np.float32([1, 2, 3])), reverse=True)


def scan_with_a_bias_for_each_step(p, x):
    return lax.scan(lambda x, bias: (x @ p["a"] + bias, None), x, p["biases"])[0]


def nested_scans(p, x):
    def stage(x, stack):
        return lax.scan(lambda x, w: (x + relu(x @ w), None), x @ stack[0], stack)[0], None

    return lax.scan(stage, x, p["deep"])[0]


def scan_over_time(p, x):
    def cell(h, x):
        h = jnp.tanh(h @ p["a"] + x @ p["b"] + p["bias"])
        return h, h

    return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))


def branches(p, x):
    def pick(index):
        return lax.switch(index, [lambda: x @ p["a"], lambda: relu(x @ p["b"]), lambda: x])

    return lax.map(pick, jnp.arange(3))


def while_loop(p, x):
    def body(state):
        return state[0] + 1, jnp.tanh(state[1] @ p["a"] + x)

    return lax.while_loop(lambda state: state[0] < 3, body, (0, x))


LAYERS = {
    second_consumer_of_the_sum: 2,
    second_consumer_before_the_activation: 2,
    second_consumer_inside_the_activation: 2,
    second_consumer_in_float: 2,
    second_consumer_of_a_pooled_sum: 2,
    two_layers_claim_one_sum: 3,
    added_to_itself: 2,
    residual_with_swapped_axes: 2,
    residual_that_broadcasts: 2,
    result_that_broadcasts: 1,
    affine_chain: 1,
    reciprocal_is_not_affine: 1,
    vector_along_another_axis: 1,
    scale_after_the_activation: 1,
    scale_from_the_batch_size: 1,
    batch_norm_in_training: 1,
    clamps: 2,
    lookalike_activations: 2,
    shared_layer: 1,
    shared_weights_with_other_folds: 3,
    weights_that_are_also_read: 1,
    weights_through_two_custom_functions: 2,
    weights_through_two_casts: 2,
    weights_through_float8: 2,
    result_in_float8: 1,
    normalized_weights: 1,
    slices_of_a_stack: 2,
    weights_on_the_left: 1,
    weights_broadcast_over_the_batch: 2,
    attention_projections: 2,
    experts: 2,
    vector_of_weights: 1,
    resize_is_no_layer: 1,
    convolutions: 3,
    channels_first: 2,
    pools_and_pads: 2,
    gating: 3,
    calls: 2,
    scan_over_layers: 2,
    scan_with_a_bias_for_each_step: 1,
    nested_scans: 2,
    scan_over_time: 2,
    branches: 2,
    while_loop: 1,
}


@pytest.mark.parametrize(("scheme", "decibels"), [(EXACT, 90), (STATIC, 27)], ids=["w8", "w8a8"])
@pytest.mark.parametrize("apply", LAYERS, ids=lambda apply: apply.__name__)
def test_a_model_keeps_its_values_at_another_batch_size(apply, scheme, decibels):
    x = normal(3, 4, 4, 8)
    # A batch of one has other views and broadcasts than a larger one.
    traced, run = (x[:1], x) if scheme is EXACT else (x, x[:1])
    qparams = jq.quantize_model(apply, PARAMS, [traced], scheme)
    assert len(qparams.layers) == LAYERS[apply]
    assert_agree(apply, PARAMS, qparams, run, decibels=decibels)
