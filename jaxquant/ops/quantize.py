"""Quantization of activations."""

from jaxquant.elementwise import ElementwiseOps
from jaxquant.primitives.elementwise import evaluate
from jaxquant.primitives.quantize import quantize_dynamic
from jaxquant.reference.quantize import fake_quant

ops = ElementwiseOps(evaluate, quantize_dynamic)
quantize = ops.quantize

__all__ = ["fake_quant", "ops", "quantize"]
