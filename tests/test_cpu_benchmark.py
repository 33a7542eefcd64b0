"""The CPU benchmark's contenders compute the same layers, and its table holds their ratios."""

import json
import re

import numpy as np
import pytest
from test_benchmarks import CASES

from benchmarks import cpu, cpu_executors, schemes, shapes

pytestmark = pytest.mark.usefixtures("on_cpu")

ADD = shapes.parse("binary", dict(name="sum", op="add", shape=[2, 8], scales="tensor"))


@pytest.mark.parametrize(
    ("case", "scheme"),
    [*((case, "w8a8") for case in (*CASES[:-1], ADD)), (CASES[0], "w4a16:dtype=float32")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_contenders_give_results_of_one_size(case, scheme):
    calls = cpu.contenders(case, schemes.parse(scheme))
    assert list(calls) == [cpu.OURS, *cpu.PEERS][: 2 if case is ADD else 3]
    assert len({np.size(call()) for call in calls.values()}) == 1


def test_the_table_ends_with_geometric_means(capsys):
    peer = cpu.PEERS[0]
    cpu.print_table("", [("a", {cpu.OURS: 10, peer: 20}), ("b", {cpu.OURS: 5, peer: 40})])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "| b | 5 | 40 (8.00) |  |",
        "| geometric mean |  | **4.00** |  |",
    ]


@pytest.mark.parametrize("executor", ["blocks", "winograd"])
def test_an_executor_is_timed_where_it_is_chosen(executor, tmp_path, capsys):
    window = dict(kernel=[3, 3], stride=[1, 1], dilation=[1, 1], batch=1, cin=64, cout=32)
    suite = [dict(name="large", size=[8, 8], **window), dict(name="small", size=[2, 2], **window)]
    (tmp_path / "shapes.json").write_text(json.dumps({"conv": suite}))
    options = ["--shapes", str(tmp_path / "shapes.json"), "--seconds", "0.01", "--heights", "4"]
    cpu_executors.main([executor, *options])
    large, small, _ = capsys.readouterr().out.splitlines()[-3:]
    assert re.fullmatch(r"\| large \| [\d,]+ \|( [\d,]+ \([\d.]+\) \|){2}", large)
    assert ("skipping pays from" in small) == (executor == "blocks")
