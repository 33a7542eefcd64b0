"""Time the CPU kernels beside ONNX Runtime and XLA's float32 ops, and print Markdown tables."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax

import jaxquant as jq
from benchmarks import cases, data, results, schemes, shapes
from benchmarks.peers import onnx_runtime
from benchmarks.shapes import Case, Contraction

Call = Callable[[], Any]
Times = dict[str, float]

OURS = "jaxquant"
PEERS = ("ONNX Runtime", "XLA float32")


def blocking(fn: Callable[..., Any], *args: Any) -> Call:
    jitted = jax.jit(fn)
    return lambda: jitted(*args).block_until_ready()


def microseconds(
    calls: dict[str, Call],
    seconds: float,
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> Times:
    """Median times. The calls take turns, so that a busy spell hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        time.sleep(0.05)  # until the threads of the one before have stopped spinning
        call()
        deadline = clock() + seconds / rounds
        while (start := clock()) < deadline:
            call()
            samples[name].append(clock() - start)
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}


def _float_layer(case: Contraction) -> Call:
    """With output channels last in the weights, the layout that XLA:CPU has fast paths for."""
    axes = "DHW"[3 - len(case.size) :]
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        if case.family == "dense":
            return x @ w
        if case.family == "conv_transpose":
            return lax.conv_transpose(x, w, case.stride, "SAME", case.dilation, layout)
        padding = [(p, p) for p in case.padding]
        return lax.conv_general_dilated(
            x, w, case.stride, padding, None, case.dilation, layout, case.groups
        )

    x, w = data.random(case.input_shape, "float32", 1), data.random(case.weight_shape, "float32")
    return blocking(lambda x, w: jax.nn.relu(product(x, w)), x, w)


def contenders(case: Case, scheme: schemes.Scheme) -> dict[str, Call]:
    fn, args = cases.build(case, scheme)
    xla = _float_layer(case) if isinstance(case, Contraction) else None
    calls = (blocking(fn, *args), onnx_runtime.peer(case, scheme), xla)
    return {name: call for name, call in zip((OURS, *PEERS), calls, strict=True) if call}


def _row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_table(
    title: str, timed: Iterable[tuple[str, Times]], peers: Sequence[str] = PEERS
) -> None:
    """Each peer's time comes with its ratio to ours."""
    print()
    _row([title, f"{OURS}, µs", *peers])
    _row(["---", *["--:"] * (1 + len(peers))])
    ratios: dict[str, list[float]] = {peer: [] for peer in peers}
    for name, times in timed:
        cells = dict.fromkeys(peers, "")
        for peer in times.keys() & set(peers):
            ratios[peer].append(times[peer] / times[OURS])
            cells[peer] = f"{times[peer]:,.0f} ({ratios[peer][-1]:.2f})"
        _row([name, f"{times[OURS]:,.0f}", *cells.values()])
    means = (f"**{statistics.geometric_mean(r):.2f}**" if r else "" for r in ratios.values())
    _row(["geometric mean", "", *means])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--shapes", type=Path, default=Path(__file__).with_name("cpu-shapes.json"))
    add("--schemes", nargs="+", default=["w8a8", "w4a16:dtype=float32"], metavar="SCHEME")
    add("--cases", nargs="+", default=["*"], help="patterns for FAMILY/NAME, such as 'conv/res*'")
    add("--instruction-set", choices=jq.instruction_sets(), help="default: the fastest")
    add("--seconds", type=float, default=1.0, help="for each contender on each case")
    args = parser.parse_args(argv)

    suite = shapes.load(args.shapes)
    chosen = [case for case in suite if results.matches(f"{case.family}/{case.name}", args.cases)]
    if not chosen:
        parser.error(f"no case of {args.shapes} matches {' '.join(args.cases)}")
    with jax.default_device(jax.devices("cpu")[0]), jq.implementation(args.instruction_set):
        for scheme, family in itertools.product(map(schemes.parse, args.schemes), shapes.FAMILIES):
            if group := [c for c in chosen if c.family == family and scheme.applies_to(c)]:
                timed = ((c.name, microseconds(contenders(c, scheme), args.seconds)) for c in group)
                print_table(f"{family}, {scheme.label}", timed)


if __name__ == "__main__":
    main()
