"""save, load, and the view for checkpoint libraries."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
import safetensors
import safetensors.numpy
from jax import lax
from models import STATIC, conv, normal

import jaxquant as jq

# `jq.save` of `everything()` in release 0.1.0. Users hold files like it, so never write it anew.
VERSION_1 = Path(__file__).parent / "data/version-1.safetensors"
CODES = [[0, 15, 3], [7, 8, 9], [1, 2, 14]]


def net(p, tokens):
    x = conv(p["table"][tokens], p["kernel"].transpose(2, 1, 0), layout=("NWC", "WIO", "NWC"))
    mean, variance, gain = p["norm"]
    x = jax.nn.relu((x - mean) * (gain * lax.rsqrt(variance + 1e-5)))
    x = lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["stack"])[0]
    return (x @ p["wide"]) * p["temperature"] @ p["table"].T


def everything():
    """A model with each kind of layer, and each other kind of entry."""
    params = {
        "table": normal(10, 8),
        "kernel": normal(8, 8, 3) / 5,
        "norm": (normal(8), 1 + normal(8, seed=1) ** 2, normal(8, seed=2)),
        "stack": normal(2, 8, 8) / 3,
        "wide": normal(8, 8) / 3,
        "temperature": 0.5,
    }
    tokens = np.arange(20, dtype=np.int32).reshape(2, 10) % 10
    int4 = jq.Scheme(bits=4, group_size=4, symmetric=False, activations="dynamic")
    model = jq.quantize_model(net, params, [tokens], {"*": STATIC, "wide": int4})
    encoding = jq.QParams(np.float32([0.5, 2]), 3, jnp.uint8, clip=(0, 15))
    return {
        "model": model,
        "example": [tokens, net(params, tokens), jax.jit(jq.quantized(net))(model, tokens)],
        "weights": jq.QWeight.from_codes(CODES, [1, 2, 4], bits=4, zero_point=5, layout="OI"),
        "codes": jq.QArray(np.uint8([[1, 9]]), encoding),
        "others": {1: jq.Dynamic("row"), 2: jax.random.key(7), 3: None, 4: "text"},
        "halves": jnp.bfloat16([1.5, -2]),
    }


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata(), safetensors.numpy.load_file(path)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.all(got == wanted)
        assert getattr(got, "dtype", None) == getattr(wanted, "dtype", None)


@pytest.fixture(scope="module")
def saved():
    return jq.load(VERSION_1)


def test_a_version_1_file_still_gives_its_results(saved):
    tokens, exact, recorded = saved["example"]
    y = jax.jit(jq.quantized(net))(saved["model"], tokens)
    assert not saved["model"].floats
    assert np.linalg.norm(y - recorded) < 0.01 * np.linalg.norm(exact)
    assert np.linalg.norm(y - exact) < 0.1 * np.linalg.norm(exact)
    expected = (np.array(CODES) - 5) * [[1], [2], [4]]
    np.testing.assert_array_equal(saved["weights"].dequantize(), expected)
    np.testing.assert_array_equal(saved["codes"].dequantize(), [[-1, 12]])
    assert_same(saved["others"], {1: jq.Dynamic("row"), 2: jax.random.key(7), 3: None, 4: "text"})
    assert_same(saved["halves"], jnp.bfloat16([1.5, -2]))


def test_what_is_written_today_is_version_1(saved, tmp_path):
    jq.save(tmp_path / "again", saved)
    assert contents(tmp_path / "again")[0] == contents(VERSION_1)[0]  # the checksum too


def test_codes_are_stored_in_logical_order():
    np.testing.assert_array_equal(contents(VERSION_1)[1]["weights/codes"], [240, 115, 152, 33, 14])


def test_a_new_process_runs_a_saved_model_without_float_weights(tmp_path):
    tree = everything()
    jq.save(tmp_path / "model", tree["model"])
    assert_same(jq.load(tmp_path / "model"), tree["model"])
    program = (
        "import sys, jax, jaxquant as jq, numpy as np; sys.path.append('tests');"
        "from test_model_files import net; tokens = np.arange(10, dtype=np.int32)[None];"
        "np.save(sys.argv[2], jax.jit(jq.quantized(net))(jq.load(sys.argv[1]), tokens))"
    )
    command = [sys.executable, "-c", program, tmp_path / "model", tmp_path / "y.npy"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], timeout=120)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), tree["example"][2][:1], atol=1e-4)


def test_orbax_round_trips_the_logical_view(saved, tmp_path):
    tree = {"model": saved["model"], "weights": saved["weights"]}
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", jq.to_logical(tree))
        checkpointer.wait_until_finished()
        view = checkpointer.restore(tmp_path / "step")
    assert_same(jq.from_logical(view, like=jax.eval_shape(lambda: tree)), tree)
    assert_same(jq.from_logical(view["model"]), tree["model"])
    del view["model"]["tensors"]["0"]
    with pytest.raises(ValueError, match="inconsistent"):
        jq.from_logical(view["model"])


class Pair(NamedTuple):
    matrix: object
    function: object


def test_other_containers_and_leaves_come_from_like(tmp_path):
    path, pair = tmp_path / "pair", Pair(normal(3, 2).T, jnp.tanh)
    jq.save(path, pair)
    assert_same(jq.load(path, like=pair._replace(matrix=jax.ShapeDtypeStruct((2, 3), "f"))), pair)
    for like, message in (
        (None, "Pass like=params"),
        ({"matrix": 0}, r"does not match like, which lacks \['function'\]"),
        (pair._replace(matrix=normal(5)), r"matrix has shape \(2, 3\)"),
    ):
        with pytest.raises(ValueError, match=message):
            jq.load(path, like=like)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"\x80\x04 is how a pickle starts", "not a safetensors file"),
        (lambda data: safetensors.numpy.save({"w": normal(2)}), r"not one from jq\.save"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data.replace(b'bits\\":4', b'bits\\":8'), "checksum is wrong"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "version 3.*Upgrade"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused(damage, message, tmp_path):
    (tmp_path / "file").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jq.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights/codes", lambda array: array[:-1], "weights/scale belongs to"),
        ("weights/scale", lambda array: -array, "weights/scale"),
        ("model/layers/kernel/bias", lambda array: array[:1], "kernel/bias is float32"),
        ("halves", lambda array: None, r"differ in \['halves'\]"),
    ],
)
def test_tensors_that_contradict_the_manifest_are_refused(name, change, message, tmp_path):
    metadata, tensors = contents(VERSION_1)
    tensors[name] = change(tensors[name])
    tensors = {name: array for name, array in tensors.items() if array is not None}
    metadata["crc32"] = jq.files.storage._checksum(metadata["manifest"], tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "file", metadata)
    with pytest.raises(ValueError, match=f"inconsistent.*{message}"):
        jq.load(tmp_path / "file")


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(saved, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_text(json.dumps(metadata))
        raise OSError("no space left")

    path = tmp_path / "file"
    jq.save(path, [1])
    with pytest.raises(TypeError, match="cannot hold"):
        jq.save(path, np.array(["text"]))
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space left"):
        jq.save(path, saved)
    assert jq.load(path) == [1]
    assert list(tmp_path.iterdir()) == [path]


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        jq.save(tmp_path / "absent/file", [1])
    with pytest.raises(FileNotFoundError, match="absent"):
        jq.load(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        jq.load(tmp_path)
