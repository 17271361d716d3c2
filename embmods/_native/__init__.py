"""Finds the native library that fits the installed torch, building it if there is none."""

import contextlib
import fcntl
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from embmods._native import build

TORCH_ROOT = Path(torch.__file__).parent


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "embmods"
    return Path(os.environ.get("EMBMODS_BUILD_CACHE") or default).absolute()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    # The kernel frees an flock when its holder dies, so a killed build blocks nobody.
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f"{path.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _build_folder() -> Iterator[Path]:
    if build.IS_CHECKOUT and os.access(build.SOURCES.parent, os.W_OK):
        # Kept, so that an edit compiles only what it touches.
        folder = build.SOURCES.parent / "build" / f"torch{torch.__version__}"
        with _locked(folder):
            yield folder
    else:
        # A new one each time: the compilers of a killed build may still write to the last.
        with tempfile.TemporaryDirectory(prefix="embmods-") as temporary:
            yield Path(temporary)


def _build_into_cache(library: Path, nvcc: str | None) -> None:
    with _locked(library):
        if library.exists():
            return
        print(f"embmods: building for torch {torch.__version__}, once", file=sys.stderr, flush=True)
        with _build_folder() as folder:
            build.install(build.Build(TORCH_ROOT, folder, nvcc).run(), library)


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
        _build_into_cache(library, nvcc)
    except OSError as error:
        raise build.BuildError(
            f"embmods could not build in {library.parent} ({error}): "
            "set EMBMODS_BUILD_CACHE to a folder that you can write to."
        ) from None
    return str(library)


def load() -> None:
    torch.ops.load_library(library_path())
