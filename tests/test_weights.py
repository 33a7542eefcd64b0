"""QWeight: quantization, import of codes, and checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import random_codes
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq
from jaxquant import packing

F32 = np.float32


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 16)])
def test_symmetric_weights(bits, group_size):
    w = F32(np.random.default_rng(0).normal(size=(3, 37, 18)))
    q = jq.quantize_weights(w, bits, group_size=group_size)
    size = group_size or 37
    largest = np.stack([abs(w[:, i : i + size]).max(axis=(0, 1)) for i in range(0, 37, size)])
    scale = largest / F32(2 ** (bits - 1) - 1)
    assert_array_equal(q.scale, scale)
    assert_array_equal(q.codes, np.rint(w / np.repeat(scale, size, axis=0)[:37]))
    assert (q.shape, q.bits, q.signed_zero, q.offset) == (w.shape, bits, None, None)
    assert (q.unit is None) == (group_size is None)


@pytest.mark.parametrize("bits", [8, 4])
def test_asymmetric_weights_span_each_group(bits):
    w = np.random.default_rng(1).uniform(5, 6, (7, 20))  # the short last group must not see padding
    q = jq.quantize_weights(w, bits, layout="OI", group_size=16, symmetric=False)
    step = np.stack([np.ptp(w[:, :16], axis=1), np.ptp(w[:, 16:], axis=1)]) / (2**bits - 1)
    assert_allclose(q.scale, step, rtol=1e-5)
    oracle.assert_within(q.dequantize(), w, np.repeat(step, 16, axis=0)[:20].T * 0.501)


@pytest.mark.parametrize("symmetric", [True, False])
def test_flat_tiny_and_huge_channels(symmetric):
    w = F32(
        [[0, 3, -1e-30, 3e38, 0], [0, 3, 1e-30, -3e38, 0], [0, 3, 0, 0, 1e-9], [0, 3, 0, 0, -1e-9]]
    )
    q = jq.quantize_weights(w, group_size=2, symmetric=symmetric)
    assert_allclose(q.dequantize(), w, rtol=1e-5)
    assert np.asarray(q.scale).min() > 0
    assert np.asarray(q.scale)[:, 4].max() < 1e-9


def test_a_group_of_every_channel_is_no_group():
    q = jq.QWeight.from_codes(np.ones((8, 2)), 1.0, zero_point=[0, 0], offset=0.0, group_size=8)
    assert (q.group_size, q.signed_zero, q.offset, q.unit) == (None,) * 4


def test_constants_are_still_read_under_jit():
    codes, zero = jnp.ones((4, 2), jnp.uint8), jnp.full(2, 128, jnp.uint8)
    bad_scale = jnp.zeros(2, jnp.bfloat16)
    assert jax.eval_shape(lambda: jq.QWeight.from_codes(codes, 1.0, zero_point=zero)).unit is None
    with pytest.raises(ValueError, match="positive and finite"):
        jax.eval_shape(lambda: jq.QWeight.from_codes(codes, bad_scale))


def test_nbytes_counts_two_codes_to_a_byte():
    q = jax.eval_shape(lambda: jq.quantize_weights(jnp.ones((256, 64)), 4, group_size=128))
    assert q.nbytes == 256 * 64 // 2 + 3 * 64 * 4


@pytest.mark.parametrize(
    ("dtype", "bits", "zero"),
    [
        (np.int8, 8, -3),
        (np.uint8, 8, 0),
        (np.uint8, 4, 8),
        (jnp.int4, 4, 0),
        (jnp.uint4, 4, 3),
        (np.int64, 8, 200),
    ],
)
def test_from_codes(dtype, bits, zero):
    rng = np.random.default_rng(2)
    unsigned = zero > 127 or jnp.issubdtype(dtype, jnp.unsignedinteger)
    codes = random_codes(rng, (5, 3, 2), np.uint8 if unsigned else np.int8, bits)
    scale = F32(rng.uniform(1, 2, (5, 1, 1)))
    q = jq.QWeight.from_codes(codes.astype(dtype), scale, bits=bits, zero_point=zero, layout="OIW")
    assert q.codes.dtype == codes.dtype
    assert_array_equal(q.codes, codes)
    assert_array_equal(q.zero_point, np.full((1, 5), zero))
    assert_allclose(q.dequantize(), (np.float64(codes) - zero) * scale, rtol=1e-6)
    assert (q.signed_zero is None) == (zero == unsigned * 2 ** (bits - 1))


def test_traced_codes_out_of_range_give_nan():
    values = jax.jit(lambda codes: jq.QWeight.from_codes(codes, 2.0, bits=4).dequantize())
    assert_array_equal(values(np.int32([[-8, 7]])), [[-16, 14]])
    assert np.isnan(values(np.int32([[256, 7]]))).all()


def test_quantizing_under_vmap_and_jit():
    w = F32(np.random.default_rng(3).normal(size=(2, 40, 5)))
    stack = jax.jit(jax.vmap(lambda w: jq.quantize_weights(w, 4, group_size=32)))(w)
    assert stack.shape == w.shape
    assert_array_equal(
        stack.dequantize()[1], jq.quantize_weights(w[1], 4, group_size=32).dequantize()
    )


def test_regrouping_transposed_weights():
    rng = np.random.default_rng(4)
    x, codes = F32(random_codes(rng, (1, 3, 6))), random_codes(rng, (6, 2, 3))
    geometry = {"strides": 2, "padding": 0, "convention": "onnx"}
    with pytest.raises(ValueError, match="regroup_transposed_weights"):
        jq.conv_transpose(x, jq.QWeight.from_codes(codes, 1.0, layout="IOW"), groups=2, **geometry)
    w = jq.QWeight.from_codes(jq.regroup_transposed_weights(codes, 2), 1.0, layout="IOW")
    halves = zip(
        np.split(x, 2, axis=-1), np.split(codes.transpose(2, 0, 1), 2, axis=1), strict=True
    )
    expected = np.concatenate([oracle.conv_transpose(*half, **geometry) for half in halves], -1)
    assert_array_equal(jq.conv_transpose(x, w, groups=2, **geometry), expected)


def test_the_logical_view_round_trips():
    stack = jax.vmap(lambda w: jq.quantize_weights(w, 4, symmetric=False))(
        np.arange(18.0).reshape(2, 3, 3)
    )
    tree = {
        "signed": jq.QWeight.from_codes([[1, -2, 3]], 0.5, bits=4),
        "unsigned": jq.QWeight.from_codes(np.uint8([[200, 2]]), 0.5, zero_point=7),
        "rest": [stack, np.ones(2, F32)],
    }
    view = jax.tree.map(np.asarray, jq.to_logical(tree))
    assert_array_equal(view["signed"]["codes"], [0xE1, 0x03])
    assert_array_equal(view["unsigned"]["codes"], [[200, 2]])
    restored = jq.from_logical(view, like=jax.eval_shape(lambda: tree))
    jax.tree.map(assert_array_equal, restored, tree)
    with pytest.raises(ValueError, match=r"\['signed'\] needs"):
        jq.from_logical({**view, "signed": view["unsigned"]}, like=tree)


def test_the_packed_leafs_key_names_the_layout():
    w = jq.QWeight.from_codes([[1]], 1.0)
    ((key,), leaf), *_ = jax.tree.leaves_with_path(w)
    assert packing.LAYOUT_TAG in key.name
    assert getattr(w, key.name) is leaf


ONES = np.ones((4, 3), F32)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jq.quantize_weights(ONES, 3), ValueError, "bits must be 8 or 4, got 3"),
        (lambda: jq.quantize_weights(ONES[0]), ValueError, "2 to 5 axes"),
        (lambda: jq.quantize_weights(ONES, layout="HWIO"), ValueError, "layout must name"),
        (lambda: jq.quantize_weights(ONES, layout="II"), ValueError, "layout must name"),
        (lambda: jq.quantize_weights(ONES, group_size=0), ValueError, "at least 1, got 0"),
        (lambda: jq.quantize_weights(np.int8(ONES)), TypeError, "from_codes"),
        (lambda: jq.quantize_weights(ONES * [1, np.nan, 1]), ValueError, "channel 1"),
        (
            lambda: jq.quantize_weights(ONES * [1, 1, np.inf], symmetric=False),
            ValueError,
            "channel 2",
        ),
        (lambda: jq.QWeight.from_codes(ONES * 16, 1.0, bits=4), ValueError, r"codes in \[16, 16\]"),
        (lambda: jq.QWeight.from_codes(-ONES, 1.0, zero_point=128), ValueError, "together"),
        (lambda: jq.QWeight.from_codes(ONES / 2, 1.0), ValueError, "whole numbers"),
        (lambda: jq.QWeight.from_codes(ONES, 0.0), ValueError, "positive and finite"),
        (lambda: jq.QWeight.from_codes(ONES, 1.0, offset=np.inf), ValueError, "must be finite"),
        (
            lambda: jq.QWeight.from_codes(ONES, ONES[:2]),
            ValueError,
            r"\(1, 3\).*got shape \(2, 3\)",
        ),
        (lambda: jq.QWeight.from_codes(ONES[:3], ONES[:3, :1]), ValueError, r"got shape \(3, 1\)"),
        (lambda: jq.regroup_transposed_weights(ONES[..., None], 3), ValueError, "must divide"),
    ],
)
def test_bad_weights(build, error, message):
    with pytest.raises(error, match=message):
        build()
