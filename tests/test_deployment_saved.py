"""Every module and operator scripted, traced and exported; saved; and run in a new process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from deployment_cases import CASES, SIZED_BY_VALUES, STORABLE, assert_acts_like, export
from deployment_inputs import SIZES, assert_same, make_inputs
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import embmods

# The new process has the native library, but neither the package nor the cases' classes.
RUN_SAVED_MODELS = """
import pathlib, sys, traceback, torch
torch.ops.load_library(sys.argv[1])
folder, results = pathlib.Path(sys.argv[2]), {}
inputs = torch.load(folder / "inputs")
for path in folder.glob("*.pt*"):
    try:
        model = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
        # Twice over, since TorchScript optimizes a model only after it has seen it run.
        results[path.stem] = [model(x) for x in inputs * 2]
    except Exception:
        results[path.stem] = traceback.format_exc()
torch.save(results, folder / "results")
"""


def save(way, name, folder):
    case, path = CASES[name](), folder / f"{way}-{name}.pt"
    if way == "script":
        torch.jit.script(case).save(path)
    elif way == "trace":
        torch.jit.trace(case, (make_inputs(),), strict=False).save(path)
    else:
        torch.export.save(export(case, [name]), path.with_suffix(".pt2"))


SAVED = [("script", name) for name in CASES]
SAVED += [(way, name) for way in ("trace", "export") for name in STORABLE]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each saved model, its results at each size, or what went wrong."""
    folder: Path = tmp_path_factory.mktemp("saved")
    errors = {}
    for way, name in SAVED:
        try:
            save(way, name, folder)
        except Exception as error:
            errors[f"{way}-{name}"] = f"{type(error).__name__}: {error}"
    torch.save([make_inputs(size) for size in SIZES], folder / "inputs")
    command = [sys.executable, "-c", RUN_SAVED_MODELS, embmods.library_path(), folder]
    subprocess.run(command, check=True)
    return torch.load(folder / "results") | errors


@pytest.mark.parametrize(("way", "name"), SAVED)
def test_runs_in_a_new_process(results, way, name):
    actual, case = results[f"{way}-{name}"], CASES[name]()
    if isinstance(actual, str):
        pytest.fail(actual)
    assert_same(actual, [case(make_inputs(size)) for size in SIZES * 2])


@pytest.mark.parametrize("name", CASES)
def test_scripted_gradients(name):
    case = CASES[name]()
    assert_acts_like(torch.jit.script(case), case)


@pytest.mark.parametrize("name", CASES)
def test_exported_sizes_and_gradients(name):
    case = CASES[name]()
    program = export(case, [name])
    values = [node.meta.get("val") for node in program.graph.nodes]
    assert bool(free_unbacked_symbols(values)) == (name in SIZED_BY_VALUES)
    assert_acts_like(program.module(), case)
