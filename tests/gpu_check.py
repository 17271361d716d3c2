"""Everything that needs a GPU, in one run of at most 8 minutes. It installs nothing.

Each step has a time limit and a log of its own, and runs even if an earlier one failed.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def list_steps(options):
    """Stages run in turn, and the steps of a stage together. Their limits add up to 470 s."""
    python, device = sys.executable, ["--device", options.device]
    pytest = [python, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *device]
    # The other files may import FBGEMM or TorchRec. 5,000 inputs split launches as 30,000 do.
    files = [f for f in sorted(ROOT.glob("tests/test_*.py")) if "mark.operator" in f.read_text()]
    operator_tests = [*pytest, *files, "-m", "operator and not slow", "-k", "not 30000"]
    # Without torch's cache of device memory, the end of each tensor is the end of an allocation.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", options.sanitizer, "--error-exitcode=1"]
    sanitizer += ["--report-api-errors=no"]  # torch handles some failed calls itself.
    ours = "--kernel-name=kns=run_threads"
    each_kernel = [*pytest, "tests/test_launches.py", "tests/test_cuda.py"]
    each_kernel += ["-k", "test_launches or current_stream"]
    example = [python, "examples/train_dlrm.py", *device, "--out", options.out / "example"]
    bench = [python, "-m", "benchmarks", *device, "--out", options.out, "--modes", "eager"]
    bench += ["--seconds", "0.1", *shlex.split(options.bench_args)]
    return [
        (90, {"build": [python, "-m", "embmods"]}),
        (
            170,
            {
                "operators": [*operator_tests, "--numprocesses", "auto", "--maxprocesses", "6"],
                "streams-and-graphs": [*pytest, "tests/test_cuda.py"],
                "example": example,
                "memcheck": [*sanitizer, "--tool=memcheck", ours, *each_kernel],
                "racecheck": [*sanitizer, "--tool=racecheck", ours, *each_kernel],
                "initcheck": [*sanitizer, "--tool=initcheck", *pytest, "tests/test_launches.py"],
                "compile-peers": [*bench, "--compile-limit", "32", "--warm"],
            },
        ),
        (210, {"benchmarks": [*bench, "--compile-limit", "32"]}),
    ]


def run_step(name, command, seconds, folder):
    start = time.monotonic()
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with open(folder / f"{name}.log", "w") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=settings, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            outcome = "OUT OF TIME"
    tail = Path(log.name).read_text(errors="replace").splitlines()[-12:]
    print(
        "\n".join([f"== {name}: {outcome} in {time.monotonic() - start:.0f} s", *tail]), flush=True
    )
    return outcome == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default="out/gpu-check")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the steps")
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    parser.add_argument("--bench-args", default="", help="more arguments for the benchmarks")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for seconds, steps in list_steps(options):
        with ThreadPoolExecutor(len(steps)) as pool:
            runs = {
                name: pool.submit(run_step, name, command, seconds * options.patience, options.out)
                for name, command in steps.items()
            }
        failed += [name for name, run in runs.items() if not run.result()]
        if "build" in failed:
            break
    sys.exit(f"Failed: {', '.join(failed)}. The logs are in {options.out}" if failed else 0)


if __name__ == "__main__":
    main()
