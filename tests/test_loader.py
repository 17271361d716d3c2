"""The loader finds or builds the library. A stand-in compiler keeps each build to milliseconds."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import embmods

ROOT = Path(__file__).parent.parent

# It logs its output file and writes it, after waiting for as long as the file `hold` exists.
COMPILER = """#!/bin/sh
while [ $# -gt 0 ] && [ "$1" != -o ]; do shift; done
[ $# -gt 0 ] || exit 0
echo "$2" >> "$SITE/compiled"
while [ -e "$SITE/hold" ]; do sleep 0.02; done
echo built > "$2"
echo "$2:" > "$2.d"
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Site:
    """A folder like site-packages, with the real loader, one source file and a torch in name."""

    def __init__(self, root):
        self.root, self.native = root, root / "embmods" / "_native"
        shutil.copytree(ROOT / "embmods" / "_native", self.native)
        self.write("embmods/__init__.py", "")
        self.write("embmods/_native/csrc/copy/copy.cpp", "")
        self.write("torch/__init__.py", "from torch.version import __version__")
        self.install_torch("2.13.0")
        self.write("compiled", "")
        self.env = {
            "PATH": os.environ["PATH"],
            "PYTHONDONTWRITEBYTECODE": "1",
            "SITE": root,
            "TMPDIR": root,
            "CXX": f"'{self.install_compiler('bin/c++')}'",
            "EMBMODS_BUILD_CACHE": root / "cache",
            "EMBMODS_CUDA": "0",
        }

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def install_torch(self, version):
        self.write("torch/version.py", f"__version__ = '{version}'")

    def install_compiler(self, name, script=COMPILER):
        path = self.write(name, script)
        path.chmod(0o755)
        return path

    def compiled(self):
        return (self.root / "compiled").read_text().split()

    def builds(self):
        return self.compiled().count("libembmods.so")

    def start(self):
        code = "from embmods import _native; print(flush=True); print(_native.library_path())"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", code], cwd=self.root, env=self.env, **pipes)

    def library(self, process=None):
        process = process or self.start()
        output, self.said = process.communicate(timeout=120)
        assert process.returncode == 0, self.said
        return Path(output.strip())

    def error(self):
        return self.start().communicate(timeout=120)[1].partition("BuildError: ")[2].strip()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site packages$")


def test_builds_once_and_says_so(site):
    library = site.library()
    assert site.said == "embmods: building for torch 2.13.0, once\n"
    assert library.parent == site.root / "cache"
    assert library.read_text() == "built\n"
    assert not list(site.root.glob("embmods-*")), "the object files are gone"

    assert site.library() == library
    assert (site.said, site.builds()) == ("", 1)


def test_an_installed_library_needs_no_compiler_and_no_cache(site):
    installed = Path(shutil.move(site.library(), site.native))
    site.env |= {"CXX": "absent", "EMBMODS_BUILD_CACHE": site.write("file", "") / "cache"}
    assert site.library() == installed


def test_each_torch_version_gets_its_own_library(site):
    installed = Path(shutil.move(site.library(), site.native))
    site.install_torch("2.14.0")
    assert "torch2.14.0" in site.library().name
    site.install_torch("2.13.0")
    assert (site.library(), site.builds()) == (installed, 2)


def test_a_checkout_compiles_only_what_changed(site):
    shutil.move(site.native / "csrc", site.root)
    first = site.library()
    site.write("compiled", "")
    site.write("csrc/copy/new.cpp", "// more")
    assert site.library() != first
    assert site.compiled() == ["copy/new.cpp.o", "libembmods.so"]


def test_nvcc_that_appears_later_adds_the_cuda_kernels(site):
    site.write("embmods/_native/csrc/copy/cuda/copy.cu", "")
    assert site.library().name.endswith("-cpu.so")
    assert "copy/cuda/copy.cu.o" not in site.compiled()

    site.install_compiler("cuda/bin/nvcc")
    site.env |= {"EMBMODS_CUDA": "", "CUDA_HOME": site.root / "cuda", "TORCH_CUDA_ARCH_LIST": "9.0"}
    with_cuda = site.library()
    assert with_cuda.name.endswith("-cuda.so")
    assert "copy/cuda/copy.cu.o" in site.compiled()

    site.env["EMBMODS_CUDA"] = "0"
    assert site.library() == with_cuda


@pytest.mark.parametrize("has_headers", [True, False])
def test_the_binding_is_built_where_python_has_headers(site, has_headers):
    site.write("embmods/_native/csrc/python/binding.cpp", "")
    site.write("include/Python.h" if has_headers else "include/other.h", "")
    site.write(
        "embmods/__init__.py", "import sysconfig\nsysconfig.get_path = lambda name: 'include'"
    )
    library = site.library()
    assert len(list(library.parent.glob(f"{library.stem}.cpython-*.so"))) == has_headers
    assert library.exists()


def test_a_missing_compiler_gets_one_sentence(site):
    site.env["CXX"] = "absent"
    assert site.error() == (
        "embmods needs a C++20 compiler and found no 'absent': "
        "install g++ or clang++, or set CXX to one."
    )


def test_an_unwritable_cache_gets_one_sentence(site):
    # Below a file, since permissions do not stop root.
    cache = site.env["EMBMODS_BUILD_CACHE"] = site.write("file", "") / "cache"
    error = site.error()
    assert error.startswith(f"embmods could not build in {cache} (")
    assert error.endswith("set EMBMODS_BUILD_CACHE to a folder that you can write to.")
    assert "\n" not in error


def test_a_failed_build_shows_why_and_is_tried_again(site):
    site.install_compiler("bin/c++", "#!/bin/sh\necho no such flag >&2; exit 1")
    assert "no such flag" in site.error()
    site.install_compiler("bin/c++")
    assert site.library().read_text() == "built\n"


def test_eight_ranks_build_once(site):
    hold = site.write("hold", "")
    ranks = [site.start() for _ in range(8)]
    for rank in ranks:
        rank.stdout.readline()  # each is about to look for the library
    wait_until(site.compiled)
    hold.unlink()
    assert len({site.library(rank) for rank in ranks}) == 1
    assert site.builds() == 1


def test_a_killed_build_blocks_nobody(site):
    hold = site.write("hold", "")
    killed = site.start()
    try:
        wait_until(site.compiled)
        killed.send_signal(signal.SIGKILL)
        killed.communicate()
        assert not list(site.root.glob("cache/*.so"))
        # The next build starts while the compiler of the first still runs.
        second = site.start()
        wait_until(lambda: len(site.compiled()) == 2)
    finally:
        hold.unlink()
    assert site.library(second).read_text() == "built\n"


def test_import_is_silent_and_light():
    code = """
import sys, warnings, torch
before = set(sys.modules)
warnings.simplefilter("error")
import embmods
print(*set(sys.modules) - before)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    added = result.stdout.split()
    assert {name.split(".")[0] for name in added} - sys.stdlib_module_names <= {"embmods", "torch"}
    assert not {"torch._dynamo", "torch._inductor"} & set(added)


def test_python_m_embmods_names_the_library():
    output = subprocess.check_output([sys.executable, "-m", "embmods"], cwd=ROOT, text=True)
    assert embmods.library_path() in output
