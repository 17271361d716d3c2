"""Serving calibrated probabilities under both rules. A shape's features are its segments."""

import math
import random
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, bfloat16, float16, nn

from benchmarks.case import Args, Case, Contender, Shape, Workload, log_uniform, operator_case
from embmods import HistogramBinningCalibration
from embmods.calibration.tally import MAX_LOGIT, MIN_LOGIT

NUM_BINS, POSITIVE_WEIGHT, IN_USE_AFTER, BLEND = 5000, 0.4, 10, 0.9


class Plain(nn.Module):
    def __init__(self, module: HistogramBinningCalibration) -> None:
        super().__init__()
        self.shift, self.num_segments = math.log(module.positive_weight), module.num_segments

    def in_segment(
        self, at: Tensor, stride: int, values: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        if values is None or lengths is None:
            return at
        value = values.index_select(0, (lengths.cumsum(0) - 1).clamp(min=0))
        known = (lengths == 1) & (value >= 0) & (value < self.num_segments)
        return at.add((value + 1) * known, alpha=stride)


class PlainCurve(Plain):
    def __init__(self, module: HistogramBinningCalibration) -> None:
        super().__init__(module)
        self.knots, self.low = module.curve.size(1), float(MIN_LOGIT)
        self.density = (self.knots - 1) / (MAX_LOGIT - MIN_LOGIT)
        self.curve = module.curve.flatten().float()
        self.rise = self.curve.roll(-1) - self.curve

    def forward(self, logits: Tensor, values: Tensor | None, lengths: Tensor | None) -> Tensor:
        z = logits.float() + self.shift
        position = ((z - self.low) * self.density).clamp(0, self.knots - 1)
        left = position.long()
        at = self.in_segment(left, self.knots, values, lengths)
        z = z + self.curve.index_select(0, at)
        return z.addcmul(self.rise.index_select(0, at), position - left).sigmoid()


class PlainBins(Plain):
    """FBGEMM's rule, with each bin's blend worked out beforehand."""

    boundaries: Tensor | None

    def __init__(self, module: HistogramBinningCalibration) -> None:
        super().__init__(module)
        self.num_bins = module.num_bins
        self.boundaries = None if module.bin_boundaries is None else module.bin_boundaries.float()
        used = module.bin_num_examples > IN_USE_AFTER
        rates = module.bin_num_positives / module.bin_num_examples
        self.base, self.share = torch.where(used, BLEND * rates, 0).float(), 1 - BLEND * used

    def with_ids(
        self, logits: Tensor, values: Tensor | None, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        p, boundaries = (logits.float() + self.shift).sigmoid(), self.boundaries
        if boundaries is None:
            bins = (p.detach() * self.num_bins).ceil_().sub_(1).clamp(min=0).long()
        else:
            bins = torch.searchsorted(boundaries, p)
        at = self.in_segment(bins, self.num_bins, values, lengths)
        return self.base.index_select(0, at).addcmul(self.share.index_select(0, at), p), at

    def forward(self, logits: Tensor, values: Tensor | None, lengths: Tensor | None) -> Tensor:
        return self.with_ids(logits, values, lengths)[0]


class Fbgemm(nn.Module):
    boundaries: Tensor | None

    def __init__(self, module: HistogramBinningCalibration) -> None:
        super().__init__()
        self.tables = module.bin_num_examples, module.bin_num_positives
        self.boundaries, self.num_segments = module.bin_boundaries, module.num_segments
        self.num_bins, self.weight, self.rule = NUM_BINS, POSITIVE_WEIGHT, (IN_USE_AFTER, BLEND)

    def forward(self, logits: Tensor, values: Tensor | None, lengths: Tensor | None) -> Tensor:
        if values is None or lengths is None:
            return torch.ops.fbgemm.histogram_binning_calibration(
                logits, *self.tables, self.weight, 0.0, 1.0, *self.rule
            )[0]
        head, boundaries = (logits, values, lengths, self.num_segments), self.boundaries
        if boundaries is None:
            return torch.ops.fbgemm.histogram_binning_calibration_by_feature(
                *head, *self.tables, self.num_bins, self.weight, 0.0, 1.0, *self.rule
            )[0]
        return torch.ops.fbgemm.generic_histogram_binning_calibration_by_feature(
            *head, *self.tables, boundaries, self.weight, *self.rule
        )[0]


def binned_module(num_segments: int, uneven: bool) -> HistogramBinningCalibration:
    """Its tables are smooth, so that a logit which rounds into the next bin changes little."""
    p = torch.linspace(0, 1, NUM_BINS + 1, dtype=torch.float64)[1:]
    module = HistogramBinningCalibration(
        NUM_BINS,
        num_segments=num_segments,
        bin_boundaries=p[:-1] ** 2 if uneven else None,
        positive_weight=POSITIVE_WEIGHT,
        bin_ctr_in_use_after=IN_USE_AFTER,
        bin_ctr_weight_value=BLEND,
    )
    examples = 100 * (1 - p).repeat(num_segments + 1)
    module.bin_num_examples.copy_(examples)
    module.bin_num_positives.copy_(examples * (p * torch.rand(num_segments + 1, 1)).flatten())
    return module


def build(
    shape: Shape, default_rule: bool = False, uneven: bool = False, operator: str | None = None
) -> Workload:
    segments = shape.features
    if operator or uneven:  # each of FBGEMM's operators either takes segments or does not
        segments = 0 if operator == "histogram_binning_calibration" else max(segments, 1)
    logits = (1.5 * torch.randn(shape.batch) - 1).to(shape.dtype)
    lengths = (torch.arange(shape.batch) == 0).long() | (torch.rand(shape.batch) < 0.9)
    values = torch.randint(max(segments, 1), (shape.batch,))

    def arguments(batch: int) -> Args:
        if not segments:
            return logits[:batch], None, None
        return logits[:batch], values[: int(lengths[:batch].sum())], lengths[:batch]

    ours = binned = binned_module(segments, uneven)
    plain_bins = PlainBins(binned)
    if default_rule:
        ours = HistogramBinningCalibration(num_segments=segments, positive_weight=POSITIVE_WEIGHT)
        seen = 1.5 * torch.randn(20_000) - 1
        segment_values = torch.randint(segments, seen.shape) if segments else None
        with torch.device("cpu"):  # the usual default device, whichever one the tables are on
            ours.update(seen, (seen / 2).sigmoid().bernoulli(), segment_values, downsampled=True)
    contenders = {
        "embmods": Contender(ours),
        "plain": Contender(PlainCurve(ours) if default_rule else plain_bins),
        "fbgemm": Contender(Fbgemm(binned), checked=not default_rule),
    }
    workload = Workload(arguments, contenders, pieces=1, exact=False)
    if operator is None:
        return workload

    def operator_arguments(logits: Tensor, values: Tensor, lengths: Tensor) -> Args:
        tables = binned.bin_num_examples, binned.bin_num_positives
        if not segments:
            return logits, *tables, POSITIVE_WEIGHT, 0.0, 1.0, IN_USE_AFTER, BLEND
        even = NUM_BINS, POSITIVE_WEIGHT, 0.0, 1.0
        bins = (binned.bin_boundaries, POSITIVE_WEIGHT) if uneven else even
        return logits, values, lengths, segments, *tables, *bins, IN_USE_AFTER, BLEND

    workload = workload.for_operator(operator, operator_arguments)
    with_ids = {"plain": Contender(plain_bins.with_ids)}
    return replace(workload, contenders=workload.contenders | with_ids)


def draw(rng: random.Random) -> Shape:
    """In float32 only: the operators bin rounded logits, which the module does not."""
    segments = rng.choice([0, log_uniform(rng, 1, 100)])
    return Shape(log_uniform(rng, 1, 2_000_000), segments)


default = partial(Case, "calibrate_default", partial(build, default_rule=True))
bins = partial(Case, "calibrate_bins", build)
boundaries = partial(Case, "calibrate_boundaries", partial(build, uneven=True))
operator = partial(operator_case, builder=build, backward=False)
CASES = [
    default(Shape(1, 0), backward=False),
    default(Shape(5000, 40), all_modes=True),
    default(Shape(1_000_000, 0)),
    default(Shape(100_000, 0, dtype=float16), backward=False),
    bins(Shape(1, 0), backward=False),
    bins(Shape(5000, 0), all_modes=True),
    bins(Shape(100_000, 0, dtype=bfloat16), backward=False),
    bins(Shape(1_000_000, 40)),
    boundaries(Shape(100_000, 40), backward=False),
    operator("histogram_binning_calibration", shape=Shape(100_000, 0)),
    operator("histogram_binning_calibration_by_feature", shape=Shape(5000, 40)),
    operator(
        "generic_histogram_binning_calibration_by_feature", shape=Shape(5000, 40), uneven=True
    ),
]
SCALING = [case(Shape(16_000_000, 0), backward=False) for case in (default, bins)]
