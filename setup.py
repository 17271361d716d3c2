"""Ships the sources in the package, and compiles them against the user's own torch."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py


def find_users_torch() -> Path | None:
    """Look past pip's build isolation, which works through environment variables (hence -E)."""
    locate = "import importlib.util as u; print(u.find_spec('torch').origin)"
    found = subprocess.run([sys.executable, "-E", "-c", locate], capture_output=True, text=True)
    return Path(found.stdout.strip()).parent if found.returncode == 0 else None


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "embmods", "_native")
        shutil.rmtree(package / "csrc", ignore_errors=True)
        shutil.copytree("csrc", package / "csrc")
        for stale in package.glob("*.so"):
            stale.unlink()
        torch_root = find_users_torch()
        if torch_root is None:
            return  # The first import builds the library.
        build = runpy.run_path("embmods/_native/build.py")
        nvcc, stem = build["find_nvcc"](), build["library_stem"](torch_root)
        folder = Path(self.build_lib).absolute().parent / stem
        try:
            library = build["Build"](torch_root, folder, nvcc).run()
        except build["BuildError"] as error:
            sys.exit(str(error))
        build["install"](library, package / build["library_name"](stem, nvcc is not None))
        shutil.rmtree(folder)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    packages=find_packages(include=["embmods*"]),
    package_data={"embmods": ["py.typed"]},
    cmdclass={"build_py": BuildWithLibrary},
    distclass=NativeDistribution,
)
