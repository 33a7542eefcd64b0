"""Sparsity under a Scheme, and what sparse and Winograd weights add to saved files."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from models import STATIC, assert_agree, conv, normal
from test_model_files import assert_same, contents

import jaxquant as jq

# `jq.save` of `everything()`. Users hold files like it, so never write it anew.
VERSION_2 = Path(__file__).parent / "data/version-2.safetensors"


def net(p, x):
    x = jax.nn.relu(conv(x, p["stem"]))
    x = jax.nn.relu(conv(x, p["body"]) + p["bias"])
    x = jax.lax.scan(lambda x, w: (x + jax.nn.relu(x @ w), None), x, p["stack"])[0]
    return x @ p["head"]


def in_blocks(*shape, height=4):
    kept = normal(*shape[:-1], shape[-1] // height, seed=1) > 1.3
    return normal(*shape) * kept.repeat(height, axis=-1) / 2


PARAMS = {
    "stem": normal(1, 1, 3, 20) / 2,
    "body": normal(3, 3, 20, 32) / 12,
    "bias": normal(32),
    "stack": np.stack([in_blocks(32, 32), in_blocks(32, 32, height=1)]),
    "head": normal(32, 8) / 5,
}
X = normal(4, 8, 8, 3)


def everything():
    scheme = {
        "stem": STATIC,
        "body": replace(STATIC, winograd=True),
        "stack": replace(STATIC, sparsity="blocks"),
        "head": replace(STATIC, sparsity="2:4"),
    }
    model = jq.quantize_model(net, PARAMS, [X], scheme)
    return {
        "model": model,
        "example": [X[:1], jax.jit(jq.quantized(net))(model, X[:1])],
        "blocks": jq.quantize_weights(in_blocks(32, 16), 4, sparsity="blocks"),
        "two_four": jq.quantize_weights(normal(4, 24), layout="OI", sparsity="2:4"),
    }


@pytest.mark.parametrize("rounding", ["nearest", "mse", "gptq"])
def test_two_four_prunes_the_layers_that_can_take_it(rounding):
    model = jq.quantize_model(net, PARAMS, [X], replace(STATIC, sparsity="2:4", rounding=rounding))
    for name in ("body", "stack", "head"):
        kept = np.asarray(model.layers[name].weights.dequantize()) != 0
        assert kept.reshape(-1, 4, kept.shape[-1]).sum(axis=1).max() == 2
        assert not kept[PARAMS[name] == 0].any()
    stem, body, *_ = jq.report(net, PARAMS, model, X)
    assert (stem.scheme, body.scheme) == (f"w8a8 {rounding}", f"w8a8 2:4 {rounding}")
    assert "multiple of 4" in stem.note
    # These inputs depend on three channels, so GPTQ can make up for much of what is pruned.
    assert body.snr > (13 if rounding == "gptq" else 8)


def test_blocks_keep_their_zeros_through_gptq_and_skip_them_in_a_scan():
    params = PARAMS | {"stack": in_blocks(2, 32, 32)}
    model = jq.quantize_model(net, params, [X], replace(STATIC, sparsity="blocks", rounding="gptq"))
    assert not np.asarray(model.layers["stack"].weights.codes)[params["stack"] == 0].any()
    assert_agree(net, params, model, X, decibels=27)
    kernels = [row.kernel for row in jq.explain(jq.quantized(net), model, X, platform="cpu")]
    assert kernels.count("cpu_blocks") == 1
    notes = {row.layer: row.note for row in jq.report(net, params, model, X)}
    assert (notes["stack"], notes["body"]) == ("", "skipping blocks would not pay")


def test_a_tied_embedding_is_not_pruned():
    def tied(p, tokens):
        return jnp.tanh(jnp.take(p["table"], tokens, axis=0)) @ p["table"].T

    params, tokens = {"table": normal(10, 8)}, np.arange(10, dtype=np.int32)
    model = jq.quantize_model(tied, params, [tokens], jq.Scheme(sparsity="2:4"))
    assert_agree(tied, params, model, tokens, decibels=30)
    assert "would prune its embedding" in jq.report(tied, params, model, tokens)[0].note


def test_small_images_stay_direct():
    model = jq.quantize_model(net, PARAMS, [X[:, :5, :5]], replace(STATIC, winograd=True))
    row = jq.report(net, PARAMS, model, X)[1]
    assert row.scheme == "w8a8 nearest"
    assert "under 64 output pixels" in row.note


@pytest.mark.parametrize("options", [{"sparsity": "half"}, {"sparsity": "2:4", "symmetric": False}])
def test_a_wrong_scheme_is_refused(options):
    with pytest.raises(ValueError, match=r"jaxquant\.Scheme: sparsity"):
        jq.Scheme(**options)


@pytest.fixture(scope="module")
def saved():
    return jq.load(VERSION_2)


def test_a_version_2_file_still_gives_its_results(saved):
    x, recorded = saved["example"]
    y = jax.jit(jq.quantized(net))(saved["model"], x)
    assert np.linalg.norm(y - recorded) < 0.01 * np.linalg.norm(recorded)
    assert saved["blocks"].skipping.keys() == {"w_block_table", "w_blocks"}
    assert saved["two_four"].skipping.keys() == {"w_two_four"}


def test_what_is_written_today_is_version_2(saved, tmp_path):
    jq.save(tmp_path / "again", saved)
    assert contents(tmp_path / "again")[0] == contents(VERSION_2)[0]
    assert contents(VERSION_2)[0]["version"] == "2"


def test_files_and_logical_views_give_back_the_same_tree(tmp_path):
    tree = everything()
    jq.save(tmp_path / "file", tree)
    assert_same(jq.load(tmp_path / "file"), tree)
    view = jq.to_logical(tree)
    assert view["blocks"].keys() == view["two_four"].keys() == {"codes", "scale"}
    assert_same(jq.from_logical(view, like=jax.eval_shape(lambda: tree)), tree)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("two_four/codes", np.ones_like, "two_four/scale"),
        ("model/layers/body/gain", lambda array: 2 * array, "body/gain is not"),
        ("model/layers/body/x_zero", lambda array: array[:, 1:].copy(), "body/x_zero is not"),
    ],
)
def test_tensors_that_contradict_the_manifest_are_refused(name, change, message, tmp_path):
    metadata, tensors = contents(VERSION_2)
    tensors[name] = change(tensors[name])
    metadata["crc32"] = jq.files.storage._checksum(metadata["manifest"], tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "file", metadata)
    with pytest.raises(ValueError, match=f"inconsistent.*{message}"):
        jq.load(tmp_path / "file")
