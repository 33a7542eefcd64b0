"""The benchmarks, rehearsed on any back end with a stand-in for the GPU's profiler."""

import importlib
import json
import math
import statistics
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import cases, decode, jobs, ops, peers, plot, report, results, schemes, shapes
from benchmarks.peers import xla

FOLDER = Path(shapes.__file__).parent


def convolution(name, size, kernel, stride, groups=1, **extra):
    rank = len(size)
    return dict(
        name=name,
        batch=2,
        size=size,
        cin=4,
        cout=6,
        kernel=[kernel] * rank,
        stride=[stride] * rank,
        dilation=[1] * rank,
        groups=groups,
        **extra,
    )


SUITE = {
    "dense": [dict(name="small", m=3, k=256, n=16)],
    "conv": [
        convolution("odd", [7, 5], 3, 2),
        convolution("patches", [4, 4, 4], 2, 2, groups=2, dtype="float32"),
    ],
    "conv_transpose": [convolution("up", [5], 3, 2), convolution("up-even", [3, 4], 4, 2)],
    "binary": [dict(name="quotient", op="div", shape=[2, 8], scales="channel")],
}
CASES = [shapes.parse(family, entry) for family, entries in SUITE.items() for entry in entries]


def ten_microseconds(calls):
    return [(10.0, ["kernel"]) for _ in calls]


@pytest.fixture
def benchmark_with(tmp_path, monkeypatch):
    """Runs the command on SUITE, with stored peers for the dense case, and reads its file."""
    monkeypatch.setattr(peers, "LIBRARIES", {"xla": "jax", "other": "not_installed"})
    suite, stored, out = (tmp_path / name for name in ("suite.json", "stored.jsonl", "out.jsonl"))
    suite.write_text(json.dumps(SUITE))
    times = {"marlin_w4a16": 5.0, "xla_bf16": 20.0, "xla_w8a16": 50.0, "read_w4": 1.0}
    stored.write_text(
        "\n".join(
            json.dumps(dict(family="dense", name="small", peer=peer, us=us))
            for peer, us in times.items()
        )
    )

    def run(*flags):
        argv = [str(suite), "--stored", str(stored), "--out", str(out), *flags]
        ops.benchmark(ops.parse_arguments(argv), ten_microseconds)
        return results.read([out])

    return run


def test_every_family_runs_against_plain_jax(benchmark_with):
    rows = benchmark_with("--case", "small", "odd", "up", "quotient")
    assert [row for row in rows if "error" in row] == []
    tables = results.tables(rows)
    assert len(tables) == 3 * 3 + 1
    assert all(c.plain_jax["us"] == 10 for table in tables.values() for c in table)
    assert "Peers not installed, so not timed: other." in report.markdown(rows)


def test_stored_peers_compete_only_at_a_precision_at_least_ours(benchmark_with):
    rows = benchmark_with("--family", "dense", "--peers", "stored")
    text = report.markdown(rows)
    assert "| dense | w4a16 | 1 | 0.50 | 2.00 |" in text
    assert "| dense | w8a16 | 1 | 2.00 | 2.00 |" in text
    assert "5.0 marlin_w4a16*" in text


def test_live_times_replace_stored_ones_and_outclassed_peers_are_skipped(benchmark_with):
    rows = benchmark_with("--case", "small", "--scheme", "w8a16", "--merge-stored", "--within", "2")
    assert [row["peer"] for row in rows if "peer" in row and "stored" not in row] == ["xla_bf16"]
    [[comparison]] = results.tables(rows).values()
    assert comparison.best_peer["us"] == 10


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("w4a16:group_size=32,offsets=true,dtype=float16", jnp.float16),
        ("w8a8:zero_point=-128,residual=true", jnp.int8),
        ("w4a8", jnp.bfloat16),
    ],
)
def test_options_give_outputs_that_vary(scheme, dtype):
    fn, args = cases.build(CASES[0], schemes.parse(scheme))
    y = cases.compiled(fn, args)()
    y = getattr(y, "codes", y)
    assert y.dtype == dtype
    assert len(np.unique(np.asarray(y, np.float32))) > 8


@pytest.mark.parametrize("case", CASES[:-1], ids=lambda case: case.name)
def test_plain_jax_computes_what_we_compute(case):
    fn, args = cases.build(case, schemes.parse("w8a16:dtype=float32"))
    x, w, bias, *_ = args
    kernel = jnp.moveaxis(w.dequantize(), -1, 0)
    if case.family == "conv_transpose":
        kernel = jnp.flip(kernel, range(1, kernel.ndim - 1))
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.relu(xla.contract(case, x, kernel) + bias)
        np.testing.assert_allclose(fn(*args), expected, atol=1e-4)
    assert expected.shape == case.output_shape


@pytest.mark.parametrize(
    ("family", "scheme", "best_peer", "plain_jax"),
    [("dense", "w4a16", 1.46, 2.05), ("conv", "w8a8", 2.72, 3.53), ("binary", "w8a8", 1.82, 1.82)],
)
def test_stored_peers_stand_where_they_were_recorded(family, scheme, best_peer, plain_jax):
    ours = [
        ops.our_job(case, schemes.parse(scheme)).row
        for case in shapes.load(FOLDER / "gpu-shapes.json")
    ]
    table = results.tables(ours + results.read([ops.STORED_PEERS]))[family, scheme]
    for side, expected in (("best_peer", best_peer), ("plain_jax", plain_jax)):
        mean = statistics.geometric_mean(getattr(c, side)["us"] / c.ours["floor"] for c in table)
        assert mean == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.name)
def test_shapes_files_hold_distinct_cases(path):
    names = [(case.family, case.name) for case in shapes.load(path)]
    assert len(set(names)) == len(names) > 0


def test_a_failing_job_is_reported_and_the_others_are_timed():
    def timer(calls):
        return [(call(), ["kernel"]) for call in calls]

    batch = [
        jobs.Job({"name": "unprepared"}, lambda: [][0]),
        jobs.Job({"name": "crashes"}, lambda: [lambda: 1 / 0]),
        jobs.Job({"name": "unseen"}, lambda: [lambda: math.nan]),
        jobs.Job({"name": "two plans"}, lambda: [lambda: 3.0, lambda: 2.0]),
    ]
    rows = {row["name"]: row for row in jobs.run(batch, timer, threads=2)}
    assert rows.pop("two plans")["us"] == 2
    assert len(rows) == 3
    assert all("error" in row for row in rows.values())


def test_profiler_records_are_attributed_to_their_calls():
    stand_ins = {name: mock.MagicMock() for name in ("cupy", "torch", "torch.profiler")}
    with mock.patch.dict(sys.modules, stand_ins):
        sys.modules.pop("benchmarks.timing", None)
        timing = importlib.import_module("benchmarks.timing")
    records = [("stray", 7)]
    for nanoseconds in (1000, 9000, 2000):
        records += [("benchmark_marker_1", 1), ("benchmark_evict_l2", 80000)]
        records += [("pad", 500), ("product", nanoseconds)]
    events = [
        mock.Mock(
            **{
                "name.return_value": name,
                "duration_ns.return_value": nanoseconds,
                "start_ns.return_value": start,
                "device_type.return_value": "DeviceType.CUDA",
            }
        )
        for start, (name, nanoseconds) in enumerate(records)
    ]
    trace = timing.profile.return_value.__enter__.return_value
    trace.profiler.kineto_results.events.return_value = events[::-1]
    unseen, seen = timing.device_times([lambda: None, lambda: None], repeats=3)
    assert math.isnan(unseen[0])
    assert seen == (2.5, ["pad", "product"])


@pytest.mark.parametrize("along_m", [False, True])
def test_plots_show_our_times(benchmark_with, along_m, tmp_path):
    figure = plot.figure(benchmark_with("--case", "small", "--peers", "stored"), along_m)
    figure.savefig(tmp_path / "plot.svg")
    assert len(figure.axes) == 3
    ours = figure.axes[0].lines[-1]
    assert (ours.get_label(), ours.get_data()[along_m][0]) == ("jaxquant", 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [("w2a2", "unknown scheme"), ("w8a8:colour=1", "KEY=VALUE"), ("w8a16:dtype=int8", "dtype")],
)
def test_bad_schemes_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        schemes.parse(text)


def test_the_decoding_step_agrees_across_loops_and_precisions():
    config = decode.Config(2, context=4, width=128, hidden=256, heads=4, kv_heads=2, vocabulary=64)
    step = jax.jit(decode.step, static_argnums=0)
    logits = [
        np.asarray(step(config, *args)[0], np.float32)
        for weights in ("bf16", "int4")
        for args in decode.arguments(config, weights, [3], decode.LOOPS).values()
    ]
    bf16, bf16_scan, int4, int4_scan = logits
    np.testing.assert_allclose(bf16_scan, bf16, atol=0.1)
    np.testing.assert_allclose(int4_scan, int4, atol=0.1)
    assert np.corrcoef(bf16.ravel(), int4.ravel())[0, 1] > 0.9
