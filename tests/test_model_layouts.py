"""Random chains of layers and rearrangements keep their values, however the axes lie in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import EXACT, STATIC, assert_agree, conv, normal, pool, signs

import jaxquant as jq

SIDE = 3  # of every axis, so that a mix-up of two changes the values and not the shape
PARAMS = {"matrices": signs(12, SIDE, SIDE), "kernel": signs(*[SIDE] * 4), "vector": normal(SIDE)}


def random_step(rng, p, x, earlier, matrix):
    order, (a, b) = rng.permutation(4).tolist(), rng.permutation(4)[:2].tolist()
    vector = jnp.expand_dims(p["vector"], order[1:])
    layout = tuple("".join(rng.permutation(list(names))) for names in ("NHWC", "HWIO", "NHWC"))
    window = tuple(2 if axis == a else 1 for axis in range(4))
    steps = [
        lambda: jnp.tensordot(x, matrix, (a, 0)),
        lambda: jnp.tensordot(matrix, x, (1, a)),
        lambda: lax.dot_general(x, p["kernel"][0], (((a,), (2,)), ((b,), (0,)))),
        lambda: conv(x, p["kernel"], layout=layout),
        lambda: x.transpose(order),
        lambda: x * vector,
        lambda: vector - x,
        lambda: jax.nn.relu(x),
        lambda: x + earlier,
        lambda: jnp.maximum(earlier.transpose(order), x),
        lambda: x + jnp.expand_dims(earlier.mean(a), b),
        lambda: jnp.broadcast_to(x.max((a, b), keepdims=True), x.shape),
        lambda: lax.slice_in_dim(jnp.concatenate([x, earlier], a), 2, 2 + SIDE, axis=a),
        lambda: pool(jnp.concatenate([earlier, x], a), lax.max, window),
        lambda: pool(jnp.pad(x, [(w - 1, 2 * w - 2) for w in window]), lax.add, window) / 2,
        lambda: x.reshape(-1, SIDE).T.reshape(x.shape),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(12))
def test_a_random_chain_keeps_its_values(seed):
    def apply(p, x):
        rng, values = np.random.default_rng(seed), [x @ p["kernel"][0, 0]]
        for matrix in p["matrices"]:
            earlier = values[rng.integers(len(values))]
            values.append(random_step(rng, p, values[-1], earlier, matrix))
        return values[-1] @ p["kernel"][1, 1], values[rng.integers(len(values))]

    x, (scheme, decibels) = normal(*[SIDE] * 4), (EXACT, 90) if seed % 2 else (STATIC, 24)
    assert_agree(apply, PARAMS, jq.quantize_model(apply, PARAMS, [x], scheme), x, decibels=decibels)
