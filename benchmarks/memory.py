"""Measure resident memory on Linux: over many small calls, in the cache, and within one call."""

import argparse
import random
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import embmods

MIB = 1 << 20
WIDTH = 64


def resident_mib(field: str = "VmRSS") -> float:
    (kib,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def peak_mib() -> float:
    return resident_mib("VmHWM")


def start_afresh() -> float:
    """Empty the cache, reset the kernel's record of the peak, and return the resident size."""
    embmods.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    return resident_mib()


def calls(batch: int) -> dict[str, Callable[[Tensor], list[Tensor]]]:
    """For each module, a call on a ``[batch, WIDTH]`` tensor. The last result has a gradient."""
    rows, dims = [torch.randint(batch, (batch,))], [16, WIDTH - 16]
    ids, offsets = [torch.ones(batch * WIDTH, dtype=torch.int64)], [torch.arange(batch + 1) * WIDTH]
    select, select_cat = embmods.GroupedIndexSelect(), embmods.GroupedIndexSelectCat()
    permute = embmods.PermutePooledEmbeddings(dims, [1, 0, 1])
    regroup = embmods.RegroupPooledEmbeddings([["a", "b"]], [dims], [["b", "a"]], torch.bfloat16)
    slices = embmods.SliceScatter([[None, 8], [None, 0]], [[None, None], [None, 24]], dim=1)
    combine, calibrate = embmods.TBEInputCombiner(), embmods.HistogramBinningCalibration()
    return {
        "select": lambda x: select([x], rows),
        "select and cat": lambda x: [select_cat([x, x], rows * 2)],
        "permute": lambda x: [permute(x)],
        "regroup": lambda x: regroup([x]),
        "slice": lambda x: [slices([x, x])],
        "combine": lambda x: list(combine(ids, offsets, [x.view(-1)])),
        "calibrate": lambda x: [calibrate(x)],
    }


def small_calls(count: int) -> None:
    x, functions = torch.randn(4, WIDTH, requires_grad=True), list(calls(4).values())
    gradients = [torch.ones_like(function(x)[-1]) for function in functions]
    print("Small calls of all modules in turn, forward and backward")
    for step in range(1, count + 1):
        turn = step % len(functions)
        functions[turn](x)[-1].backward(gradients[turn])
        if step % max(count // 10, 1) == 0:
            print(f"  after {step:>9,} calls  {resident_mib():8.2f} MiB resident")


def changing_sizes(count: int, limit_mib: int) -> None:
    largest = limit_mib * MIB // 2
    source, rng = torch.ones(largest, dtype=torch.uint8), random.Random(0)
    copy, live = embmods.SliceScatter([[]], [[]]), {}
    copy([source])
    default_limit = embmods.set_cache_limit(limit_mib * MIB)
    before, most_cached = start_afresh(), 0
    for _ in range(count):
        live[rng.randrange(4)] = copy([source[: int(largest ** rng.random())]])
        most_cached = max(most_cached, embmods.cached_bytes())
    live.clear()
    peak, cached, full = peak_mib(), embmods.cached_bytes(), resident_mib()
    embmods.empty_cache()
    print(f"{count:,} outputs of 1 byte to {largest / MIB:g} MiB, four alive at a time")
    print(f"  cache limit          {limit_mib:8.2f} MiB (by default {default_limit / MIB:.0f})")
    print(f"  most in the cache    {most_cached / MIB:8.2f} MiB")
    print(f"  peak resident growth {peak - before:8.2f} MiB, live outputs included")
    print(f"  empty_cache() freed  {full - resident_mib():8.2f} MiB of {cached / MIB:.2f} cached")
    print(f"  left above the start {resident_mib() - before:8.2f} MiB")
    embmods.set_cache_limit(default_limit)


def changing_settings(count: int) -> None:
    x, dims, order = torch.randn(2, 200), [1] * 200, list(range(200))
    rng, before = random.Random(0), start_afresh()
    for _ in range(count):
        rng.shuffle(order)
        embmods.functional.permute_pooled_embeddings(x, dims, order)
    peak = peak_mib()
    embmods.empty_cache()
    print(f"{count:,} permutations of 200 features, each with a plan of its own")
    print(f"  peak resident growth {peak - before:8.2f} MiB")
    print(f"  left above the start {resident_mib() - before:8.2f} MiB, after empty_cache()")


def one_large_call(batch: int) -> None:
    x = torch.randn(batch, WIDTH)
    print("One forward call with an empty cache")
    for name, function in calls(batch).items():
        function(x)  # Starts the threads, and pages in the code.
        before = start_afresh()
        output = sum(result.nbytes for result in function(x)) / MIB
        growth = peak_mib() - before
        print(f"  {name:<15}{output:6.1f} MiB of output, peak {growth / output:.3f} times that")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--small-calls", type=int, default=1_000_000)
    parser.add_argument("--changing-calls", type=int, default=100_000)
    parser.add_argument("--cache-mib", type=int, default=32, help="the cache limit for those")
    parser.add_argument("--large-batch", type=int, default=1 << 18)
    options = parser.parse_args()
    small_calls(options.small_calls)
    changing_sizes(options.changing_calls, options.cache_mib)
    changing_settings(options.changing_calls)
    one_large_call(options.large_batch)


if __name__ == "__main__":
    main()
