"""Support for `jax.export`."""

import jax

from jaxquant import native


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` keep calls to the kernels."""
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in native.TARGETS]


def load_kernels() -> None:
    """Registers the kernels with XLA, for a process that only runs deserialized programs.

    Any other process registers them when it first lowers an op.
    """
    for platform in ("cpu", "cuda"):
        native.device_for(platform)
