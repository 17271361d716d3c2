"""Time embmods beside FBGEMM, plain PyTorch, torch.compile and a bare copy.

The exit status is 1 if embmods fails or gives a wrong result; a missed target is only reported.
"""

import argparse
import ctypes.util
import importlib.util
import json
import os
import re
import shlex
import sys
import warnings
from pathlib import Path

import torch

from benchmarks import cases, report, scaling
from benchmarks.case import Case
from benchmarks.measure import PASSES, PEERS, Settings, measure
from benchmarks.modes import MODES
from benchmarks.results import Row, Targets

ALLOCATORS = {  # the library, and its Debian package
    "jemalloc": ("jemalloc", "libjemalloc2"),
    "tcmalloc": ("tcmalloc_minimal", "libtcmalloc-minimal4"),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("-k", "--filter", default="", metavar="REGEX", help="only cases whose name has a match")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--passes", nargs="+", choices=PASSES, default=PASSES, help="backward includes forward")
    add("--threads", nargs="+", type=int, help="default: 1 and 2, or 1 with a GPU")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--seed", type=int, help="30 drawn cases in eager mode, in place of the fixed ones")
    add("--scaling", action="store_true", help="time embmods on 10x the rows and 10x the inputs")
    add("--allocator", choices=ALLOCATORS, help="preload this malloc for all contenders")
    add("--seconds", type=float, default=Settings.seconds, help="the time budget of each row")
    add(
        "--compile-limit",
        type=int,
        default=Settings.compile_limit,
        help="the most inputs that the torch.compile peer is tried on (default: %(default)s)",
    )
    add("--warm", action="store_true", help="only fill Inductor's cache and check the results")
    add("--fbgemm-libraries", nargs="+", default=[], metavar="FILE", help="load, and not import")
    add("--out", type=Path, default=Path("out/benchmarks"), help="for the table, JSON and plot")
    return parser.parse_args()


def preload(allocator: str) -> None:
    """Start again with the allocator, unless this is that process."""
    name, package = ALLOCATORS[allocator]
    library = ctypes.util.find_library(name)
    if library is None:
        sys.exit(f"{allocator} is not installed; on Debian and Ubuntu, install {package}")
    preloaded = os.environ.get("LD_PRELOAD", "")
    if library not in preloaded:
        os.environ["LD_PRELOAD"] = f"{library} {preloaded}".strip()
        os.execv(sys.executable, sys.orig_argv)


def load_fbgemm(libraries: list[str]) -> bool:
    try:
        for library in libraries:
            torch.ops.load_library(library)
        if not libraries:
            importlib.import_module("fbgemm_gpu")
    except Exception as error:
        print(f"FBGEMM does not load and is left out: {error}")
        return False
    return True


def run_scaling(selected: list[Case], settings: Settings, heading: str, stem: Path) -> None:
    lines, records = [heading, "", report.table_head(scaling.HEADER)], []
    print(lines[-1])
    for case in selected:
        for growth in scaling.measure_growth(case, settings):
            records.append(growth._asdict())
            lines.append(report.table_line(growth.cells()))
            print(lines[-1], flush=True)
    stem.with_suffix(".md").write_text("\n".join(lines) + "\n")
    stem.with_suffix(".json").write_text(json.dumps({"run": heading, "rows": records}, indent=1))


def run_cases(selected: list[Case], settings: Settings, targets: Targets) -> list[Row]:
    rows = []
    if settings.timed:
        print(report.header())
    try:
        for case in selected:
            for row in measure(case, settings):
                rows.append(row)
                print(report.line(row, targets) if settings.timed else row.label, flush=True)
    except KeyboardInterrupt:
        print("Interrupted; the rows so far follow.")
    print(f"\n{report.summary(rows, targets)}")
    return rows


def main() -> None:
    options = parse_options()
    cuda = options.device == "cuda"
    threads = options.threads or ([1] if cuda else [1, 2])
    name, suite = "fixed", cases.FIXED
    if options.scaling:
        name, suite, options.peers = "scaling", cases.SCALING, []
    elif options.seed is not None:
        name, suite = f"seed-{options.seed}", cases.drawn(options.seed, threads)
    selected = [case for case in suite if re.search(options.filter, case.name)]
    if not selected:
        sys.exit(f"No case matches {options.filter!r}; --list shows their names")
    if options.list:
        print("\n".join(case.name for case in selected))
        return
    if cuda and not torch.cuda.is_available():
        sys.exit("--device cuda needs a GPU, and this PyTorch finds none")
    if options.allocator:
        preload(options.allocator)

    warnings.simplefilter("ignore")  # the peers' warnings would break up the table
    peers = [p for p in options.peers if p != "fbgemm" or load_fbgemm(options.fbgemm_libraries)]
    settings = Settings(
        options.modes,
        options.passes,
        threads,
        peers,
        options.device,
        options.seconds,
        options.compile_limit,
        timed=not options.warm,
    )
    machine = report.describe_machine(options.device, options.allocator)
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    heading = f"`{command}` on {machine}. Peers: {', '.join(peers) or 'none'}."
    print(heading, end="\n\n")
    options.out.mkdir(parents=True, exist_ok=True)
    stem = options.out / f"{name}-{options.allocator or options.device}"
    if options.scaling:
        run_scaling(selected, settings, heading, stem)
        return

    targets = Targets(cuda, other_allocator=bool(options.allocator))
    rows = run_cases(selected, settings, targets)
    if settings.timed:
        report.write(rows, targets, heading, stem)
        compared = [row for row in rows if row.peers]
        if compared and importlib.util.find_spec("matplotlib"):
            from benchmarks.plot import plot

            plot(compared, targets, machine, stem.with_suffix(".png"))
        print(f"Wrote {stem}.*")
    if any("embmods" in row.left_out for row in rows):
        sys.exit("embmods failed, or gave a wrong result.")


if __name__ == "__main__":
    main()
