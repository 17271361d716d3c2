"""The speed-up of every row, with one line for each kind of case."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.results import Row, Targets

STYLES = {"forward": ("forward", "#0072b2", -0.17), "backward": ("with backward", "#e69f00", 0.17)}


def plot(rows: list[Row], targets: Targets, machine: str, path: Path) -> None:
    kinds = list(dict.fromkeys(row.case.split()[0] for row in rows))
    figure = Figure(figsize=(10, 1.8 + 0.28 * len(kinds)), layout="constrained")
    axes = figure.subplots()
    for pass_name, (label, colour, shift) in STYLES.items():
        for missed in (False, True):
            points = [
                (row.speedup, kinds.index(row.case.split()[0]) + shift)
                for row in rows
                if row.pass_name == pass_name and (targets.verdict(row) == "MISS") == missed
            ]
            if points:
                x, y = zip(*points, strict=True)
                name, marker = (f"{label}, target missed", "x") if missed else (label, "o")
                axes.scatter(x, y, 22, colour, marker=marker, alpha=0.8, label=name, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="grey", linewidth=1, linestyle="--")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel("speed over the fastest peer; one point for each shape, mode and thread count")
    axes.set_yticks(range(len(kinds)), kinds)
    axes.set_ylim(len(kinds) - 0.5, -0.5)
    for stripe in range(0, len(kinds), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="0.95", zorder=0)
    mean = geometric_mean(row.speedup for row in rows)
    figure.suptitle(f"embmods: {mean:.1f}x the fastest peer (geometric mean)\n{machine}")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)
