"""The JAX primitives, which choose between a kernel and the reference when they are lowered."""

from jaxquant.primitives import gradients  # noqa: F401  (registers its rules)
