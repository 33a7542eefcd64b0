"""Turns float weights into a `QWeight`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import arguments, meshes, pruning
from jaxquant.arguments import Array
from jaxquant.epilogue import divide, requantize
from jaxquant.weight_format import Format, check_layout, check_sparsity, make_format
from jaxquant.weights import QWeight, build_sharded, pack_weights, with_index

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_LARGE, _PIECES = 2**24, 64


def quantize_weights(
    w: Any,
    bits: int = 8,
    *,
    layout: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    sparsity: str | None = None,
) -> QWeight:
    """Quantizes float weights to 8 or 4 bits and packs them for the kernels.

    Args:
      w: float weights with 2 to 5 axes.
      bits: 8 or 4.
      layout: names the axes as `lax` does; by default "IO", "WIO", "HWIO" or "DHWIO".
      group_size: the input channels under one scale; by default all of them.
      symmetric: scales by the largest magnitude; otherwise spans the range, with an offset.
      sparsity: "2:4" keeps the two largest of every four input channels. "blocks" prunes nothing,
        and lets the CPU skip blocks of one or four output channels that are all 0.
    """
    op = "quantize_weights"
    w = arguments.as_float(op, "w", w, " For integer codes, use QWeight.from_codes.")
    check_sparsity(op, sparsity, bool(symmetric))
    form = make_format(op, w.shape, layout, bits, group_size, sparsity)
    weights = _quantize_in_pieces(w, form, bool(symmetric) or w.size == 0)
    scale = arguments.concrete(weights.scale)
    if scale is not None and not np.isfinite(scale).all():
        channel = np.nonzero(~np.isfinite(scale))[1][0]
        raise ValueError(
            f"jaxquant.{op}: w must be finite in float32, but output channel {channel} is not."
        )
    return with_index(weights)


def _quantize_in_pieces(w: Array, form: Format, symmetric: bool) -> QWeight:
    """XLA's temporaries can outgrow the weights, so large ones go a few channels at a time."""
    is_in_one_place = isinstance(w, np.ndarray) or not (
        isinstance(w, jax.core.Tracer) or len(w.devices()) > 1 or any(meshes.spec_of(w))
    )
    pieces = math.gcd(form.out_pieces(), _PIECES)
    if not is_in_one_place or w.size < _LARGE or pieces == 1:
        return _quantize(w, form, symmetric)
    whole = _quantize.eval_shape(w, form, symmetric)
    weights = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), whole)
    width = form.out_channels // pieces
    for index in range(pieces):
        columns = slice(index * width, (index + 1) * width)
        part = w[tuple(columns if axis == "O" else slice(None) for axis in form.layout)]
        part = _quantize(part, form.resized(form.in_channels, width), symmetric)
        # Waiting keeps the pieces from piling up.
        weights = jax.block_until_ready(_with_piece(weights, part, index))
    return weights


@jax.jit(donate_argnums=0)
def _with_piece(weights: QWeight, piece: QWeight, index: int) -> QWeight:
    def place(leaf: jax.Array, part: jax.Array, spec: Any) -> jax.Array:
        axis = tuple(spec).index("out")
        return jax.lax.dynamic_update_slice_in_dim(leaf, part, index * part.shape[axis], axis)

    trees = weights, piece, weights.partition_specs(outputs="out")
    leaves = map(place, *map(jax.tree.leaves, trees))
    return jax.tree.unflatten(jax.tree.structure(weights), leaves)


def _usable(scale: jax.Array, is_flat: jax.Array, magnitude: jax.Array, steps: int) -> jax.Array:
    """Gives a group of equal values a scale in proportion to the rest of its channel."""
    largest = jnp.max(magnitude, axis=0, keepdims=True)
    stand_in = jnp.where(largest == 0, 1.0, largest / steps)
    return jnp.maximum(jnp.where(is_flat, stand_in, scale), _SMALLEST_NORMAL)


@jax.jit(static_argnums=(1, 2))
def _quantize(w: Array, form: Format, symmetric: bool) -> QWeight:
    return build_sharded(lambda w: _round_to_nearest(w, form, symmetric), form, w)


def _round_to_nearest(w: Array, form: Format, symmetric: bool) -> QWeight:
    taps, channels, out = math.prod(form.taps), form.in_channels, form.out_channels
    groups, size = form.scale_groups, form.group_size or channels
    values = w.transpose(form.order).reshape(taps, channels, out)
    if form.sparsity == "2:4":
        values = jnp.where(pruning.two_largest(jnp.abs(values)), values, 0)
    if groups * size > channels:  # repeats leave the short last group's range as it is
        values = jnp.pad(values, ((0, 0), (0, groups * size - channels), (0, 0)), mode="edge")
    values = values.reshape(taps, groups, size, out)
    top = 2 ** (form.bits - 1) - 1

    def reduce(fn: Any, initial: float) -> jax.Array:
        return fn(values, axis=(0, 2), initial=initial).astype(jnp.float32)

    def spread(table: jax.Array) -> jax.Array:
        return table[None, :, None]

    offset = None
    if symmetric:
        magnitude = reduce(lambda v, **kwargs: jnp.max(jnp.abs(v), **kwargs), 0.0)
        scale = _usable(divide(magnitude, top), magnitude == 0, magnitude, top)
        centred = values.astype(jnp.float32)
    else:
        lo, hi = reduce(jnp.min, math.inf), reduce(jnp.max, -math.inf)
        # Halving first keeps the widest range finite.
        scale = divide(hi / 2 - lo / 2, top + 0.5)
        scale = _usable(scale, lo == hi, jnp.maximum(hi, -lo), top)
        offset = jnp.where(lo == hi, lo, lo + (top + 1) * scale)
        centred = values.astype(jnp.float32) - spread(offset)
    # XLA's maximum may drop a NaN, which would then quantize to a harmless-looking 0.
    scale = jnp.where(jnp.isnan(values).any(axis=(0, 2)), jnp.nan, scale)
    codes = requantize(centred, spread(scale), None, np.dtype(np.int8), (-top - 1, top))
    codes = codes.reshape(taps, groups * size, out)[:, :channels].reshape(*form.taps, channels, out)
    return pack_weights(codes.transpose(np.argsort(form.order)), scale, None, offset, form)


def regroup_transposed_weights(w: Any, groups: int, *, layout: str | None = None) -> Array:
    """Regroups ONNX or PyTorch ConvTranspose weights, floats or codes, for `conv_transpose`.

    `[in, out / groups, *taps]` becomes `[in / groups, out, *taps]`. The order of the axes is kept:
    it is "IOW", "IOHW" or "IODHW" unless `layout` says otherwise.
    """
    op = "regroup_transposed_weights"
    w = arguments.as_array(op, "w", w)
    groups = arguments.as_int(op, "groups", groups, minimum=1)
    layout = check_layout(op, w.shape, layout or "IO" + "DHW"[5 - w.ndim :])
    xp = np if isinstance(w, np.ndarray) else jnp
    axes = layout.index("I"), layout.index("O")
    w = xp.moveaxis(w, axes, (0, 1))
    channels, out, *taps = w.shape
    if channels % groups:
        raise ValueError(
            f"jaxquant.{op}: groups={groups} must divide the {channels} input channels."
        )
    w = w.reshape(groups, channels // groups, out, *taps).swapaxes(0, 1)
    return xp.moveaxis(w.reshape(channels // groups, groups * out, *taps), (0, 1), axes)
