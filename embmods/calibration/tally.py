"""The running sums of a calibration module, and what can be read from them."""

from typing import NamedTuple

import torch
from torch import Tensor

# The native kernels spread the default rule's bins and knots evenly between these.
MIN_LOGIT, MAX_LOGIT = -32.0, 16.0
SUMMED_LOGIT_LIMIT = 64.0  # they clamp each logit to this size before they sum it


class Tally(NamedTuple):
    """Sums over the examples seen, in the order in which the update operator takes them."""

    bin_num_examples: Tensor
    bin_num_positives: Tensor
    bin_logit_sums: Tensor
    squared_weights: Tensor  # [segments, 2]: of the positives, of the negatives
    num_skipped: Tensor


def empty_tally(num_bins: int, num_segments: int, device: torch.device | str | None) -> Tally:
    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=device)

    size = (num_segments + 1) * num_bins
    return Tally(
        zeros(size), zeros(size), zeros(size), zeros(num_segments + 1, 2), zeros().to(torch.int64)
    )


class Histogram(NamedTuple):
    """A tally as ``[segments, bins]`` tables on the CPU."""

    examples: Tensor
    positives: Tensor
    logit_sums: Tensor
    squared_weights: Tensor
    lower_edges: Tensor  # of each bin, as probabilities
    upper_edges: Tensor
    middles: Tensor  # as logits

    @classmethod
    def of(cls, tally: Tally, boundaries: Tensor | None, even_in_logit: bool) -> "Histogram":
        squares = tally.squared_weights.cpu()
        examples, positives, logit_sums = (t.cpu().view(len(squares), -1) for t in tally[:3])
        edges = torch.linspace(0, 1, examples.shape[1] + 1, dtype=torch.float64, device="cpu")
        if boundaries is not None:
            edges[1:-1] = boundaries
        elif even_in_logit:
            edges[1:-1] = torch.sigmoid(MIN_LOGIT + edges[1:-1] * (MAX_LOGIT - MIN_LOGIT))
        lower, upper = edges[:-1], edges[1:]
        middles = _logit((lower + upper) / 2)
        return cls(examples, positives, logit_sums, squares, lower, upper, middles)

    def mean_logits(self) -> Tensor:
        """The mean logit of each bin, or its middle where that is not known."""
        return torch.where(self._has_sums(), self.logit_sums / self.examples, self.middles)

    def weight_of_one_example(self) -> Tensor:
        """For each segment, how much weight carries the evidence of one unweighted example."""
        counts = torch.stack([self.positives, self.examples - self.positives]).clamp(min=0)
        totals = counts.sum(2).T
        # Counts that were copied in have no squared weights: take them as unweighted.
        squares = self.squared_weights + (counts * ~self._has_sums()).sum(2).T
        overall = _dispersion(totals.sum(0), squares.sum(0))
        overall = torch.where((overall > 0) & overall.isfinite(), overall, 1.0)
        # Never less than overall, so that the evidence of a segment no longer seen decays.
        return _dispersion(totals, squares).nan_to_num(nan=0.0, posinf=0.0).maximum(overall)

    def _has_sums(self) -> Tensor:
        """False for empty bins, and for counts that were copied in without their logit sums."""
        means = self.logit_sums / self.examples
        rounding = 1e-5
        lowest = _logit(self.lower_edges * (1 - rounding)) - rounding
        highest = _logit(self.upper_edges * (1 + rounding)) + rounding
        return (means >= lowest) & (means <= highest) & self.squared_weights.any(1, keepdim=True)


def _logit(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(max=1).logit().clamp(-SUMMED_LOGIT_LIMIT, SUMMED_LOGIT_LIMIT)


def _dispersion(totals: Tensor, squares: Tensor) -> Tensor:
    """The variance of a weighted rate, relative to that of as many unweighted examples."""
    typical_weights = squares / totals
    typical_weights = torch.where(totals > 0, typical_weights, typical_weights.flip(-1))
    # The rarer class decides: its weight counts with the share of the other one.
    return (typical_weights * totals.flip(-1)).sum(-1) / totals.sum(-1)
