"""Calibration, rounding, and the report."""

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from jax import lax
from models import STATIC, conv, normal, signs

import jaxquant as jq
from jaxquant.model.calibration import Histogram, choose_encoding


def histogram(*parts):
    result = Histogram()
    for part in parts:
        result.add(np.asarray(part, np.float32))
    return result


def test_a_histogram_is_the_same_in_any_order_and_does_not_grow():
    parts = [normal(1000) * scale for scale in (1e-30, 1, 37, 1e4)]
    rising, whole = histogram(*parts), histogram(np.concatenate(parts))
    np.testing.assert_array_equal(rising.counts, whole.counts)
    assert rising.counts.shape == Histogram().counts.shape


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "kl"])
def test_each_calibration_covers_the_bulk_and_only_minmax_a_lone_outlier(method):
    scale, zero = choose_encoding(histogram(normal(1_000_000), [30]), method)
    lo, hi = (-128 - zero) * scale, (127 - zero) * scale
    assert lo < -3 < 3 < hi
    assert (hi > 29.8) == (method == "minmax")
    for value in (0, 2.5, -2.5):
        scale, zero = choose_encoding(histogram([value] * 9), method)
        code = np.clip(round(value / scale) + zero, -128, 127)
        assert (code - zero) * scale == pytest.approx(value, rel=0.01)


LAYERS = {
    "dense": (lambda w, x: x @ w, (48, 16)),
    "conv": (lambda w, x: conv(x, w, 2, feature_group_count=2), (3, 3, 24, 16)),
    "conv_transpose": (lambda w, x: lax.conv_transpose(x, w, (2, 2), "SAME"), (3, 3, 48, 16)),
}


@pytest.mark.parametrize(("op", "symmetric"), [*((op, True) for op in LAYERS), ("dense", False)])
def test_mse_has_the_least_error_in_the_weights_and_gptq_in_the_results(op, symmetric):
    apply, shape = LAYERS[op]
    mixing = normal(48, 48) * np.geomspace(1, 0.01, 48, dtype=np.float32)[:, None]
    w, seen, unseen = normal(*shape), *(normal(8, 16, 16, 48, seed=s) @ mixing for s in (1, 2))
    in_weights, in_results = {}, {}
    for rounding in ("nearest", "mse", "gptq"):
        scheme = jq.Scheme(bits=4, group_size=32, symmetric=symmetric, rounding=rounding)
        rounded = jq.quantize_model(apply, w, [seen], scheme).layers["root"].weights.dequantize()
        in_weights[rounding] = np.linalg.norm(rounded - w)
        in_results[rounding] = np.linalg.norm(apply(rounded - w, unseen))
    assert in_weights["mse"] < 0.97 * min(in_weights["nearest"], in_weights["gptq"])
    assert in_results["gptq"] < 0.7 * min(in_results["nearest"], in_results["mse"])


@pytest.mark.parametrize("scheme", ["w8a8", "w4"])
def test_zero_weights_and_zero_inputs_give_exactly_the_bias(scheme):
    def apply(p, x):
        return x @ p[0] + p[1]

    params, x = (normal(8, 4) * np.float32([0, 1, 1, 1]), normal(4)), np.zeros((2, 8), np.float32)
    qparams = jq.quantize_model(apply, params, [normal(16, 8)], scheme)
    np.testing.assert_array_equal(jq.quantized(apply)(qparams, x), [params[1]] * 2)
    assert jq.quantized(apply)(qparams, x + 1)[0, 0] == params[1][0]


MARKUP = "<b>$x^$</b>"


def mixed(p, x):
    x = jax.nn.relu(x @ p["fine"]) @ p[MARKUP] @ p["kept"] @ p["unnamed"]
    x = (x @ x.T) @ x @ np.eye(8, dtype=np.float32)
    x = lax.fori_loop(0, 2, lambda i, x: x @ p["stack"][i], x)
    return lax.custom_linear_solve(lambda v: v @ p["kept"], x, lambda _, b: b)


@pytest.fixture(scope="module")
def report():
    params = {name: signs(8, 8, seed=len(name)) for name in ("fine", "kept", "unnamed")}
    params |= {MARKUP: normal(8, 8), "stack": signs(2, 8, 8)}
    schemes = {"fine": STATIC, "<b>*": "w4", "kept": None}
    qparams = jq.quantize_model(mixed, params, [normal(64, 8)], schemes)
    with pytest.raises(ValueError, match=r"not those that were quantized; see \['kept'\]"):
        jq.report(mixed, params | {"kept": signs(3)}, qparams, normal(64, 8))
    return jq.report(mixed, params, qparams, 1.05 * normal(64, 8))


def test_the_report_gives_the_reason_for_each_layer_in_float(report):
    assert [(row.layer, row.note) for row in report if row.scheme == "float"] == [
        ("kept", "the scheme of 'kept' is None"),
        ("unnamed", "no pattern matches it"),
        *[("(no parameter)", "both operands depend on the model's inputs")] * 2,
        ("(no parameter)", "its matrix or kernel is a constant, not a parameter"),
        ("stack", "its weights are picked by an index that is known only at run time"),
        ("kept", "it is inside custom_linear_solve, which is not looked into"),
    ]


def test_the_report_finds_the_worst_layer_and_the_clipping(report):
    assert [row.layer for row in report.worst()] == [MARKUP, "fine"]
    x = normal(64, 8)
    outside = np.mean((1.05 * x < x.min()) | (1.05 * x > x.max()))
    assert report[0].clipped == pytest.approx(outside, abs=2 / x.size)
    assert report[0].clipped > 0
    assert report[1].total_snr < report[0].total_snr == pytest.approx(report[0].snr)


def test_a_layer_name_stays_text_in_the_table_the_page_and_the_plot(report, tmp_path):
    assert MARKUP in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    axes = report.plot(matplotlib.figure.Figure().subplots())
    axes.figure.savefig(tmp_path / "plot.png")
    assert [label.get_text() for label in axes.get_yticklabels()] == ["fine", MARKUP]
    assert jnp.allclose(axes.patches[0].get_width(), report[0].snr)
