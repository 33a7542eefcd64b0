"""Finding a model's files, and arranging and measuring its arrays."""

import functools
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike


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


def megabytes(tree: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def snr_db(expected: ArrayLike, actual: ArrayLike) -> float:
    """The signal-to-noise ratio, which is infinite for equal arrays."""
    signal = np.asarray(expected, np.float64)
    noise = np.asarray(actual, np.float64) - signal
    with np.errstate(divide="ignore"):
        return float(20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(noise)))
