"""The switch between the kernels and the reference."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal

import jax

from jaxquant import native

Implementation = (
    Literal["reference", "native", "avx512", "avx2", "neon", "portable", "scalar"] | None
)

_setting = jax.make_user_context(None)


def implementation(name: Implementation) -> AbstractContextManager[Any]:
    """Forces "reference" or "native" on the ops traced inside; part of the jit cache key.

    The default, None, is the kernels on CUDA and the CPU, and the reference elsewhere. The name of
    an instruction set is "native" with the CPU's kernels held to that set.
    """
    if name not in ("reference", "native", None) and name not in native.instruction_sets():
        raise ValueError(
            f'jaxquant.implementation: name must be "reference", "native", None or one of this '
            f"processor's instruction sets {native.instruction_sets()}, got {name!r}."
        )
    return _setting(name)


def current() -> Implementation:
    return _setting.value


def device_for(platform: str, choice: Implementation) -> native.Device | None:
    """The device whose kernels run an op, or None where the reference does."""
    if choice == "reference" or (choice is None and platform not in ("cpu", "cuda")):
        return None
    device = native.device_for(platform)
    if device is None:
        problem = native.obstacle(platform)
        if choice is not None:
            raise RuntimeError(f'jaxquant.implementation("{choice}"): {problem}.')
        warnings.warn(f"The much slower reference runs: {problem}.", RuntimeWarning, stacklevel=2)
    elif platform == "cpu" and choice in native.INSTRUCTION_SETS:
        return replace(device, instruction_set=choice)
    return device
