"""From calibrated logits at a few points to the rising curve that the kernels serve."""

import torch
from torch import Tensor

from embmods.calibration.tally import MAX_LOGIT, MIN_LOGIT, SUMMED_LOGIT_LIMIT

NUM_KNOTS = 769
MIN_SLOPE = 0.005  # keeps apart the logits that the data gives no reason to tell apart


def rising_curve(points: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    """Corrections at the knots, for ``[segments, points]`` calibrated logits and their weights."""
    least_rise = MIN_SLOPE * (points - points.mean())
    values = _never_falling(values - least_rise, weights) + least_rise

    # Beyond the data, go on with its overall slope, or nearly 1 if it spans little.
    slope = (values[:, -1:] - values[:, :1] + 0.5) / (points[-1] - points[0] + 0.5)
    far = 2 * SUMMED_LOGIT_LIMIT
    points = torch.cat([points[:1] - far, points, points[-1:] + far])
    values = torch.cat([values[:, :1] - far * slope, values, values[:, -1:] + far * slope], dim=1)

    knots = torch.linspace(MIN_LOGIT, MAX_LOGIT, NUM_KNOTS, dtype=torch.float64, device="cpu")
    right = torch.searchsorted(points, knots)
    fraction = (knots - points[right - 1]) / (points[right] - points[right - 1])
    calibrated = torch.lerp(values[:, right - 1], values[:, right], fraction)
    # In float32, the sigmoid of a logit within the range is neither 0 nor 1.
    floor = MIN_LOGIT + MIN_SLOPE * (knots - MIN_LOGIT)
    ceiling = MAX_LOGIT + MIN_SLOPE * (knots - MAX_LOGIT)
    return calibrated.clamp(floor, ceiling) - knots


def _never_falling(logits: Tensor, weights: Tensor) -> Tensor:
    logits = logits.clamp(MIN_LOGIT, MAX_LOGIT)
    falling = (logits.diff() < 0).any(1)
    if falling.any():
        # Pooling rates, not logits, keeps the expected number of positives.
        rows = zip(logits[falling].sigmoid().tolist(), weights[falling].tolist(), strict=True)
        logits[falling] = logits.new_tensor([_pool_violators(*row) for row in rows]).logit()
    return logits


def _pool_violators(rates: list[float], weights: list[float]) -> list[float]:
    """Isotonic regression: replace each falling stretch with its weighted mean."""
    blocks: list[tuple[float, float, int]] = []
    for rate, weight in zip(rates, weights, strict=True):
        length = 1
        while blocks and blocks[-1][0] > rate:
            last_rate, last_weight, last_length = blocks.pop()
            rate = (rate * weight + last_rate * last_weight) / (weight + last_weight)
            weight += last_weight
            length += last_length
        blocks.append((rate, weight, length))
    return [rate for rate, _, length in blocks for _ in range(length)]
