"""Time block skipping and Winograd beside the dense, direct CPU kernel, in Markdown tables."""

import argparse
import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from benchmarks import cases, data, results, schemes, shapes
from benchmarks.cpu import OURS, Times, blocking, microseconds, print_table
from benchmarks.shapes import Contraction
from jaxquant import winograd
from jaxquant.forcing import forced
from jaxquant.kernels.contraction import Choice

_SCHEME = schemes.parse("w8a8:zero_point=-128")  # as after a ReLU
_BASELINES = ("cpu_gemm", "The default for dense weights")


def pruned(w: jq.QWeight, height: int, zeros: float) -> jq.QWeight:
    """Each block is 0 with the chance `zeros`."""
    *depth, out = w.shape
    kept = np.random.default_rng(0).random((*depth, -(-out // height))) >= zeros
    codes = np.asarray(w.codes) * kept.repeat(height, axis=-1)[..., :out]
    return jq.QWeight.from_codes(codes, w.scale, sparsity="blocks")


def as_winograd(w: jq.QWeight) -> winograd.WinogradWeight:
    """Random weights of the same layer; no value changes the kernel's time."""
    *_, channels, out = w.shape
    tiles = jq.QWeight.from_codes(data.random((4, 4, channels, out), "int8"), w.scale)
    x_gain = np.full((winograd.POSITIONS, channels), 0.25, np.float32)
    gain = data.scales((winograd.POSITIONS, out), 0.5)
    return jax.device_put(winograd.WinogradWeight(tiles, x_gain, 0 * x_gain, gain))


def takes_winograd(case: Contraction) -> bool:
    window = case.family, case.kernel, case.stride, case.dilation, case.groups
    return window == ("conv", (3, 3), (1, 1), (1, 1), 1) and case.cin > 16


def _timed(suite: list[Contraction], convert: Any, measure: Any) -> Iterator[tuple[str, Times]]:
    """Leaves out the cases on which the dense kernel is chosen, and says why."""
    for case in suite:
        fn, (x, w, *rest) = cases.build(case, _SCHEME)
        ours = convert(w)
        (row,) = jq.explain(fn, x, ours, *rest, platform="cpu")
        if row.passed_over:
            print(f"| {case.name} | | {row.passed_over[0][1]} |")
            continue
        gemm = Choice(f"{row.kernel.partition('_')[0]}_gemm")
        direct = functools.partial(fn, ops=forced(lambda _, choice=gemm: choice))
        calls = [blocking(fn, x, ours, *rest), *(blocking(f, x, w, *rest) for f in (direct, fn))]
        yield case.name, measure(dict(zip((OURS, *_BASELINES), calls, strict=True)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_executors", description=__doc__)
    add = parser.add_argument
    add("executor", choices=["blocks", "winograd"])
    add("--shapes", type=Path, help="default: cpu-shapes.json, or cpu-winograd-shapes.json")
    add("--cases", nargs="+", default=["*"], help="patterns for FAMILY/NAME, such as 'conv/res*'")
    add("--heights", nargs="+", type=int, default=[4, 1], help="output channels in a block")
    add("--zeros", nargs="+", type=float, default=[0.8], help="the share of blocks that are 0")
    add("--instruction-set", choices=jq.instruction_sets(), help="default: the fastest")
    add("--seconds", type=float, default=0.5, help="for each contender on each case")
    add("--busy", action="store_true", help="counts processor time; hold the run to one core")
    args = parser.parse_args(argv)
    clock = time.process_time if args.busy else time.perf_counter
    measure = functools.partial(microseconds, seconds=args.seconds, rounds=6, clock=clock)

    default = "cpu-shapes.json" if args.executor == "blocks" else "cpu-winograd-shapes.json"
    suite = [
        case
        for case in shapes.load(args.shapes or Path(__file__).with_name(default))
        if isinstance(case, Contraction)
        and results.matches(f"{case.family}/{case.name}", args.cases)
        and (args.executor == "blocks" or takes_winograd(case))
    ]
    if not suite:
        parser.error(f"no case for {args.executor} matches {' '.join(args.cases)}")
    tables: dict[str, Any] = {"Winograd": as_winograd}
    if args.executor == "blocks":
        tables = {
            f"{height}x1 blocks, {zeros:.0%} zero": functools.partial(
                pruned, height=height, zeros=zeros
            )
            for height in args.heights
            for zeros in args.zeros
        }
    with jax.default_device(jax.devices("cpu")[0]), jq.implementation(args.instruction_set):
        for title, convert in tables.items():
            print_table(title, _timed(suite, convert, measure), _BASELINES)


if __name__ == "__main__":
    main()
