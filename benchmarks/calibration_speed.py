"""Time of calibration's forward, counting and update, beside FBGEMM and scikit-learn."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import torch
from sklearn.isotonic import IsotonicRegression

from benchmarks.calibration_data import draw_segments
from benchmarks.timing import time_interleaved
from embmods import HistogramBinningCalibration

NUM_BINS = 5000
SECONDS_PER_ROUND = 0.1


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    peer: Callable[[], object]
    target: float | None  # the least speed-up


def cases(size: int, num_segments: int) -> Iterator[Case]:
    logits, labels, _, values = draw_segments(0.7 * torch.randn(num_segments or 1), 0.05, size)
    jagged = (values, torch.ones(size, dtype=torch.int64)) if num_segments else (None, None)
    default = HistogramBinningCalibration(NUM_BINS, num_segments=num_segments)
    binned = HistogramBinningCalibration(
        NUM_BINS, num_segments=num_segments, bin_ctr_in_use_after=10, bin_ctr_weight_value=0.9
    )
    for module in (default, binned):
        module.update(logits, labels, *jagged)

    tables = (binned.bin_num_examples, binned.bin_num_positives)
    rule = (1.0, 0.0, 1.0, 10, 0.9)
    if num_segments:
        operator = torch.ops.fbgemm.histogram_binning_calibration_by_feature
        fbgemm = partial(operator, logits, *jagged, num_segments, *tables, NUM_BINS, *rule)
    else:
        fbgemm = partial(torch.ops.fbgemm.histogram_binning_calibration, logits, *tables, *rule)
    torch.testing.assert_close(
        binned(logits, *jagged).mean(), fbgemm()[0].mean(), rtol=1e-3, atol=0
    )

    update = partial(default.update, logits, labels, *jagged)
    if size == 4096:
        yield Case("count / FBGEMM forward", partial(update, refit=False), fbgemm, 1)
    else:
        target = 8 if size >= 1_000_000 else 2
        for name, module in [("default rule", default), ("FBGEMM's rule", binned)]:
            yield Case(
                f"forward, {name} / FBGEMM", partial(module, logits, *jagged), fbgemm, target
            )
    if size in (4096, 1_000_000):
        isotonic = partial(IsotonicRegression().fit, logits.numpy(), labels.numpy())
        yield Case("update / one isotonic fit", update, isotonic, None if size == 4096 else 5)


def report(rounds: int, max_size: int) -> bool:
    """Print the table, and return whether every target is met."""
    met = True
    torch.manual_seed(0)
    print(f"Microseconds on {torch.get_num_threads()} threads; median of up to {rounds} rounds\n")
    print("| embmods / peer | logits | segments | embmods | peer | speed-up | target |")
    print("|---" * 7 + "|")
    for num_segments in (0, 40):
        for size in (size for size in (4096, 5000, 100_000, 1_000_000) if size <= max_size):
            for case in cases(size, num_segments):
                calls = {"ours": [case.ours], "peer": [case.peer]}
                timings = time_interleaved(calls, SECONDS_PER_ROUND * rounds, rounds=rounds, keep=0)
                ours, peer = timings["ours"].median, timings["peer"].median
                met &= peer / ours >= (case.target or 0)
                print(
                    f"| {case.name} | {size:,} | {num_segments} | {1e6 * ours:,.0f} "
                    f"| {1e6 * peer:,.0f} | {peer / ours:.1f} | {case.target or ''} |",
                    flush=True,
                )
    return met
