"""Choosing an instruction set, and running on XLA's thread pool."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case

import jaxquant as jq
from jaxquant import native
from jaxquant.forcing import forced
from jaxquant.kernels.contraction import Choice

pytestmark = pytest.mark.usefixtures("on_cpu")

# Large enough to be shared between threads.
LAYER = Case("conv", (2, 20, 20, 64), (3, 3, 64, 64), np.float32, weights={"bits": 4})
SMALL = Case("dense", (2, 32), (32, 32))


def test_the_default_is_the_fastest_set():
    sets = jq.instruction_sets()
    assert list(sets) == [name for name in native.INSTRUCTION_SETS if name in sets]
    assert sets[-2:] == ("portable", "scalar")
    with jq.implementation(sets[0]):
        fastest = LAYER.check()
    np.testing.assert_array_equal(LAYER.check(), fastest)


@pytest.mark.parametrize("name", jq.instruction_sets())
def test_a_forced_set_is_in_the_kernels_name(name):
    with jq.implementation(name):
        [row] = jq.explain(SMALL.call, SMALL.args, platform="cpu")
    assert row.kernel == f"{name}_gemm"


def test_a_set_that_the_processor_lacks_is_refused():
    missing = next(name for name in native.INSTRUCTION_SETS if name not in jq.instruction_sets())
    with pytest.raises(ValueError, match="this processor's instruction sets"):
        jq.implementation(missing)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("cpu_depthwise", "groups of one channel"),
        ("cpu_narrow", "up to 16 output channels"),
        ("cpu_other", "no kernel is named"),
        ("sve_gemm", "cannot run the kernel"),
    ],
)
def test_a_kernel_that_does_not_apply_is_an_error(kernel, message):
    with pytest.raises(Exception, match=message):
        np.asarray(SMALL.call(SMALL.args, forced(lambda _: Choice(kernel))))


def test_calls_from_many_threads_and_devices_give_the_same_bits():
    expected, layer = LAYER.check(), jax.jit(LAYER.call)
    copies = [jax.device_put(LAYER.args, device) for device in jax.devices("cpu")]
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda args: np.asarray(layer(args)), 16 * copies, timeout=300):
            np.testing.assert_array_equal(result, expected)


def test_branches_and_loops_that_xla_runs_on_the_pool():
    """Independent ops start on the pool's own threads, and may occupy all of them."""
    x, w = LAYER.args["x"], LAYER.args["w"]
    xs = np.stack([np.roll(x, shift) for shift in range(8)])

    def chain(x):
        return jax.lax.fori_loop(0, 2, lambda _, x: jq.conv(x, w), jq.conv(x, w))

    expected = jax.jit(jax.vmap(chain))(xs)
    branches = jax.jit(lambda xs: jnp.stack([chain(x) for x in xs]))
    for _ in range(5):
        np.testing.assert_array_equal(branches(xs), expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize(
    "setting",
    [
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
        "os.environ['PJRT_NPROC'] = os.environ['NPROC'] = '13'",
        "os.environ['XLA_FLAGS'] = '--xla_cpu_multi_thread_eigen=false'",
    ],
    ids=["one_core", "many_threads", "single_threaded_xla"],
)
def test_the_bits_do_not_depend_on_the_number_of_threads(setting, tmp_path):
    script = (
        f"import os, sys; {setting}; sys.path.append('tests'); import numpy, test_cpu_runtime;"
        "numpy.save(sys.argv[1], test_cpu_runtime.LAYER.check())"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "result.npy"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        check=True,
        timeout=300,
    )
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), LAYER.check())
