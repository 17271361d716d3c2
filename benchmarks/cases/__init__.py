"""Each family has its fixed ``CASES``, its ``SCALING`` cases and a ``draw`` of random shapes."""

import random
from dataclasses import replace
from itertools import cycle, islice

from benchmarks.case import Case
from benchmarks.cases import calibrate, combine, fused, permute, regroup, select, slices

FAMILIES = [select, permute, regroup, slices, combine, calibrate, fused]
FIXED: list[Case] = [case for family in FAMILIES for case in family.CASES]
SCALING: list[Case] = [case for family in FAMILIES for case in family.SCALING]


def drawn(seed: int, threads: list[int], count: int = 30) -> list[Case]:
    """Kinds of the fixed cases in shapes that nobody tuned for, each at one thread count."""
    rng = random.Random(seed)
    cases = []
    for family in islice(cycle(FAMILIES), count):
        case = rng.choice(family.CASES)
        backward = any(other.backward for other in family.CASES if other.kind == case.kind)
        shape, thread_count = family.draw(rng), threads[int(rng.random() * len(threads))]
        cases.append(
            replace(case, shape=shape, backward=backward, all_modes=False, threads=thread_count)
        )
    return cases
