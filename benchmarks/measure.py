"""Running one case: prepare the contenders, check them, then time them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import embmods
from benchmarks.calls import Batch, Gradients, Step, check, tensors_in
from benchmarks.case import MIB, Case, Contender, Workload
from benchmarks.modes import compile_for, empty_call
from benchmarks.results import Row
from benchmarks.timing import peak_memory, time_interleaved

BATCH_SHARES = [1.0, 0.77, 0.93, 0.68, 0.85]  # of a case's batch size, from call to call
PASSES = ["forward", "backward"]  # "backward" is forward with backward
PEERS = ["plain", "fbgemm", "compile"]


@dataclass(frozen=True)
class Settings:
    modes: list[str]
    passes: list[str]
    threads: list[int]
    peers: list[str]
    device: str = "cpu"
    seconds: float = 0.2
    compile_limit: int = 32
    timed: bool = True


class Pass:
    """The calls of one workload, forward alone or with backward."""

    def __init__(self, case: Case, workload: Workload, backward: bool, device: str) -> None:
        self.workload, self.device = workload, device
        self.trained = workload.trained if backward else None
        batch = case.shape.batch  # a compiled graph treats size 1 apart, so only batch 1 has it
        self.sizes = [max(round(batch * share), min(batch, 2)) for share in BATCH_SHARES]
        self.arguments = [workload.arguments(size) for size in self.sizes]
        self.gradients = Gradients()
        self._batches: dict[object, list[Batch]] = {}

    def batches(self, contender: Contender) -> list[Batch]:
        if contender.adapt not in self._batches:
            with torch.device(self.device):
                adapted = [contender.adapt(*a) if contender.adapt else a for a in self.arguments]
            self._batches[contender.adapt] = [
                Batch(args, self.trained, self.gradients) for args in adapted
            ]
        return self._batches[contender.adapt]

    def steps(self, contender: Contender, mode: str) -> list[Step]:
        call: Callable[..., Any] = contender.call
        batches = self.batches(contender)
        if mode == "scripted":
            call = torch.jit.script(call)
        elif mode == "compiled":
            call = compile_for(call, batches)
        steps = [batch.step(call) for batch in batches]
        if mode != "eager":
            for step in steps:  # both compile during their first calls
                step()
        return steps

    @cached_property
    def expected(self) -> Any:
        args = self.arguments[0]
        if self.trained is not None:  # in float32, where sums of gradients do not stall
            wide = {x: x.float() for x in set(tensors_in(args[self.trained]))}
            args = tree_map_only(Tensor, lambda x: wide.get(x, x), args)
        plain = self.workload.contenders["plain"].call
        return Batch(args, self.trained, self.gradients).step(plain)()

    def bytes_written(self, result: Any) -> int:
        """A gradient that is a view of the incoming one costs no writing."""
        incoming = {x.untyped_storage().data_ptr() for x in self.gradients.values.values()}
        fresh = [x for x in tensors_in(result) if x.untyped_storage().data_ptr() not in incoming]
        return sum(x.nbytes for x in fresh)

    def check(self, result: Any) -> None:
        exact = self.workload.exact
        if self.trained is None:
            check(result, self.expected, exact, same_dtype=exact)
        else:
            check(result[0], self.expected[0], exact, same_dtype=False)
            check(result[1], self.expected[1], exact, same_dtype=False, is_sum=True)


def copies(num_bytes: list[int], device: str) -> list[Step]:
    """The floor: copies between two buffers whose pages are mapped already."""
    source, target = (torch.ones(max(num_bytes) // 4, device=device) for _ in range(2))
    return [partial(target[: n // 4].copy_, source[: n // 4]) for n in num_bytes]


def line_up(
    workload: Workload, mode: str, settings: Settings
) -> tuple[dict[str, tuple[Contender, str]], dict[str, str]]:
    """The contenders with their modes, and the reason for each one that is left out."""
    wanted = {"embmods", *settings.peers}
    entries = {
        name: (contender, mode)
        for name, contender in workload.contenders.items()
        # Compiling is slow, so it is for each library's main spelling only.
        if (name if mode == "compiled" else name.split(":")[0]) in wanted
    }
    if "compile" in wanted and mode == "eager":
        if workload.pieces > settings.compile_limit:
            return entries, {"compile": f"not tried on over {settings.compile_limit} inputs"}
        entries["compile"] = workload.contenders["plain"], "compiled"
    return entries, {}


def measure_row(case: Case, run: Pass, mode: str, settings: Settings) -> Row:
    cuda, backward = settings.device != "cpu", run.trained is not None
    entries, left_out = line_up(run.workload, mode, settings)
    calls = {}
    for name, (contender, its_mode) in entries.items():
        try:
            steps = run.steps(contender, its_mode)
            result = steps[0]()
            if contender.checked:
                run.check(result)
            calls[name] = steps
            del result
        except Exception as error:
            left_out[name] = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:90]
    row = Row(case.name, PASSES[backward], mode, torch.get_num_threads(), left_out)
    shortest = overhead = 0.0
    if any(entries[name][1] == "compiled" for name in calls):
        shortest, overhead = empty_call(backward, settings.device)
    if "embmods" not in calls or not settings.timed:
        return row

    written = [run.bytes_written(step()) for step in calls["embmods"]]
    times = time_interleaved(
        calls | {"copy": copies(written, settings.device)},
        settings.seconds,
        sizes=run.sizes,
        keep=3 if written[0] <= 32 * MIB else 1,
        peers=calls.keys() - {"embmods"},
        cuda=cuda,
    )
    for name in calls:
        if entries[name][1] == "compiled":
            times[name] = times[name]._replace(median=max(times[name].median - overhead, shortest))
    narrow = run.workload.narrow_table_bytes
    row = replace(row, times=times, written=sum(written) // len(written), narrow_table=narrow)
    peaks = {name: peak_memory(calls[name][0], cuda) for name in ["embmods", *row.peers[:1]]}
    return replace(row, peak_bytes=peaks, compile_overhead=overhead)


def passes(case: Case, settings: Settings) -> Iterator[Pass]:
    with torch.device(settings.device):
        workload = case.build()
    for name in settings.passes:
        if name == "forward" or case.backward:
            yield Pass(case, workload, name == "backward", settings.device)


def measure(case: Case, settings: Settings) -> Iterator[Row]:
    modes = [mode for mode in settings.modes if mode == "eager" or case.all_modes]
    for run in passes(case, settings) if modes else ():
        for threads in [case.threads] if case.threads else settings.threads:
            torch.set_num_threads(threads)
            for mode in modes:
                yield measure_row(case, run, mode, settings)
    embmods.empty_cache()  # no case starts with another's buffers, or its graphs
    if "compile" in settings.peers or "compiled" in modes:
        torch.compiler.reset()
