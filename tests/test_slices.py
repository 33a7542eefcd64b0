"""XLA:GPU passes slices to kernels as views: weights should be, inputs and results must not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq

pytestmark = pytest.mark.gpu

WIDTH = 2048
VIEWS_BY_DEFAULT = jax.__version_info__ >= (0, 11, 1)
OPTIONS = {} if VIEWS_BY_DEFAULT else {"xla_gpu_enable_dynamic_slice_fusion": True}


def normal(*shape):
    return jax.random.normal(jax.random.key(len(shape)), shape, jnp.bfloat16)


def weights(*stack):
    def quantize(w):
        return jq.quantize_weights(w / WIDTH**0.5, bits=4, group_size=128)

    return (jax.vmap(quantize) if stack else quantize)(normal(*stack, WIDTH, WIDTH))


def layer(stack, index):
    return jax.tree.map(lambda leaf: leaf[index], stack)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_reads_stacked_weights_in_place(reverse):
    def fn(x, stack):
        return jax.lax.scan(lambda h, w: (jq.dense(h, w), None), x, stack, reverse=reverse)[0]

    x, stack = normal(2, WIDTH), weights(4)
    program = jax.jit(fn, compiler_options=OPTIONS).lower(x, stack).compile()
    smallest_copy = WIDTH // 128 * WIDTH * 4  # one layer's scales
    assert program.memory_analysis().temp_size_in_bytes < smallest_copy
    expected = x
    for index in range(4)[:: -1 if reverse else 1]:
        expected = jq.dense(expected, layer(stack, index))
    assert_array_equal(program(x, stack), expected)


def assert_updates_in_place(op, x, other):
    def fn(x, other):
        return x.at[1024:3072].set(op(x[:2048], other))

    expected = np.asarray(fn(x, other))
    assert_array_equal(jax.jit(fn, donate_argnums=0, compiler_options=OPTIONS)(x, other), expected)


def test_a_product_may_replace_part_of_its_input():
    assert_updates_in_place(jq.dense, normal(4096, WIDTH), weights())


def test_a_sum_may_replace_part_of_its_input():
    def doubled(codes, params):
        q = jq.QArray(codes, params)
        return jq.add(q, q, out=params).codes

    q = jq.quantize(normal(4096, WIDTH), jq.QParams(0.1))
    assert_updates_in_place(doubled, q.codes, q.params)


def test_an_input_may_be_a_slice_at_any_offset():
    def fn(flat, w):
        return jq.dense(flat[1:].reshape(-1, WIDTH), w)

    flat, w = normal(1 + 64 * WIDTH), weights()
    assert_array_equal(jax.jit(fn, compiler_options=OPTIONS)(flat, w), fn(flat, w))
