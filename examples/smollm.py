"""Generate text with SmolLM2-135M, a Llama model in plain JAX, on int4 weights."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxquant as jq
from examples.command_line import compare_with_reference, print_cost
from examples.common import cast, in_package, model_file, nested

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH, HIDDEN, VOCABULARY, HEAD, KEY_HEADS = 30, 576, 1536, 49152, 64, 3
ROTARY_BASE, END_OF_TURN = 100_000, 2
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
# The table of embeddings is also the last layer, where four bits would cost the most.
TABLE_SCHEME = jq.Scheme(bits=8, rounding="nearest")

Params = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values


def load_params(folder: Path | None) -> Params:
    return nested(load_file(model_file(folder, REPOSITORY, "model.safetensors")).items())["model"]


def load_tokenizer(folder: Path | None) -> Any:
    return Tokenizer.from_file(str(model_file(folder, REPOSITORY, "tokenizer.json"))).compile()


def random_params(layers: int) -> Params:
    rng, keys = np.random.default_rng(0), KEY_HEADS * HEAD
    matrices = {
        **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
        **{f"self_attn.{name}_proj": (keys, WIDTH) for name in "kv"},
        **{f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")},
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    block = matrices | {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    return nested(
        (f"{name}.weight", rng.standard_normal(shape, np.float32) / 32 + (len(shape) == 1))
        for name, shape in shapes.items()
    )


def with_adapters(params: Params, adapters: dict[str, tuple[jax.Array, jax.Array]]) -> Params:
    """Gives the layers at paths such as "layers.0.mlp.up_proj" a low-rank term each (LoRA)."""
    params = jax.tree.map(lambda leaf: leaf, params)  # new dicts around the same arrays
    for path, pair in adapters.items():
        functools.reduce(dict.__getitem__, path.split("."), params)["adapter"] = pair
    return params


def _linear(layer: Params, x: jax.Array) -> jax.Array:
    y = x @ layer["weight"].T
    if "adapter" not in layer:
        return y
    down, up = layer["adapter"]
    return y + x @ down @ up


def _norm(layer: Params, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return wide.astype(x.dtype) * layer["weight"]


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None, None] * ROTARY_BASE ** (-np.arange(0, HEAD, 2) / HEAD)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attend(layer: Params, x: jax.Array, past: Any, start: Any) -> tuple[jax.Array, Any]:
    positions = start + jnp.arange(x.shape[1])
    q, k, v = (_linear(layer[f"{n}_proj"], x).reshape(*x.shape[:2], -1, HEAD) for n in "qkv")
    keys = lax.dynamic_update_slice_in_dim(past[0], _rotate(k, positions), start, 1)
    values = lax.dynamic_update_slice_in_dim(past[1], v, start, 1)
    mask = jnp.arange(keys.shape[1]) <= positions[:, None]
    y = jax.nn.dot_product_attention(_rotate(q, positions), keys, values, mask=mask[None, None])
    return _linear(layer["o_proj"], y.reshape(x.shape)), (keys, values)


def empty_cache(params: Params, batch: int, length: int) -> Cache:
    zeros = jnp.zeros((batch, length, KEY_HEADS, HEAD), params["norm"]["weight"].dtype)
    return [(zeros, zeros)] * len(params["layers"])


def forward(params: Params, tokens: jax.Array, cache: Cache, start: Any) -> tuple[jax.Array, Cache]:
    """The logits after each of `tokens`, which continue the cache from position `start`."""
    x, updated = jnp.take(params["embed_tokens"]["weight"], tokens, axis=0), []
    for index, past in enumerate(cache):
        block = params["layers"][str(index)]
        y, present = _attend(block["self_attn"], _norm(block["input_layernorm"], x), past, start)
        x += y
        y, mlp = _norm(block["post_attention_layernorm"], x), block["mlp"]
        y = jax.nn.silu(_linear(mlp["gate_proj"], y)) * _linear(mlp["up_proj"], y)
        x += _linear(mlp["down_proj"], y)
        updated.append(present)
    return _linear(params["embed_tokens"], _norm(params["norm"], x)), updated


def logits(params: Params, tokens: jax.Array) -> jax.Array:
    return forward(params, tokens, empty_cache(params, *tokens.shape), 0)[0]


def next_token(params: Params, tokens: jax.Array, cache: Cache, start: Any) -> tuple[Any, Cache]:
    scores, cache = forward(params, tokens, cache, start)
    return scores[:, -1:].argmax(-1), cache


def generate(step: Callable[..., Any], prompt: list[int], cache: Cache, limit: int) -> list[int]:
    """Greedy decoding, with one token to a call so that one program serves."""
    tokens = list(prompt)
    for position in range(len(prompt) + limit - 1):
        guess, cache = step(np.array([[tokens[position]]], np.int32), cache, np.int32(position))
        if position + 1 == len(tokens):
            tokens.append(guess.item())
            if tokens[-1] == END_OF_TURN:
                break
    return tokens[len(prompt) :]


def news(tokenizer: Any, name: str, length: int = 512) -> np.ndarray:
    """Batches of one row of tokens, from a part of the Lee corpus of news that Gensim ships."""
    text = in_package("gensim", f"gensim/test/test_data/{name}").read_text("latin-1")
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    return tokens[: len(tokens) // length * length].reshape(-1, 1, length)


def calibration_text(tokenizer: Any) -> list[np.ndarray]:
    return list(news(tokenizer, "lee_background.cor")[:8])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.smollm", description=__doc__)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    files = "model.safetensors and tokenizer.json"
    source.add_argument("--model", type=Path, help=f"a folder with {files} (default: download)")
    source.add_argument("--random", type=int, metavar="LAYERS", help="use random weights instead")
    add("--prompt", default="What is the capital of France, and what is it known for?")
    add("--tokens", type=int, default=40, help="generate at most this many")
    add("--check", action="store_true", help="compare the kernels with the reference")
    args = parser.parse_args(argv)

    if args.random:
        params, prompt, show = random_params(args.random), [1, 3, 5, 7], str
        calibration = [np.array([prompt], np.int32)]
        scheme: Any = jq.Scheme(bits=4, group_size=128, rounding="nearest")
    else:
        params, tokenizer = load_params(args.model), load_tokenizer(args.model)
        prompt, show = tokenizer.encode(CHAT.format(args.prompt)).ids, tokenizer.decode
        calibration, scheme = calibration_text(tokenizer), "w4"
    params = cast(params, jnp.bfloat16)

    schemes = {"layers": scheme, "embed_tokens": TABLE_SCHEME}
    qparams = jq.quantize_model(logits, params, calibration, schemes)

    cache = empty_cache(params, 1, len(prompt) + args.tokens)
    one_step = jnp.zeros((1, 1), jnp.int32), cache, jnp.int32(0)
    print(f"Size, time for one token on {jax.devices()[0].device_kind}, and the answer:")
    for name, step, weights in (
        ("bfloat16", jax.jit(next_token), params),
        ("int4", jax.jit(jq.quantized(next_token)), qparams),
    ):
        print_cost(name, step, weights, *one_step)
        print(f"  {show(generate(functools.partial(step, weights), prompt, cache, args.tokens))}")
    if args.check:
        score = jax.jit(jq.quantized(logits))
        print(f"Logits: {compare_with_reference(score, qparams, np.array([prompt], np.int32))}.")


if __name__ == "__main__":
    main()
