"""`python -m jaxquant`, and what is said where no kernel can run."""

import functools
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import __main__, native
from jaxquant.kernels import contraction

GPU = SimpleNamespace(device_kind="Tesla T4", local_hardware_id=0)


@pytest.fixture
def without_module(monkeypatch):
    def hide(module):
        find = importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name: None if name == module else find(name)
        )
        monkeypatch.setattr(native, "_load", functools.cache(native._load.__wrapped__))

    return hide


def lower_for_cuda():
    w = jq.quantize_weights(np.ones((32, 16), np.float32))
    traced = jax.jit(lambda x: jq.dense(x, w)).trace(np.ones((2, 32), np.float32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_command_gives_versions_and_passes_its_checks():
    command = [sys.executable, "-m", "jaxquant"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert f"jaxquant {jq.__version__}, jax {jax.__version__}" in printed
    assert ", ".join(jq.instruction_sets()) in printed
    assert printed.count(" ok\n") == (8 if jax.default_backend() == "gpu" else 4)


def test_a_wrong_kernel_fails_the_check(monkeypatch, capsys):
    call = contraction.call
    monkeypatch.setattr(contraction, "call", lambda *args: call(*args) + 1)
    assert __main__.main([]) == 1
    assert "WRONG by up to 1" in capsys.readouterr().out


def test_the_bare_sources_fail_the_check(without_module, capsys):
    without_module("jaxquant._cpu")
    assert __main__.main([]) == 1
    assert "jaxquant._cpu is missing" in capsys.readouterr().out


def test_a_build_without_cuda_says_so(without_module):
    without_module("jaxquant._cuda")
    with pytest.warns(RuntimeWarning, match=r"reference runs: .*jaxquant\._cuda is missing"):
        assert "custom_call" not in lower_for_cuda()
    with jq.implementation("native"), pytest.raises(RuntimeError, match="_cuda is missing"):
        lower_for_cuda()


def test_an_old_card_is_named():
    module = SimpleNamespace(describe_device=lambda _: (75, 40, 65536))
    assert native.describe_gpu(module, GPU).endswith("8.0 or later, and the Tesla T4 has 7.5")


@pytest.mark.skipif(
    native.device_for("cuda") is None or Path("/proc/driver/nvidia").exists(),
    reason="needs the CUDA module and no driver, which its runtime takes for an old one",
)
def test_an_old_driver_is_named():
    message = native.describe_gpu(importlib.import_module("jaxquant._cuda"), GPU)
    assert "driver version is insufficient" in message
    assert "580 or later" in message
