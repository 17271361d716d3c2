"""The example, run as a user runs it, and the C++ program that serves its model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import embmods

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True)


def output_of(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def out(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("example") / "out"
    options = "--out", folder, "--epochs", 2, "--device", device
    assert "predicts the same" in output_of(sys.executable, EXAMPLES / "train_dlrm.py", *options)
    return folder


def test_learns_and_calibrates(out):
    scores = json.loads((out / "metrics.json").read_text())
    raw, calibrated = scores["raw"], scores["calibrated"]
    assert raw["auc"] > 0.72
    assert calibrated["auc"] == pytest.approx(raw["auc"], abs=0.005)
    assert calibrated["log_loss"] < raw["log_loss"]
    assert calibrated["ece"] < raw["ece"] / 3
    best_peer = min(scores["isotonic"]["log_loss"], scores["sigmoid"]["log_loss"])
    assert calibrated["log_loss"] < best_peer * 1.003
    assert (out / "reliability.png").read_bytes().startswith(b"\x89PNG")


def test_saved_model_calls_the_native_operators(out):
    graph = str(torch.jit.load(out / "model.pt").inlined_graph)
    for name in ("combine_tbe_inputs", "grouped_index_select", "permute_pooled", "calibrat"):
        assert any(name in call.split("(")[0] for call in graph.split("embmods::")[1:]), name


def test_a_malformed_file_gets_a_message(tmp_path):
    (tmp_path / "shop.inter").write_text("Shop data\n")
    result = run(sys.executable, EXAMPLES / "train_dlrm.py", "--data", tmp_path, "--out", tmp_path)
    assert result.returncode == 1
    assert f"error: {tmp_path / 'shop.inter'}, line 1: found 'Shop data'" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_cpp_program_predicts_the_same(out, tmp_path):
    torch_path = f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"
    output_of("cmake", "-S", EXAMPLES / "serve_cpp", "-B", tmp_path, torch_path)
    output_of("cmake", "--build", tmp_path)
    program, library = tmp_path / "serve", embmods.library_path()

    lines = output_of(program, library, out / "model.pt", out / "sample.pt").split()
    expected = torch.load(out / "sample.pt", map_location="cpu")["expected"]
    torch.testing.assert_close(torch.tensor([float(line) for line in lines]), expected)
    if sys.platform == "linux":
        linked = output_of("ldd", program, library)
        assert "libpython" not in linked and "libtorch_python" not in linked
