"""The calling modes: eager, scripted and compiled."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.calls import Batch, Gradients, tensors_in
from benchmarks.timing import time_interleaved

MODES = ["eager", "scripted", "compiled"]


def compile_for(call: Callable[..., Any], batches: list[Batch]) -> Callable[..., Any]:
    """One graph for all batches, with every size fixed that is the same in all of them."""
    from torch._inductor import config  # slow to import

    for tensors in zip(*(tensors_in(batch.args) for batch in batches), strict=True):
        if len({len(x) for x in tensors}) > 1:
            for x in tensors:
                torch._dynamo.maybe_mark_dynamic(x, 0)
    logging.getLogger("torch._dynamo").setLevel(logging.CRITICAL)  # failures go into the table
    config.compile_threads = 1  # no workers in the background of the timing
    # Inductor tunes a kernel for the sizes and threads that it first sees, so cache each apart.
    size = sum(x.numel() for x in tensors_in(batches[0].args))
    torch.compiler.config.cache_key_tag = f"{size} {torch.get_num_threads()}"
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(call, fullgraph=True)


class _Empty(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return -x


@cache
def empty_call(backward: bool, device: str) -> tuple[float, float]:
    """Seconds for an eager call on one element, and how many more it takes when compiled."""
    batch = Batch((torch.ones(1, device=device),), 0 if backward else None, Gradients())
    compiled = batch.step(compile_for(_Empty(), [batch]))
    compiled()
    calls = {"compiled": [compiled], "eager": [batch.step(_Empty())]}
    times = time_interleaved(calls, cuda=device != "cpu")
    return times["eager"].median, max(times["compiled"].median - times["eager"].median, 0)
