"""The notebooks run, draw their pictures and print what their text says."""

import math
import re
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parents[1] / "notebooks"


def run(name, pictures):
    """All the text that a notebook shows."""
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    # Stored outputs would put other people's photos and speech into the repository.
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=FOLDER)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data") or {"text/plain": output["text"]} for output in outputs]
    assert sum("image/png" in data for data in shown) == pictures
    return "\n".join(text for data in shown for kind, text in data.items() if "text/" in kind)


def decibels(text):
    return {name: float(value) for name, value in re.findall(r"(?m)^(.+): (\S+) dB", text)}


def test_the_ops():
    text = run("1-ops", pictures=2)
    ratios = decibels(text)
    assert ratios["int4 against float"] > 15
    assert ratios["int8 against float"] > 35
    assert ratios["kernels against the reference"] > 60
    assert re.search(r"codes differ, by at most [01]\n", text)


def test_the_image_model():
    text = run("2-image-model", pictures=2)
    all_int8, mixed = decibels(text).values()
    assert 25 < all_int8 < mixed < math.inf
    assert "the same logits after loading: True" in text


def test_the_vocoder():
    text = run("3-vocoder", pictures=2)
    ratios = decibels(text)
    assert ratios["one layer"] > 30
    assert ratios["w8"] > ratios["w8a8"] > 12
    assert text.count("<audio") == 3


def test_the_language_model():
    text = run("4-language-model", pictures=1)
    assert "Paris" in text
    assert "before: It runs quantized" not in text
    assert "after: It runs quantized layers in JAX." in text


def test_the_speed():
    text = run("5-speed", pictures=3)
    peers = re.findall(r"(.+) takes \d+\.\d\d times as long", text)
    assert peers == ["ONNX Runtime", "XLA float32"]
