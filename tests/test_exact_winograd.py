"""AVX2's exact form of Winograd gives what the GEMM gives, bit for bit."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from cases import Case, host_weights, random_codes
from elementwise_cases import kernels, quantized
from test_kernels import EPILOGUES

import jaxquant as jq
from jaxquant import native
from jaxquant.forcing import forced
from jaxquant.kernels.contraction import Choice

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.skipif("avx2" not in jq.instruction_sets(), reason="needs AVX2"),
]


def running(kernel):
    native.device_for("cpu")  # registers the handlers
    return forced(lambda _: Choice(kernel))


EXACT, GEMM = running("avx2_exact_winograd"), running("avx2_gemm")


def sums(ops, x, zero, w, **geometry):
    call = jax.jit(partial(ops.conv, out=np.int32, **geometry))
    return call(quantized(x, 1.0, zero), host_weights(w))


@pytest.mark.parametrize("seed", range(40))
def test_sums_are_exact(seed):
    rng = np.random.default_rng(seed)
    channels, out = rng.choice([17, 31, 32, 33, 48, 100]), rng.choice([1, 15, 16, 40, 64, 65, 130])
    dtype, batch = (np.int8, np.uint8)[seed % 2], rng.integers(1, 4)
    x = random_codes(rng, (batch, *rng.integers(5, 30, 2), channels), dtype)
    w = random_codes(rng, (3, 3, channels, out))
    zero = random_codes(rng, (batch, 1, 1, 1) if seed % 3 else (), dtype)
    padding = tuple(map(tuple, rng.integers(-1, 4, (2, 2)).tolist()))
    expected = oracle.conv(np.int64(x) - zero, np.int64(w), padding=padding)
    np.testing.assert_array_equal(sums(EXACT, x, zero, w, padding=padding), expected)


@pytest.mark.parametrize(("code", "zero"), [(127, -128), (-128, 127)])
def test_the_largest_sums_do_not_wrap(code, zero):
    def extreme(channels):
        x, w = np.full((1, 4, 4, channels), code), np.full((3, 3, channels, 16), -128)
        return sums(EXACT, np.int8(x), zero, np.int8(w), padding="VALID")

    np.testing.assert_array_equal(extreme(1827), 9 * 1827 * (code - zero) * -128)
    with pytest.raises(Exception, match="17 to 1827 channels"):
        jax.block_until_ready(extreme(1828))


@pytest.mark.parametrize(
    "name", [name for name in EPILOGUES if {"x_dtype", "weights"}.isdisjoint(EPILOGUES[name])]
)
def test_epilogues(name):
    named = {"sample": (2, 1, 1, 1), (-1,): (70,)}
    options = {k: named.get(v, v) if "encoding" in k else v for k, v in EPILOGUES[name].items()}
    case = Case("conv", (2, 11, 14, 40), (3, 3, 40, 70), **options)
    exact, direct = (jax.jit(partial(case.call, module=ops))(case.args) for ops in (EXACT, GEMM))
    case.assert_right(exact)
    jax.tree.map(np.testing.assert_array_equal, exact, direct)


@pytest.mark.parametrize(
    ("x_shape", "options", "kernel"),
    [
        ((1, 14, 14, 64), {}, "exact_winograd"),
        ((1, 3, 3, 64), {}, "gemm"),
        ((1, 1, 200, 64), {}, "gemm"),
        ((1, 14, 14, 1828), {}, "gemm"),
        ((1, 28, 28, 64), {"geometry": {"strides": 2}}, "gemm"),
        ((1, 14, 14, 64), {"weights": {"zero": True}}, "gemm"),
        ((1, 14, 14, 64), {"weights": {"bits": 4}}, "gemm"),
        ((1, 14, 14, 64), {"x_dtype": np.float32}, "gemm"),
    ],
)
def test_where_it_is_chosen(x_shape, options, kernel):
    case = Case("conv", x_shape, (3, 3, x_shape[-1], 32), **options)
    with jq.implementation("avx2"):
        assert kernels(case.call, case.args, platform="cpu") == [kernel]
        case.check()


@pytest.mark.parametrize("name", jq.instruction_sets())
def test_every_instruction_set_answers_to_the_name(name):
    case = Case("conv", (1, 9, 8, 32), (3, 3, 32, 16), out=np.int8)
    case.check(running(f"{name}_exact_winograd"))
