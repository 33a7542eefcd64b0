"""The switch between the kernels and the reference."""

import warnings
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax

from jaxquant import native

Implementation = Literal["reference", "native"] | None

_setting = jax.make_user_context(None)


def implementation(name: Implementation) -> AbstractContextManager[Any]:
    """Forces "reference" or "native" on the ops traced inside; part of the jit cache key.

    The default, None, is the kernels on CUDA and the reference elsewhere.
    """
    if name not in ("reference", "native", None):
        raise ValueError(
            f'jaxquant.implementation: name must be "reference", "native" or None, got {name!r}.'
        )
    return _setting(name)


def current() -> Implementation:
    return _setting.value


def device_for(platform: str, choice: Implementation) -> native.Device | None:
    """The device whose kernels run an op, or None where the reference does."""
    if choice == "reference" or (choice is None and platform != "cuda"):
        return None
    device = native.device_for(platform) if platform in ("cpu", "cuda") else None
    if device is None:
        problem = f"this installation of jaxquant has no kernels for the {platform} platform"
        if choice == "native":
            raise RuntimeError(f'jaxquant.implementation("native"): {problem}.')
        warnings.warn(
            f"{problem}, so the much slower reference runs. Reinstall it on Linux with nvcc.",
            RuntimeWarning,
            stacklevel=2,
        )
    return device
