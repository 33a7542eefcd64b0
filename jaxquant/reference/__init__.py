"""Every op in pure jnp, with the signature that it has in `jaxquant`. They run on any back end."""

from jaxquant.contractions import Contractions
from jaxquant.reference.contraction import contract_batches
from jaxquant.reference.quantize import fake_quant, quantize
from jaxquant.reference.quantize import ops as _ops

_contractions = Contractions(contract_batches, quantize)
dense = _contractions.dense
conv = _contractions.conv
conv_transpose = _contractions.conv_transpose
add = _ops.binary("add")
subtract = _ops.binary("subtract")
multiply = _ops.binary("multiply")
divide = _ops.binary("divide")
divide_no_nan = _ops.binary("divide_no_nan")
minimum = _ops.binary("minimum")
maximum = _ops.binary("maximum")
floor_divide = _ops.binary("floor_divide")
mod = _ops.binary("mod")
squared_difference = _ops.binary("squared_difference")
power = _ops.binary("power")
arctan2 = _ops.binary("arctan2")
greater = _ops.binary("greater")
greater_equal = _ops.binary("greater_equal")
less = _ops.binary("less")
less_equal = _ops.binary("less_equal")
equal = _ops.binary("equal")
not_equal = _ops.binary("not_equal")
logical_or = _ops.binary("logical_or")
max_pool = _ops.max_pool
avg_pool = _ops.avg_pool
concatenate = _ops.concatenate

__all__ = [
    "add",
    "arctan2",
    "avg_pool",
    "concatenate",
    "conv",
    "conv_transpose",
    "dense",
    "divide",
    "divide_no_nan",
    "equal",
    "fake_quant",
    "floor_divide",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "logical_or",
    "max_pool",
    "maximum",
    "minimum",
    "mod",
    "multiply",
    "not_equal",
    "power",
    "quantize",
    "squared_difference",
    "subtract",
]
