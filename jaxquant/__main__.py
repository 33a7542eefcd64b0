"""Print versions, devices and kernels, and check a few ops against the reference."""

import argparse
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

import jaxquant as jq
from jaxquant import native

# A name, a function, its arguments, and the difference from the reference that rounding explains.
Check = tuple[str, Callable[..., jax.Array], tuple[Any, ...], float]


def _checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)

    def codes(*shape: int, top: int = 127) -> np.ndarray:
        return rng.integers(-top, top + 1, shape, np.int8)

    image = jq.QArray(codes(2, 12, 12, 32), jq.QParams(0.02, zero_point=-5))
    kernel = jq.QWeight.from_codes(codes(3, 3, 32, 64), 0.001)
    matrix = jq.QWeight.from_codes(
        codes(256, 64, top=7), np.full((2, 64), 2**-8), bits=4, group_size=128
    )
    rows = (codes(4, 256) / 128).astype(jnp.bfloat16)
    yield "conv, int8", lambda x, w: jq.conv(x, w, out=jnp.int32), (image, kernel), 0
    yield (
        "conv_transpose, int8",
        lambda x, w: jq.conv_transpose(x, w, strides=2, out=jnp.int32),
        (image, kernel),
        0,
    )
    yield "dense, int4", lambda x, w: jq.dense(x, w, out=jnp.float32), (rows, matrix), 1e-4
    yield "add, int8", lambda x: jq.add(x, x, out=jq.QParams(0.04)).codes, (image,), 0


def _check_kernels(name: str, device: jax.Device) -> bool:
    """Prints a line for each check, and says whether all passed."""
    passed = True
    with jax.default_device(device):
        for label, fn, args, tolerance in _checks():
            with jq.implementation("reference"):
                expected = np.asarray(jax.jit(fn)(*args), np.float64)
            with jq.implementation("native"):
                [row] = jq.explain(fn, *args, platform=name)
                error = np.abs(np.asarray(jax.jit(fn)(*args), np.float64) - expected).max()
            is_right = bool(error <= tolerance)
            verdict = "ok" if is_right else f"WRONG by up to {error:g}"
            print(f"  {label:21} {row.kernel:36} {verdict}", flush=True)
            passed &= is_right
    return passed


def _kernels(device: native.Device) -> str:
    if device.platform == "cpu":
        return f"kernels for {', '.join(native.instruction_sets())}"
    return f"compute capability {device.capability / 10}, {device.multiprocessors} multiprocessors"


def _examine(name: str, devices: Sequence[jax.Device]) -> bool:
    """Prints the state of a platform's kernels, and says whether its devices are well served."""
    if (device := native.device_for(name)) is None:
        print(f"{name}: {native.obstacle(name)}.")
        return not devices
    if not devices:
        print(
            f'{name}: the kernels are built, but JAX sees no GPU. It needs "jax[cuda13]" for one.'
        )
        return True
    print(f"{name}: {len(devices)} x {devices[0].device_kind}, {_kernels(device)}")
    return _check_kernels(name, devices[0])


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m jaxquant", description=__doc__).parse_args(argv)
    print(
        f"jaxquant {jq.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"NumPy {np.__version__}, Python {platform.python_version()} on {platform.machine()}"
    )
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    passed = all([_examine("cpu", jax.local_devices(backend="cpu")), _examine("cuda", gpus)])
    print("The self-check passed." if passed else "The self-check failed.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
