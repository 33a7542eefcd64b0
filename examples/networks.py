"""ResNet and MobileNetV2 in plain JAX, on parameters nested as timm names them."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from safetensors.numpy import load_file

from examples.common import model_file, nested

Params = dict[str, Any]


def load_params(folder: Path | None, repository: str) -> Params:
    """Kernels become OHWI, which is quickest for plain JAX on a GPU, and matrices `[in, out]`."""
    stored = load_file(model_file(folder, repository, "model.safetensors"))
    return nested(
        (name, array.transpose(0, 2, 3, 1) if array.ndim == 4 else array.T)
        for name, array in stored.items()
        if jnp.issubdtype(array.dtype, jnp.floating)
    )


def _conv(layer: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    kernel = layer["weight"]
    return lax.conv_general_dilated(
        x.astype(kernel.dtype),
        kernel,
        (stride, stride),
        [(size // 2, size // 2) for size in kernel.shape[1:3]],
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[3],
    )


def _norm(layer: Params, x: jax.Array) -> jax.Array:
    if "running_var" not in layer:  # it was folded into the kernel beforehand
        return x + layer["bias"]
    gain = layer["weight"] * lax.rsqrt(layer["running_var"] + 1e-5)
    return (x - layer["running_mean"]) * gain + layer["bias"]


def _classify(layer: Params, x: jax.Array) -> jax.Array:
    return jnp.dot(x.mean((1, 2)), layer["weight"]) + layer["bias"]


def _in_order(layers: Params) -> list[Params]:
    return [layers[str(index)] for index in range(len(layers))]


def _residual_block(block: Params, x: jax.Array, stride: int) -> jax.Array:
    shortcut = x
    if projection := block.get("downsample"):
        shortcut = _norm(projection["1"], _conv(projection["0"], x, stride))
    strides = (1, stride, 1) if "conv3" in block else (stride, 1)
    for n, step in enumerate(strides, start=1):
        x = _norm(block[f"bn{n}"], _conv(block[f"conv{n}"], x, step))
        x = jax.nn.relu(x + shortcut if n == len(strides) else x)
    return x


def resnet(params: Params, images: jax.Array) -> jax.Array:
    x = jax.nn.relu(_norm(params["bn1"], _conv(params["conv1"], images, 2)))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage in range(1, 5):
        for index, block in enumerate(_in_order(params[f"layer{stage}"])):
            x = _residual_block(block, x, 2 if stage > 1 and index == 0 else 1)
    return _classify(params["fc"], x)


def _inverted_block(block: Params, x: jax.Array, stride: int) -> jax.Array:
    names = ("conv_pw", "conv_dw", "conv_pwl") if "conv_pwl" in block else ("conv_dw", "conv_pw")
    y = x
    for n, name in enumerate(names, start=1):
        y = _norm(block[f"bn{n}"], _conv(block[name], y, stride if name == "conv_dw" else 1))
        y = jax.nn.relu6(y) if n < len(names) else y
    return y + x if y.shape == x.shape else y


def mobilenet_v2(params: Params, images: jax.Array) -> jax.Array:
    x = jax.nn.relu6(_norm(params["bn1"], _conv(params["conv_stem"], images, 2)))
    for stage, stride in zip(_in_order(params["blocks"]), (1, 2, 2, 2, 1, 2, 1), strict=True):
        for index, block in enumerate(_in_order(stage)):
            x = _inverted_block(block, x, 1 if index else stride)
    x = jax.nn.relu6(_norm(params["bn2"], _conv(params["conv_head"], x)))
    return _classify(params["classifier"], x)


NETWORKS = {
    "resnet18": ("timm/resnet18.a1_in1k", resnet),
    "resnet50": ("timm/resnet50.a1_in1k", resnet),
    "mobilenetv2": ("timm/mobilenetv2_100.ra_in1k", mobilenet_v2),
}
