"""The signal-to-noise ratio of image networks' logits at W8A8, by jaxquant and by its peers."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import jax

import jaxquant as jq
from benchmarks.peers.quantizers import Results, with_onnx_runtime, with_qwix
from examples import photos
from examples.common import snr_db
from examples.networks import NETWORKS, load_params

_SETTINGS = (
    *((calibration, "gptq") for calibration in ("percentile", "minmax", "mse", "kl")),
    *(("mse", rounding) for rounding in ("mse", "nearest")),
)


def with_jaxquant(apply: Callable[..., Any], params: Any, calibration: Any, images: Any) -> Results:
    for method, rounding in _SETTINGS:
        scheme = jq.Scheme(activations="static", calibration=method, rounding=rounding)
        qparams = jq.quantize_model(apply, params, [calibration], scheme, progress=False)
        logits = jax.jit(jq.quantized(apply))(qparams, images)
        yield f"jaxquant {method} {rounding}", logits


def with_winograd(apply: Callable[..., Any], params: Any, calibration: Any, images: Any) -> Results:
    for name, scheme in (("direct", "w8a8"), ("winograd", jq.Scheme(winograd=True))):
        qparams = jq.quantize_model(apply, params, [calibration], scheme, progress=False)
        yield f"jaxquant {name}", jax.jit(jq.quantized(apply))(qparams, images)


_TOOLS = {
    "jaxquant": with_jaxquant,
    "winograd": with_winograd,
    "onnxruntime": with_onnx_runtime,
    "qwix": with_qwix,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--network", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--tool", nargs="+", choices=_TOOLS, default=list(_TOOLS))
    args = parser.parse_args(argv)

    calibration = photos.load(photos.for_calibration())
    images = photos.load(photos.to_classify(None))
    for network in args.network:
        repository, apply = NETWORKS[network]
        params = jax.device_put(load_params(None, repository))
        with jax.default_matmul_precision("highest"):
            exact = jax.jit(apply)(params, images)
        for tool in args.tool:
            for name, logits in _TOOLS[tool](apply, params, calibration, images):
                print(f"{network:12} {name:28} {snr_db(exact, logits):5.1f} dB", flush=True)


if __name__ == "__main__":
    main()
