"""Rows as Markdown and JSON."""

import json
import os
import platform
import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks.results import Row, Targets
from benchmarks.timing import Timing

COLUMNS = {  # with their widths on a terminal
    "case": 58,
    "pass": 8,
    "mode": 8,
    "thr": 3,
    "embmods, µs": 13,
    "fastest peer, µs": 26,
    "speed-up": 8,
    "/ copy": 6,
    "verdict": 10,
    "GB/s": 5,
    "peak MiB (peer)": 15,
    "copy, µs": 12,
    "other peers, µs": 0,
}
LEGEND = """\
Times are medians ± half the interquartile range (none for a single sample), for the mean of batch
sizes that change from call to call, between 68% and 100% of `b`. `f` is the number of features
(of segments, in calibration) and `w` their width (the mean bag length, in combining). "backward"
includes the forward pass. The copy and GB/s count the bytes written, gradients included. Compiled
calls (of each library's main spelling) are less what compiling adds to an empty call.

A row is "ok" at twice the fastest peer's speed, or else by the rule that it names: close to the
**copy**, or **no slower** than the fastest peer in a **short** call (under 20 µs) or a gather of
**narrow** rows from beyond the cache."""


def describe_machine(device: str, allocator: str | None) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"torch {torch.__version__}, {allocator or 'system malloc'}"
    )


def table_line(cells: list[str], widths: list[int] | None = None) -> str:
    padded = map(str.ljust, cells, widths or [0] * len(cells))
    return f"| {' | '.join(padded)} |"


def table_head(names: list[str], widths: list[int] | None = None) -> str:
    return f"{table_line(names, widths)}\n{'|---' * len(names)}|"


def header() -> str:
    return table_head(list(COLUMNS), list(COLUMNS.values()))


def _microseconds(timing: Timing) -> str:
    value = 1e6 * timing.median
    spread = f" ±{timing.spread:.0%}" if timing.samples > 1 else ""
    return f"{value:,.{int(value < 100)}f}{spread}"


def line(row: Row, targets: Targets) -> str:
    cells = dict.fromkeys(COLUMNS, "")
    cells |= {"case": row.case, "pass": row.pass_name, "mode": row.mode, "thr": str(row.threads)}
    cells["verdict"] = targets.verdict(row)
    peers = [f"{name} {_microseconds(row.times[name])}" for name in row.peers]
    if row.times:
        peaks = [f"{peak / 2**20:.2f}" for peak in row.peak_bytes.values()]
        cells["embmods, µs"] = _microseconds(row.times["embmods"])
        cells["copy, µs"] = _microseconds(row.times["copy"])
        cells["/ copy"] = f"{row.over_copy:.2f}"
        cells["GB/s"] = f"{row.written / row.times['embmods'].median / 1e9:.1f}"
        cells["peak MiB (peer)"] = peaks[0] + "".join(f" ({peak})" for peak in peaks[1:])
    if peers:
        cells["fastest peer, µs"], cells["speed-up"] = peers[0], f"{row.speedup:.2f}x"
    cells["other peers, µs"] = "; ".join(peers[1:] + [f"no {name}" for name in row.left_out])
    return table_line(list(cells.values()), list(COLUMNS.values()))


def summary(rows: list[Row], targets: Targets) -> str:
    lines = []
    reasons = Counter(
        f"{name} in {row.case.split()[0]} ({row.pass_name}, {row.mode}): {why}"
        if not why.startswith("not tried")
        else f"{name}: {why}"
        for row in rows
        for name, why in row.left_out.items()
    )
    if reasons:
        lines += ["Left out:", "", *(f"- {why} [{n} rows]" for why, n in reasons.items()), ""]
    compared = sorted((row for row in rows if row.peers), key=lambda row: row.speedup)
    misses = [f"- FAILED: {row.label}" for row in rows if "embmods" in row.left_out] + [
        f"- {row.speedup:.2f}x {row.peers[0]}, {row.over_copy:.2f} of the copy's time: {row.label}"
        for row in compared
        if targets.verdict(row) == "MISS"
    ]
    if misses:
        lines += ["Misses, worst first:", "", *misses, ""]
    if compared:
        mean = geometric_mean(row.speedup for row in compared)
        target = f" (target {targets.mean}x)" if targets.mean else ""
        lines.append(
            f"Geometric mean over the fastest peer: **{mean:.2f}x**{target}. "
            f"{len(misses)} of {len(rows)} rows miss their target."
        )
    return "\n".join(lines)


def write(rows: list[Row], targets: Targets, heading: str, stem: Path) -> None:
    table = "\n".join([header(), *(line(row, targets) for row in rows)])
    text = "\n\n".join([heading, LEGEND, table, summary(rows, targets)])
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    records = [
        asdict(row)
        | {"times": {name: timing._asdict() for name, timing in row.times.items()}}
        | {"speedup": row.speedup if row.peers else None, "verdict": targets.verdict(row)}
        for row in rows
    ]
    stem.with_suffix(".json").write_text(json.dumps({"run": heading, "rows": records}, indent=1))
