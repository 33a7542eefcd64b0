"""Time jaxquant's ops on the cases of a shapes file, against the peers and the floor."""

import argparse
import importlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

import jaxquant as jq
from benchmarks import cases, jobs, peers, report, results, schemes, shapes
from benchmarks.jobs import Call, Job, Timer
from benchmarks.results import Row
from benchmarks.schemes import Scheme
from benchmarks.shapes import Case, Contraction

STORED_PEERS = Path(__file__).with_name("h100-peers.jsonl")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    add = parser.add_argument
    add("shapes", type=Path)
    add("--family", nargs="+", choices=shapes.FAMILIES, default=shapes.FAMILIES)
    add("--case", nargs="+", default=["*"], help="names of cases (globs)")
    add(
        "--scheme",
        nargs="+",
        default=["w4a16", "w8a16", "w8a8"],
        help="w4a16, w8a16, w8a8 or w4a8, each with any of these options: "
        "w4a16:group_size=32,offsets=true,dtype=float16  w8a8:zero_point=-128,residual=true",
    )
    add("--peers", choices=["live", "stored"], default="live", help="time them, or read --stored")
    add("--peer", nargs="+", default=["*"], help="names of peers (globs)")
    add("--stored", type=Path, default=STORED_PEERS, help="peers' figures from an earlier run")
    add("--merge-stored", action="store_true", help="use stored figures for peers not timed live")
    add(
        "--within",
        type=float,
        metavar="FACTOR",
        help="do not time a peer whose stored figure is over FACTOR times the one it has to beat",
    )
    add("--out", type=Path, default=Path(os.devnull), help="write the results here as JSON lines")
    args = parser.parse_args(argv)
    if args.out.resolve() == args.stored.resolve():
        parser.error("--out would overwrite --stored")
    return args


def our_job(case: Case, scheme: Scheme) -> Job:
    row: Row = {
        "family": case.family,
        "name": case.name,
        "dtype": scheme.float_dtype(case),
        "scheme": scheme.label,
        "floor": round(cases.floor_us(case, scheme), 2),
    }
    if isinstance(case, Contraction) and case.family == "dense":
        row |= {"m": case.batch, "k": case.cin, "n": case.cout}

    def prepare() -> list[Call]:
        fn, args = cases.build(case, scheme)
        row["chosen"] = [op.kernel for op in jq.explain(fn, *args)]
        return [cases.compiled(fn, args)]

    return Job(row, prepare)


def outclassed(peer: Row, ours: Row, stored: list[Row], factor: float) -> bool:
    """Whether the stored figures rule the peer out as the best one and as plain JAX's best."""
    before = results.compare(ours, [row for row in stored if row["peer"] == peer["peer"]]).best_peer
    leaders = results.compare(ours, stored)
    leader = leaders.plain_jax if results.is_plain_jax(peer) else leaders.best_peer
    return before is not None and leader is not None and before["us"] > factor * leader["us"]


def peer_jobs(
    library: str, case: Case, ours: list[Row], stored: list[Row], args: argparse.Namespace
) -> Iterator[Job]:
    """The library's candidates that compete with any of our rows for the case."""
    candidates = importlib.import_module(f"benchmarks.peers.{library}").candidates
    for dtype in dict.fromkeys(row["dtype"] for row in ours):
        for name, prepare in candidates(case, dtype):
            peer = {"family": case.family, "name": case.name, "dtype": dtype, "peer": name}
            rivals = [row for row in ours if results.competes(peer, row)]
            if args.within:
                rivals = [row for row in rivals if not outclassed(peer, row, stored, args.within)]
            if rivals and results.matches(name, args.peer):
                yield Job(peer, prepare)


def measure(args: argparse.Namespace, timer: Timer) -> Iterator[Row]:
    """Every row of the run, each as soon as it is known."""
    wanted = [schemes.parse(text) for text in args.scheme]
    ours = {
        case: [our_job(case, scheme) for scheme in wanted if scheme.applies_to(case)]
        for case in shapes.load(args.shapes)
        if case.family in args.family and results.matches(case.name, args.case)
    }
    our_jobs = [job for of_case in ours.values() for job in of_case]
    if not our_jobs:
        raise ValueError(f"no case of {args.shapes} fits the given families, cases and schemes")
    stored = [
        {**row, "stored": True}
        for row in results.read([args.stored])
        if "peer" in row and "us" in row and results.matches(row["peer"], args.peer)
    ]

    def run(who: str, batch: list[Job], threads: int) -> Iterator[Row]:
        start = time.perf_counter()
        yield from jobs.run(batch, timer, threads)
        print(f"{who}: {len(batch)} timed in {time.perf_counter() - start:.0f} s", file=sys.stderr)

    cores = os.cpu_count() or 1
    yield {"device": f"{jax.devices()[0].device_kind} with jax {jax.__version__}"}
    if args.peers == "stored" or args.merge_stored:
        yield from (p for p in stored if any(results.competes(p, job.row) for job in our_jobs))
    yield from run("jaxquant", our_jobs, cores)
    if args.peers == "stored":
        return
    for library, package in peers.LIBRARIES.items():
        if importlib.util.find_spec(package) is None:
            yield {"absent": library}
            continue
        for family in dict.fromkeys(case.family for case in ours):
            batch = [
                job
                for case, of_case in ours.items()
                if case.family == family
                for job in peer_jobs(library, case, [job.row for job in of_case], stored, args)
            ]
            if batch:  # Only XLA compiles safely on several threads.
                yield from run(f"{library} {family}", batch, cores if library == "xla" else 1)


def benchmark(args: argparse.Namespace, timer: Timer) -> list[Row]:
    rows = []
    with args.out.open("w", buffering=1) as log:
        for row in measure(args, timer):
            print(json.dumps(row), file=log)
            if "error" in row:  # Now, since a fault on the device can end the process.
                print(row, file=sys.stderr)
            rows.append(row)
    return rows


def main() -> None:
    args = parse_arguments(None)
    from benchmarks.timing import device_times  # needs a GPU, which --help should not

    rows = benchmark(args, device_times)
    print(report.markdown(rows))
    sys.exit(any("error" in row and "scheme" in row for row in rows))


if __name__ == "__main__":
    main()
