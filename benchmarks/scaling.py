"""Whether ten times the rows, or the inputs, takes at most twelve times the time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

import embmods
from benchmarks.case import Case
from benchmarks.measure import PASSES, Settings, passes
from benchmarks.timing import time_interleaved

FACTOR, LIMIT = 10, 12


class Growth(NamedTuple):
    case: str
    grown: str
    pass_name: str
    threads: int
    before: float
    after: float

    @property
    def met(self) -> bool:
        return self.after <= LIMIT * self.before

    def cells(self) -> list[str]:
        times = f"{1e3 * self.before:.1f}", f"{1e3 * self.after:.1f}"
        verdict = f"{self.after / self.before:.1f}x", "ok" if self.met else "MISS"
        return [self.case, self.grown, self.pass_name, str(self.threads), *times, *verdict]


HEADER = ["case", f"{FACTOR}x the", "pass", "threads", "ms", "ms after", "growth", "verdict"]


def measure_growth(case: Case, settings: Settings) -> Iterator[Growth]:
    shapes = {"rows": replace(case.shape, batch=FACTOR * case.shape.batch)}
    if case.shape.features:
        shapes["inputs"] = replace(case.shape, features=FACTOR * case.shape.features)
    for grown, shape in shapes.items():
        large = replace(case, shape=shape)
        for runs in zip(passes(case, settings), passes(large, settings), strict=True):
            small, big = (run.steps(run.workload.contenders["embmods"], "eager") for run in runs)
            for threads in settings.threads:
                torch.set_num_threads(threads)
                for run, steps in zip(runs, (small, big), strict=True):
                    run.check(steps[0]())
                for step in big:  # too slow for the timer's own warm-up to reach every size
                    step()
                times = time_interleaved(
                    {"before": small, "after": big},
                    5 * settings.seconds,
                    sizes=runs[0].sizes,
                    keep=1,
                    cuda=settings.device != "cpu",
                )
                name = PASSES[runs[0].trained is not None]
                yield Growth(case.name, grown, name, threads, *(t.median for t in times.values()))
        embmods.empty_cache()
