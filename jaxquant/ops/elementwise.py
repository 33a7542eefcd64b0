"""The binary ops, pooling and concatenation on their primitive."""

from jaxquant.ops.quantize import ops

add = ops.binary("add")
subtract = ops.binary("subtract")
multiply = ops.binary("multiply")
divide = ops.binary("divide")
divide_no_nan = ops.binary("divide_no_nan")
minimum = ops.binary("minimum")
maximum = ops.binary("maximum")
floor_divide = ops.binary("floor_divide")
mod = ops.binary("mod")
squared_difference = ops.binary("squared_difference")
power = ops.binary("power")
arctan2 = ops.binary("arctan2")
greater = ops.binary("greater")
greater_equal = ops.binary("greater_equal")
less = ops.binary("less")
less_equal = ops.binary("less_equal")
equal = ops.binary("equal")
not_equal = ops.binary("not_equal")
logical_or = ops.binary("logical_or")
max_pool = ops.max_pool
avg_pool = ops.avg_pool
concatenate = ops.concatenate
