"""Rounds weights to codes with less error than rounding each to its nearest."""

import math
from collections.abc import Iterator
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import pruning
from jaxquant.epilogue import IDENTITY
from jaxquant.model.schemes import Scheme
from jaxquant.model.sites import Geometry
from jaxquant.problem import Contraction
from jaxquant.reference.contraction import patches
from jaxquant.weight_format import Format, make_format
from jaxquant.weight_quantization import quantize_weights
from jaxquant.weights import QWeight, assemble, with_index

_LONGEST_PIECE = 8192  # of a sum whose terms are corrected against each other
_PATCH_ELEMENTS = 2**25  # at a time
_PANEL = 128
_DAMPING = 0.01
_TINY = float(np.finfo(np.float32).tiny)


def _pieces(depth: int) -> list[slice]:
    ends = np.linspace(0, depth, -(-depth // _LONGEST_PIECE) + 1).astype(int).tolist()
    return [slice(*pair) for pair in pairwise(ends)]


@jax.jit(static_argnums=0)
def _products(problem: Contraction, x: jax.Array) -> list[jax.Array]:
    rows = patches(problem, x.astype(jnp.float32))
    count, taps, channels = rows.shape
    rows = rows.reshape(count, taps, problem.groups, channels // problem.groups)
    rows = rows.transpose(2, 0, 1, 3).reshape(problem.groups, count, -1)
    parts = (rows[..., piece] for piece in _pieces(rows.shape[-1]))
    return [jnp.einsum("gmi,gmj->gij", part, part, precision="highest") for part in parts]


def in_chunks(problem: Contraction, x: jax.Array) -> Iterator[jax.Array]:
    """Parts of a batch whose patches fit in memory; none if there is no output."""
    pixels = math.prod(problem.output_shape(x.shape, 1)[1:])
    chunk = max(_PATCH_ELEMENTS // max(pixels * math.prod(problem.taps) * x.shape[-1], 1), 1)
    for start in range(0, len(x) if pixels else 0, chunk):
        yield x if chunk >= len(x) else x[start : start + chunk]


class Moments:
    """The sums of products of a layer's inputs: `[groups, depth, depth]` for each piece."""

    def __init__(self) -> None:
        self.sums: list[np.ndarray] = []
        self.rows = 0

    def add(self, shape: Geometry, x: jax.Array) -> None:
        self._add(
            shape.problem, x.reshape(shape.x_shape if shape.axes else (-1, shape.x_shape[-1]))
        )

    def add_rows(self, x: jax.Array, groups: int) -> None:
        self._add(Contraction((), groups, 8, None, IDENTITY, np.dtype(np.float32)), x)

    def _add(self, problem: Contraction, x: jax.Array) -> None:
        for chunk in in_chunks(problem, x):
            products = _products(problem, chunk)
            self.sums = self.sums or [np.zeros(part.shape, np.float32) for part in products]
            for total, part in zip(self.sums, products, strict=True):
                total += np.asarray(part)
        self.rows += math.prod(problem.output_shape(x.shape, 1))

    def damped(self) -> list[np.ndarray]:
        """Scaled to a mean diagonal of 1, and damped the more, the fewer rows were seen."""
        result = []
        for total in self.sums:
            depth = total.shape[-1]
            mean = np.einsum("gii->g", total, dtype=np.float64) / depth
            matrix = total / np.maximum(mean, _TINY)[:, None, None]
            np.einsum("gii->gi", matrix)[...] += _DAMPING + 0.1 * min(depth / self.rows, 10)
            result.append(matrix)
        return result


@jax.jit(static_argnums=(2, 3, 4))
def _best_ranges(
    w: jax.Array, importance: jax.Array, form: Format, symmetric: bool, candidates: int
) -> tuple[jax.Array, jax.Array]:
    """The scales and offsets `[scale groups, out]` of least weighted error among shrunk ranges."""
    groups, size = form.scale_groups, form.group_size or form.in_channels
    padding = ((0, 0), (0, groups * size - form.in_channels), (0, 0))
    importance = jnp.pad(jnp.broadcast_to(importance, w.shape), padding)
    w = jnp.pad(w, padding, mode="edge").reshape(len(w), groups, size, -1)
    importance = importance.reshape(w.shape)
    top = 2 ** (form.bits - 1) - 1
    lo, hi = (end(w, axis=(0, 2), keepdims=True) for end in (jnp.min, jnp.max))
    magnitude = jnp.maximum(hi, -lo)
    reach = magnitude / top if symmetric else (hi / 2 - lo / 2) / (top + 0.5)
    # A group of equal values takes a scale in proportion to its channel's, as in quantize_weights.
    stand_in = jnp.max(magnitude, axis=1, keepdims=True) / top
    stand_in = jnp.where(stand_in == 0, 1.0, stand_in)

    def grid(shrink: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.maximum(jnp.where(reach == 0, stand_in, reach * shrink), _TINY)
        centre = lo / 2 + hi / 2 + jnp.where(reach == 0, 0, scale / 2)
        return scale, jnp.zeros_like(scale) if symmetric else centre

    def error(shrink: jax.Array) -> jax.Array:
        scale, offset = grid(shrink)
        steps = (w - offset) / scale
        missed = (jnp.clip(jnp.round(steps), -top - 1, top) - steps) * shrink
        return jnp.sum(importance * missed**2, axis=(0, 2), keepdims=True)

    shrinks = jnp.linspace(1, 0.5 if form.bits == 4 else 0.85, candidates)
    best = shrinks[jnp.argmin(jax.lax.map(error, shrinks), axis=0)] if candidates > 1 else shrinks
    scale, offset = grid(best.reshape(-1) if candidates == 1 else best)
    return scale[0, :, 0], offset[0, :, 0]


def _round_with_feedback(
    steps: np.ndarray, scale: np.ndarray, kept: np.ndarray, moments: np.ndarray, top: int
) -> np.ndarray:
    """GPTQ on `[groups, depth, out]`: each row makes up for the errors of those before it.

    With `moments = U D U.T` and U unit upper triangular, the layer's squared error is least if row
    `i` aims at its weights plus `U[:i, i]` times the earlier rows' errors. Rows with large inputs
    go first, while most others can still make up for them. A weight that is not `kept` becomes
    0, and the later rows make up for that too.
    """
    order = np.argsort(np.einsum("gii->i", moments), kind="stable")
    factor = np.linalg.cholesky(moments[:, order[:, None], order])
    factor /= np.einsum("gii->gi", factor)[:, None].copy()
    feedback = factor[:, ::-1, ::-1].swapaxes(1, 2).astype(np.float32, order="C")
    order = order[::-1]
    steps, scale, kept = steps[:, order], scale[:, order], kept[:, order]
    codes, errors = np.empty_like(steps), np.empty_like(steps)
    for start in range(0, len(order), _PANEL):
        panel = feedback[:, start : start + _PANEL]
        carried = panel[..., :start] @ errors[:, :start]
        for j, i in enumerate(range(start, start + panel.shape[1])):
            recent = panel[:, j : j + 1, start:i] @ errors[:, start:i]
            aim = steps[:, i] + (carried[:, j] + recent[:, 0]) / scale[:, i]
            codes[:, i] = np.rint(aim).clip(-top - 1, top) * kept[:, i]
            errors[:, i] = (steps[:, i] - codes[:, i]) * scale[:, i]
    return codes[:, np.argsort(order)]


def round_weights(w: np.ndarray, groups: int, scheme: Scheme, moments: Moments | None) -> QWeight:
    """Quantizes finite weights `[*taps, in, out]`. Without moments, GPTQ is "mse"."""
    if scheme.rounding == "nearest":
        return quantize_weights(
            w,
            scheme.bits,
            group_size=scheme.group_size,
            symmetric=scheme.symmetric,
            sparsity=scheme.sparsity,
        )
    form = make_format(
        "quantize_model", w.shape, None, scheme.bits, scheme.group_size, scheme.sparsity
    )
    w = w.reshape(-1, form.in_channels, form.out_channels)
    kept = w != 0 if form.sparsity else np.broadcast_to(True, w.shape)
    if form.sparsity == "2:4":
        kept &= np.asarray(pruning.two_largest(np.abs(w)))
    top, depth = 2 ** (form.bits - 1) - 1, len(w) * form.in_channels
    damped = moments.damped() if moments else []
    importance: np.ndarray = np.ones((), np.float32)
    if damped:
        diagonal = np.concatenate([np.einsum("gii->ig", piece) for piece in damped])
        importance = diagonal.astype(np.float32).reshape(*w.shape[:2], groups)
        importance = (
            importance.repeat(form.out_channels // groups, -1) if groups > 1 else importance
        )
    candidates = 1 if damped and form.bits == 8 else 16
    scale, offset = _best_ranges(w * kept, importance, form, scheme.symmetric, candidates)
    group_of = np.arange(form.in_channels) // (form.group_size or form.in_channels)
    scales = np.broadcast_to(np.asarray(scale)[group_of], w.shape)
    steps = (w - np.asarray(offset)[group_of]) / scales
    if damped:
        steps, scales, mask = (
            a.reshape(depth, groups, -1).swapaxes(0, 1) for a in (steps, scales, kept)
        )
        parts = [
            _round_with_feedback(steps[:, piece], scales[:, piece], mask[:, piece], matrix, top)
            for piece, matrix in zip(_pieces(depth), damped, strict=True)
        ]
        steps = np.concatenate(parts, axis=1).swapaxes(0, 1).reshape(w.shape)
    codes = np.rint(steps * kept).clip(-top - 1, top).astype(np.int8).reshape(form.shape)
    return with_index(assemble(codes, scale, None, None if scheme.symmetric else offset, form=form))
