"""Quantize ResNet-18 to int8 weights and activations in one call, and classify photos with it."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from examples import photos
from examples.command_line import add_shared_options, compare_with_reference, print_cost
from examples.common import cast, model_file, snr_db
from examples.networks import NETWORKS, load_params


def load_class_names(folder: Path | None) -> list[str]:
    config = json.loads(model_file(folder, "microsoft/resnet-50", "config.json").read_text())
    return [config["id2label"][str(index)].split(",")[0] for index in range(1000)]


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
    add_shared_options(parser, "file")
    args = parser.parse_args(argv)

    paths = photos.to_classify(args.photos)
    images = jax.device_put(photos.load(paths))
    repository, resnet = NETWORKS["resnet18"]
    params = cast(load_params(args.model, repository), jnp.float32)

    if args.load:
        qparams = jq.load(args.load)
    else:
        qparams = jq.quantize_model(resnet, params, [photos.load(photos.for_calibration())], "w8a8")
    if args.save:
        jq.save(args.save, qparams)
    exact, quantized = jax.jit(resnet), jax.jit(jq.quantized(resnet))

    if args.report:
        print(jq.report(resnet, params, qparams, images[:4]), end="\n\n")
    if args.explain:
        print(jq.explain(quantized, qparams, images), end="\n\n")
    names = load_class_names(args.model)
    print_predictions(paths, names, exact(params, images), quantized(qparams, images))
    if args.check:
        print(f"Logits: {compare_with_reference(quantized, qparams, images)}.")
    batch = images[np.arange(args.batch or len(images)) % len(images)]
    print(f"\nSize, and time for {len(batch)} photos on {jax.devices()[0].device_kind}:")
    print_cost("float32", exact, params, batch)
    print_cost("bfloat16", exact, cast(params, jnp.bfloat16), batch)
    print_cost("int8", quantized, qparams, batch)


if __name__ == "__main__":
    main()
