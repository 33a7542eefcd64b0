"""The contraction in pure jnp, on the operands that the kernels take."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, checks, epilogue, meshes, winograd
from jaxquant.batches import Evaluate, over_batches
from jaxquant.problem import Contraction, Operands
from jaxquant.values import QParams, decode
from jaxquant.weights import per_channel, signed_codes, weight_values

_EXACT_IN_FLOAT32 = 2**24


def contract(problem: Contraction, operands: Operands[jax.Array]) -> jax.Array:
    shape = problem.output_shape(operands.x.shape, operands.w_scale.shape[-1])
    if 0 in shape[1:] or operands.x.size == 0:
        total = jnp.zeros(shape, jnp.int32 if problem.out_dtype == np.int32 else jnp.float32)
    elif operands.x_scale is None:
        x = operands.x.astype(jnp.float32)
        total = float_sum(problem, x, dequantized(problem, operands), jax.lax.Precision.HIGHEST)
    elif operands.tile_gain is not None:
        total = winograd_sum(problem, operands, contract)
    else:
        total = _integer_sum(problem, operands).reshape(shape)
    return total if problem.out_dtype == np.int32 else finish(problem, operands, total)


def contract_batches(problem: Contraction, operands: Operands[jax.Array]) -> jax.Array:
    fn = functools.partial(over_batches, contract, problem)
    batch = meshes.spec_of(operands.x)[: -1 - len(problem.axes)]
    return meshes.call_with_free_sharding(fn, operands, out_specs=jax.P(*batch))


def _codes(problem: Contraction, operands: Operands[jax.Array]) -> jax.Array:
    channels, out = operands.x.shape[-1] // problem.groups, operands.w_scale.shape[-1]
    return signed_codes(operands.packed, problem.taps, channels, out, problem.bits)


def dequantized(problem: Contraction, operands: Operands[jax.Array]) -> jax.Array:
    """The float32 weights `[*taps, in, out]`."""
    tables = operands.w_scale, operands.w_zero, operands.w_offset
    return weight_values(_codes(problem, operands), *tables, problem.group_size)


def float_sum(
    problem: Contraction, x: jax.Array, weights: jax.Array, precision: jax.lax.Precision
) -> jax.Array:
    axes = problem.axes
    if not axes:
        return jnp.matmul(x, weights, precision=precision)
    spatial = "DHW"[-len(axes) :]
    return jax.lax.conv_general_dilated(
        x,
        jnp.flip(weights, [i for i, axis in enumerate(axes) if axis.flip]),
        window_strides=[axis.stride for axis in axes],
        padding=[(axis.pad_lo, axis.pad_hi) for axis in axes],
        lhs_dilation=[axis.input_dilation for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=problem.groups,
        precision=precision,
    )


def _over_pixels(table: jax.Array, rank: int) -> jax.Array:
    """Lets `[1 or batch, 1 or channels]` broadcast against an array of `rank` axes."""
    return jnp.expand_dims(table, range(1, rank - 1))


def patches(problem: Contraction, x: jax.Array) -> jax.Array:
    """`[batch * output pixels, taps, channels]`: what each tap reads, 0 outside the image."""
    batch, *sizes, channels = x.shape
    if not problem.axes:
        return x[:, None]
    pixels = math.prod(sizes)
    source, inside = jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1), bool)
    for axis, size in zip(problem.axes, sizes, strict=True):
        taps = jnp.arange(axis.taps, dtype=jnp.int32)[:: -1 if axis.flip else 1]
        outputs = jnp.arange(axis.output_size(size), dtype=jnp.int32)
        dilated = outputs[:, None] * axis.stride + taps[None] * axis.dilation - axis.pad_lo
        position, between = jnp.divmod(dilated, axis.input_dilation)
        hits = (between == 0) & (position >= 0) & (position < size)
        shape = (source.shape[0] * outputs.size, source.shape[1] * axis.taps)
        source = (source[:, None, :, None] * size + position[None, :, None]).reshape(shape)
        inside = (inside[:, None, :, None] & hits[None, :, None]).reshape(shape)
    with_zero_pixel = jnp.pad(x.reshape(batch, pixels, channels), ((0, 0), (0, 1), (0, 0)))
    patches = jnp.take(with_zero_pixel, jnp.where(inside, source, pixels), axis=1, mode="clip")
    return patches.reshape(batch * source.shape[0], source.shape[1], channels)


def _cut(array: jax.Array, axis: int, count: int, size: int) -> jax.Array:
    """Splits an axis into `count` pieces of `size`, filling the last with zeros."""
    padding = [(0, count * size - n if i == axis else 0) for i, n in enumerate(array.shape)]
    return jnp.pad(array, padding).reshape(
        *array.shape[:axis], count, size, *array.shape[axis + 1 :]
    )


def split_sum(parts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Halves of int32 partial sums, which can be added up where the whole would overflow."""
    return parts >> 12, parts & 4095


def join_sum(high: jax.Array, low: jax.Array) -> jax.Array:
    """The float32 nearest to the total: both halves convert exactly, so it rounds once."""
    return high.astype(jnp.float32) * 4096 + low.astype(jnp.float32)


def _exact_dot(x: jax.Array, w: jax.Array, largest_product: int, dtype: np.dtype) -> jax.Array:
    """Sums `[rows, groups, depth]` against `[depth, groups, out]`, all whole float32 numbers.

    Float matrix products are quick and dependable on every back end, unlike integer ones, and
    unlike float convolutions they never take an inexact shortcut such as Winograd's. They are exact
    as long as no sum passes 2**24, so the depth is cut into chunks that are added as integers.
    """
    depth = w.shape[0]
    chunks = -(-depth // (_EXACT_IN_FLOAT32 // largest_product))
    chunks = next((n for n in range(chunks, 2 * chunks) if depth % n == 0), chunks)
    size = -(-depth // chunks)
    x, w = _cut(x, 2, chunks, size), _cut(w, 0, chunks, size)
    parts = jnp.einsum("mgck,ckgn->cmgn", x, w, precision=jax.lax.Precision.HIGHEST)
    if chunks == 1:
        return parts[0].astype(dtype)
    parts = parts.astype(jnp.int32)
    if depth * largest_product < 2**31:
        return parts.sum(axis=0, dtype=jnp.int32).astype(dtype)
    return join_sum(*(half.sum(axis=0, dtype=jnp.int32) for half in split_sum(parts)))


def _integer_sum(problem: Contraction, o: Operands[jax.Array]) -> jax.Array:
    """`[rows, groups, out / groups]`: int32 accumulators, or else sums times the weight scales."""
    x, w = o.x.astype(jnp.float32), _codes(problem, o).astype(jnp.float32)
    if o.x_zero is not None:
        x -= _over_pixels(o.x_zero, x.ndim).astype(jnp.float32)
    if o.w_zero is not None:
        w -= per_channel(o.w_zero, w, problem.group_size).astype(jnp.float32)
    bound = checks.largest_product(problem, o)
    groups, taps = problem.groups, math.prod(problem.taps)
    channels, out = w.shape[-2], w.shape[-1] // groups
    count, size = o.w_scale.shape[0], min(problem.group_size or channels, channels)
    x = patches(problem, x)
    rows = x.shape[0]
    x = _cut(x.reshape(rows, taps, groups, channels), 3, count, size).transpose(3, 0, 2, 1, 4)
    x = x.reshape(count, rows, groups, taps * size)
    w = _cut(w.reshape(taps, channels, groups * out), 1, count, size).swapaxes(0, 1)
    w = w.reshape(count, taps * size, groups, out)
    if problem.out_dtype == np.int32:
        return _exact_dot(x[0], w[0], bound, np.dtype(np.int32))

    def scaled(x: jax.Array, w: jax.Array, scale: jax.Array, offset: jax.Array | None) -> jax.Array:
        total = _exact_dot(x, w, bound, np.dtype(np.float32)) * scale.reshape(1, groups, out)
        if offset is None:
            return total
        # 255 * 65,536 is below 2**24, so this sum is exact too.
        return total + x.sum(axis=2, keepdims=True) * offset.reshape(1, groups, out)

    pieces = x, w, o.w_scale, o.w_offset
    total = scaled(*jax.tree.map(lambda piece: piece[0], pieces))
    if count == 1:
        return total
    rest = jax.tree.map(lambda piece: piece[1:], pieces)
    return jax.lax.scan(lambda total, piece: (total + scaled(*piece), None), total, rest)[0]


def winograd_sum(problem: Contraction, o: Operands[jax.Array], multiply: Evaluate) -> jax.Array:
    """Sums times the weight scales, as `winograd` defines them. `multiply` runs each position."""
    batch, height, width, out = problem.output_shape(o.x.shape, o.w_scale.shape[-1])
    x = o.x.astype(jnp.float32)
    if o.x_zero is not None:
        x -= _over_pixels(o.x_zero, x.ndim).astype(jnp.float32)
    # The sums of a tile of zeros take the zero points out of the others'.
    tiles = jnp.pad(patches(winograd.as_tiles(problem), x), ((1, 0), (0, 0), (0, 0)))
    tables = o.tile_x_gain, o.tile_x_zero, o.tile_gain
    x_gain, x_zero, gain = (arguments.with_rank(table, 3) for table in tables)
    steps = jnp.round(winograd.transform_input(tiles) * x_gain + x_zero)
    positions = Operands(
        steps.clip(-128, 127).astype(jnp.int8).swapaxes(0, 1),
        o.packed.swapaxes(0, 1)[:, None, :, None],
        jnp.ones(o.w_scale.shape, jnp.float32),
        x_scale=jnp.ones(1, jnp.float32),
    )
    dense = replace(
        problem, axes=(), activation=epilogue.IDENTITY, out_dtype=np.dtype(np.int32), out_clip=None
    )
    sums = over_batches(multiply, dense, positions).swapaxes(0, 1)
    y = winograd.transform_output((sums[1:] - sums[:1]).astype(jnp.float32) * gain)
    down, across = (height + 1) // 2, (width + 1) // 2
    y = y.reshape(batch, down, across, 2, 2, out).swapaxes(2, 3)
    y = y.reshape(batch, 2 * down, 2 * across, out)[:, :height, :width]
    return y * _over_pixels(o.w_scale, y.ndim)


def finish(problem: Contraction, o: Operands[jax.Array], y: jax.Array) -> jax.Array:
    """The epilogue, from float32 sums that lack only the input's scale."""

    def table(array: jax.Array | None) -> jax.Array | None:
        return None if array is None else _over_pixels(array, y.ndim)

    if o.x_scale is not None:
        scale = o.x_scale
        if scale.shape[1] > 1:  # depthwise, where an output channel reads one input channel
            scale = jnp.repeat(scale, y.shape[-1] // scale.shape[1], axis=1)
        y *= _over_pixels(scale, y.ndim)
    if o.bias is not None:
        y += _over_pixels(o.bias.astype(jnp.float32)[None], y.ndim)
    if o.residual_scale is not None:
        y += decode(o.residual, table(o.residual_scale), table(o.residual_zero))
    elif o.residual is not None:
        y += o.residual.astype(jnp.float32)
    y = epilogue.activate(y, problem.activation)
    if o.out_scale is None:
        return y.astype(problem.out_dtype)
    out = QParams.unchecked(
        table(o.out_scale), table(o.out_zero), problem.out_dtype, problem.out_clip
    )
    return epilogue.requantize(y, out.scale, out.zero_or_none, out.dtype, out.code_range)
