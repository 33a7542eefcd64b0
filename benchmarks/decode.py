"""Time one decoding step of a Llama-3-8B-shaped model with bf16 and with int4 weights.

The weights are random. Both versions fuse the query, key and value matrices into one and the gate
and up matrices into another, and attend to a bf16 cache of `--context` tokens with the same code.
"""

import argparse
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxquant as jq
from benchmarks.report import table
from benchmarks.wall import wall_seconds

Matrix = jax.Array | jq.QWeight
Layer = dict[str, Matrix]
Cache = tuple[jax.Array, jax.Array]  # keys and values, each [batch, kv_heads, context, head_size]

DTYPE = jnp.bfloat16
LOOPS = ("unrolled", "scan")


@dataclass(frozen=True)
class Config:
    layers: int = 32
    context: int = 128
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        return {
            "qkv": (self.width, self.width + 2 * self.kv_heads * self.head_size),
            "attention_out": (self.width, self.width),
            "gate_up": (self.width, 2 * self.hidden),
            "down": (self.hidden, self.width),
        }


def _linear(x: jax.Array, w: Matrix, residual: jax.Array | None = None) -> jax.Array:
    if isinstance(w, jq.QWeight):
        return jq.dense(x, w, residual=residual)
    return x @ w if residual is None else x @ w + residual


def _rms_norm(x: jax.Array) -> jax.Array:
    """Without a gain, which folds into the matrix that follows."""
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def _rotate(x: jax.Array, position: int) -> jax.Array:
    half = x.shape[-1] // 2
    angle = position * 500_000.0 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angle), jnp.sin(angle), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _block(config: Config, x: jax.Array, inputs: tuple[Layer, Cache]) -> tuple[jax.Array, Cache]:
    """The layer's output, and the new token's key and value."""
    layer, (keys, values) = inputs
    batch = len(x)
    qkv = _linear(_rms_norm(x), layer["qkv"]).reshape(batch, -1, config.head_size)
    q, k, v = (
        part.reshape(batch, config.kv_heads, -1, config.head_size)
        for part in jnp.split(qkv, [config.heads, config.heads + config.kv_heads], axis=1)
    )
    q, k = _rotate(q, config.context), _rotate(k, config.context)
    scores = jnp.concatenate([q @ keys.mT, jnp.sum(q * k, -1, keepdims=True)], -1)
    shares = jax.nn.softmax(scores.astype(jnp.float32) * config.head_size**-0.5).astype(x.dtype)
    attended = shares[..., :-1] @ values + shares[..., -1:] * v
    x = _linear(attended.reshape(batch, -1), layer["attention_out"], residual=x)
    gate, up = jnp.split(_linear(_rms_norm(x), layer["gate_up"]), 2, axis=-1)
    return _linear(jax.nn.silu(gate) * up, layer["down"], residual=x), (k, v)


def step(config: Config, x: jax.Array, layers: Any, caches: Any, head: Matrix) -> Any:
    """Logits and new cache entries, from lists of layers and caches or from stacked ones."""
    if isinstance(layers, list):
        entries: Any = []
        for inputs in zip(layers, caches, strict=True):
            x, entry = _block(config, x, inputs)
            entries.append(entry)
    else:
        x, entries = lax.scan(functools.partial(_block, config), x, (layers, caches))
    return _linear(_rms_norm(x), head), entries


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], deviation: float = 1) -> jax.Array:
    return deviation * jax.random.normal(jax.random.key(seed, impl="rbg"), shape, DTYPE)


_to_int4 = jax.jit(functools.partial(jq.quantize_weights, bits=4, group_size=128))


def _matrix(seed: int, shape: tuple[int, int], weights: str) -> Matrix:
    w = _normal(seed, shape, shape[0] ** -0.5)
    return _to_int4(w) if weights == "int4" else w


def _arrange(per_layer: list[Any], loop: str) -> Any:
    return jax.tree.map(lambda *leaves: _stack(leaves), *per_layer) if loop == "scan" else per_layer


_stack = jax.jit(jnp.stack)


def arguments(
    config: Config, weights: str, batches: Sequence[int], loops: Sequence[str]
) -> dict[tuple[int, str], tuple[Any, ...]]:
    """The arguments of `step` for each batch size and loop; they hold one set of values."""
    seeds = itertools.count()
    layers = [
        {name: _matrix(next(seeds), shape, weights) for name, shape in config.matrices.items()}
        for _ in range(config.layers)
    ]
    head = _matrix(next(seeds), (config.width, config.vocabulary), weights)
    arranged = {loop: _arrange(layers, loop) for loop in loops}
    variants = {}
    for batch in batches:
        shape = (batch, config.kv_heads, config.context, config.head_size)
        caches = [(_normal(next(seeds), shape), _normal(next(seeds), shape)) for _ in layers]
        x = _normal(next(seeds), (batch, config.width))
        for loop in loops:
            variants[batch, loop] = (x, arranged[loop], _arrange(caches, loop), head)
    return variants


def markdown(config: Config, batches: Sequence[int], loops: Sequence[str]) -> str:
    def compile_step(args: tuple[Any, ...]) -> Any:
        program = jax.jit(functools.partial(step, config)).lower(*args).compile()
        return functools.partial(program, *args)

    variants = {
        (weights, *key): args
        for weights in ("bf16", "int4")
        for key, args in arguments(config, weights, batches, loops).items()
    }
    with ThreadPoolExecutor() as pool:
        calls = dict(zip(variants, pool.map(compile_step, variants.values()), strict=True))
    rows = []
    for batch, loop in itertools.product(batches, loops):
        bf16, int4 = (1e3 * wall_seconds(calls[w, batch, loop]) for w in ("bf16", "int4"))
        rows.append([str(batch), loop, f"{bf16:.2f}", f"{int4:.2f}", f"{bf16 / int4:.2f}"])
    return table(["Batch", "Layers", "bf16, ms", "int4, ms", "bf16 / int4"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--layers", type=int, default=Config.layers)
    parser.add_argument("--context", type=int, default=Config.context)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--loop", nargs="+", choices=LOOPS, default=LOOPS)
    args = parser.parse_args()
    print(f"{args.layers} layers, {args.context} cached tokens, {jax.devices()[0].device_kind}\n")
    print(markdown(Config(args.layers, args.context), args.batch, args.loop))


if __name__ == "__main__":
    main()
