"""What the examples share: finding model files, comparing outputs and timing."""

import argparse
import functools
import importlib.metadata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import jaxquant as jq
from benchmarks.wall import wall_seconds


def add_shared_options(parser: argparse.ArgumentParser, place: str) -> None:
    """`place` is what --save and --load name: a file or a folder."""
    add = parser.add_argument
    add("--check", action="store_true", help="compare the kernels with the reference")
    add("--report", action="store_true", help="list each layer's fusions and error")
    add("--explain", action="store_true", help="list the kernels")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, help=f"write what is quantized to this {place}")
    files.add_argument("--load", type=Path, help=f"read what is quantized from this {place}")


def model_file(folder: Path | None, repository: str, path: str) -> Path:
    """The file of that name in `folder`, or without a folder, from the Hugging Face Hub."""
    if folder is None:
        from huggingface_hub import hf_hub_download  # a local folder needs no such package

        return Path(hf_hub_download(repository, path))
    local = folder / Path(path).name
    if not local.is_file():
        raise FileNotFoundError(f"{folder} lacks {local.name}, which is {path} of {repository}")
    return local


def in_package(distribution: str, path: str) -> Path:
    """A data file of an installed package."""
    return Path(str(importlib.metadata.distribution(distribution).locate_file(path)))


def nested(arrays: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Turns names such as "layer1.0.weight" into nested dicts."""
    tree: dict[str, Any] = {}
    for name, array in arrays:
        *parents, last = name.split(".")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = array
    return tree


def cast(params: Any, dtype: Any) -> Any:
    """Float parameters in another type, on the default device."""
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf).astype(dtype)), params)


def print_cost(name: str, fn: Callable[..., Any], params: Any, *args: Any) -> None:
    # A CPU takes long enough over one call that dispatch does not matter.
    effort = {"calls": 1, "repeats": 3} if jax.default_backend() == "cpu" else {}
    seconds = wall_seconds(functools.partial(fn, params, *args), **effort)
    print(f"{name:13} {megabytes(params):6.1f} MB {1e3 * seconds:10.3f} ms", flush=True)


def megabytes(tree: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def snr_db(expected: ArrayLike, actual: ArrayLike) -> float:
    """The signal-to-noise ratio, which is infinite for equal arrays."""
    signal = np.asarray(expected, np.float64)
    noise = np.asarray(actual, np.float64) - signal
    with np.errstate(divide="ignore"):
        return float(20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(noise)))


def compare_with_reference(fn: Callable[..., jax.Array], *args: Any) -> str:
    """How far the jitted `fn` is from itself on jaxquant's reference implementation."""
    actual = np.asarray(fn(*args), np.float64)
    with jq.implementation("reference"):
        expected = np.asarray(fn(*args), np.float64)
    return (
        f"largest difference from the reference {np.abs(actual - expected).max():.3g} in values "
        f"up to {np.abs(expected).max():.3g}, SNR {snr_db(expected, actual):.1f} dB"
    )
