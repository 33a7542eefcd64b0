"""ONNX Runtime's CPU kernels, with constant weights that it packs ahead of time."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks import data
from benchmarks.schemes import Scheme
from benchmarks.shapes import Binary, Case, Contraction

Call = Callable[[], Any]

_CONTRIB = "com.microsoft"
_ONE, _MIDDLE = np.float32(1), np.uint8(128)


class Graph:
    """Builds a model node by node. A string names a tensor, and an array is a constant."""

    def __init__(self) -> None:
        self.feeds: dict[str, np.ndarray] = {}
        self.constants: list[onnx.TensorProto] = []
        self.nodes: list[onnx.NodeProto] = []

    def argument(self, array: np.ndarray) -> str:
        name = f"argument{len(self.feeds)}"
        self.feeds[name] = np.ascontiguousarray(array)
        return name

    def _name(self, tensor: Any) -> str:
        if isinstance(tensor, str):
            return tensor
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(tensor), name))
        return name

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        name = f"result{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, map(self._name, inputs), [name], **attributes))
        return name

    def compiled(self, result: str) -> Call:
        """With the default settings, under which its threads spin between calls."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in self.feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(result)]
        graph = helper.make_graph(self.nodes, "peer", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        options = onnxruntime.SessionOptions()
        if hasattr(os, "sched_getaffinity"):  # the cores that XLA uses
            options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return functools.partial(session.run, None, self.feeds)


def _layer(op: str, x: np.ndarray, *constants: Any, **attributes: Any) -> Call:
    graph = Graph()
    return graph.compiled(graph.node(op, graph.argument(x), *constants, **attributes))


def _random(shape: tuple[int, ...], kind: str, seed: int = 0) -> np.ndarray:
    """Codes of activations are unsigned, which its fastest kernels need."""
    if kind == "uint8":
        return _random(shape, "int8", seed).view(np.uint8)
    return np.asarray(data.random(shape, kind, seed))


def _geometry(case: Contraction) -> dict[str, Any]:
    settings = {"strides": case.stride, "dilations": case.dilation, "group": case.groups}
    if case.family == "conv":
        return {**settings, "pads": case.padding * 2}
    return {**settings, "auto_pad": "SAME_UPPER"}


def _weights(shape: tuple[int, ...], outputs: int) -> tuple[np.ndarray, ...]:
    return _random(shape, "int8"), np.full(outputs, 1e-3, np.float32), np.zeros(outputs, np.int8)


def _integer(case: Contraction) -> Call:
    per_group = case.cin // case.groups
    shape = (case.cout, per_group, *case.kernel) if case.kernel else case.weight_shape
    x = _random(case.input_shape, "uint8", 1)
    inputs = [x, _ONE, _MIDDLE, *_weights(shape, case.cout), _ONE, np.uint8(0)]
    if case.family == "dense":
        return _layer("QLinearMatMul", *inputs)
    settings = {"domain": _CONTRIB, "channels_last": 1, **_geometry(case)}
    return _layer("QLinearConv", *inputs, **settings)


def _four_bit(case: Contraction, group_size: int) -> Call:
    groups = -(-case.cin // group_size)
    packed = _random((case.cout, groups, group_size // 2), "uint8")
    scales = np.asarray(data.scales((case.cout * groups,), data.unit_scale(4, case.cin)))
    inputs = [_random(case.input_shape, "float32", 1), packed, scales]
    settings = {"K": case.cin, "N": case.cout, "bits": 4, "block_size": group_size}
    return _layer("MatMulNBits", *inputs, domain=_CONTRIB, accuracy_level=1, **settings)


def _float_transposed(case: Contraction) -> Call:
    x = _random((case.batch, case.cin, *case.size), "float32", 1)
    w = _random((case.cin, case.cout // case.groups, *case.kernel), "float32")
    return _layer("ConvTranspose", x, w, **_geometry(case))


def _add(case: Binary) -> Call:
    graph = Graph()
    a, b = ([graph.argument(_random(case.shape, "uint8", seed)), _ONE, _MIDDLE] for seed in (1, 2))
    return graph.compiled(graph.node("QLinearAdd", *a, *b, 2 * _ONE, _MIDDLE, domain=_CONTRIB))


def resnet(params: dict[str, Any], images: np.ndarray) -> Call:
    """The bottleneck ResNet of `examples.networks`, as its quantizer would write it, on any codes.

    A ReLU is the saturation of a uint8 with zero point 0. It moves the channels last by itself.
    """
    graph, encoding = Graph(), (_ONE, np.uint8(0))

    def conv(x: str, layer: dict[str, Any], stride: int = 1) -> str:
        out, size, _, channels = layer["weight"].shape
        weights = _weights((out, channels, size, size), out)
        inputs = (x, *encoding, *weights, *encoding, np.zeros(out, np.int32))
        return graph.node("QLinearConv", *inputs, strides=[stride] * 2, pads=[size // 2] * 4)

    x = graph.node("QuantizeLinear", graph.argument(np.moveaxis(images, -1, 1)), *encoding)
    x = conv(x, params["conv1"], 2)
    x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for _, block in sorted(params[f"layer{stage}"].items()):
            stride = 2 if stage > 1 and "downsample" in block else 1
            y = conv(conv(conv(x, block["conv1"]), block["conv2"], stride), block["conv3"])
            if "downsample" in block:
                x = conv(x, block["downsample"]["0"], stride)
            x = graph.node("QLinearAdd", x, *encoding, y, *encoding, *encoding, domain=_CONTRIB)
    x = graph.node("QLinearGlobalAveragePool", x, *encoding, *encoding, domain=_CONTRIB)
    shape = params["fc"]["weight"].shape
    inputs = (graph.node("Flatten", x), *encoding, *_weights(shape, shape[1]))
    return graph.compiled(graph.node("QGemm", *inputs, domain=_CONTRIB))


def peer(case: Case, scheme: Scheme) -> Call | None:
    """Its op for the case, if it has one. It has transposed convolutions in float32 only."""
    if isinstance(case, Binary):
        is_plain_add = case.op == "add" and case.scales == "tensor"
        return _add(case) if is_plain_add else None
    if case.family == "conv_transpose":
        return _float_transposed(case)
    if scheme.activations == "static":
        return _integer(case)
    if case.family == "dense" and scheme.weight_bits == 4 and scheme.group_size:
        return _four_bit(case, scheme.group_size)
    return None
