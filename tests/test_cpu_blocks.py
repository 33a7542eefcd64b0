"""The kernel that skips blocks gives the dense kernel's bits, and runs only where it pays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import random_activation, random_codes, random_encoding
from test_cpu_kernels import VECTOR_SETS, in_sets

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("on_cpu")


def pruned_codes(rng, shape, height, kept=0.12, bits=8):
    *depth, out = shape
    mask = (rng.random((*depth, -(-out // height))) < kept).repeat(height, axis=-1)[..., :out]
    return random_codes(rng, shape, bits=bits) * mask


def sparse(codes, **options):
    return jq.QWeight.from_codes(codes, 0.01, sparsity="blocks", **options)


def kernel_of(fn, *args):
    (row,) = jq.explain(fn, *args, platform="cpu")
    return row


LAYERS = {
    "dense": ("dense", (131, 277), (277, 70), {}),
    "many_blocks": ("dense", (450, 260), (260, 130), {}),
    "conv": ("conv", (2, 9, 7, 40), (3, 3, 40, 35), {"dilation": (2, 1)}),
    "strided": ("conv", (3, 11, 9, 64), (3, 2, 64, 32), {"strides": 2, "dilation": (1, 2)}),
    "grouped": ("conv", (1, 70, 288), (3, 96, 105), {"groups": 3}),
    "up": ("conv_transpose", (2, 6, 6, 112), (4, 3, 112, 36), {"strides": 2}),
    "empty_phases": ("conv_transpose", (2, 30, 384), (2, 384, 32), {"strides": 3}),
    "volume": ("conv", (1, 4, 4, 4, 33), (2, 2, 2, 33, 34), {}),
}


@pytest.mark.parametrize("height", [1, 4])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_sums_are_exact(layer, height):
    op, x_shape, w_shape, geometry = LAYERS[layer]
    rng = np.random.default_rng((height, *w_shape))
    bits = 4 if layer in ("dense", "up") and height == 1 else 8
    codes = pruned_codes(rng, w_shape, height, bits=bits)
    x, _ = random_activation(rng, x_shape, np.int8 if height == 4 else np.uint8)
    w, fn = sparse(codes, bits=bits), functools.partial(getattr(jq, op), out=jnp.int32, **geometry)
    assert kernel_of(fn, x, w).kernel == "cpu_blocks"
    assert w.skipping["w_block_table"].shape[-1] == 1 + height
    centred = np.float64(x.codes) - np.float64(x.params.zero_point)
    expected = getattr(oracle, op)(centred, np.float64(codes), **geometry)
    for name, sums in in_sets(VECTOR_SETS, fn, x, w):
        np.testing.assert_array_equal(sums, expected, name)


@pytest.mark.parametrize("epilogue", ["codes", "by_row", "no_zero_point"])
def test_epilogues_give_the_dense_kernels_bits(epilogue):
    rng = np.random.default_rng(0)
    codes, bias = pruned_codes(rng, (96, 83), 4), np.float32(rng.normal(size=83))
    rows = (70, 1) if epilogue == "by_row" else ()
    x, _ = random_activation(rng, (70, 96), np.int8, rows, zero=epilogue != "no_zero_point")
    residual, _ = random_activation(rng, (70, 83), np.uint8)
    out = random_encoding(rng, np.int8) if epilogue == "codes" else jnp.float32

    def both(*weights):
        ys = (jq.dense(x, w, bias, residual=residual, activation="relu", out=out) for w in weights)
        return [jax.tree.leaves(y)[0] for y in ys]

    for name, (y, expected) in in_sets(
        VECTOR_SETS, both, sparse(codes), jq.QWeight.from_codes(codes, 0.01)
    ):
        np.testing.assert_array_equal(y, expected, name)


def test_the_deepest_sum_of_the_largest_codes():
    codes = np.zeros((65536, 32), np.int8)
    codes[-20000:] = -128
    x = jq.QArray(np.full((48, 65536), 255, np.uint8), jq.QParams(1.0, 0, jnp.uint8))
    assert kernel_of(jq.dense, x, sparse(codes)).kernel == "cpu_blocks"
    for _, y in in_sets(VECTOR_SETS, jq.dense, x, sparse(codes)):
        np.testing.assert_allclose(y, -128 * 255 * 20000 * 0.01, rtol=1e-6)


def test_weights_of_zeros_give_the_bias():
    x, _ = random_activation(np.random.default_rng(0), (64, 32), np.int8)
    w, bias = sparse(np.zeros((32, 32), np.int8)), np.arange(32, dtype=np.float32)
    assert kernel_of(jq.dense, x, w).kernel == "cpu_blocks"
    for _, y in in_sets(VECTOR_SETS, jq.dense, x, w, bias):
        np.testing.assert_array_equal(y, np.tile(bias, (64, 1)))


def test_a_scrambled_index_reads_nothing_out_of_bounds():
    rng = np.random.default_rng(0)
    x, _ = random_activation(rng, (64, 96), np.int8)
    w = sparse(pruned_codes(rng, (96, 32), 4))
    table, entries = w.skipping["w_block_table"], w.skipping["w_blocks"]
    scrambled = {
        "w_block_table": rng.integers(-2000, 2000, table.shape, np.int32),
        "w_blocks": random_codes(rng, entries.shape, np.uint8),
    }
    for _, y in in_sets(VECTOR_SETS, jq.dense, x, dataclasses.replace(w, skipping=scrambled)):
        assert np.isfinite(y).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kept": 0.7}, "too few blocks are 0"),
        ({"rows": 1}, "from 48 rows"),
        ({"dtype": np.float32}, "the input is float"),
        ({"group_size": 32}, "group scales"),
        ({"shape": (16, 32)}, "at most 16 input channels"),
        ({"shape": (96, 8)}, "from 32 output channels"),
        ({"height": 1}, "from a depth of 256"),
    ],
)
def test_explain_says_why_the_dense_kernel_runs(change, reason):
    rng, shape = np.random.default_rng(0), change.get("shape", (96, 32))
    x, values = random_activation(
        rng, (change.get("rows", 64), shape[0]), change.get("dtype", np.int8)
    )
    codes = pruned_codes(rng, shape, change.get("height", 4), change.get("kept", 0.1))
    w = sparse(codes, group_size=change.get("group_size"))
    row = kernel_of(jq.dense, x, w)
    assert row.kernel == "cpu_gemm"
    assert reason in dict(row.passed_over)["blocks"]
    np.testing.assert_allclose(jq.dense(x, w), values @ codes * 0.01, atol=1e-4)


@pytest.mark.skipif("avx2" not in VECTOR_SETS, reason="needs AVX2")
@pytest.mark.parametrize(("height", "kernel"), [(1, "avx2_exact_winograd"), (4, "avx2_blocks")])
def test_single_weights_give_way_to_exact_winograd(height, kernel):
    rng = np.random.default_rng(0)
    x, _ = random_activation(rng, (1, 14, 14, 64), np.int8)
    with jq.implementation("avx2"):
        row = kernel_of(jq.conv, x, sparse(pruned_codes(rng, (3, 3, 64, 64), height)))
    assert row.kernel == kernel
    assert ("Winograd" in str(row.passed_over)) == (height == 1)
