"""Interleaved timing, and peak memory."""

import gc
import os
import statistics
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, cycle, islice
from time import perf_counter
from typing import NamedTuple

import torch

MIN_ROUNDS = 3
WARM_UP_SECONDS = 0.3
SHORT_CALL_SECONDS = 0.002
# Times the fastest peer. The first sample may still pay for fresh pages, so it needs a wider gap.
FAR_BEHIND_AT_FIRST, FAR_BEHIND = 10, 2.5


class Timing(NamedTuple):
    median: float  # seconds for one call
    spread: float  # half the interquartile range, as a share of the median
    samples: int

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        if len(samples) == 1:
            return Timing(samples[0], 0.0, 1)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return Timing(median, (high - low) / 2 / median, len(samples))


class _Loop:
    """Calls in rotation, whose last results stay alive."""

    def __init__(
        self, calls: Sequence[Callable[[], object]], sizes: Sequence[int], keep: int, cuda: bool
    ) -> None:
        self.steps = cycle(zip(calls, sizes, strict=True))
        self.mean_size, self.period = statistics.fmean(sizes), len(calls)
        self.alive: deque[object] = deque(maxlen=keep)
        self.wait = torch.cuda.synchronize if cuda else lambda: None
        self.samples: list[float] = []
        warm_up = [self.run(1)]
        # Judged by the quickest call, as the first ones may pay for fresh pages.
        while len(warm_up) < self.period + keep and len(warm_up) * min(warm_up) < WARM_UP_SECONDS:
            warm_up.append(self.run(1))
        self.best = min(warm_up)

    def run(self, count: int) -> float:
        """Seconds for one call of the mean size."""
        steps, keep = list(islice(self.steps, count)), self.alive.append
        self.wait()
        start = perf_counter()
        for call, _ in steps:
            keep(call())
        self.wait()
        return (perf_counter() - start) * self.mean_size / sum(size for _, size in steps)

    def take_turn(self, seconds: float) -> None:
        count = max(round(seconds / self.best), 1)
        if self.best < SHORT_CALL_SECONDS:
            self.run(1)  # the others have pushed its data out of the processor's cache
            # Whole periods, since a short call's time is not in proportion to its size.
            count += -count % self.period
        self.samples.append(self.run(count))
        self.best = min(self.best, self.samples[-1])


def time_interleaved(
    calls: Mapping[str, Sequence[Callable[[], object]]],
    seconds: float = 0.2,
    *,
    rounds: int = 9,
    sizes: Sequence[int] = (1,),
    keep: int = 3,
    peers: Collection[str] = (),
    cuda: bool = False,
) -> dict[str, Timing]:
    """Time contenders in turns, so that a change in the machine's speed reaches all of them.

    Args:
        calls: for each contender, one call for each of ``sizes``. They are made in rotation.
        seconds: the budget for all together. Slow calls overrun it to get three samples.
        rounds: the most samples for each contender.
        sizes: the work in each call. Times are given for the mean size.
        keep: how many earlier results of a contender are alive during its call.
        peers: those that drop out early when they are far behind the fastest of them.
        cuda: whether to wait for the device around each turn.
    """
    gc.disable()
    try:
        loops = {name: _Loop(steps, sizes, keep, cuda) for name, steps in calls.items()}
        active, deadline = list(loops), perf_counter() + seconds
        for done in range(1, rounds + 1):
            for name in active if done % 2 else reversed(active):
                loops[name].take_turn(seconds / rounds / len(active))
            gap = FAR_BEHIND_AT_FIRST if done == 1 else FAR_BEHIND
            limit = gap * min((loops[name].best for name in peers), default=0)
            active = [name for name in active if name not in peers or loops[name].best <= limit]
            if done >= MIN_ROUNDS and perf_counter() > deadline:
                break
    finally:
        gc.enable()
    return {name: Timing.of(loop.samples) for name, loop in loops.items()}


def peak_memory(call: Callable[[], object], cuda: bool = False) -> int:
    """The most bytes that the call's tensors take at one time, its result included."""
    if cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
