"""Generated click data whose true probabilities are known, and models that get them wrong."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SPREAD = 1.2  # the standard deviation of the true logits

# A model's logit, from the true logit and its distance to the mean.
MODELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "right": lambda true, centred: true,
    "shifted": lambda true, centred: true + 1,
    "overconfident": lambda true, centred: 2 * true,
    "bent": lambda true, centred: true + 0.5 * torch.sin(1.5 * centred) + 0.7 * centred.relu(),
    "heavy-tailed": lambda true, centred: true + 0.3 * centred**3,
}


class Sample(NamedTuple):
    logits: Tensor
    labels: Tensor
    true_rates: Tensor
    segments: Tensor | None = None


def draw(model: str, base_rate: float, size: int) -> Sample:
    centred = SPREAD * torch.randn(size)
    true = _mean_logit(base_rate) + centred
    return Sample(MODELS[model](true, centred), true.sigmoid().bernoulli(), true.sigmoid())


def draw_segments(biases: Tensor, base_rate: float, size: int) -> Sample:
    """Segment ``s`` is off by ``biases[s]``; its size is ``(s + 1) ** -1.5`` times the first's."""
    logits, labels, true_rates, _ = draw("right", base_rate, size)
    sizes = torch.arange(1, len(biases) + 1) ** -1.5
    segments = torch.multinomial(sizes, size, replacement=True)
    return Sample(logits + biases[segments], labels, true_rates, segments)


def _mean_logit(base_rate: float) -> float:
    quantiles = SPREAD * torch.special.ndtri((torch.arange(10_000) + 0.5) / 10_000)
    low, high = -20.0, 20.0
    for _ in range(25):
        middle = (low + high) / 2
        too_high = (middle + quantiles).sigmoid().mean() > base_rate
        low, high = (low, middle) if too_high else (middle, high)
    return low
