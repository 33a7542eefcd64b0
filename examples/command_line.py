"""The options that the examples share, and the lines that they print."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks.wall import wall_seconds
from examples.common import megabytes, snr_db


def add_shared_options(parser: argparse.ArgumentParser, place: str) -> None:
    """`place` is what --save and --load name: a file or a folder."""
    add = parser.add_argument
    add("--check", action="store_true", help="compare the kernels with the reference")
    add("--report", action="store_true", help="list each layer's fusions and error")
    add("--explain", action="store_true", help="list the kernels")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, help=f"write what is quantized to this {place}")
    files.add_argument("--load", type=Path, help=f"read what is quantized from this {place}")


def print_cost(name: str, fn: Callable[..., Any], params: Any, *args: Any) -> None:
    # A CPU takes long enough over one call that dispatch does not matter.
    effort = {"calls": 1, "repeats": 3} if jax.default_backend() == "cpu" else {}
    seconds = wall_seconds(functools.partial(fn, params, *args), **effort)
    print(f"{name:13} {megabytes(params):6.1f} MB {1e3 * seconds:10.3f} ms", flush=True)


def compare_with_reference(fn: Callable[..., jax.Array], *args: Any) -> str:
    """How far the jitted `fn` is from itself on jaxquant's reference implementation."""
    actual = np.asarray(fn(*args), np.float64)
    with jq.implementation("reference"):
        expected = np.asarray(fn(*args), np.float64)
    return (
        f"largest difference from the reference {np.abs(actual - expected).max():.3g} in values "
        f"up to {np.abs(expected).max():.3g}, SNR {snr_db(expected, actual):.1f} dB"
    )
