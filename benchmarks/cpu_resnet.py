"""Time ResNet-50 at batch 1 on the CPU: int8 beside ONNX Runtime's int8 and XLA's float32."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cpu import OURS, PEERS, Call, blocking, microseconds, print_table
from benchmarks.peers import onnx_runtime
from benchmarks.resnet import random_images, random_params
from examples.common import cast
from examples.networks import Params, resnet


def _float_call(params: Params, image: np.ndarray) -> Call:
    """The kernels are stored with output channels last, which XLA:CPU has fast paths for."""

    def moved(params: Params, source: int, target: int) -> Params:
        return jax.tree.map(lambda w: jnp.moveaxis(w, source, target) if w.ndim == 4 else w, params)

    stored = jax.device_put((moved(params, 0, 3), image))
    return blocking(lambda params, image: resnet(moved(params, 3, 0), image), *stored)


def main() -> None:
    params, image = cast(random_params(), jnp.float32), np.float32(random_images(1))
    scheme = jq.Scheme(activations="static", calibration="minmax", rounding="nearest")
    qparams = jq.quantize_model(resnet, params, [image], scheme, progress=False)
    calls = (
        blocking(jq.quantized(resnet), *jax.device_put((qparams, image))),
        onnx_runtime.resnet(params, image),
        _float_call(params, image),
    )
    times = microseconds(dict(zip((OURS, *PEERS), calls, strict=True)), seconds=2)
    print_table("batch 1", [("ResNet-50", times)])


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        main()
