"""Quantized weights in the form that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant import arguments, blocks, meshes, packing, pruning, pytrees, two_four
from jaxquant.arguments import Array
from jaxquant.weight_format import Format, check_sparsity, make_format

# Like that of the packed codes, it changes with the layout of any form in `QWeight.skipping`.
_SKIPPING_KEY = "skipping_v1"


@dataclass(frozen=True, eq=False, repr=False)
class QWeight:
    """Weights in kernel-ready form; made by `quantize_weights` or `QWeight.from_codes`.

    A weight is `scale * (packed code - signed_zero) + offset`. The leaves may have leading axes,
    as they do after `vmap` or `jnp.stack`, and may be one device's part under `shard_map`.
    """

    packed: Array
    scale: Array  # float32 [scale groups, out]
    signed_zero: Array | None  # int32, like scale
    offset: Array | None  # float32, like scale
    unit: Array | None  # see `packing.weight_unit`
    whole: Format
    # The same codes for the kernels that skip zeros, by their names in `Operands`.
    skipping: dict[str, Array] = field(default_factory=dict)

    @staticmethod
    def from_codes(
        codes: Any,
        scale: Any,
        *,
        bits: int = 8,
        zero_point: Any = None,
        offset: Any = None,
        layout: str | None = None,
        group_size: int | None = None,
        sparsity: str | None = None,
    ) -> "QWeight":
        """Weights quantized elsewhere: `scale * (codes - zero_point) + offset`.

        The codes are signed or unsigned. The other three are scalars, `[out]` or `[groups, out]`.
        `sparsity` is as in `quantize_weights`, but nothing is pruned: the codes have the pattern.
        """
        op = "QWeight.from_codes"
        codes = arguments.as_array(op, "codes", codes)
        form = make_format(op, codes.shape, layout, bits, group_size, sparsity)
        zero = arguments.as_array(op, "zero_point", 0 if zero_point is None else zero_point)
        form = form._replace(unsigned=_are_unsigned(op, codes, zero, form.bits))
        if not isinstance(codes, jax.core.Tracer):
            codes = codes.astype(np.uint8 if form.unsigned else np.int8)
        scale = arguments.as_float32(op, "scale", scale, positive=True)
        has_zero = not arguments.known_to_be(zero, form.shift)
        zero = _per_group(op, "zero_point", zero, form).astype(np.int32)
        has_offset = offset is not None and not arguments.known_to_be(offset, 0)
        offset = arguments.as_float32(op, "offset", 0.0 if offset is None else offset)
        offset = _per_group(op, "offset", offset, form)
        check_sparsity(op, sparsity, not (has_zero or has_offset))
        _check_pattern(op, codes, form)
        weights = assemble(
            codes,
            _per_group(op, "scale", scale, form),
            zero if has_zero else None,
            offset if has_offset else None,
            form=form,
        )
        return with_index(weights)

    @property
    def format(self) -> Format:
        """The format of what the leaves hold, which under `shard_map` is a part of the whole."""
        whole = self.whole
        if not hasattr(self.packed, "shape"):
            return whole
        packed, scale = self.packed.shape[-4:], self.scale.shape[-2:]
        form = whole
        if len(packed) == 4 and packed != whole.packed_shape:
            slabs, _, steps, _ = packed
            form = whole.resized(
                steps * packing.STEP if whole.in_pieces() > 1 else whole.in_channels,
                slabs * packing.SLAB if whole.out_pieces() > 1 else whole.out_channels,
            )
        stack = self.stack_shape
        tables = (leaf for leaf in (self.scale, self.signed_zero, self.offset) if leaf is not None)
        if (
            packed != form.packed_shape
            or any(t.shape != (*stack, form.scale_groups, form.out_channels) for t in tables)
            or (self.unit is not None and self.unit.shape != (*stack, form.out_channels))
            or (form.in_channels < whole.in_channels and form.in_channels % (form.group_size or 1))
        ):
            raise ValueError(
                f"jaxquant.QWeight: packed codes of shape {packed} and scales of shape {scale} are "
                f"not a whole part of weights of shape {whole.shape} in layout {whole.layout}. "
                f"These split into a divisor of {whole.out_pieces()} parts along O, or of "
                f"{whole.in_pieces()} along I; take the specs from partition_specs()."
            )
        return form

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.packed, "shape", ())[:-4])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack_shape + self.format.shape

    @property
    def layout(self) -> str:
        return self.whole.layout

    @property
    def bits(self) -> int:
        return self.whole.bits

    @property
    def group_size(self) -> int | None:
        return self.whole.group_size

    @property
    def sparsity(self) -> str | None:
        return self.whole.sparsity

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def zero_point(self) -> jax.Array:
        """The zero points of `codes`, int32 `[scale groups, out]`."""
        zero = (
            jnp.zeros(self.scale.shape, jnp.int32) if self.signed_zero is None else self.signed_zero
        )
        return zero + self.whole.shift

    @property
    def codes(self) -> jax.Array:
        """The codes in the caller's layout: int8, or uint8 if they were given unsigned."""
        return over_stack(lambda w: _unpacked(w, False), len(self.stack_shape))(self)

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        """The weights' values in the caller's layout."""
        if not arguments.is_float(dtype):
            raise TypeError(f"jaxquant.dequantize: dtype must be float, got {np.dtype(dtype)}.")
        return over_stack(lambda w: _unpacked(w, True), len(self.stack_shape))(self).astype(dtype)

    def partition_specs(
        self, *, inputs: Any = None, outputs: Any = None, stack: Any = ()
    ) -> "QWeight":
        """A `PartitionSpec` for each leaf, given the mesh axes that split the channels.

        `stack` holds an entry for each of the first leading axes of a stack of weights.
        """
        stack = (stack,) if isinstance(stack, str) else tuple(stack)
        stack += (None,) * (len(self.stack_shape) - len(stack))
        specs = _partition_specs(self.whole, stack, inputs, outputs)
        # A device with a part of the weights has no use for the index, so it is not cut.
        specs = replace(
            specs, skipping=dict.fromkeys(self.skipping, PartitionSpec(*stack)) | specs.skipping
        )
        return jax.tree.map(lambda spec, leaf: None if leaf is None else spec, specs, self)

    def __repr__(self) -> str:
        return (
            f"QWeight(shape={self.stack_shape + self.whole.shape}, layout={self.layout!r}, "
            f"bits={self.bits}, group_size={self.group_size}"
            + (f", sparsity={self.sparsity!r})" if self.sparsity else ")")
        )


def with_index(w: QWeight) -> QWeight:
    """Adds the index that `sparsity="blocks"` asks for, if the codes are known and it pays."""
    codes = arguments.concrete(w.codes) if w.sparsity == "blocks" else None
    if codes is None:
        return w
    signed = (codes - codes.dtype.type(w.whole.shift)).view(np.int8)
    return replace(w, skipping=jax.device_put(blocks.index(signed, w.format)))


def over_stack(fn: Callable[..., Any], depth: int) -> Callable[..., Any]:
    for _ in range(depth):
        fn = jax.vmap(fn)
    return fn


def signed_codes(packed: Array, taps: tuple[int, ...], channels: int, out: int, bits: int) -> Array:
    """The int8 codes `[*taps, in, out]`."""
    return jnp.moveaxis(packing.unpack(packed, (out, *taps, channels), bits), 0, -1)


def per_channel(table: Array, codes: Array, group_size: int | None) -> Array:
    """Spreads `[scale groups, out]` so that it broadcasts against codes `[*taps, in, out]`."""
    if table.shape[0] > 1:
        assert group_size is not None
        table = jnp.repeat(table, group_size, axis=0)[: codes.shape[-2]]
    return arguments.with_rank(table, codes.ndim)


def weight_values(
    codes: Array, scale: Array, zero: Array | None, offset: Array | None, group_size: int | None
) -> jax.Array:
    """The float32 values of signed codes `[*taps, in, out]`."""
    values = codes.astype(jnp.float32)
    if zero is not None:
        values -= per_channel(zero, codes, group_size).astype(jnp.float32)
    values *= per_channel(scale, codes, group_size)
    return values if offset is None else values + per_channel(offset, codes, group_size)


@jax.jit(static_argnums=1)
def _unpacked(w: QWeight, as_values: bool) -> jax.Array:
    """The codes or the float32 values, in the caller's layout."""
    form = w.format

    def unpack(w: QWeight) -> jax.Array:
        array = signed_codes(w.packed, form.taps, form.in_channels, form.out_channels, form.bits)
        if as_values:
            array = weight_values(array, w.scale, w.signed_zero, w.offset, form.group_size)
        elif form.unsigned:
            array = (array.astype(jnp.int32) + form.shift).astype(jnp.uint8)
        return array.transpose(np.argsort(form.order))

    axes = {
        "O": meshes.axes_dividing(w.packed, 0, form.out_pieces()),
        "I": meshes.axes_dividing(w.packed, 2, form.in_pieces()),
    }
    return meshes.call_with_free_sharding(
        unpack, w, out_specs=PartitionSpec(*map(axes.get, form.layout))
    )


def _flatten(w: QWeight) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The tree of dense weights has no trace of sparsity: saved exports and checkpoints hold it."""
    leaves = w.packed, w.scale, w.signed_zero, w.offset, w.unit
    return ((*leaves, w.skipping), w.whole) if w.sparsity else (leaves, w.whole[:5])


def _unflatten(static: Any, leaves: Any) -> QWeight:
    packed, scale, zero, offset, unit, *skipping = leaves
    return QWeight(packed, scale, zero, offset, unit, Format(*static), *skipping)


pytrees.register(
    QWeight,
    # A raw checkpoint from a release with another layout then fails to load.
    (f"packed_{packing.LAYOUT_TAG}", "scale", "signed_zero", "offset", "unit", _SKIPPING_KEY),
    _flatten,
    _unflatten,
)
setattr(QWeight, f"packed_{packing.LAYOUT_TAG}", property(lambda w: w.packed))
setattr(QWeight, _SKIPPING_KEY, property(lambda w: w.skipping))


def _check_pattern(op: str, codes: Array, form: Format) -> None:
    known = arguments.concrete(codes) if form.sparsity == "2:4" else None
    if known is None:
        return
    crowded = np.argwhere(pruning.crowded_quads(known.transpose(form.order) != form.shift))
    if len(crowded):
        *_, quad, channel = crowded[0]
        raise ValueError(
            f"jaxquant.{op}: with sparsity='2:4', two of every four input channels must be 0, but "
            f"output channel {channel} has fewer in input channels {4 * quad} to {4 * quad + 3}. "
            "jq.quantize_weights prunes float weights."
        )


def _are_unsigned(op: str, codes: Array, zero: Array, bits: int) -> bool:
    """Picks the range that holds both the codes and the zero points; the dtype breaks a tie."""
    found = {
        name: arguments.whole_range(op, name, array)
        for name, array in (("codes", codes), ("zero_point", zero))
    }
    half = 2 ** (bits - 1)
    by_dtype = bool(jnp.issubdtype(codes.dtype, jnp.unsignedinteger))
    for unsigned in (by_dtype, not by_dtype) if found["codes"] else (by_dtype,):
        lo, hi = (0, 2 * half - 1) if unsigned else (-half, half - 1)
        if all(span is None or (lo <= span[0] and span[1] <= hi) for span in found.values()):
            return unsigned
    spans = " and ".join(f"{name} in {list(span)}" for name, span in found.items() if span)
    raise ValueError(
        f"jaxquant.{op}: with bits={bits}, codes and zero points must together lie in "
        f"[{-half}, {half - 1}] or in [0, {2 * half - 1}], one code to an element; got {spans}."
    )


def _per_group(op: str, name: str, table: Array, form: Format) -> Array:
    groups, out = form.scale_groups, form.out_channels
    kept_axes = tuple(out if axis == "O" else 1 for axis in form.layout)
    if table.shape == kept_axes and table.shape != (groups, 1):
        table = table.reshape(out)
    if table.ndim > 2 or not arguments.broadcasts_to(table.shape, (groups, out)):
        raise ValueError(
            f"jaxquant.{op}: {name} must be a scalar, [out] or [groups, out], which is "
            f"{(groups, out)} for codes of shape {form.shape} in layout {form.layout} with "
            f"group_size={form.group_size}; got shape {table.shape}."
        )
    return table


def build_sharded(build: Callable[..., QWeight], form: Format, w: Array, *tables: Any) -> QWeight:
    """Calls `build(w, *tables)`, splitting the result over the Explicit axes that split `w`."""
    inputs = meshes.axes_dividing(w, form.layout.index("I"), form.in_pieces())
    outputs = meshes.axes_dividing(w, form.layout.index("O"), form.out_pieces())
    specs = _partition_specs(form, (), inputs, outputs)
    return meshes.call_with_free_sharding(build, w, *tables, out_specs=specs)


def _partition_specs(form: Format, stack: tuple[Any, ...], inputs: Any, outputs: Any) -> QWeight:
    table = PartitionSpec(*stack, inputs if form.group_size else None, outputs)
    packed = PartitionSpec(*stack, outputs, None, inputs, None)
    skipping = {"w_two_four": packed} if form.has_two_four else {}
    return QWeight(packed, table, table, table, PartitionSpec(*stack, outputs), form, skipping)


@jax.jit(static_argnames=("form", "codes_fit"))
def assemble(codes: Array, *tables: Array | None, form: Format, codes_fit: bool = False) -> QWeight:
    """Packs codes, scales, zero points and offsets in the caller's layout and signedness.

    `codes_fit` vouches for the codes' range, which takes as long to check as they take to pack.
    """

    def build(codes: Array, scale: Array, zero: Array | None, offset: Array | None) -> QWeight:
        # Traced values cannot raise an error, so those out of range show as NaN results.
        half = 2 ** (form.bits - 1)
        for given in jax.tree.leaves((None if codes_fit else codes, zero)):
            ends = jnp.stack([given.min(initial=0), given.max(initial=0)]).astype(jnp.int32)
            fits = (ends[0] >= form.shift - half) & (ends[1] < form.shift + half)
            scale = jnp.where(fits, scale, jnp.nan)
        if form.sparsity == "2:4":
            crowded = pruning.crowded_quads(codes.transpose(form.order) != form.shift)
            scale = jnp.where(crowded.any(), jnp.nan, scale)
        return pack_weights(codes, scale, zero, offset, form)

    return build_sharded(build, form, codes, *tables)


def pack_weights(
    codes: Array, scale: Array, zero: Array | None, offset: Array | None, form: Format
) -> QWeight:
    table = (form.scale_groups, form.out_channels)
    signed = (codes.astype(jnp.int32) - form.shift).astype(jnp.int8)
    signed = jnp.moveaxis(signed.transpose(form.order), -1, 0)
    packed = packing.pack(signed, form.bits)
    skipping = {"w_two_four": two_four.pack(signed)} if form.has_two_four else {}
    scale = jnp.broadcast_to(scale, table)
    zero = None if zero is None else jnp.broadcast_to(zero - form.shift, table)
    offset = None if offset is None else jnp.broadcast_to(offset, table)
    is_plain = form.scale_groups == 1 and zero is None and offset is None
    unit = (
        None
        if is_plain
        else packing.weight_unit(*jax.lax.stop_gradient((scale, offset)), form.bits)
    )
    return QWeight(packed, scale, zero, offset, unit, form, skipping)
