"""ONNX Runtime's CPU kernels, with constant weights that it packs ahead of time."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks import data
from benchmarks.schemes import Scheme
from benchmarks.shapes import Binary, Case, Contraction

Call = Callable[[], Any]

_CONTRIB = "com.microsoft"
_ONE, _MIDDLE = np.float32(1), np.uint8(128)


def session(model: bytes | str, spin_between_calls: bool) -> onnxruntime.InferenceSession:
    """On every core. Its threads always spin within a call, and by default between calls too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    )
    options.add_session_config_entry(
        "session.force_spinning_stop", str(int(not spin_between_calls))
    )
    return onnxruntime.InferenceSession(model, options)


def _node(
    op: str, inputs: list[np.ndarray], fed: tuple[int, ...], spin: bool, **attributes: Any
) -> Call:
    """A model of one node. The inputs at the places `fed` are arguments, the others constants."""
    named = {f"input{i}": np.asarray(array, order="C") for i, array in enumerate(inputs)}
    feeds = {f"input{i}": named[f"input{i}"] for i in fed}
    kind = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(op, list(named), ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info(name, kind, array.shape) for name, array in feeds.items()],
        [helper.make_tensor_value_info("y", kind, None)],
        [numpy_helper.from_array(a, name) for name, a in named.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return functools.partial(session(model.SerializeToString(), spin).run, None, feeds)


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


def _integer(case: Contraction, spin: bool) -> Call:
    per_group = case.cin // case.groups
    shape = (case.cout, per_group, *case.kernel) if case.kernel else case.weight_shape
    weights = [_random(shape, "int8"), np.full(case.cout, 1e-3, np.float32)]
    inputs = [_random(case.input_shape, "uint8", 1), _ONE, _MIDDLE, *weights]
    inputs += [np.zeros(case.cout, np.int8), _ONE, np.uint8(0)]
    if case.family == "dense":
        return _node("QLinearMatMul", inputs, (0,), spin)
    settings = {"domain": _CONTRIB, "channels_last": 1, **_geometry(case)}
    return _node("QLinearConv", inputs, (0,), spin, **settings)


def _four_bit(case: Contraction, group_size: int, spin: bool) -> Call:
    groups = -(-case.cin // group_size)
    packed = _random((case.cout, groups, group_size // 2), "uint8")
    scales = np.asarray(data.scales((case.cout * groups,), data.unit_scale(4, case.cin)))
    inputs = [_random(case.input_shape, "float32", 1), packed, scales]
    settings = {"K": case.cin, "N": case.cout, "bits": 4, "block_size": group_size}
    return _node("MatMulNBits", inputs, (0,), spin, domain=_CONTRIB, accuracy_level=1, **settings)


def _float_transposed(case: Contraction, spin: bool) -> Call:
    x = _random((case.batch, case.cin, *case.size), "float32", 1)
    w = _random((case.cin, case.cout // case.groups, *case.kernel), "float32")
    return _node("ConvTranspose", [x, w], (0,), spin, **_geometry(case))


def _add(case: Binary, spin: bool) -> Call:
    a, b = ([_random(case.shape, "uint8", seed), _ONE, _MIDDLE] for seed in (1, 2))
    return _node("QLinearAdd", [*a, *b, np.float32(2), _MIDDLE], (0, 3), spin, domain=_CONTRIB)


def peer(case: Case, scheme: Scheme, spin_between_calls: bool) -> Call | None:
    """Its op for the case, if it has one. It has transposed convolutions in float32 only."""
    if isinstance(case, Binary):
        is_plain_add = case.op == "add" and case.scales == "tensor"
        return _add(case, spin_between_calls) if is_plain_add else None
    if case.family == "conv_transpose":
        return _float_transposed(case, spin_between_calls)
    if scheme.activations == "static":
        return _integer(case, spin_between_calls)
    if case.family == "dense" and scheme.weight_bits == 4 and scheme.group_size:
        return _four_bit(case, scheme.group_size, spin_between_calls)
    return None
