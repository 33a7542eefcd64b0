"""Every op in pure jnp, with the signature that it has in `jaxquant`. They run on any back end."""

from jaxquant.contractions import Contractions
from jaxquant.reference.contraction import contract_batches
from jaxquant.reference.quantize import fake_quant, quantize

_contractions = Contractions(contract_batches, quantize)
dense = _contractions.dense
conv = _contractions.conv
conv_transpose = _contractions.conv_transpose

__all__ = ["conv", "conv_transpose", "dense", "fake_quant", "quantize"]
