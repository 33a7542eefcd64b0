"""Result rows, kept as JSON lines, and their pairing of our times with the peers'.

A row of ours has "scheme", "floor" and the kernels "chosen"; a peer's has "peer". Each has "us" and
the profiler's "kernels", or else "error".
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import schemes
from benchmarks.jobs import Row


@dataclass(frozen=True)
class Comparison:
    ours: Row
    best_peer: Row | None
    plain_jax: Row | None


def read(paths: Iterable[Path]) -> list[Row]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def problem(row: Row) -> tuple[str, str, str]:
    """What two rows must share to be compared."""
    return row["family"], row["name"], row.get("dtype", "bfloat16")


def competes(peer: Row, ours: Row) -> bool:
    return problem(peer) == problem(ours) and schemes.parse(ours["scheme"]).admits(peer["peer"])


def is_plain_jax(peer: Row) -> bool:
    return peer["peer"].startswith("xla_")


def compare(ours: Row, peers: Iterable[Row]) -> Comparison:
    rivals = sorted((p for p in peers if "us" in p and competes(p, ours)), key=lambda p: p["us"])
    return Comparison(ours, next(iter(rivals), None), next(filter(is_plain_jax, rivals), None))


def tables(
    rows: Sequence[Row], peer_patterns: Sequence[str] = ("*",)
) -> dict[tuple[str, str], list[Comparison]]:
    """The comparisons of each family and scheme. A later row of ours replaces an earlier one."""
    peers = [row for row in rows if "peer" in row and matches(row["peer"], peer_patterns)]
    timed = {(problem(p), p["peer"]) for p in peers if "us" in p and not p.get("stored")}
    peers = [p for p in peers if not (p.get("stored") and (problem(p), p["peer"]) in timed)]
    latest = {(problem(row), row["scheme"]): row for row in rows if "scheme" in row}
    grouped: dict[tuple[str, str], list[Comparison]] = {}
    for row in latest.values():
        grouped.setdefault((row["family"], row["scheme"]), []).append(compare(row, peers))
    return grouped
