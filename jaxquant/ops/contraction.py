"""dense, conv and conv_transpose on the contraction primitive."""

from jaxquant.contractions import Contractions
from jaxquant.ops.quantize import quantize
from jaxquant.primitives.contraction import contract

_contractions = Contractions(contract, quantize)
dense = _contractions.dense
conv = _contractions.conv
conv_transpose = _contractions.conv_transpose
