"""The simulated grid would show a fault in a CUDA kernel."""

import shlex
import subprocess
import sys

import pytest
import simulator

pytestmark = pytest.mark.slow


def with_planted_fault(source, right, wrong, folder):
    """Link the sanitized library again, with one line of one kernel changed."""
    library, path = simulator.build(), simulator.ROOT / "csrc" / source
    assert path.read_text().count(right) == 1
    (folder / path.name).write_text(path.read_text().replace(right, wrong))
    moved = {
        str(path): folder / path.name,
        f"{source}.o": folder / "planted.o",
        f"{source}.o.d": folder / "planted.d",
        library.name: folder / library.name,
    }
    ninja = [sys.executable, "-m", "ninja", "-t", "commands"]
    for line in subprocess.check_output(ninja, cwd=library.parent, text=True).splitlines():
        if f"{source}.o" in (words := shlex.split(line)):
            subprocess.run([moved.get(w, w) for w in words], cwd=library.parent, check=True)
    return folder / library.name


def test_the_grid_shows_a_planted_off_by_one(tmp_path):
    """The fault goes one pack past the end, and leaves every value right."""
    program = ["-c", "import embmods, torch; embmods.SliceScatter([[]], [[]])([torch.ones(64)])"]
    options = {"on_grid": True, "capture_output": True, "text": True}
    assert simulator.run_python(program, simulator.build(), **options).returncode == 0
    right = "band.columns += segment.blocks * packs_in_run(pieces_.back())"
    library = with_planted_fault("copy/cuda/copy.cu", right, f"{right} + 1", tmp_path)
    result = simulator.run_python(program, library, **options)
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
