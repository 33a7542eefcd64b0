"""The perplexity of SmolLM2-135M on news text, in float32 and with quantized weights."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from examples import smollm
from examples.common import cast
from jaxquant.model.schemes import NAMED


def perplexity(logits: Callable[..., jax.Array], params: Any, batches: np.ndarray) -> float:
    @jax.jit
    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(logits(params, tokens)[:, :-1])
        return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()

    return float(np.exp(np.mean([loss(params, tokens) for tokens in batches])))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder with the model (default: download)")
    parser.add_argument("--scheme", nargs="+", choices=NAMED, default=["w4", "w8"])
    parser.add_argument("--rounding", nargs="+", default=["gptq", "nearest", "mse"])
    args = parser.parse_args(argv)

    params = cast(smollm.load_params(args.model), jnp.float32)
    tokenizer = smollm.load_tokenizer(args.model)
    calibration, text = smollm.calibration_text(tokenizer), smollm.news(tokenizer, "lee.cor")
    exact = perplexity(smollm.logits, params, text)
    print(f"float32 {exact:.3f} on {text.size} tokens", flush=True)
    for name in args.scheme:
        for rounding in args.rounding:
            scheme = dataclasses.replace(NAMED[name], rounding=rounding)
            schemes = {"layers": scheme, "embed_tokens": smollm.TABLE_SCHEME}
            qparams = jq.quantize_model(smollm.logits, params, calibration, schemes, progress=False)
            found = perplexity(jq.quantized(smollm.logits), qparams, text)
            print(f"{scheme} {found:.3f} ({found / exact - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
