"""One of two processes that run a row-parallel layer together: `ADDRESS INDEX`."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jaxquant as jq

address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)

rng = np.random.default_rng(0)
x, codes = (rng.integers(-128, 128, shape).astype(np.int8) for shape in ((4, 128), (128, 32)))
w = jax.tree.map(np.asarray, jq.QWeight.from_codes(codes, 0.5))
bias = np.arange(32, dtype=np.float32)
expected = (np.int64(x) - 3) @ codes * 0.125 + bias


def layer(x, w):
    return jq.dense(jq.QArray(x, jq.QParams(0.25, 3)), w, bias)


for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((jax.device_count(),), ("model",), (axis_type,))
    specs = jax.P(None, "model"), w.partition_specs(inputs="model")
    args = jax.tree.map(
        lambda leaf, spec, mesh=mesh: jax.make_array_from_callback(
            leaf.shape, NamedSharding(mesh, spec), leaf.__getitem__
        ),
        (x, w),
        specs,
    )
    for name in ("reference", "native"):
        with jq.implementation(name):
            compiled = jax.jit(layer).lower(*args).compile()
            assert "all-gather" not in compiled.as_text()
            np.testing.assert_array_equal(compiled(*args).addressable_data(0), expected)
jax.distributed.shutdown()
