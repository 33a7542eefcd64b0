"""Loads the compiled modules, registers their handlers and describes the devices they run on."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

import jax

TARGETS = (
    "jaxquant_contraction",
    "jaxquant_map",
    "jaxquant_concatenate",
    "jaxquant_pool",
    "jaxquant_quantize_dynamic",
)

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable", "scalar")
_RESERVED_BYTES = 1024  # of shared memory, by the system for each block


@dataclass(frozen=True)
class Device:
    """All that kernel choice may know about a device."""

    platform: str
    capability: int = 0  # 90 for compute capability 9.0
    multiprocessors: int = 0
    shared_memory: int = 0  # the most that one block may use, in bytes
    instruction_set: str | None = None  # of a CPU, if one is forced

    @property
    def prefix(self) -> str:
        """What the names of its kernels start with."""
        return self.instruction_set or self.platform

    def shared_memory_each(self, blocks: int) -> int:
        """The bytes that each of so many blocks on one multiprocessor may use."""
        return (self.shared_memory + _RESERVED_BYTES) // blocks - _RESERVED_BYTES

    def blocks_that_fit(self, shared_bytes: int) -> int:
        return (self.shared_memory + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


H100 = Device("cuda", 90, 132, 227 * 1024)
_OLDEST_CAPABILITY = 80


@functools.cache
def _load(platform: str) -> Device | str:
    """Registers a platform's handlers. Gives its device, or else why no kernel can run on it."""
    if platform not in ("cpu", "cuda"):
        return f"jaxquant has no kernels for the {platform} platform"
    name = f"jaxquant._{platform}"
    if importlib.util.find_spec(name) is None:
        how = "on Linux, without JAXQUANT_CUDA=OFF"
        if platform == "cpu":  # every build has it, so these are the bare sources
            how = "and leave its source folder, or pass --editable"
        return (
            f"this installation of jaxquant has no kernels for the {platform} platform, since its "
            f"module {name} is missing. To build it, install jaxquant with pip {how}"
        )
    module = importlib.import_module(name)
    for target in TARGETS:
        xla_platform = "CUDA" if platform == "cuda" else platform
        jax.ffi.register_ffi_target(target, getattr(module, target), platform=xla_platform)
    if platform == "cpu":
        return Device("cpu")
    first = jax.local_devices()[0]
    return describe_gpu(module, first) if first.platform == "gpu" else H100


def describe_gpu(module: Any, gpu: Any) -> Device | str:
    """Asks the CUDA module about one of JAX's devices. A string says why it is of no use."""
    try:
        device = Device("cuda", *module.describe_device(gpu.local_hardware_id))
    except ValueError as error:  # the module has its own CUDA runtime, perhaps newer than JAX's
        return (
            f"jaxquant's CUDA runtime cannot open the {gpu.device_kind} ({error}). "
            "CUDA 13 needs version 580 or later of NVIDIA's driver"
        )
    if device.capability < _OLDEST_CAPABILITY:
        return (
            f"jaxquant's kernels need compute capability {_OLDEST_CAPABILITY / 10} or later, "
            f"and the {gpu.device_kind} has {device.capability / 10}"
        )
    return device


def device_for(platform: str) -> Device | None:
    """The device to choose kernels for, or None if the platform has an `obstacle`.

    A program that is lowered for CUDA on a machine without a GPU is tuned for the H100.
    """
    found = _load(platform)
    return found if isinstance(found, Device) else None


def obstacle(platform: str) -> str | None:
    """Why no kernel can run on a platform, and what to do about it."""
    found = _load(platform)
    return found if isinstance(found, str) else None


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor can run, from the fastest, which is the default, to the slowest."""
    return tuple(importlib.import_module("jaxquant._cpu").instruction_sets())
