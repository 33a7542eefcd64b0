"""QParams, Dynamic and QArray."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import random_activation
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant import epilogue

SHAPE = (2, 3, 4, 6)
ENCODINGS = {"tensor": (), "channel": (6,), "row": (2, 3, 4, 1), "sample and channel": (2, 1, 1, 6)}
REARRANGEMENTS = [
    lambda a: a.reshape(24, 6),
    lambda a: a.reshape((2, -1)),
    lambda a: a.reshape(3, 2, 1, 4, 2, 3),
    lambda a: a.transpose(0, 3, 1, 2),
    lambda a: a.T,
    lambda a: a[1],
    lambda a: a[..., ::-2],
    lambda a: a[:1, None, -1, 1:3][0:0],
    lambda a: a[[1, 0, 1], :, np.array([3, 0, 0])],
    lambda a: a[0, :, :, [5, 1]],
    lambda a: a[np.array([[True, False, True], [False, False, True]])],
]


def host_values(q):
    q = jax.tree.map(np.asarray, q)
    return (np.float64(q.codes) - q.params.zero_point) * q.params.scale


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Nothing here depends on the device, and each line would compile a GPU program."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("per", ENCODINGS)
def test_rearranging_carries_the_encoding_along(per):
    q, values = random_activation(np.random.default_rng(0), SHAPE, np.uint8, ENCODINGS[per])
    assert_array_equal(q.dequantize(), np.float32(values))
    for rearrange in REARRANGEMENTS:
        assert_array_equal(host_values(rearrange(q)), rearrange(values))
    assert_array_equal(host_values(jax.jit(lambda q, i: q[i, ..., i])(q, 1)), values[1, ..., 1])


def test_rearranging_keeps_the_encoding_small():
    rng = np.random.default_rng(0)
    tensor, channel, row = (
        random_activation(rng, SHAPE, np.int8, s)[0] for s in [*ENCODINGS.values()][:3]
    )
    assert all(rearrange(tensor).params.scale.shape == () for rearrange in REARRANGEMENTS)
    assert channel.reshape(-1, 6).params.scale.shape == (6,)
    assert channel[0, :, 1:, :4].params.scale.shape == (4,)
    assert row.reshape(-1, 6).params.scale.shape == (24, 1)


def test_a_stacked_scale_is_not_mistaken_for_a_per_channel_one():
    stacked = jax.vmap(lambda scale: jq.QArray(jnp.ones(2, jnp.int8), jq.QParams(scale)))(
        jnp.array([1.0, 5.0])
    )
    assert_array_equal(stacked.dequantize(), [[1, 1], [5, 5]])
    assert_array_equal([row.dequantize() for row in stacked], [[1, 1], [5, 5]])


def test_values_are_pytrees_of_any_leaves():
    q = jq.QArray([[1, 2]], jq.QParams(0.5, 1, jnp.uint8, clip=(0, 15)))
    assert jax.tree.leaves(jax.tree.map(lambda leaf: leaf.dtype.name, q)) == [
        "uint8",
        "float32",
        "int32",
    ]
    assert repr(jax.tree.map(lambda _: 0, q)) == "QArray(0, scale=0, zero_point=0, clip=(0, 15))"
    assert len(jax.tree.leaves(jq.QParams(0.5, None))) == 1
    restored = pickle.loads(pickle.dumps(q))
    assert restored.params.code_range == (0, 15)
    assert_array_equal(restored.dequantize(), [[0, 0.5]])
    dynamic = jq.Dynamic("row", False, "uint8")
    assert jax.jit(lambda d: d)(dynamic) == dynamic


def test_reprs_are_one_short_line():
    codes = np.zeros((64, 100), np.int8)
    per_tensor, per_channel = jq.QParams(0.02, -128), jq.QParams(np.ones(100), None, clip=(-8, 7))
    assert repr(per_tensor) == "QParams(scale=0.02, zero_point=-128, dtype=int8)"
    q = jq.QArray(codes, per_tensor)
    assert repr(q) == "QArray(int8[64,100], scale=0.02, zero_point=-128)"
    assert (
        repr(jq.QArray(codes, per_channel))
        == "QArray(int8[64,100], scale=float32[100], clip=(-8, 7))"
    )
    traced = []
    jax.jit(lambda q: traced.append(repr(q)))(q)
    assert traced == ["QArray(int8[64,100], scale=float32[], zero_point=int32[])"]


def test_codes_of_other_integer_types():
    params = jq.QParams(2, np.float64(1))
    for codes in ([-8, 7], np.array([-8, 7]), jnp.array([-8, 7], jnp.int4)):
        assert_array_equal(jq.QArray(codes, params).dequantize(), [-18, 12])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jq.QParams(0.0), ValueError, "scale must be positive and finite.*got 0.0"),
        (lambda: jq.QParams([1.0, -2.0]), ValueError, "got -2.0"),
        (lambda: jq.QParams(jnp.array(np.nan)), ValueError, "got nan"),
        (lambda: jq.QParams(1e-60), ValueError, "got 1e-60"),
        (lambda: jq.QParams(1e60), ValueError, r"got 1e\+60"),
        (lambda: jq.QParams("1"), TypeError, "real numbers, got str"),
        (lambda: jq.QParams(1.0, 128), ValueError, r"\[-128, 127\] for int8, got 128"),
        (lambda: jq.QParams(1.0, -1, jnp.uint8), ValueError, r"\[0, 255\] for uint8, got -1"),
        (lambda: jq.QParams(1.0, 0.5), ValueError, "whole numbers, got 0.5"),
        (lambda: jax.jit(lambda z: jq.QParams(1.0, z))(0.5), TypeError, "must be an integer"),
        (lambda: jq.QParams(1.0, dtype=jnp.int4), TypeError, "int8 or uint8.*clip"),
        (lambda: jq.QParams(1.0, clip=(5, 2)), ValueError, "lo <= hi"),
        (lambda: jq.Dynamic("channel"), ValueError, "got 'channel'"),
        (lambda: jq.QArray([1], jq.Dynamic()), TypeError, "must be a QParams"),
        (lambda: jq.QArray([300], jq.QParams(1.0)), ValueError, "got 300"),
        (lambda: jq.QArray([0.5], jq.QParams(1.0)), ValueError, "whole numbers"),
        (lambda: jq.QArray(np.uint8([1]), jq.QParams(1.0)), TypeError, "codes are uint8"),
        (lambda: jq.QArray([[1, 2]], jq.QParams([1.0] * 3)), ValueError, r"\(3,\).*\(1, 2\)"),
        (lambda: np.asarray(jq.QArray([1], jq.QParams(1.0))), TypeError, "dequantize"),
    ],
)
def test_bad_values(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_division_is_correctly_rounded_on_the_default_device():
    x, divisor = np.float32(np.random.default_rng(0).normal(size=4096)), np.float32(0.1234567)
    with jax.default_device(jax.devices()[0]):
        assert_array_equal(jax.jit(lambda x: epilogue.divide(x, divisor))(x), x / divisor)
