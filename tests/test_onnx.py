"""ONNX's own node tests, and random comparisons with ONNX Runtime."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from cases import host_weights, random_codes
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import jaxquant as jq

F32 = np.float32
CONVS = [
    "basic_conv_with_padding",
    "basic_conv_without_padding",
    "conv_with_strides_padding",
    "conv_with_strides_no_padding",
    "conv_with_strides_and_asymmetric_padding",
    "conv_with_autopad_same",
]
TRANSPOSED = [
    "",
    "_1d",
    "_3d",
    "_output_shape",
    "_pad",
    "_kernel_shape",
    "_pads",
    "_dilations",
    "_autopad_same",
    "_group_2",
    "_group_2_image_3",
]


@functools.cache
def all_node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # other operators' cases overflow on purpose
        return {case.name: case for case in load_model_tests(kind="node")}


def node_test(name):
    """The attributes, inputs and outputs of a case."""
    case = all_node_tests()[f"test_{name}"]
    (node,) = case.model.graph.node
    inputs, outputs = (
        [
            numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a)
            for a in side
        ]
        for side in case.data_sets[0]
    )
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}, inputs, outputs


def geometry(attributes):
    named = {b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER", None: "VALID"}
    pads = attributes.get("pads")
    return {
        "strides": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
        "padding": np.reshape(pads, (2, -1)).T if pads else named[attributes.get("auto_pad")],
        "channels_first": True,
    }


def encoding(scale, zero):
    """Four-bit activations are 8-bit codes with a narrow range."""
    info = jnp.iinfo(zero.dtype)
    return jq.QParams(scale, zero, np.int8 if info.min else np.uint8, (info.min, info.max))


@pytest.mark.parametrize("name", CONVS)
def test_conv(implementation, name):
    attributes, (x, w), (y,) = node_test(name)
    x, w = jq.QArray(x, jq.QParams(1.0)), host_weights(w, layout="OIHW")
    assert_array_equal(jq.conv(x, w, **geometry(attributes)), y)


@pytest.mark.parametrize("suffix", TRANSPOSED)
def test_conv_transpose(implementation, suffix):
    attributes, (x, w), (y,) = node_test(f"convtranspose{suffix}")
    options = geometry(attributes) | {"output_padding": attributes.get("output_padding", 0)}
    if "output_shape" in attributes:
        scattered = (np.array(x.shape[2:]) - 1) * options["strides"] + w.shape[2:]
        options["output_padding"] = attributes["output_shape"] - scattered
    w = jq.regroup_transposed_weights(w, options["groups"])
    x, w = jq.QArray(x, jq.QParams(1.0)), host_weights(w, layout="IO" + "DHW"[5 - w.ndim :])
    assert_array_equal(jq.conv_transpose(x, w, convention="onnx", **options), y)


@pytest.mark.parametrize("name", ["convinteger_without_padding", "convinteger_with_padding"])
def test_conv_integer(implementation, name):
    attributes, (x, w, x_zero, *w_zero), (y,) = node_test(name)
    w = host_weights(w, zero_point=w_zero[0] if w_zero else None, layout="OIHW")
    x = jq.QArray(x, encoding(1.0, x_zero))
    assert_array_equal(jq.conv(x, w, out=jnp.int32, **geometry(attributes)), y)


def test_qlinear_conv(implementation):
    attributes, (x, x_scale, x_zero, w, w_scale, w_zero, *out), (y,) = node_test("qlinearconv")
    x, w = (
        jq.QArray(x, encoding(x_scale, x_zero)),
        host_weights(w, w_scale, zero_point=w_zero, layout="OIHW"),
    )
    assert_array_equal(jq.conv(x, w, out=encoding(*out), **geometry(attributes)).codes, y)


def test_matmul_integer(implementation):
    _, (x, w, x_zero, w_zero), (y,) = node_test("matmulinteger")
    x, w = jq.QArray(x, encoding(1.0, x_zero)), host_weights(w, zero_point=w_zero)
    assert_array_equal(jq.dense(x, w, out=jnp.int32), y)


@pytest.mark.parametrize("scales", ["float32", "float16"])
@pytest.mark.parametrize("codes", ["uint8", "int8"])
@pytest.mark.parametrize("rank", ["2D", "3D"])
def test_qlinear_matmul(implementation, rank, codes, scales):
    _, (x, x_scale, x_zero, w, w_scale, w_zero, *out), (y,) = node_test(
        f"qlinearmatmul_{rank}_{codes}_{scales}"
    )

    def product(x, w):
        w = jq.QWeight.from_codes(w, w_scale, zero_point=w_zero)
        return jq.dense(jq.QArray(x, encoding(x_scale, x_zero)), w, out=encoding(*out)).codes

    assert_array_equal(jax.jit(jax.vmap(product) if rank == "3D" else product)(x, w), y)


def linear_encoding(attributes, shape, scale, zero):
    axis = attributes.get("axis", 1)
    if "block_size" in attributes:
        return encoding(*(np.repeat(a, attributes["block_size"], axis) for a in (scale, zero)))
    along_axis = [-1 if i == axis else 1 for i in range(len(shape))]
    return encoding(scale.reshape(along_axis), zero.reshape(along_axis))


@pytest.mark.parametrize("suffix", ["", "_axis", "_int4", "_uint4", "_blocked_asymmetric"])
def test_quantize_linear(implementation, suffix):
    attributes, (x, scale, zero), (y,) = node_test(f"quantizelinear{suffix}")
    codes = jq.quantize(x, linear_encoding(attributes, x.shape, scale, zero)).codes
    assert_array_equal(codes, y.astype(int))


@pytest.mark.parametrize("suffix", ["", "_axis", "_int4", "_uint4", "_blocked"])
def test_dequantize_linear(suffix):
    attributes, (x, scale, zero), (y,) = node_test(f"dequantizelinear{suffix}")
    assert_array_equal(
        jq.QArray(x, linear_encoding(attributes, x.shape, scale, zero)).dequantize(), y
    )


@pytest.mark.parametrize("suffix", ["", "_max_adjusted", "_min_adjusted", "_zero_input"])
def test_dynamic_quantize_linear(implementation, suffix):
    _, (x,), (y, scale, zero) = node_test(f"dynamicquantizelinear{suffix}")
    q = jax.tree.map(np.asarray, jq.quantize(x, jq.Dynamic(symmetric=False, dtype=jnp.uint8)))
    assert_array_equal(q.codes, y)
    assert q.params.zero_point == zero
    assert q.params.scale == scale or not x.any()  # any scale encodes zeros


def run_node(op, x, constants, out_dtype, domain="", **attributes):
    names = [f"constant{i}" for i in range(len(constants))]
    x_type, y_type = (helper.np_dtype_to_tensor_dtype(np.dtype(t)) for t in (x.dtype, out_dtype))
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info("x", x_type, x.shape)],
        [helper.make_tensor_value_info("y", y_type, None)],
        [numpy_helper.from_array(np.asarray(a), n) for a, n in zip(constants, names, strict=True)],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize("seed", range(4))
def test_against_onnx_runtimes_qlinear_conv(implementation, seed):
    rng = np.random.default_rng(seed)
    attributes = {
        "group": 1 + seed % 2,
        "strides": rng.integers(1, 3, 2).tolist(),
        "dilations": rng.integers(1, 3, 2).tolist(),
        "pads": rng.integers(0, 3, 4).tolist(),
    }
    # Its uint8 by int8 kernels saturate on some processors; those for two uint8s do not.
    shapes = (2, 20 * attributes["group"], 9, 8), (12, 20, 3, 2)
    x, w = (random_codes(rng, shape, np.uint8) for shape in shapes)
    x_zero, w_zero, y_zero = np.uint8(rng.integers(110, 140, 3))
    x_scale, w_scale, y_scale = F32(0.02), F32(rng.uniform(0.001, 0.002, 12)), F32(0.05)
    bias = np.int32(rng.integers(-9999, 9999, 12))
    constants = x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias
    expected = run_node("QLinearConv", x, constants, np.uint8, **attributes)
    y = jq.conv(
        jq.QArray(x, encoding(x_scale, x_zero)),
        host_weights(w, w_scale, zero_point=w_zero, layout="OIHW"),
        bias * x_scale * w_scale,
        out=encoding(y_scale, y_zero),
        **geometry(attributes),
    )
    difference = np.abs(np.int32(y.codes) - expected)
    assert difference.max() <= 1
    assert difference.sum() <= 2


@pytest.mark.parametrize(("depth", "block"), [(128, 32), (200, 64), (72, 16)])
def test_against_onnx_runtimes_matmul_n_bits(implementation, depth, block):
    rng, out, blocks = np.random.default_rng(depth), 24, -(-depth // block)
    x, scale = F32(rng.normal(size=(5, depth))), F32(rng.uniform(0.01, 0.02, (out, blocks)))
    codes, zero = (random_codes(rng, (out, n), np.uint8, 4) for n in (blocks * block, blocks))

    def two_to_a_byte(nibbles):
        nibbles = np.pad(nibbles, ((0, 0), (0, nibbles.shape[1] % 2)))
        return nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)

    constants = two_to_a_byte(codes).reshape(out, blocks, -1), scale, two_to_a_byte(zero)
    attributes = {"K": depth, "N": out, "bits": 4, "block_size": block}
    expected = run_node("MatMulNBits", x, constants, F32, "com.microsoft", **attributes)
    w = host_weights(
        codes[:, :depth], scale.T, bits=4, zero_point=zero.T, layout="OI", group_size=block
    )
    with jax.default_matmul_precision("highest"):
        assert_allclose(jq.dense(x, w), expected, atol=1e-5)
