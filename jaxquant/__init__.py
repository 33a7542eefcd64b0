"""Quantized convolution, dense and elementwise ops for JAX."""

from jaxquant import reference
from jaxquant.checkpoints import from_logical, to_logical
from jaxquant.ops.contraction import conv, conv_transpose, dense
from jaxquant.ops.quantize import fake_quant, quantize
from jaxquant.primitives.explain import explain
from jaxquant.primitives.export import export_checks
from jaxquant.primitives.selection import implementation
from jaxquant.values import Dynamic, QArray, QParams
from jaxquant.weight_quantization import quantize_weights, regroup_transposed_weights
from jaxquant.weights import QWeight

__all__ = [
    "Dynamic",
    "QArray",
    "QParams",
    "QWeight",
    "conv",
    "conv_transpose",
    "dense",
    "explain",
    "export_checks",
    "fake_quant",
    "from_logical",
    "implementation",
    "quantize",
    "quantize_weights",
    "reference",
    "regroup_transposed_weights",
    "to_logical",
]
