"""What the tests of whole models share."""

import functools

import jax
import jax.extend
import numpy as np
from jax import lax

import jaxquant as jq

EXACT = jq.Scheme(rounding="nearest")
STATIC = jq.Scheme(activations="static", calibration="minmax", rounding="nearest")
DYNAMIC = jq.Scheme(activations="dynamic", rounding="nearest")


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def signs(*shape, seed=0):
    """Weights that int8 holds exactly, whichever axes are channels, so `EXACT` loses nothing."""
    return np.sign(normal(*shape, seed=seed)) / np.float32(4)


def conv(x, kernel, stride=1, padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    strides = (stride,) * (x.ndim - 2)
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def pool(x, reduce, window=(1, 2, 2, 1), padding="VALID"):
    return lax.reduce_window(
        x, -np.inf if reduce is lax.max else 0.0, reduce, window, window, padding
    )


def assert_agree(apply, params, qparams, *args, decibels=90):
    """The default leaves room for float32's rounding alone."""
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(apply, params))(*args)
        actual = jax.jit(jq.quantized(apply))(qparams, *args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert np.linalg.norm(got - wanted) <= np.linalg.norm(wanted) * 10 ** (-decibels / 20)


def checked(apply, params, *args, scheme=EXACT, decibels=None):
    """Quantizes a model, and compares it with itself in float."""
    qparams = jq.quantize_model(apply, params, [args], scheme)
    assert_agree(
        apply, params, qparams, *args, decibels=decibels or (90 if scheme is EXACT else 27)
    )
    return qparams


def operations(apply, qparams, *args):
    """The primitives of the quantized model that do more than reshape, in program order."""

    def names(jaxpr):
        for equation in jaxpr.eqns:
            inner = list(jax.extend.core.jaxprs_in_params(equation.params))
            if equation.primitive.name not in ("jit", "reshape", "squeeze"):
                yield equation.primitive.name.removeprefix("jaxquant_")
            for part in inner:
                yield from names(part)

    return list(names(jax.make_jaxpr(jq.quantized(apply))(qparams, *args).jaxpr))
