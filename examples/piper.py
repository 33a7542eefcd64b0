"""Speak with a Piper voice whose HiFi-GAN decoder is quantized, transposed convolutions included.

ONNX Runtime runs the front half of the voice, from phonemes to latents. The decoder runs in JAX.
"""

import argparse
import functools
import json
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jax import lax

import jaxquant as jq
from examples.command_line import add_shared_options, compare_with_reference, print_cost
from examples.common import cast, model_file, nested, snr_db

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "Small numbers can still speak clearly, and they do it faster."
PHONEMES = "smˈɔːl nˈʌmbɚz kæn stˈɪl spˈiːk klˈɪɹli, ænd ðeɪ dˈuː ɪt fˈæstɚ."  # noqa: RUF001
# "The quick brown fox jumps over the lazy dog; who would have thought she measured each change?"
CALIBRATION_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ; hˈuː wʊdhæv θˈɔːt ʃiː mˈɛʒɚd ˈiːtʃ tʃˈeɪndʒ?"  # noqa: E501, RUF001

UPSAMPLING = (8, 8, 4)
BRANCH_DILATIONS = ((1, 2), (2, 6), (3, 12))
SCHEMES = ["w8", "w8a8", "w8a8-dynamic", "w4"]


def load_voice(folder: Path | None) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model and its configuration."""
    config = json.loads(model_file(folder, REPOSITORY, f"{VOICE}.json").read_text("utf-8"))
    return onnx.load(model_file(folder, REPOSITORY, VOICE)), config


def load_decoder(voice: onnx.ModelProto) -> dict[str, Any]:
    """The decoder's parameters, with kernels `[out, taps, in]`, which are quickest on a GPU."""

    def convert(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
        if array.ndim == 3 and name.startswith("ups"):  # ONNX's ConvTranspose is [in, out, taps]
            array = array.transpose(1, 2, 0)[:, ::-1]
        elif array.ndim == 3:  # and its Conv [out, in, taps]
            array = array.transpose(0, 2, 1)
        return name, array

    return nested(
        convert(tensor.name.removeprefix("dec."), onnx.numpy_helper.to_array(tensor))
        for tensor in voice.graph.initializer
        if tensor.name.startswith("dec.")
    )


def run_voice(
    voice: onnx.ModelProto, config: dict[str, Any], phonemes: str
) -> tuple[np.ndarray, np.ndarray]:
    """The decoder's channels-last input, and the audio that ONNX Runtime makes of it."""
    table = config["phoneme_id_map"]
    if unknown := set(phonemes) - set(table):
        raise ValueError(f"the voice has no phonemes {sorted(unknown)}")
    ids = [i for symbol in "_".join(f"^{phonemes}$") for i in table[symbol]]
    settings = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]

    tapped = onnx.ModelProto()
    tapped.CopyFrom(voice)
    first = next(node for node in voice.graph.node if "dec.conv_pre.weight" in node.input)
    tapped.graph.output.add(name=first.input[0])
    onnxruntime.set_seed(0)
    audio, latents = onnxruntime.InferenceSession(tapped.SerializeToString()).run(
        None,
        {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(settings, np.float32),
        },
    )
    return latents.transpose(0, 2, 1), audio.ravel()


def decode(params: dict[str, Any], latents: jax.Array) -> jax.Array:
    """HiFi-GAN in plain JAX, at the precision of its parameters."""
    layout = {"dimension_numbers": ("NWC", "OWI", "NWC")}

    def conv(layer: dict[str, Any], x: jax.Array, dilation: int = 1) -> jax.Array:
        y = lax.conv_general_dilated(x, layer["weight"], (1,), "SAME", None, (dilation,), **layout)
        return y + layer["bias"] if "bias" in layer else y

    x = conv(params["conv_pre"], latents.astype(params["conv_pre"]["weight"].dtype))
    for stage, stride in enumerate(UPSAMPLING):
        up = params["ups"][str(stage)]
        x = jax.nn.leaky_relu(x, 0.1)
        x = lax.conv_transpose(x, up["weight"], (stride,), "SAME", **layout) + up["bias"]
        branches = []
        for block, dilations in enumerate(BRANCH_DILATIONS, start=stage * len(BRANCH_DILATIONS)):
            y = x
            for index, dilation in enumerate(dilations):
                layer = params["resblocks"][str(block)]["convs"][str(index)]
                y = conv(layer, jax.nn.leaky_relu(y, 0.1), dilation) + y
            branches.append(y)
        x = functools.reduce(jnp.add, branches) / len(branches)
    x = conv(params["conv_post"], jax.nn.leaky_relu(x, 0.01))
    return jnp.tanh(x.astype(jnp.float32)).ravel()


def write_wav(path: Path, audio: jax.Array, sample_rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(sample_rate)
        file.writeframes(np.round(np.asarray(audio) * 32767).astype("<i2").tobytes())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.piper", description=__doc__)
    add = parser.add_argument
    name = Path(VOICE).name
    add("--model", type=Path, help=f"a folder with {name} and {name}.json (default: download them)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--phonemes", default=PHONEMES, help="IPA, as `espeak-ng --ipa` prints it")
    source.add_argument("--latents", type=Path, help="decode this .npy file of [1, frames, 192]")
    add("--scheme", nargs="+", choices=SCHEMES, default=SCHEMES[:2])
    add("--out", type=Path, default=Path(), help="the folder for the WAV files")
    add_shared_options(parser, "folder")
    args = parser.parse_args(argv)

    voice, config = load_voice(args.model)
    latents = np.load(args.latents) if args.latents else run_voice(voice, config, args.phonemes)[0]
    latents = jnp.asarray(latents)
    params, rate = load_decoder(voice), config["audio"]["sample_rate"]
    args.out.mkdir(parents=True, exist_ok=True)

    plain, quantized = jax.jit(decode), jax.jit(jq.quantized(decode))
    with jax.default_matmul_precision("highest"):
        exact = plain(params, latents)
    write_wav(args.out / "piper-float32.wav", exact, rate)
    print(f"{len(exact) / rate:.1f} s of speech on {jax.devices()[0].device_kind}")
    baseline = cast(params, jnp.bfloat16)
    print_cost("bfloat16", plain, baseline, latents)
    print(f"  SNR {snr_db(exact, plain(baseline, latents)):.1f} dB against float32")

    halved = cast(params, jnp.float16)  # as fast as bfloat16, with three more bits
    calibration = [] if args.load else [run_voice(voice, config, CALIBRATION_PHONEMES)[0]]
    for scheme in args.scheme:
        name = f"piper-{scheme}"
        if args.load:
            qparams = jq.load(args.load / f"{name}.safetensors")
        else:
            qparams = jq.quantize_model(decode, halved, calibration, scheme)
        if args.save:
            jq.save(args.save / f"{name}.safetensors", qparams)
        audio, path = quantized(qparams, latents), args.out / f"{name}.wav"
        write_wav(path, audio, rate)
        print_cost(scheme, quantized, qparams, latents)
        print(f"  SNR {snr_db(exact, audio):.1f} dB against float32, {path}")
        if args.check:
            print(f"  {compare_with_reference(quantized, qparams, latents)}")
        if args.report:
            print(jq.report(decode, halved, qparams, latents))
        if args.explain:
            print(jq.explain(quantized, qparams, latents))


if __name__ == "__main__":
    main()
