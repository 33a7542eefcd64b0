"""Runs a primitive on each device's part of its operands; XLA would gather them instead."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import NamedSharding, PartitionSpec

Dims = tuple[str | None, ...]


class Split(NamedTuple):
    """The mesh axes that split a factor, and the number of parts that they make."""

    axes: tuple[str, ...]
    parts: int


Splits = Mapping[str, Split]
Local = Callable[..., Sequence[jax.Array]]  # (splits, *operands) to results, on one device


@dataclass(frozen=True)
class Factors:
    """Names, as in an einsum, for the axes that can be split together; None marks the others.

    A factor splits into a divisor of all its axes' sizes, and of its entry in `pieces` if it has
    one. A factor that no result has is reduced: the local function must combine it across devices.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    pieces: Mapping[str, int] = field(default_factory=dict)
    # For a factor, the operand that is dearest to move. The others' claims on it come last.
    leaders: Mapping[str, int] = field(default_factory=dict)

    def assign(self, operands: Sequence[Any]) -> Splits:
        """Follows the operands' shardings. The first claim on a mesh axis or a factor wins."""
        pieces = dict(self.pieces)
        for dims, operand in zip(self.operands, operands, strict=True):
            for factor, size in zip(dims, operand.shape, strict=True):
                if factor and isinstance(size, int):
                    pieces[factor] = math.gcd(pieces.get(factor, 0), size)
        claims = [
            (self.leaders.get(factor, index) != index, factor, entry, operand.sharding.mesh)
            for index, (dims, operand) in enumerate(zip(self.operands, operands, strict=True))
            for factor, entry in zip(dims, getattr(operand.sharding, "spec", ()), strict=False)
            if factor is not None and entry is not None
        ]
        splits: dict[str, Split] = {}
        for _, factor, entry, mesh in sorted(claims, key=lambda claim: claim[0]):
            taken = {axis for split in splits.values() for axis in split.axes}
            wanted = entry if isinstance(entry, tuple) else (entry,)
            axes = tuple(axis for axis in wanted if axis not in taken)
            parts = math.prod(mesh.shape[axis] for axis in axes)
            if axes and factor not in splits and pieces.get(factor, 0) % parts == 0:
                splits[factor] = Split(axes, parts)
        return splits


def broadcast_dims(shape: Sequence[int], names: Sequence[str | None]) -> Dims:
    """The factors of an array that broadcasts against axes of these names."""
    own = names[len(names) - len(shape) :]
    return tuple(None if size == 1 else name for size, name in zip(shape, own, strict=True))


def specs(all_dims: Iterable[Dims], splits: Splits) -> tuple[PartitionSpec, ...]:
    return tuple(
        PartitionSpec(*(splits[name].axes if name and name in splits else None for name in dims))
        for dims in all_dims
    )


def local_shape(shape: Sequence[int], dims: Dims, splits: Splits) -> tuple[int, ...]:
    pairs = zip(shape, dims, strict=True)
    return tuple(n // splits[name].parts if name and name in splits else n for n, name in pairs)


def on_explicit_mesh(local: Local, factors: Factors, mesh: Any, *operands: jax.Array) -> Any:
    """The shardings are in the operands' types, so the split is known at once."""
    splits = factors.assign([jax.typeof(operand) for operand in operands])
    in_specs = specs(factors.operands, splits)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *parts: tuple(local(splits, *parts)),
            in_specs=in_specs,
            out_specs=specs(factors.results, splits),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*jax.sharding.reshard(operands, in_specs))


def _shardy_rule(factors: Factors) -> SdyShardingRule:
    unsplit: list[str] = []

    def name(factor: str | None) -> str:
        if factor is None:
            unsplit.append(factor := f"whole{len(unsplit)}")
        return factor

    operands, results = (
        tuple(ArrayMapping(*map(name, dims)) for dims in side)
        for side in (factors.operands, factors.results)
    )
    reduced = set(itertools.chain(*factors.operands)).difference(*factors.results)
    return SdyShardingRule(
        operands,
        results,
        reduction_factors=tuple(sorted(filter(None, reduced))),
        need_replication_factors=tuple(unsplit),
    )


def on_auto_mesh(local: Local, factors: Factors, *operands: jax.Array) -> Any:
    """XLA picks the shardings while it compiles, and calls back with them."""

    def partition(mesh: Any, placed: Sequence[Any], _: Any) -> tuple[Any, ...]:
        splits = factors.assign(placed)
        results, arguments = (
            tuple(NamedSharding(mesh, spec) for spec in specs(side, splits))
            for side in (factors.results, factors.operands)
        )

        def on_one_device(*parts: jax.Array) -> tuple[jax.Array, ...]:
            # The caller's mesh is still set, and its Explicit axes would annotate these arrays.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return tuple(local(splits, *parts))

        return mesh, on_one_device, results, arguments

    call = custom_partitioning(lambda *whole: tuple(local({}, *whole)))
    call.def_partition(partition, sharding_rule=_shardy_rule(factors))
    return call(*operands)
