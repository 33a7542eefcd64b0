"""Print the results of benchmarks.ops as Markdown."""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.results import Comparison, Row

_CASE_COLUMNS = ["Case", "jaxquant, µs", "Kernel", "Best peer, µs", "Plain JAX, µs", "Floor, µs"]
_RATIO_COLUMNS = ["Best peer / ours", "Plain JAX / ours", "Ours / floor"]


def markdown(rows: Sequence[Row], peer_patterns: Sequence[str] = ("*",)) -> str:
    tables = results.tables(rows, peer_patterns)
    sections = []
    for (family, scheme), comparisons in tables.items():
        cases = [_case_cells(comparison) for comparison in comparisons]
        sections += [f"### {family}, {scheme}", table(_CASE_COLUMNS + _RATIO_COLUMNS, cases)]
    means = [[*key, *_mean_cells(comparisons)] for key, comparisons in tables.items()]
    columns = ["Family", "Scheme", "Cases", *_RATIO_COLUMNS, "Worst against best peer"]
    return "\n\n".join([*sections, *_notes(rows), "### Geometric means", table(columns, means)])


def table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows]
    )


def _ratios(comparison: Comparison) -> list[float | None]:
    ours = comparison.ours
    if "us" not in ours:
        return [None] * len(_RATIO_COLUMNS)
    peers = (comparison.best_peer, comparison.plain_jax)
    return [*(p["us"] / ours["us"] if p else None for p in peers), ours["us"] / ours["floor"]]


def _peer_cell(peer: Row | None) -> str:
    if peer is None:
        return "-"
    return f"{peer['us']:.1f} {peer['peer']}{'*' if peer.get('stored') else ''}"


def _kernel_cell(ours: Row) -> str:
    launches = len(ours["kernels"])
    return " + ".join(ours["chosen"]) + (f" ({launches} launches)" if launches > 1 else "")


def _case_cells(comparison: Comparison) -> list[str]:
    ours = comparison.ours
    return [
        ours["name"],
        *([f"{ours['us']:.1f}", _kernel_cell(ours)] if "us" in ours else ["failed", "-"]),
        _peer_cell(comparison.best_peer),
        _peer_cell(comparison.plain_jax),
        f"{ours['floor']:.1f}",
        *("-" if ratio is None else f"{ratio:.2f}" for ratio in _ratios(comparison)),
    ]


def _mean_cells(comparisons: list[Comparison]) -> list[str]:
    def mean(ratios: Sequence[float | None]) -> str:
        known = [ratio for ratio in ratios if ratio is not None]
        if not known:
            return "-"
        share = f" ({len(known)} of {len(ratios)})" if len(known) < len(ratios) else ""
        return f"{statistics.geometric_mean(known):.2f}{share}"

    columns = list(zip(*map(_ratios, comparisons), strict=True))
    against_peer = [(r, c.ours["name"]) for r, c in zip(columns[0], comparisons, strict=True) if r]
    worst = "{:.2f} {}".format(*min(against_peer)) if against_peer else "-"
    return [str(len(comparisons)), *map(mean, columns), worst]


def _notes(rows: Sequence[Row]) -> Iterator[str]:
    if devices := sorted({row["device"] for row in rows if "device" in row}):
        yield f"Measured on {', '.join(devices)}."
    if any(row.get("stored") for row in rows):
        yield "\\* A stored figure, from another run."
    if absent := sorted({row["absent"] for row in rows if "absent" in row}):
        yield f"Peers not installed, so not timed: {', '.join(absent)}."
    for row in rows:
        if "error" in row:
            who = row.get("peer") or f"jaxquant {row['scheme']}"
            yield f"{who} failed on {row['family']} {row['name']}: {row['error'].splitlines()[0]}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON lines from benchmarks.ops")
    parser.add_argument("--peer", nargs="+", default=["*"], help="compare only with these (globs)")
    args = parser.parse_args(argv)
    print(markdown(results.read(args.results), args.peer))


if __name__ == "__main__":
    main()
