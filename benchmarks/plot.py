"""Plot the results of benchmarks.ops against the peers and the floor, by case or along M."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, StrMethodFormatter

from benchmarks import results
from benchmarks.results import Comparison

Panels = dict[str, list[Comparison]]

_STYLES = {
    "floor": ("|", "black"),
    "plain JAX": ("^", "tab:gray"),
    "best peer": ("s", "tab:orange"),
    "jaxquant": ("o", "tab:blue"),
}
_COLUMNS = 3


def _series(comparisons: list[Comparison]) -> dict[str, list[float]]:
    def times(rows: list[results.Row | None]) -> list[float]:
        return [(row or {}).get("us", math.nan) for row in rows]

    return {
        "floor": [c.ours["floor"] for c in comparisons],
        "plain JAX": times([c.plain_jax for c in comparisons]),
        "best peer": times([c.best_peer for c in comparisons]),
        "jaxquant": times([c.ours for c in comparisons]),
    }


def _draw_cases(axes: Axes, comparisons: list[Comparison]) -> None:
    names = [c.ours["name"] for c in comparisons]
    for label, times in _series(comparisons).items():
        marker, color = _STYLES[label]
        axes.plot(times, names, marker, color=color, label=label)
    axes.set(xscale="log", xlabel="device time, µs")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(LogFormatter())
    axes.invert_yaxis()


def _draw_along_m(axes: Axes, comparisons: list[Comparison]) -> None:
    ordered = sorted(comparisons, key=lambda c: c.ours["m"])
    for label, times in _series(ordered).items():
        marker, color = _STYLES[label]
        axes.loglog([c.ours["m"] for c in ordered], times, marker=marker, color=color, label=label)
    axes.set(xlabel="M", ylabel="device time, µs")


def figure(rows: Sequence[results.Row], along_m: bool) -> Figure:
    panels: Panels = {}
    for (family, scheme), comparisons in results.tables(rows).items():
        if not along_m:
            panels[f"{family}, {scheme}"] = comparisons
        elif family == "dense":
            for c in comparisons:
                panels.setdefault(f"{scheme}, K = {c.ours['k']}, N = {c.ours['n']}", []).append(c)
    if not panels:
        raise ValueError(f"the results hold no {'dense ' if along_m else ''}time of jaxquant's")
    columns = min(_COLUMNS, len(panels))
    lines = math.ceil(len(panels) / columns)
    height = 3.5 if along_m else 1.2 + 0.2 * max(map(len, panels.values()))
    canvas = Figure(figsize=(5.5 * columns, height * lines), layout="constrained")
    for index, (title, comparisons) in enumerate(panels.items(), start=1):
        axes = canvas.add_subplot(lines, columns, index, title=title)
        (_draw_along_m if along_m else _draw_cases)(axes, comparisons)
        axes.grid(alpha=0.3)
    handles, labels = canvas.axes[0].get_legend_handles_labels()
    canvas.legend(handles, labels, loc="outside upper center", ncols=len(labels))
    return canvas


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON lines from benchmarks.ops")
    parser.add_argument("--along-m", action="store_true", help="one curve for each K and N")
    parser.add_argument("--out", type=Path, required=True, help="a .png, .svg or .pdf file")
    args = parser.parse_args(argv)
    figure(results.read(args.results), args.along_m).savefig(args.out)


if __name__ == "__main__":
    main()
