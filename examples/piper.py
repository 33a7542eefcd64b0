"""Speak with a Piper voice whose HiFi-GAN decoder is quantized, transposed convolutions included.

ONNX Runtime runs the front half of the voice, from phonemes to latents. The decoder runs in JAX.
"""

import argparse
import functools
import json
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jax import lax

import jaxquant as jq
from examples.common import compare_with_reference, megabytes, model_file, snr_db

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "Small numbers can still speak clearly, and they do it faster."
PHONEMES = "smˈɔːl nˈʌmbɚz kæn stˈɪl spˈiːk klˈɪɹli, ænd ðeɪ dˈuː ɪt fˈæstɚ."  # noqa: RUF001

UPSAMPLING = (8, 8, 4)
BRANCH_DILATIONS = ((1, 2), (2, 6), (3, 12))


class Layer(NamedTuple):
    weights: Any  # WIO; an array or a QWeight
    bias: Any


class Scheme(NamedTuple):
    dtype: Any
    int8_inputs: tuple[str, ...] = ()  # prefixes of the layers that run on integers


SCHEMES = {
    "w8a16": Scheme(jnp.float16),
    "w8a8-upsampling": Scheme(jnp.float16, ("ups",)),
    "w8a8": Scheme(jnp.float16, ("conv_pre", "ups", "resblocks")),
}


def load_decoder(voice: onnx.ModelProto) -> dict[str, Layer]:
    tensors = {
        tensor.name.removeprefix("dec."): onnx.numpy_helper.to_array(tensor)
        for tensor in voice.graph.initializer
        if tensor.name.startswith("dec.")
    }
    layers = {}
    for key, kernel in tensors.items():
        name, _, kind = key.rpartition(".")
        if kind == "weight":
            # ONNX stores Conv as [out, in, taps] and ConvTranspose as [in, out, taps].
            order = (2, 0, 1) if name.startswith("ups") else (2, 1, 0)
            layers[name] = Layer(kernel.transpose(order), tensors.get(f"{name}.bias"))
    return layers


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


def _decode(latents: jax.Array, conv: Any, upsample: Any) -> jax.Array:
    """The wiring of the decoder, which the float and the quantized versions share."""
    x = conv("conv_pre", latents)
    for stage, stride in enumerate(UPSAMPLING):
        x = upsample(f"ups.{stage}", jax.nn.leaky_relu(x, 0.1), stride)
        branches = []
        for block, dilations in enumerate(BRANCH_DILATIONS, start=stage * len(BRANCH_DILATIONS)):
            y = x
            for index, dilation in enumerate(dilations):
                name = f"resblocks.{block}.convs.{index}"
                y = conv(name, jax.nn.leaky_relu(y, 0.1), dilation, residual=y)
            branches.append(y)
        x = functools.reduce(jnp.add, branches) / len(branches)
    return jnp.tanh(conv("conv_post", jax.nn.leaky_relu(x, 0.01)).astype(jnp.float32)).ravel()


@jax.jit
def float_audio(layers: dict[str, Layer], latents: jax.Array) -> jax.Array:
    options: dict[str, Any] = {"dimension_numbers": ("NWC", "WIO", "NWC"), "precision": "highest"}

    def conv(name: str, x: jax.Array, dilation: int = 1, residual: Any = 0) -> jax.Array:
        w, bias = layers[name]
        y = lax.conv_general_dilated(x, w, (1,), "SAME", rhs_dilation=(dilation,), **options)
        return (y if bias is None else y + bias) + residual

    def upsample(name: str, x: jax.Array, stride: int) -> jax.Array:
        w, bias = layers[name]
        return lax.conv_transpose(x, jnp.flip(w, 0), (stride,), "SAME", **options) + bias

    return _decode(latents, conv, upsample)


@jax.jit
def quantize(layers: dict[str, Layer]) -> dict[str, Layer]:
    return {name: Layer(jq.quantize_weights(w), bias) for name, (w, bias) in layers.items()}


def quantized_audio(scheme: Scheme, layers: dict[str, Layer], latents: jax.Array) -> jax.Array:
    def apply(op: Any, name: str, x: Any, **options: Any) -> jax.Array:
        if name.startswith(scheme.int8_inputs):
            x = jq.quantize(x, jq.Dynamic(symmetric=False))
        return op(x, *layers[name], out=scheme.dtype, **options)

    def conv(name: str, x: jax.Array, dilation: int = 1, residual: Any = None) -> jax.Array:
        return apply(jq.conv, name, x, dilation=dilation, residual=residual)

    def upsample(name: str, x: jax.Array, stride: int) -> jax.Array:
        return apply(jq.conv_transpose, name, x, strides=stride, convention="onnx")

    return _decode(latents.astype(scheme.dtype), conv, upsample)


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
    add("--scheme", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    add("--out", type=Path, default=Path(), help="the folder for the WAV files")
    add("--explain", action="store_true", help="list the kernels")
    add("--check", action="store_true", help="compare the kernels with the reference")
    args = parser.parse_args(argv)

    voice = onnx.load(model_file(args.model, REPOSITORY, VOICE))
    config = json.loads(model_file(args.model, REPOSITORY, f"{VOICE}.json").read_text("utf-8"))
    latents = np.load(args.latents) if args.latents else run_voice(voice, config, args.phonemes)[0]
    layers = load_decoder(voice)
    quantized = quantize(layers)
    rate = config["audio"]["sample_rate"]
    args.out.mkdir(parents=True, exist_ok=True)

    exact = float_audio(layers, latents)
    write_wav(args.out / "piper-float32.wav", exact, rate)
    print(f"float32: {megabytes(layers):.1f} MB, {len(exact) / rate:.1f} s of speech")
    for scheme in args.scheme:
        decode = jax.jit(functools.partial(quantized_audio, SCHEMES[scheme]))
        audio, path = decode(quantized, latents), args.out / f"piper-{scheme}.wav"
        write_wav(path, audio, rate)
        print(f"{scheme}: {megabytes(quantized):.1f} MB, SNR {snr_db(exact, audio):.1f} dB, {path}")
        if args.check:
            print(f"  {compare_with_reference(decode, quantized, latents)}")
        if args.explain:
            print(jq.explain(decode, quantized, latents))


if __name__ == "__main__":
    main()
