"""Fast PyTorch modules for the work around embedding lookups."""

import importlib
from types import ModuleType

from embmods import functional
from embmods._native import library_path
from embmods.calibration.module import HistogramBinningCalibration
from embmods.calibration.plot import plot_reliability
from embmods.combine import TBEInputCombiner
from embmods.fusion import fuse
from embmods.memory import cached_bytes, empty_cache, set_cache_limit
from embmods.permute import PermutePooledEmbeddings
from embmods.regroup import RegroupPooledEmbeddings
from embmods.select import GroupedIndexSelect, GroupedIndexSelectCat
from embmods.slice import SliceScatter

__all__ = [
    "GroupedIndexSelect",
    "GroupedIndexSelectCat",
    "HistogramBinningCalibration",
    "PermutePooledEmbeddings",
    "RegroupPooledEmbeddings",
    "SliceScatter",
    "TBEInputCombiner",
    "cached_bytes",
    "empty_cache",
    "functional",
    "fuse",
    "library_path",
    "plot_reliability",
    "set_cache_limit",
]


def __getattr__(name: str) -> ModuleType:
    # On first use only: importing torchrec takes seconds, and it may not be installed.
    if name == "torchrec":
        return importlib.import_module("embmods.torchrec")
    raise AttributeError(f"module 'embmods' has no attribute {name!r}")
