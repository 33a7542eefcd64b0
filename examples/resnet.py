"""Quantize ResNet-18 to int8 weights and activations, and classify photos with it."""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors.numpy import load_file

import jaxquant as jq
from benchmarks.wall import wall_seconds
from examples import photos
from examples.common import compare_with_reference, megabytes, model_file, snr_db


class Layer(NamedTuple):
    weights: Any  # HWIO or IO; an array or a QWeight
    bias: Any


class Int8Model(NamedTuple):
    layers: dict[str, Layer]
    encodings: dict[str, jq.QParams]  # of "input", "pooled" and each convolution's output


def load_layers(folder: Path | None) -> dict[str, Layer]:
    """The pretrained layers, with each batch norm folded into the convolution before it."""
    stored = load_file(model_file(folder, "timm/resnet18.a1_in1k", "model.safetensors"))
    tensors = {key: value.astype(np.float32) for key, value in stored.items()}
    layers = {"fc": Layer(tensors["fc.weight"].T, tensors["fc.bias"])}
    for key, kernel in tensors.items():
        if kernel.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            bias = tensors[f"{norm}.bias"] - gain * tensors[f"{norm}.running_mean"]
            layers[name] = Layer(kernel.transpose(2, 3, 1, 0) * gain, bias)
    return layers


def load_class_names(folder: Path | None) -> list[str]:
    config = json.loads(model_file(folder, "microsoft/resnet-50", "config.json").read_text())
    return [config["id2label"][str(index)].split(",")[0] for index in range(1000)]


def features(x: Any, conv: Callable[..., Any], max_pool: Callable[[Any], Any]) -> Any:
    """The wiring of ResNet-18, which the float and the int8 model share."""
    x = max_pool(conv("conv1", x, stride=2))
    for stage in range(1, 5):
        for index in range(2):
            block = f"layer{stage}.{index}"
            stride = 2 if stage > 1 and index == 0 else 1
            shortcut = conv(f"{block}.downsample.0", x, stride, relu=False) if stride > 1 else x
            x = conv(f"{block}.conv2", conv(f"{block}.conv1", x, stride), residual=shortcut)
    return x


def _padding(layer: Layer) -> list[tuple[int, int]]:
    return [(size // 2, size // 2) for size in layer.weights.shape[:2]]


def _float_pass(layers: dict[str, Layer], images: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The logits and every activation, in plain JAX at the precision of the weights."""
    seen = {"input": images.astype(layers["fc"].weights.dtype)}

    def conv(name: str, x: Any, stride: int = 1, relu: bool = True, residual: Any = 0) -> jax.Array:
        layer, layout = layers[name], ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x, layer.weights, (stride, stride), _padding(layer), dimension_numbers=layout
        )
        y = y + layer.bias + residual
        seen[name] = jax.nn.relu(y) if relu else y
        return seen[name]

    def max_pool(x: jax.Array) -> jax.Array:
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    seen["pooled"] = features(seen["input"], conv, max_pool).mean((1, 2))
    return seen["pooled"] @ layers["fc"].weights + layers["fc"].bias, seen


@jax.jit
def float_logits(layers: dict[str, Layer], images: Any) -> jax.Array:
    return _float_pass(layers, images)[0]


@jax.jit
def quantize(layers: dict[str, Layer], calibration_images: Any) -> Int8Model:
    """Per-channel int8 weights, and activation scales from the largest values on the images."""
    encodings = {}
    for name, activation in _float_pass(layers, calibration_images)[1].items():
        peak = jnp.abs(activation).max()
        signed = name == "input" or "downsample" in name
        # A ReLU's output is never negative, so a zero point of -128 doubles its resolution.
        encodings[name] = jq.QParams(peak / 127, None) if signed else jq.QParams(peak / 255, -128)
    quantized = {name: Layer(jq.quantize_weights(w), bias) for name, (w, bias) in layers.items()}
    return Int8Model(quantized, encodings)


@jax.jit
def int8_logits(model: Int8Model, images: Any) -> jax.Array:
    """Activations stay int8 from the input to the classifier."""

    def conv(name: str, x: Any, stride: int = 1, relu: bool = True, residual: Any = None) -> Any:
        layer = model.layers[name]
        return jq.conv(
            x,
            layer.weights,
            layer.bias,
            strides=stride,
            padding=_padding(layer),
            residual=residual,
            activation="relu" if relu else None,
            out=model.encodings[name],
        )

    max_pool = functools.partial(jq.max_pool, window=3, strides=2, padding=1)
    x = features(jq.quantize(images, model.encodings["input"]), conv, max_pool)
    pooled = jq.avg_pool(x, x.shape[1:3], out=model.encodings["pooled"])
    return jq.dense(pooled, *model.layers["fc"], axes=3)


def print_predictions(paths: list[Path], names: list[str], exact: Any, quantized: Any) -> None:
    labels = [photos.label(path) for path in paths]
    by_float, by_int8 = np.argmax(exact, -1), np.argmax(quantized, -1)
    line = "{:22} {:22} {:22} {}".format
    print(line("photo", "label", "float32", "int8"))
    for path, label, *guesses in zip(paths, labels, by_float, by_int8, strict=True):
        print(line(path.name, "-" if label is None else names[label], *(names[i] for i in guesses)))
    print(
        f"\nint8 agrees with float32 on {np.sum(by_float == by_int8)} of {len(paths)} photos; "
        f"the logits' SNR is {snr_db(exact, quantized):.1f} dB."
    )
    if labelled := len(labels) - labels.count(None):
        right = [np.sum(guesses == np.array(labels)) for guesses in (by_float, by_int8)]
        print(f"Of {labelled} labels, float32 gets {right[0]} right and int8 {right[1]}.")


def print_costs(layers: dict[str, Layer], model: Int8Model, images: jax.Array) -> None:
    halved = jax.jit(functools.partial(jax.tree.map, jnp.bfloat16))(layers)
    # A CPU takes long enough over one call that dispatch does not matter.
    effort = {"calls": 1, "repeats": 3} if jax.default_backend() == "cpu" else {}
    print(f"\nSize, and time for {len(images)} photos on {jax.devices()[0].device_kind}:")
    for name, fn, weights in (
        ("float32", float_logits, layers),
        ("bfloat16", float_logits, halved),
        ("int8", int8_logits, model),
    ):
        seconds = wall_seconds(functools.partial(fn, weights, images), **effort)
        print(f"{name:9} {megabytes(weights):5.1f} MB {1e3 * seconds:10.3f} ms")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.resnet", description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        type=Path,
        help="a folder with model.safetensors of timm/resnet18.a1_in1k and, for the class names, "
        "config.json of microsoft/resnet-50 (default: download them)",
    )
    add("--photos", type=Path, help="a folder of photos (default: twenty from ImageNet)")
    add("--batch", type=int, help="time this many photos at once (default: as many as there are)")
    add("--check", action="store_true", help="compare the kernels with the reference")
    args = parser.parse_args(argv)

    paths = photos.to_classify(args.photos)
    images = jax.device_put(photos.load(paths))
    layers = jax.device_put(load_layers(args.model))
    model = quantize(layers, photos.load(photos.for_calibration()))

    print(jq.explain(int8_logits, model, images), end="\n\n")
    names = load_class_names(args.model)
    print_predictions(paths, names, float_logits(layers, images), int8_logits(model, images))
    if args.check:
        print(f"Logits: {compare_with_reference(int8_logits, model, images)}.")
    print_costs(layers, model, images[np.arange(args.batch or len(images)) % len(images)])


if __name__ == "__main__":
    main()
