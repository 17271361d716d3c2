"""Finds the native library that fits the installed torch, building it if there is none."""

import fcntl
import functools
import os
import shutil
import sys
from pathlib import Path

import torch

from embmods._native import build

TORCH_ROOT = Path(torch.__file__).parent


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "embmods"
    return Path(os.environ.get("EMBMODS_BUILD_CACHE") or default).absolute()


def _build_into_cache(library: Path, nvcc: str | None) -> None:
    # The kernel frees an flock when its holder dies, so a killed build blocks nobody.
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        print(f"embmods: building for torch {torch.__version__}, once", file=sys.stderr, flush=True)
        if build.IS_CHECKOUT:
            # Kept, so that an edit compiles only what it touches.
            folder = build.SOURCES.parent / "build" / f"torch{torch.__version__}"
        else:
            folder = library.with_suffix(".build")
        partial = library.with_suffix(".partial")
        shutil.copy(build.Build(TORCH_ROOT, folder, nvcc).run(), partial)
        partial.replace(library)
        if not build.IS_CHECKOUT:
            shutil.rmtree(folder)


@functools.cache
def library_path() -> str:
    """Return the file of the native library, which a C++ host loads to run saved models."""
    if chosen := os.environ.get("EMBMODS_LIBRARY"):
        return chosen
    stem, nvcc = build.library_stem(TORCH_ROOT), build.find_nvcc()
    # A library with CUDA kernels serves everyone; one without only those who have no nvcc.
    for cuda in (True, nvcc is not None):
        for folder in (build.HERE, cache_folder()):
            library = folder / build.library_name(stem, cuda)
            if os.path.exists(library):
                return str(library)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        _build_into_cache(library, nvcc)
    except OSError as error:
        raise build.BuildError(
            f"embmods could not build in {library.parent} ({error}): "
            "set EMBMODS_BUILD_CACHE to a folder that you can write to."
        ) from None
    return str(library)


def load() -> None:
    torch.ops.load_library(library_path())
