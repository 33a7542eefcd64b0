"""Winograd's form: the kernels and the reference against float64, and whole models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_result, random_activation, random_codes, random_encoding
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from models import assert_agree, conv, normal

import jaxquant as jq
from jaxquant import native, winograd
from jaxquant.winograd import WinogradWeight

OF_INPUT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
OF_SUMS = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])

everywhere = pytest.mark.implementations("reference", "native", "cpu")


def random_tiles(rng, channels, out):
    scale = np.float32(rng.uniform(0.5, 2, out) / 400 / np.sqrt(channels))
    return WinogradWeight(
        jq.QWeight.from_codes(random_codes(rng, (4, 4, channels, out)), scale),
        np.float32(rng.integers(64, 257, (16, channels)) / 256),
        np.float32(random_codes(rng, (16, channels))),
        np.float32(rng.uniform(0.2, 1, (16, out))),
    )


def in_float64(x, w, padding):
    """The sum, and the magnitude of its terms."""
    d = np.float64(x.codes) - np.asarray(x.params.zero_point)
    d = np.pad(d, ((0, 0), *((max(lo, 0), max(hi, 0) + 1) for lo, hi in padding), (0, 0)))
    d = d[:, max(-padding[0][0], 0) :, max(-padding[1][0], 0) :]
    height, width = (n + lo + hi - 2 for n, (lo, hi) in zip(x.shape[1:3], padding, strict=True))
    tiles = np.lib.stride_tricks.sliding_window_view(d, (4, 4), (1, 2))[:, ::2, ::2]
    x_gain, x_zero, gain = (np.float64(t).reshape(4, 4, -1) for t in w.tables.values())
    t = np.einsum("ar,bs,nyxcrs->nyxabc", OF_INPUT, OF_INPUT, tiles)
    q = np.rint(t * x_gain + x_zero).clip(-128, 127) - x_zero
    m = np.einsum("nyxabc,abco->nyxabo", q, np.float64(w.tiles.dequantize())) * gain
    results = []
    for matrix, sums in ((OF_SUMS, m), (abs(OF_SUMS), abs(m))):
        y = np.einsum("ia,jb,nyxabo->nyixjo", matrix, matrix, sums)
        y = y.reshape(len(y), 2 * y.shape[1], -1, y.shape[-1])[:, :height, :width]
        results.append(y * np.asarray(x.params.scale))
    return results


SAME = ((1, 1), (1, 1))
LAYERS = {
    "codes": ((2, 7, 9, 40), 70, SAME, np.int8, (), np.int8),
    "many_tiles": ((3, 18, 17, 32), 16, SAME, np.uint8, (), np.uint8),
    "by_sample": ((3, 6, 5, 17), 5, ((0, 0), (2, -1)), np.int8, (3, 1, 1, 1), np.float32),
    "one_pixel": ((1, 3, 3, 144), 130, ((0, 0), (0, 0)), np.uint8, (), jnp.bfloat16),
}


@everywhere
@pytest.mark.parametrize("layer", LAYERS)
def test_against_float64(implementation, layer):
    shape, out_channels, padding, dtype, encoding, out = LAYERS[layer]
    rng = np.random.default_rng(out_channels)
    x, _ = random_activation(rng, shape, dtype, encoding)
    w, bias = random_tiles(rng, shape[-1], out_channels), normal(out_channels)
    y, magnitude = in_float64(x, w, padding)
    residual, added = random_activation(rng, y.shape, np.int8)
    activation = "relu" if out == np.int8 else "leaky_relu"
    out = random_encoding(rng, out) if out in (np.int8, np.uint8) else out
    result = jq.conv(x, w, bias, padding=padding, residual=residual, activation=activation, out=out)
    expected = oracle.activate(y + bias + added, activation)
    assert_result(result, expected, 2.0**-20 * (magnitude + abs(bias) + abs(added)))


@everywhere
def test_it_is_the_convolution_where_nothing_is_rounded(implementation):
    rng = np.random.default_rng(0)
    kernel, codes = 4 * rng.integers(-7, 8, (3, 3, 24, 8)), rng.integers(-20, 21, (1, 5, 6, 24))
    tiles = winograd.transform_kernel(np.float32(kernel)).reshape(4, 4, 24, 8)
    ones = np.ones((16, 24), np.float32)
    w = WinogradWeight(jq.QWeight.from_codes(tiles, 1.0), ones, 3 * ones, ones[:, :8])
    y = jq.conv(jq.QArray(codes, jq.QParams(1.0, 5)), w)
    np.testing.assert_array_equal(y, oracle.conv(codes - 5.0, np.float64(kernel)))


def test_other_calls_are_refused():
    rng = np.random.default_rng(0)
    (x, values), w = random_activation(rng, (1, 6, 6, 32), np.int8), random_tiles(rng, 32, 8)
    for call in (
        lambda: jq.conv(x, w, strides=2),
        lambda: jq.conv(x, w, out=jnp.int32),
        lambda: jq.conv(np.float32(values), w),
    ):
        with pytest.raises(ValueError, match="in Winograd's form, but"):
            call()
    assert jq.conv(x, w, padding=-2).shape == (1, 0, 0, 8)


@pytest.mark.parametrize("spec", [P("a"), P(None, None, None, "a")], ids=["batch", "channels"])
def test_sharding_and_vmap(spec):
    rng = np.random.default_rng(0)
    (x, _), w = random_activation(rng, (2, 4, 4, 64), np.int8), random_tiles(rng, 64, 32)
    expected, magnitude = in_float64(x, w, SAME)
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    codes = jax.device_put(x.codes, NamedSharding(mesh, spec))
    assert_result(jq.conv(jq.QArray(codes, x.params), w), expected, 2.0**-20 * magnitude)
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), w)
    assert_result(jax.vmap(jq.conv, (None, 0))(x, stack)[1], expected, 2.0**-20 * magnitude)


def net(p, x):
    x = jax.nn.relu(conv(x, p["stem"]))
    x = jax.nn.relu(conv(x, p["body"]) + p["bias"] + x)
    x = jax.lax.scan(lambda x, w: (jax.nn.relu(conv(x, w)), None), x, p["stack"])[0]
    return conv(conv(conv(x, p["twice"]), p["twice"]), p["down"], 2)


PARAMS = {
    "stem": normal(3, 3, 3, 24) / 5,
    "bias": normal(24),
    "stack": normal(2, 3, 3, 24, 24) / 10,
    **{name: normal(3, 3, 24, 24, seed=i) / 14 for i, name in enumerate(("body", "twice", "down"))},
}
PARAMS["body"][..., 0] = 0
PARAMS["body"][:2, :, :, 1] = 0


@functools.cache
def model(rounding="gptq"):
    scheme = jq.Scheme(winograd=True, calibration="minmax", rounding=rounding)
    return jq.quantize_model(net, PARAMS, [normal(8, 9, 9, 3)], scheme)


@pytest.mark.parametrize("rounding", ["gptq", "nearest"])
def test_a_model_is_close_to_float(implementation, rounding):
    assert_agree(net, PARAMS, model(rounding), normal(2, 10, 7, 3), decibels=22)


def test_report_and_explain_say_which_layers_took_it():
    x = normal(2, 9, 9, 3)
    rows = {row.layer: row for row in jq.report(net, PARAMS, model(), x)}
    assert [name for name, row in rows.items() if "winograd" in row.scheme] == ["body", "stack"]
    assert 28 < rows["body"].snr < 50
    assert "17 to 4,096 input channels" in rows["stem"].note
    assert "no stride" in rows["down"].note
    assert "one input scale" in rows["twice"].note
    kernels = [row.kernel for row in jq.explain(jq.quantized(net), model(), x, platform="cpu")]
    assert kernels.count("cpu_winograd") == 2


def test_it_is_never_chosen_unasked():
    direct = jq.quantize_model(net, PARAMS, [normal(1, 5, 5, 3)], jq.Scheme(rounding="nearest"))
    assert all(isinstance(layer.weights, jq.QWeight) for layer in direct.layers.values())


@pytest.mark.parametrize(
    "options", [{"bits": 4}, {"activations": "dynamic"}, {"sparsity": "2:4"}, {"group_size": 32}]
)
def test_a_scheme_that_is_not_w8a8_is_refused(options):
    with pytest.raises(ValueError, match=f"winograd=True needs {next(iter(options))}="):
        jq.Scheme(winograd=True, **options)


def test_on_a_gpu_the_products_are_the_dense_kernels(monkeypatch):
    monkeypatch.setattr(native, "device_for", lambda platform: native.H100)
    rng = np.random.default_rng(0)
    (x, _), w = random_activation(rng, (2, 8, 8, 64), np.int8), random_tiles(rng, 64, 32)
    whole, products = jq.explain(jq.conv, x, w, platform="cuda")
    assert (whole.kernel, products.op) == ("xla_winograd", "dense")
    assert products.kernel.startswith("sm")
