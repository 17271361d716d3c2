"""The default rule: corrections to the logit of growing freedom, averaged by their evidence."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from embmods.calibration.curve import NUM_KNOTS, rising_curve
from embmods.calibration.regression import fit_one, fit_segments
from embmods.calibration.tally import Histogram

# Neighbouring bins are pooled into cells: about this many hold equal shares of the data,
NUM_QUANTILES = 64
MAX_CELL_WIDTH = 0.5  # and in the tails more are added to keep them this narrow, in logits.
MAX_EVIDENCE = 1e9  # more examples than this change no fit, but cost the solver its precision

# A correction is a shift, a slope and waves. Each prior gives the typical size of the shift, the
# slope and the first wave, and the power of the frequency by which further waves shrink.
NUM_WAVES = 30
NUM_WAVES_WITH_SEGMENTS = 12  # each segment pays for them in time
SHARED_PRIORS = [
    (0.0, 0.0, 0.0, 0),
    (0.3, 0.0, 0.0, 0),
    (2.0, 0.0, 0.0, 0),
    (0.3, 0.1, 0.0, 0),
    (2.0, 0.5, 0.0, 0),
    (1.0, 0.3, 0.3, 2),
    (3.0, 1.0, 1.5, 2),
    (3.0, 1.0, 1.0, 1),
]
# How a segment may differ from the shared curve.
SEGMENT_PRIORS = [
    (0.0, 0.0, 0.0, 0),
    (0.15, 0.0, 0.0, 0),
    (0.4, 0.0, 0.0, 0),
    (1.0, 0.0, 0.0, 0),
    (3.0, 0.0, 0.0, 0),
    (0.3, 0.08, 0.0, 0),
    (0.8, 0.25, 0.0, 0),
    (0.6, 0.2, 0.3, 2),
    (3.0, 1.0, 1.0, 1),
]


def fit_curve(histogram: Histogram) -> Tensor:
    """The ``[segments, knots]`` corrections that :func:`curve_calibration` serves."""
    total = histogram.examples.sum()
    if not (total + histogram.positives.sum()).isfinite():
        raise ValueError("bin_num_examples or bin_num_positives is not finite, expected counts")
    if total <= 0:
        return histogram.examples.new_zeros(len(histogram.examples), NUM_KNOTS)
    cells = _pool_bins(histogram)
    logits = cells.mean_logits()
    examples, positives = _evidence(cells)
    pooled_examples, pooled_positives = examples.sum(0), positives.sum(0)
    pooled_logits = (examples * logits).sum(0) / pooled_examples
    seen = examples.sum(1) > 0
    is_segmented = bool(seen.sum() > 1)
    num_waves = NUM_WAVES_WITH_SEGMENTS if is_segmented else NUM_WAVES
    tails = _tails(pooled_logits, pooled_examples)
    features = torch.cat([_features(pooled_logits, pooled_examples, num_waves), tails], dim=1)

    # Under every prior the tails are free, so that a stray logit cannot tilt the whole curve.
    priors = pad(_variances(SHARED_PRIORS, num_waves), (0, tails.shape[1]), value=1.0)
    shared = fit_one(features, pooled_logits, pooled_examples, pooled_positives, priors)
    own = shared.new_zeros(len(examples), len(shared))
    if is_segmented:
        own_priors = pad(_variances(SEGMENT_PRIORS, num_waves), (0, tails.shape[1]))
        shared, own[seen] = fit_segments(
            features, logits[seen], examples[seen], positives[seen], own_priors, shared, priors
        )
    corrections = (shared + own) @ features.T

    # Where a segment has no data, the spread of all data says which parts of its curve matter.
    weights = examples + pooled_examples / pooled_examples.sum()
    return rising_curve(pooled_logits, pooled_logits + corrections, weights)


def _pool_bins(histogram: Histogram) -> Histogram:
    """Merge neighbouring bins into about a hundred cells, none of them empty."""
    examples, positives = histogram.examples.sum(0), histogram.positives.sum(0)
    # Rare positives carry most of the evidence, so each class places half of the cells.
    classes = torch.stack([positives, examples - positives]).clamp(min=0)
    mass = (classes / classes.sum(1, keepdim=True)).nan_to_num().mean(0)
    rank = (mass.cumsum(0) - mass / 2) * NUM_QUANTILES + histogram.middles / MAX_CELL_WIDTH
    # Bins that have decayed to nothing join a neighbour, or are left out at the ends.
    occupied = (examples > examples.max() * 1e-15).nonzero()[:, 0]
    # The odd offset keeps round shares of the data away from where rounding would decide.
    breaks = (rank[occupied] + math.pi).floor().diff() > 0
    first = torch.cat([occupied[:1], occupied[1:][breaks]])
    last = torch.cat([occupied[:-1][breaks], occupied[-1:]])
    span = slice(int(first[0]), int(last[-1]) + 1)  # most bins lie beyond all data
    starts_cell = torch.zeros_like(rank, dtype=torch.int64).index_fill_(0, first[1:], 1)
    cell_of_bin = starts_cell[span].cumsum(0)

    def pool(table: Tensor) -> Tensor:
        table = table[..., span]
        cells = table.new_zeros(*table.shape[:-1], len(first))
        return cells.scatter_add_(-1, cell_of_bin.expand_as(table), table)

    return Histogram(
        pool(histogram.examples),
        pool(histogram.positives),
        pool(histogram.logit_sums),
        histogram.squared_weights,
        histogram.lower_edges[first],
        histogram.upper_edges[last],
        pool(examples * histogram.middles) / pool(examples),
    )


def _evidence(cells: Histogram) -> tuple[Tensor, Tensor]:
    """The numbers of unweighted examples and positives that say as much as the weighted ones."""
    unit = cells.weight_of_one_example().clamp(min=cells.examples.sum() / MAX_EVIDENCE)[:, None]
    return cells.examples / unit, cells.positives.minimum(cells.examples) / unit


def _features(logits: Tensor, examples: Tensor, num_waves: int) -> Tensor:
    shares = examples / examples.sum()
    centred = logits - shares @ logits
    # A model whose logits hardly vary may need a far steeper slope.
    slope = centred * (1 + 1 / (shares @ centred.square() + 0.01)).sqrt()
    angles = torch.linspace(0, math.pi, len(logits), dtype=torch.float64, device="cpu")
    waves = torch.outer(angles, torch.arange(1, num_waves + 1, device="cpu")).cos()
    return torch.column_stack([torch.ones_like(logits), slope, waves])


def _tails(logits: Tensor, examples: Tensor) -> Tensor:
    """How far each cell lies beyond the bulk of the data: a column for each side that has any."""
    shares = examples.cumsum(0) / examples.sum()
    low, high = logits[torch.searchsorted(shares, shares.new_tensor([0.01, 0.99]))]
    margin = (high - low) / 2 + 1
    tails = torch.column_stack([low - margin - logits, logits - high - margin]).relu()
    return tails[:, tails.any(0)]


def _variances(priors: list[tuple[float, float, float, int]], num_waves: int) -> Tensor:
    shift, slope, wave, power = torch.tensor(priors, dtype=torch.float64, device="cpu").split(1, 1)
    frequencies = torch.arange(1, num_waves + 1, device="cpu")
    return torch.cat([shift, slope, wave / frequencies**power], dim=1).square()
