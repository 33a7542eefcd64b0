"""Plain JAX: what XLA makes of each precision, with bias and ReLU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import data
from benchmarks.cases import Program, compiled
from benchmarks.jobs import Prepare
from benchmarks.peers import FLOAT_TAGS
from benchmarks.shapes import Binary, Case, Contraction

_FUSED_DEQUANTIZATION = {"xla_gpu_experimental_enable_subchannel_dequantisation_fusion": True}
_BINARY_OPS_NOT_IN_JNP = {
    "squared_difference": lambda a, b: jnp.square(a - b),
    "divide_no_nan": lambda a, b: jnp.where(b == 0, 0, a / b),
}


def candidates(case: Case, dtype: str) -> Iterator[tuple[str, Prepare]]:
    def prepare(program: Callable[..., Program], *settings: str, **flags: Any) -> Prepare:
        return lambda: [compiled(*program(case, *settings), **flags)]

    if isinstance(case, Binary):
        yield "xla_w8a8", prepare(_binary)
        return
    yield f"xla_{FLOAT_TAGS[dtype]}", prepare(_unquantized, dtype)
    yield "xla_w8a16", prepare(_int8_weights, dtype)
    yield "xla_w4a16", prepare(_int4_weights, dtype)
    yield "xla_w8a8", prepare(_integer, "int32")
    if case.family == "dense":
        yield "xla_w4a16_fused", prepare(_int4_weights, dtype, **_FUSED_DEQUANTIZATION)
    else:
        yield "xla_w8a8_f32acc", prepare(_integer, "float32")


def contract(case: Contraction, x: jax.Array, w: jax.Array, sums: str | None = None) -> jax.Array:
    """The case's product, with output channels leading `w`, the layout that cuDNN prefers."""
    if case.family == "dense":
        return lax.dot_general(x, w, (((1,), (1,)), ((), ())), preferred_element_type=sums)
    axes = "DHW"[-len(case.size) :]
    convolve = functools.partial(
        lax.conv_general_dilated,
        rhs_dilation=case.dilation,
        dimension_numbers=(f"N{axes}C", f"O{axes}I", f"N{axes}C"),
        feature_group_count=case.groups,
        preferred_element_type=sums,
    )
    if case.family == "conv":
        return convolve(x, w, case.stride, [(p, p) for p in case.padding])
    # lax.conv_transpose under "SAME", which itself takes no groups.
    padding = []
    for reach, stride in zip(case.reach, case.stride, strict=True):
        total = reach + stride - 2
        low = min(reach - 1, (total + 1) // 2)
        padding.append((low, total - low))
    # XLA calls cuDNN's backward-data kernels only if it sees the flip; otherwise it inserts zeros.
    flipped = jnp.flip(w, range(1, w.ndim - 1))
    return convolve(x, flipped, (1,) * len(axes), padding, case.stride)


def _operands(case: Contraction, x_kind: str, w_kind: str) -> tuple[jax.Array, jax.Array]:
    weight_shape = (case.cout, *case.weight_shape[:-1])
    return data.random(case.input_shape, x_kind, 1), data.random(weight_shape, w_kind)


def _to_int8(y: jax.Array) -> jax.Array:
    return jnp.round(y).clip(-128, 127).astype(jnp.int8)


def _unquantized(case: Contraction, dtype: str) -> Program:
    def layer(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.relu(contract(case, x, w) + bias)

    return layer, (*_operands(case, dtype, dtype), data.random((case.cout,), dtype))


def _int8_weights(case: Contraction, dtype: str) -> Program:
    def layer(x: jax.Array, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.relu(contract(case, x, codes.astype(dtype)) * scale + bias)

    scale = data.scales((case.cout,), data.unit_scale(8, case.depth), dtype)
    return layer, (*_operands(case, dtype, "int8"), scale, data.random((case.cout,), dtype))


def _int4_weights(case: Contraction, dtype: str) -> Program:
    groups = case.depth // 128 if case.depth % 128 == 0 else 1

    def layer(x: jax.Array, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        w = codes.astype(dtype).reshape(case.cout, groups, -1) * scale[..., None]
        return jax.nn.relu(contract(case, x, w.reshape(codes.shape)) + bias)

    scale = data.scales((case.cout, groups), data.unit_scale(4, case.depth), dtype)
    return layer, (*_operands(case, dtype, "int4"), scale, data.random((case.cout,), dtype))


def _integer(case: Contraction, sums: str) -> Program:
    def layer(x: jax.Array, codes: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        y = contract(case, x, codes, sums).astype(jnp.float32)
        return _to_int8(jax.nn.relu(y * scale + bias))

    scale = data.scales((case.cout,), data.unit_scale(8, case.depth) / 2)
    return layer, (*_operands(case, "int8", "int8"), scale, data.random((case.cout,), "float32"))


def _binary(case: Binary) -> Program:
    op = _BINARY_OPS_NOT_IN_JNP.get(case.op) or getattr(jnp, case.op)

    def elementwise(
        a: jax.Array, b: jax.Array, a_scale: jax.Array, b_scale: jax.Array, gain: jax.Array
    ) -> jax.Array:
        return _to_int8(op(a * a_scale, b * b_scale) * gain)

    a, b = (data.random(case.shape, "int8", seed) for seed in (1, 2))
    scale = data.scales(case.scale_shape, data.unit_scale(8))
    gain = data.scales(case.scale_shape, 0.5 / data.unit_scale(8))
    return elementwise, (a, b, scale, scale, gain)
