"""Compiles ``csrc`` with ninja. It imports neither torch nor embmods, so setup.py can run it."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

HERE = Path(__file__).resolve().parent
IS_CHECKOUT = not (HERE / "csrc").is_dir()
SOURCES = HERE.parents[1] / "csrc" if IS_CHECKOUT else HERE / "csrc"

# In rising order: the linker keeps the first copy of an inline function, which must be the one
# that runs everywhere.
CPU_TARGETS = {"baseline": ""}
if platform.machine() == "x86_64":
    CPU_TARGETS["avx2"] = "-mavx2 -mf16c"
    CPU_TARGETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c"

DEFAULT_CUDA_ARCHITECTURES = ["80", "90", "100", "120"]


class BuildError(ImportError):
    """The native library could not be built. The message says what to do."""


def find_nvcc() -> str | None:
    if os.environ.get("EMBMODS_CUDA") == "0":
        return None
    toolkit = os.environ.get("CUDA_HOME")
    folders = [toolkit and f"{toolkit}/bin", os.environ.get("PATH"), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))


def is_strict() -> bool:
    return os.environ.get("EMBMODS_STRICT") == "1"


def library_stem(torch_root: Path) -> str:
    """The start of the library's file name, which changes whenever it must be built again."""
    torch_build = (torch_root / "version.py").read_text()
    digest = hashlib.sha256(f"{torch_build}{EXTENSION_SUFFIXES[0]}{is_strict()}".encode())
    for path in [Path(__file__), *sorted(SOURCES.rglob("*"))]:
        if path.suffix in (".py", ".h", ".cpp", ".cu"):
            digest.update(path.read_bytes())
    version = re.findall(r"__version__ = ['\"](.+)['\"]", torch_build)[0]
    return f"libembmods-torch{version}-{platform.machine()}-{digest.hexdigest()[:12]}"


def library_name(stem: str, cuda: bool) -> str:
    return f"{stem}-{'cuda' if cuda else 'cpu'}.so"


def binding_beside(library: Path) -> Path:
    """The Python binding, which is built only where Python has its headers."""
    return library.with_suffix(EXTENSION_SUFFIXES[0])


def install(built: Path, library: Path) -> None:
    """Copy a build into place. The library comes last and at once, as it marks a whole one."""
    if binding_beside(built).exists():
        shutil.copy(binding_beside(built), binding_beside(library))
    Path(shutil.copy(built, library.with_suffix(".partial"))).replace(library)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def cuda_architecture_flags(nvcc: str) -> list[str]:
    """Machine code for TORCH_CUDA_ARCH_LIST, else this machine's GPUs, else a default list."""
    supported = re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    chosen = [major + minor for major, minor in re.findall(r"(\d+)\.(\d)", listed)]
    if listed and not chosen:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is {listed!r}; set it to numbers, as '8.0;9.0'.")
    if not chosen and shutil.which("nvidia-smi"):
        found = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        chosen = [arch for arch in found.replace(".", "").split() if arch in supported]
    chosen = chosen or [arch for arch in DEFAULT_CUDA_ARCHITECTURES if arch in supported]
    # The PTX serves every later GPU, also where machines with different ones share a cache.
    oldest = min(80, *map(int, chosen))
    machine_code = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in sorted(set(chosen))]
    return [*machine_code, f"-gencode=arch=compute_{oldest},code=compute_{oldest}"]


@dataclass
class Build:
    """One way to compile the library. The tests' simulated grid adds its own flags."""

    torch_root: Path
    folder: Path
    nvcc: str | None
    extra_flags: list[str] = field(default_factory=list)
    cuda_on_host: bool = False

    def run(self) -> Path:
        """Bring the library in ``folder`` up to date, and return its path."""
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        if not shutil.which(compiler[0]):
            raise BuildError(
                f"embmods needs a C++20 compiler and found no '{compiler[0]}': "
                "install g++ or clang++, or set CXX to one."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text(self._ninja_file(compiler))
        if not (self.folder / "torch_headers.h").exists():
            (self.folder / "torch_headers.h").write_text('#include "runtime/torch.h"\n')
        ninja = [sys.executable, "-m", "ninja"] if importlib.util.find_spec("ninja") else ["ninja"]
        # Each job takes about a gigabyte.
        jobs = os.environ.get("MAX_JOBS") or str(min(8, os.cpu_count() or 1))
        result = subprocess.run(
            [*ninja, "--quiet", "-j", jobs],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            hint = " If nvcc failed, EMBMODS_CUDA=0 builds for the CPU alone." if self.nvcc else ""
            raise BuildError(f"{result.stdout}\nembmods did not compile: see above.{hint}")
        return self.folder / "libembmods.so"

    def _ninja_file(self, compiler: list[str]) -> str:
        def words(*items: object) -> str:
            return shlex.join(map(str, items)).replace("$", "$$")

        def escaped(path: Path) -> str:
            return re.sub(r"([$ :])", r"$\1", str(path))

        warnings = ["-Wall", "-Wextra", *(["-Werror"] if is_strict() else [])]
        defines = [f"-I{SOURCES}", "-DNDEBUG"]
        if self.nvcc or self.cuda_on_host:
            defines.append("-DEMBMODS_WITH_CUDA")
        common = ["-std=c++20", "-fPIC", "-fvisibility=hidden", *warnings, *defines]
        # Without contraction, every vector width gives the same bits.
        maths = ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
        torch_lib = self.torch_root / "lib"
        host = ["-O2", *common, "-isystem", self.torch_root / "include", *self.extra_flags]
        link = [*self.extra_flags, f"-L{torch_lib}", f"-Wl,-rpath,{torch_lib}"]
        lines = [
            f"cxx = {words(*compiler)}",
            f"host = {words(*host)}",
            f"kernel = {words('-O3', *common, *maths, *self.extra_flags)}",
            "rule compile",
            "  command = $cxx $flags -MMD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "rule link",
            "  command = $cxx -shared $in -o $out $flags -lc10 -ltorch_cpu",
            "build torch_headers.h.gch: compile torch_headers.h",
            "  flags = $host -x c++-header",
        ]
        objects = []

        def add(source: Path, rule: str, flags: str, suffix: str = "", after: str = "") -> None:
            objects.append(f"{source.relative_to(SOURCES).as_posix()}{suffix}.o")
            lines.append(f"build {objects[-1]}: {rule} {escaped(source)}{after}")
            lines.append(f"  flags = {flags}")

        python_headers = Path(sysconfig.get_path("include"))
        binding = SOURCES / "python" / "binding.cpp"
        has_lock = not sysconfig.get_config_var("Py_GIL_DISABLED")  # The binding counts on it.
        if binding.exists() and has_lock and (python_headers / "Python.h").exists():
            lines += [
                f"build binding.o: compile {escaped(binding)}",
                f"  flags = $host {words('-isystem', python_headers)}",
                f"build {binding_beside(Path('libembmods.so'))}: link binding.o",
                f"  flags = {words(*link)} -ltorch_python",
            ]
        for source in sorted(set(SOURCES.glob("*/*.cpp")) - {binding}):
            add(source, "compile", "$host -include torch_headers.h", after=" | torch_headers.h.gch")
        if self.cuda_on_host:
            for source in sorted(SOURCES.glob("*/cuda/*.cu")):
                add(source, "compile", "$kernel -x c++")
        elif self.nvcc:
            nvcc = [self.nvcc, "-std=c++17", "-O3", *cuda_architecture_flags(self.nvcc), *defines]
            nvcc += ["--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
            if is_strict():
                nvcc += ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]
                nvcc += [f"-Xcompiler={','.join(warnings)}"]
            lines += ["rule nvcc", f"  command = {words(*nvcc)} -MMD -MF $out.d -c $in -o $out"]
            lines += ["  depfile = $out.d"]
            for source in sorted(SOURCES.glob("*/cuda/*.cu")):
                add(source, "nvcc", "")
            link += [*_cuda_library_folders(self.nvcc), "-lcudart_static", "-ldl", "-lrt"]
        for target, flags in CPU_TARGETS.items():
            for source in sorted(SOURCES.glob("*/cpu/*.cpp")):
                add(source, "compile", f"$kernel {flags} -DEMBMODS_TARGET={target}", f".{target}")
        lines += [f"build libembmods.so: link {' '.join(objects)}", f"  flags = {words(*link)}", ""]
        return "\n".join(lines)


def _cuda_library_folders(nvcc: str) -> list[str]:
    """Ask nvcc itself: it may be a wrapper, far from its toolkit."""
    steps = subprocess.run([nvcc, "--dryrun", "x.o"], capture_output=True, text=True).stderr
    return [flag for line in re.findall(r"LIBRARIES=(.*)", steps) for flag in shlex.split(line)]
