"""Quantization of activations."""

from jaxquant.reference.quantize import fake_quant, quantize

__all__ = ["fake_quant", "quantize"]
