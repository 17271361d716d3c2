"""``python -m embmods`` prints what a bug report needs."""

import platform
from importlib.metadata import distributions
from pathlib import Path

import torch

import embmods
from embmods._native.build import binding_beside

NO_BINDING = "not built, so small calls are slower: it needs Python's headers (Python.h)"


def main() -> None:
    version = next((found.version for found in distributions(name="embmods")), "source checkout")
    cpu_path, cuda_path = torch.ops.embmods.kernel_paths()
    binding = binding_beside(Path(embmods.library_path()))
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    print(f"embmods       {version}")
    print(f"torch         {torch.__version__}")
    print(f"python        {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"library       {embmods.library_path()}")
    print(f"binding       {binding if binding.exists() else NO_BINDING}")
    print(f"CPU kernels   {cpu_path}, {torch.get_num_threads()} threads")
    print(f"CUDA kernels  {cuda_path}")
    print(f"GPUs          {', '.join(gpus) or 'none'}")


if __name__ == "__main__":
    main()
