"""What the examples share: finding model files and comparing outputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import ArrayLike

import jaxquant as jq


def model_file(folder: Path | None, repository: str, path: str) -> Path:
    """The file of that name in `folder`, or without a folder, from the Hugging Face Hub."""
    if folder is None:
        return Path(hf_hub_download(repository, path))
    local = folder / Path(path).name
    if not local.is_file():
        raise FileNotFoundError(f"{folder} lacks {local.name}, which is {path} of {repository}")
    return local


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
