"""The examples and the notebook, on the pretrained models that they download."""

import json
import re
import shutil
import wave
from pathlib import Path

import nbclient
import nbformat
import onnx
import pytest

from examples import photos, piper, resnet
from examples.common import model_file, snr_db

PHONEMES = "həlˈoʊ."  # noqa: RUF001


def number(pattern, text):
    return float(re.search(pattern, text)[1])


def test_int8_resnet_classifies_as_float_does(tmp_path, capsys):
    for path in photos.to_classify(None)[:4]:
        shutil.copy(path, tmp_path)
    resnet.main(["--photos", str(tmp_path), "--batch", "1", "--check"])
    printed = capsys.readouterr().out
    assert "int8 agrees with float32 on 4 of 4" in printed
    assert number(r"and int8 (\d+)", printed) >= 3
    assert number(r"logits' SNR is (\S+) dB", printed) > 20
    assert number(r"reference .* SNR (\S+) dB", printed) > 30
    assert number(r"int8 +(\S+) MB", printed) < 0.27 * number(r"float32 +(\S+) MB", printed)


def test_a_folder_without_the_model_or_photos_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"lacks model\.safetensors"):
        resnet.main(["--model", str(tmp_path)])
    with pytest.raises(FileNotFoundError, match="no JPEG or PNG"):
        resnet.main(["--photos", str(tmp_path)])


def test_the_float_decoder_matches_onnx_runtime():
    voice = onnx.load(model_file(None, piper.REPOSITORY, piper.VOICE))
    config = json.loads(model_file(None, piper.REPOSITORY, f"{piper.VOICE}.json").read_bytes())
    latents, expected = piper.run_voice(voice, config, PHONEMES)
    assert snr_db(expected, piper.float_audio(piper.load_decoder(voice), latents)) > 80
    with pytest.raises(ValueError, match="no phonemes"):
        piper.run_voice(voice, config, "☃")


@pytest.mark.parametrize(("scheme", "least_snr"), [("w8a16", 20), ("w8a8", 10)])
def test_the_quantized_decoder_writes_speech(scheme, least_snr, tmp_path, capsys):
    piper.main(["--phonemes", PHONEMES, "--scheme", scheme, "--out", str(tmp_path)])
    assert number(r"SNR (\S+) dB", capsys.readouterr().out) > least_snr
    with wave.open(str(tmp_path / f"piper-{scheme}.wav")) as file:
        assert file.getnframes() > file.getframerate() / 4


def test_the_notebook_runs_and_stores_no_outputs():
    root = Path(__file__).parents[1]
    notebook = nbformat.read(root / "notebooks/quickstart.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=root)
    printed = "".join(
        output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", [])
    )
    errors = [float(error) for error in re.findall(r"relative error (\S+)", printed)]
    assert len(errors) == 2
    assert max(errors) < 0.2
