"""Benchmarks of jaxquant against its peers; docs/benchmarks.md gives the method."""

import os

# JAX shares the GPU with the profiler and with the PyTorch peers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
