"""The CPU kernels are compiled for each vector width, and a process uses only its widest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import embmods  # noqa: F401  Registers the operators.

PATHS = {"DEFAULT": "baseline", "AVX2": "AVX2", "AVX512": "AVX-512"}
WIDEST = torch.backends.cpu.get_cpu_capability()
NARROWER = list(PATHS)[: list(PATHS).index(WIDEST)] if WIDEST in PATHS else []

FAMILIES = ["select", "permute", "regroup", "slice", "combine", "calibration", "calibration_update"]
FAMILIES += ["row_programs"]
KERNEL_TESTS = "width or casts or every or hot_row or out_of_range or bad_bags or plain or extreme"


def test_the_kernels_follow_torchs_choice():
    assert torch.ops.embmods.kernel_paths()[0] == PATHS.get(WIDEST, "baseline")
    assert os.environ.get("ATEN_CPU_CAPABILITY", WIDEST).upper() == WIDEST


@pytest.mark.parametrize("capability", NARROWER)
def test_narrower_kernels(capability):
    here = Path(__file__)
    tests = [here.with_name(f"test_{family}.py") for family in FAMILIES]
    chosen = f"({KERNEL_TESTS} or torchs_choice) and not narrower"
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-k",
            chosen,
            here,
            *tests,
        ],
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability.lower()},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
