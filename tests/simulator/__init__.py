"""Runs tests on a build with AddressSanitizer and UBSan, which also holds the CUDA kernels."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDER = ROOT / "build" / "sanitized"
FLAGS = [
    "-O1",
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize=vptr",  # It needs type information that torch does not export.
    "-fno-sanitize-recover=all",
    "-fno-strict-aliasing",
    "-Wno-unknown-pragmas",
    "-Wno-maybe-uninitialized",  # The sanitizers' own code sets it off.
    f"-I{HERE}",
    "-DEMBMODS_SIMULATED_GRID",
]


def build():
    """Bring the library up to date without importing embmods, which would compile too."""
    builder = runpy.run_path(str(ROOT / "embmods" / "_native" / "build.py"))
    torch_root = Path(find_spec("torch").origin).parent
    return builder["Build"](torch_root, FOLDER, None, FLAGS, cuda_on_host=True).run()


def run_python(arguments, library, on_grid, **options):
    """Run Python on `library`. With `on_grid`, the CUDA kernels serve CPU tensors."""
    compiler = os.environ.get("CXX") or "c++"
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "EMBMODS_LIBRARY": str(library),
        "EMBMODS_CACHE_BYTES": "0",  # A reused buffer would hide a write past an output.
        **({"EMBMODS_SIMULATE_CUDA": "1"} if on_grid else {}),
    }
    return subprocess.run(
        [sys.executable, *arguments], env={**os.environ, **settings}, cwd=ROOT, **options
    )
