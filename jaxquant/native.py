"""Loads the compiled modules, registers their handlers and describes the devices they run on."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass

import jax

TARGETS = (
    "jaxquant_contraction",
    "jaxquant_map",
    "jaxquant_concatenate",
    "jaxquant_pool",
    "jaxquant_quantize_dynamic",
)

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable", "scalar")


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


H100 = Device("cuda", 90, 132, 227 * 1024)


@functools.cache
def device_for(platform: str) -> Device | None:
    """The device to choose kernels for, or None if this build has no module for the platform.

    A program that is lowered for CUDA on a machine without a GPU is tuned for the H100.
    """
    name = f"jaxquant._{platform}"
    if importlib.util.find_spec(name) is None:
        return None
    module = importlib.import_module(name)
    for target in TARGETS:
        xla_platform = "CUDA" if platform == "cuda" else platform
        jax.ffi.register_ffi_target(target, getattr(module, target), platform=xla_platform)
    if platform == "cpu":
        return Device("cpu")
    first = jax.local_devices()[0]
    if first.platform != "gpu":
        return H100
    return Device("cuda", *module.describe_device(first.local_hardware_id))


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor can run, from the fastest, which is the default, to the slowest."""
    return tuple(importlib.import_module("jaxquant._cpu").instruction_sets())
