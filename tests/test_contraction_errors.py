"""Bad calls are refused at trace time, with the op, the rule and the values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

F32 = np.float32


def weights(*shape, **kwargs):
    return jq.QWeight.from_codes(np.ones(shape, np.int8), 1.0, **kwargs)


def floats(*shape):
    return np.ones(shape, F32)


def codes(*shape, scale=1.0, zero=0):
    return jq.QArray(np.ones(shape, np.int8), jq.QParams(scale, zero))


def dense(x=None, w=None, **kwargs):
    return jq.dense(floats(2, 4) if x is None else x, weights(4, 3) if w is None else w, **kwargs)


def conv(x=None, op=jq.conv, **kwargs):
    return op(floats(1, 5, 5, 4) if x is None else x, weights(3, 3, 4, 6), **kwargs)


def transposed(**kwargs):
    return conv(op=jq.conv_transpose, **kwargs)


def sums(x=None, w=None, **kwargs):
    return dense(codes(2, 4) if x is None else x, w, out=jnp.int32, **kwargs)


def stacked():
    return jax.tree.map(lambda leaf: leaf[None], weights(4, 3))


def cast():
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), weights(4, 3))


BAD_CALLS = [
    (lambda: dense(w=floats(4, 3)), TypeError, "dense: w must be a QWeight, got a float32 array"),
    (lambda: dense(w=stacked()), ValueError, r"stack of shape \(1,\)"),
    (lambda: dense(w=cast()), TypeError, "float32 scales, got bfloat16"),
    (lambda: dense(w=weights(1, 4, 3)), ValueError, "must have two axes"),
    (lambda: dense(np.int8(floats(2, 4))), TypeError, "x must be float, got int8.*QArray"),
    (lambda: dense(np.complex64(floats(2, 4))), TypeError, "real numbers, got complex64"),
    (lambda: dense(floats(5, 2, 2)), ValueError, "has 2 features.*take 4. Did you mean axes=2"),
    (lambda: dense(floats(2, 3)), ValueError, "layout='OI'"),
    (lambda: dense(floats(2, 4), axes=3), ValueError, "too few axes"),
    (lambda: dense(floats()), ValueError, "too few axes"),
    (lambda: dense(bias=np.int32([1, 2, 3])), TypeError, r"bias \* input_scale \* weight_scale"),
    (lambda: dense(bias=floats(4)), ValueError, r"3 output channels, got shape \(4,\)"),
    (lambda: dense(bias=floats(2, 3)), ValueError, "as residual"),
    (lambda: dense(residual=floats(3, 3)), ValueError, r"\(3, 3\) does not broadcast.*\(2, 3\)"),
    (lambda: dense(activation="tanh"), ValueError, "activation must be.*got 'tanh'"),
    (lambda: dense(activation=jax.nn.relu), ValueError, "activation must be"),
    (lambda: dense(activation=(2, 1)), ValueError, "lo <= hi"),
    (lambda: dense(activation=(0, jnp.ones(()))), TypeError, "must be static"),
    (lambda: dense(out=jnp.int8), TypeError, "a QParams for int8"),
    (lambda: dense(out=0.1), TypeError, "out must be"),
    (lambda: dense(out=jq.QParams(floats(4))), ValueError, r"dense: a scale of shape \(4,\)"),
    (lambda: dense(codes(2, 4, scale=floats(4))), ValueError, "vary per channel"),
    (lambda: dense(codes(2, 4, zero=[1, 2, 3, 4])), ValueError, "vary per channel"),
    (lambda: dense(codes(3, 2, 2, scale=floats(2, 1)), axes=2), ValueError, "along the sum"),
    (lambda: dense(codes(1, 65537), weights(65537, 1)), ValueError, "65,536.*got 65,537"),
    (lambda: sums(floats(2, 4)), ValueError, "a float input"),
    (lambda: sums(bias=floats(3), activation="relu"), ValueError, "a bias or an activation"),
    (lambda: sums(residual=floats(2, 3)), ValueError, "a residual"),
    (lambda: sums(w=weights(4, 3, offset=1.0)), ValueError, "a weight offset"),
    (lambda: sums(w=weights(4, 3, group_size=2)), ValueError, "group scales"),
    (lambda: sums(codes(1, 33026, zero=1), weights(33026, 1, zero_point=1)), ValueError, "33,025"),
    (lambda: jq.conv(floats(2, 4), weights(4, 3)), ValueError, "Use jq.dense"),
    (lambda: conv(floats(5, 5, 4)), ValueError, "an input with 4 axes"),
    (lambda: conv(floats(1, 5, 5, 12), groups=2), ValueError, "12 channels.*take 8.*groups=3"),
    (lambda: conv(floats(1, 4, 5, 5)), ValueError, "channels_first=True"),
    (lambda: conv(floats(1, 5, 5, 16), groups=4), ValueError, "must divide the 6 output"),
    (lambda: conv(codes(1, 5, 5, 4, scale=floats(5, 5, 1))), ValueError, "vary per pixel"),
    (lambda: conv(strides=0), ValueError, "strides must be at least 1, got 0"),
    (lambda: conv(strides=1.5), TypeError, "strides must be a static integer"),
    (lambda: conv(dilation=(1, 1, 1)), ValueError, "each of the 2 spatial axes"),
    (lambda: conv(padding="FULL"), ValueError, "padding must be.*got 'FULL'"),
    (lambda: conv(padding=(1, 1, 1, 1)), ValueError, "padding must be"),
    (lambda: transposed(padding="SAME_LOWER"), ValueError, 'needs convention="onnx"'),
    (lambda: transposed(convention="torch"), ValueError, "got 'torch'"),
    (lambda: transposed(output_padding=-1), ValueError, "at least 0"),
    (lambda: jq.implementation("fast"), ValueError, "got 'fast'"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_call(call, error, message):
    with pytest.raises(error, match=f"jaxquant.*{message}"):
        jax.eval_shape(call)


def test_deep_sums_that_are_safe_are_allowed():
    assert jax.eval_shape(lambda: sums(codes(1, 65536), weights(65536, 1))).dtype == np.int32
    assert jax.eval_shape(
        lambda: dense(codes(1, 70000), weights(70000, 1, group_size=128))
    ).shape == (1, 1)
    assert jax.eval_shape(lambda: dense(floats(1, 70000), weights(70000, 1))).shape == (1, 1)
