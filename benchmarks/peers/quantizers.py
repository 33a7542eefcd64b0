"""Other tools' W8A8 versions of an image network. Each yields a setting's name and its logits."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
import qwix
from flax import linen
from onnx import helper, numpy_helper
from onnxruntime import quantization

from jaxquant.model import parameters
from jaxquant.model.conversion import fold
from jaxquant.model.planning import Plan, find_sites
from jaxquant.model.qmodel import Recipe
from jaxquant.model.schemes import Scheme
from jaxquant.model.sites import Site
from jaxquant.model.tracing import trace

Results = Iterator[tuple[str, np.ndarray]]


def _conv_of_values(x: qwix.QArray, w: qwix.QArray, *args: Any, **kwargs: Any) -> jax.Array:
    """Qwix's sum to within float32's rounding. XLA's int8 convolution takes minutes on a CPU."""
    x, w = qwix.dequantize(x), qwix.dequantize(w)
    return jax.lax.conv_general_dilated(x, w, *args, precision="highest", **kwargs)


def with_qwix(apply: Callable[..., Any], params: Any, calibration: Any, images: Any) -> Results:
    skeleton, arrays = parameters.split(params)

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            own = {path: self.param(path, lambda _, a=a: a) for path, a in arrays.items()}
            return apply(skeleton.fill(own), x)

    for method, is_static in (("absmax", True), ("minmax", True), ("minmax", False)):
        rule = qwix.QuantizationRule(
            weight_qtype="int8",
            act_qtype="int8",
            act_static_scale=is_static,
            act_calibration_method=method,
        )
        provider = qwix.PtqProvider([rule], _conv_general_dilated_fn=_conv_of_values)
        model = qwix.quantize_model(Network(), provider)
        variables = model.init(jax.random.key(0), calibration)  # quantizes and calibrates
        name = f"Qwix {method} {'static' if is_static else 'dynamic'}"
        yield name, np.asarray(jax.jit(model.apply)(variables, images))


def _to_onnx(apply: Callable[..., Any], params: Any, images: np.ndarray) -> onnx.ModelProto:
    """The float network, channels-first, with batch norm folded as ONNX Runtime asks."""
    skeleton, arrays = parameters.split(params)
    shapes = {path: parameters.abstract(array) for path, array in arrays.items()}
    graph, _ = trace(apply, skeleton, shapes, (images,), {})
    recipes = [Recipe("", site.fingerprint, Scheme()) for site in find_sites(graph.block)]
    names, nodes, tensors = {graph.block.inputs[0]: "images"}, [], []

    def constant(array: Any) -> str:
        tensors.append(numpy_helper.from_array(np.asarray(array, "f4"), f"c{len(tensors)}"))
        return tensors[-1].name

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def window(options: dict[str, Any]) -> dict[str, Any]:
        return {"strides": options["strides"], "pads": np.ravel(options["padding"], "F").tolist()}

    def layer(site: Site) -> str:
        shape, (w, bias) = site.geometry, fold(site, arrays, ())
        x = names[shape.x.value]
        if shape.op == "dense":
            return op("Gemm", x, constant(w), constant(bias))
        w = constant(w.transpose(3, 2, 0, 1))
        y = op("Conv", x, w, constant(bias), group=shape.groups, **window(shape.options))
        y = op("Add", y, names[site.residual.value]) if site.residual else y
        if site.activation == (0, np.inf):
            return op("Relu", y)
        return op("Clip", y, *map(constant, site.activation)) if site.activation else y

    for step in Plan(graph, recipes, None).programs[graph.block].steps:
        if isinstance(step, Site):
            names[step.output] = layer(step)
        elif not step.output.fixed:
            x, options = names[step.operands[0].value], step.run.keywords
            names[step.output] = (
                op("MaxPool", x, kernel_shape=options["window"], **window(options))
                if step.name == "max_pool"
                else op("Flatten", op("GlobalAveragePool", x))
            )
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("images", ["n", 3, 224, 224]), (nodes[-1].output[0], ["n", 1000]))
    )
    whole = helper.make_graph(nodes, "network", *ends, tensors)
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._images = iter(images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": image[None]} for image in self._images), None)


def with_onnx_runtime(
    apply: Callable[..., Any], params: Any, calibration: np.ndarray, images: np.ndarray
) -> Results:
    """Per-channel weights and asymmetric activations. The logits stay float, as ours do."""
    model = _to_onnx(apply, params, images)
    calibration, images = (x.transpose(0, 3, 1, 2).copy() for x in (calibration, images))

    def run(path: Path) -> np.ndarray:
        return onnxruntime.InferenceSession(path).run(None, {"images": images})[0]

    with tempfile.TemporaryDirectory() as folder:
        exact, quantized = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(model, exact)
        yield "ONNX Runtime in float", run(exact)
        for method in ("MinMax", "Percentile", "Entropy"):
            quantization.quantize_static(
                exact,
                quantized,
                _Reader(calibration),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
                extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
            )
            yield f"ONNX Runtime {method}", run(quantized)
