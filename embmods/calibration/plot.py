"""The reliability plot of a calibration module."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from embmods._settings import as_int
from embmods.calibration.module import HistogramBinningCalibration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z_95 = 1.96


def plot_reliability(
    module: HistogramBinningCalibration, segment: int | None = None, num_points: int = 12
) -> "Figure":
    """Plot predicted against observed rate, before and after calibration.

    Before is the model's own ``sigmoid(logit)``. The data is what the module has counted, so the
    curve after is not a held-out result. Needs matplotlib, which the ``plot`` extra installs.

    Args:
        module: a module that has counted some examples.
        segment: ``v + 1`` for the segment value ``v``, 0 for the rest; by default all segments.
        num_points: into how many groups, at most, the examples are sorted by their prediction.

    Returns:
        A figure with the rates and their 95% intervals above, and the counts below.

    Example:
        >>> calibration = HistogramBinningCalibration()
        >>> logits = torch.randn(10_000)
        >>> calibration.update(logits, torch.bernoulli(torch.sigmoid(logits - 1)))
        >>> figure = plot_reliability(calibration)  # then figure.savefig("reliability.png")
    """
    from matplotlib.figure import Figure

    if as_int("num_points", num_points) < 1:
        raise ValueError(f"num_points is {num_points}, expected 1 or more")
    before, after, counts = _occupied_bins(module, segment)

    figure = Figure(figsize=(5.5, 6.5), layout="constrained")
    rates_axes, counts_axes = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    shown = []
    has_empty_groups = False
    for name, predictions, style in [("before", before, "C1s-"), ("after", after, "C0o-")]:
        predicted, observed, examples, evidence = _group(predictions, counts, num_points)
        errors = _wilson_errors(observed, evidence)
        rates_axes.errorbar(
            predicted, observed, errors, fmt=style, ms=4, lw=1, label=f"{name} calibration"
        )
        counts_axes.plot(predicted, examples, style, ms=4, lw=1)
        shown += [predicted, observed, observed + errors[1]]
        has_empty_groups |= int((observed == 0).sum()) > len(observed) // 4

    rates = torch.cat(shown)
    lowest, highest = rates[rates > 0].min().item(), rates.max().item()
    limits = (0.0, min(1.0, highest * 1.1))
    # A log scale spreads out rare events, but cannot show a group with no positives.
    if lowest < 0.01 and highest > 20 * lowest and not has_empty_groups:
        limits = (lowest / 2, min(1.0, highest * 2))
        rates_axes.set(xscale="log", yscale="log")
    rates_axes.plot(limits, limits, color="grey", ls="--", lw=1, zorder=0, label="perfect")
    rates_axes.set(xlim=limits, ylim=limits, ylabel="observed rate, with 95% interval")
    examples, positives, _ = counts.sum(1).tolist()
    scope = "All segments" if segment is None else f"Segment {segment}"
    totals = f"{examples:,.0f} examples counted, {positives:,.0f} positive"
    rates_axes.set_title(f"{scope}: {totals}" if module.num_segments else totals, size="medium")
    rates_axes.legend(loc="upper left")
    counts_axes.set(xlabel="predicted rate", ylabel="examples", ylim=(0, None))
    for axes in (rates_axes, counts_axes):
        axes.grid(alpha=0.3)
    return figure


def _occupied_bins(
    module: HistogramBinningCalibration, segment: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Predictions before and after calibration; and examples, positives and squared weights."""
    if not isinstance(module, HistogramBinningCalibration):
        raise TypeError(
            f"module has type {type(module).__name__}, expected HistogramBinningCalibration"
        )
    if segment is not None and as_int("segment", segment) not in range(module.num_segments + 1):
        raise IndexError(f"segment is {segment}, expected one in [0, {module.num_segments}]")
    histogram = module._histogram()
    segments, bins = (histogram.examples > 0).nonzero(as_tuple=True)
    if segment is not None:
        segments, bins = segments[segments == segment], bins[segments == segment]
    if len(bins) == 0:
        subject = "module" if segment is None else f"segment {segment}"
        raise ValueError(f"{subject} has counted no examples, expected an update before the plot")

    logits = histogram.mean_logits()[segments, bins] - math.log(module.positive_weight)
    device = module.bin_num_examples.device
    after = module(logits.to(device), segments.to(device) - 1)
    examples, positives = histogram.examples[segments, bins], histogram.positives[segments, bins]
    squares = examples * histogram.weight_of_one_example()[segments]
    return logits.sigmoid(), after.cpu(), torch.stack([examples, positives, squares])


def _group(
    predictions: Tensor, counts: Tensor, num_points: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each group of bins: predicted rate, observed rate, examples and effective examples."""
    order = predictions.argsort(stable=True)
    predictions, counts = predictions[order], counts[:, order]
    # Equal shares of the examples would crowd rare positives into the last group.
    mass = counts[0] * (predictions * (1 - predictions) + 1e-12).sqrt()
    groups = (
        ((mass.cumsum(0) - mass / 2) / mass.sum() * num_points).long().clamp(max=num_points - 1)
    )
    sums = torch.stack([groups.bincount(row) for row in (*counts, counts[0] * predictions)])
    examples, positives, squares, expected = sums[:, sums[0] > 0]
    return expected / examples, (positives / examples).clamp(0, 1), examples, examples**2 / squares


def _wilson_errors(rates: Tensor, examples: Tensor) -> Tensor:
    """How far Wilson's 95% interval reaches below and above each rate."""
    spread = Z_95**2 / examples
    centre = (rates + spread / 2) / (1 + spread)
    radius = (spread * rates * (1 - rates) + spread**2 / 4).sqrt() / (1 + spread)
    return torch.stack([rates - centre + radius, centre + radius - rates]).clamp(min=0)
