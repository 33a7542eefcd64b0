"""What `quantize_model` costs: on ResNet-50, and as the number of layers grows."""

import argparse
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from examples import photos
from examples.networks import NETWORKS, load_params


def _timed(name: str, fn: Callable[..., Any], *args: Any) -> Any:
    wall, processor = time.perf_counter(), time.process_time()
    result = fn(*args)
    print(
        f"{name}: {time.perf_counter() - wall:.2f} s, "
        f"{time.process_time() - processor:.2f} s of processor time",
        flush=True,
    )
    return result


def _resnet() -> None:
    repository, apply = NETWORKS["resnet50"]
    params, images = load_params(None, repository), photos.load(photos.for_calibration())
    batches = [images, images[:, ::-1], images[:, :, ::-1], images[:, ::-1, ::-1]]
    _timed("ResNet-50 on 32 images", jq.quantize_model, apply, params, batches, "w8a8")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def _chain(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for matrix, bias in layers:
        x = jax.nn.relu(x @ matrix + bias + x)
    return x


def _depth() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((64, 64), np.float32)
    for count in (2, 50, 500):  # the first pays for compiling
        layers = [
            (rng.standard_normal((64, 64), np.float32) / 500, x[0] / 500) for _ in range(count)
        ]
        qparams = _timed(f"quantizing {count} layers", jq.quantize_model, _chain, layers, [x])
        _timed(f"tracing {count} layers", jax.jit(jq.quantized(_chain)).trace, qparams, x)


def main(argv: Sequence[str] | None = None) -> None:
    work = {"resnet": _resnet, "depth": _depth}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversion", description=__doc__)
    parser.add_argument("work", choices=work)
    work[parser.parse_args(argv).work]()


if __name__ == "__main__":
    main()
