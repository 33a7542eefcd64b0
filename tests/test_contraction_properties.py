"""Seeded random geometry, types and zero points. JAXQUANT_RANDOM_CASES sets how many."""

import functools
import os

import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case

COUNT = int(os.environ.get("JAXQUANT_RANDOM_CASES", "24"))
DTYPES = [np.int8, np.uint8, np.float32, jnp.bfloat16, np.float16]
ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", "gelu", "silu", "hard_swish", (-1.0, 0.5)]


@functools.cache
def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    op = ("dense", "conv", "conv_transpose")[seed % 3]
    rank = 0 if op == "dense" else pick(1, 2, 2, 3)

    def each(lo, hi, *shape):
        return rng.integers(lo, hi + 1, (rank, *shape)).tolist()

    geometry = {}
    if op != "dense":
        geometry = {"strides": each(1, 3), "dilation": each(1, 2), "groups": pick(1, 1, 2, 3)}
        named = ["SAME", "VALID", "SAME_LOWER"]
        if op == "conv_transpose":
            geometry |= {"convention": pick("jax", "onnx"), "output_padding": each(0, 2)}
            named = named if geometry["convention"] == "onnx" else named[:2]
        geometry["padding"] = pick(*named, each(-1, 3, 2), each(0, 2, 2))
    groups, channels = geometry.get("groups", 1), pick(1, 3, 16, 17, 32, 40, 64, 96)
    weights = {
        "bits": pick(4, 8),
        "group_size": pick(None, None, 5, 16, 32),
        "zero": pick(False, True),
        "offset": pick(False, False, True),
        "dtype": pick(np.int8, np.int8, np.uint8),
    }
    return Case(
        op,
        (pick(1, 2, 3) if rank else pick(1, 7, 70), *each(3, 7), channels * groups),
        (*each(1, 3), channels, pick(1, 5, 16, 24, 33) * groups),
        pick(np.int8, *DTYPES),
        geometry,
        weights,
        x_zero=pick(False, True),
        bias=pick(None, *DTYPES[2:]),
        residual=pick(None, None, None, *DTYPES),
        activation=pick(*ACTIVATIONS),
        out=pick(None, *DTYPES),
        seed=seed,
    )


@pytest.mark.implementations("reference", "native", "scalar")
@pytest.mark.parametrize("seed", range(COUNT))
def test_random_contraction(implementation, seed):
    random_case(seed).check()
