"""The examples, on the pretrained models that they download."""

import re
import shutil
import wave

import jax
import numpy as np
import pytest

from examples import photos, piper, resnet, smollm
from examples.common import cast, snr_db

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
    voice, config = piper.load_voice(None)
    latents, expected = piper.run_voice(voice, config, PHONEMES)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(piper.decode)(piper.load_decoder(voice), latents)
    assert snr_db(expected, exact) > 80
    with pytest.raises(ValueError, match="no phonemes"):
        piper.run_voice(voice, config, "☃")


def test_the_quantized_decoder_writes_speech(tmp_path, capsys):
    piper.main(["--phonemes", PHONEMES, "--scheme", "w8", "--out", str(tmp_path)])
    assert number(r"SNR (\S+) dB against float32, ", capsys.readouterr().out) > 25
    with wave.open(str(tmp_path / "piper-w8.wav")) as file:
        assert file.getnframes() > file.getframerate() / 4


def test_the_float_language_model_knows_a_capital():
    tokenizer, params = smollm.load_tokenizer(None), cast(smollm.load_params(None), np.float32)
    tokens = np.int32([tokenizer.encode("The capital of France is").ids])
    guess = jax.jit(smollm.logits)(params, tokens)[0, -1].argmax()
    assert tokenizer.decode([int(guess)]) == " Paris"


def test_the_language_model_generates_on_int4_weights(capsys):
    smollm.main(["--random", "1", "--tokens", "3", "--check"])
    printed = capsys.readouterr().out
    assert len(re.findall(r"\[\d+, \d+, \d+\]", printed)) == 2
    assert number(r"reference .* SNR (\S+) dB", printed) > 30
    assert number(r"int4 +(\S+) MB", printed) < 0.5 * number(r"bfloat16 +(\S+) MB", printed)
