"""Checks of a calibration module's settings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from embmods._settings import as_size

MAX_TABLE_SIZE = 2**28


def _as_float(name: str, value: Any, expected: str, is_valid: Callable[[float], bool]) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}, expected a number")
    if not is_valid(float(value)):
        raise ValueError(f"{name} is {value}, expected a number {expected}")
    return float(value)


def as_positive_weight(value: Any) -> float:
    return _as_float("positive_weight", value, "above 0 and finite", lambda x: 0 < x < math.inf)


def as_fraction(name: str, value: Any) -> float:
    return _as_float(name, value, "in [0, 1]", lambda x: 0 <= x <= 1)


def as_table_shape(num_bins: Any, num_segments: Any, num_knots: int) -> tuple[int, int]:
    num_bins, num_segments = as_size("num_bins", num_bins), as_size("num_segments", num_segments)
    if num_bins == 0:
        raise ValueError("num_bins is 0, expected 1 or more")
    for name, width in [("num_bins", num_bins), (f"the curve's {num_knots} knots", num_knots)]:
        size = (num_segments + 1) * width
        if size > MAX_TABLE_SIZE:
            raise ValueError(
                f"(num_segments + 1) * {name} is {size}, expected at most {MAX_TABLE_SIZE}"
            )
    return num_bins, num_segments


def as_fbgemm_rule(in_use_after: Any, weight: Any) -> tuple[int | None, Any]:
    if in_use_after is None and weight is None:
        return None, None
    if in_use_after is None or weight is None:
        raise ValueError(
            f"bin_ctr_in_use_after is {in_use_after} and bin_ctr_weight_value is {weight}, "
            "expected both for FBGEMM's rule, or neither for the default rule"
        )
    threshold = as_size("bin_ctr_in_use_after", in_use_after)
    return threshold, as_fraction("bin_ctr_weight_value", weight)


def as_boundaries(boundaries: Sequence[float] | Tensor) -> list[float]:
    try:
        tensor = torch.as_tensor(boundaries, dtype=torch.float64, device="cpu").to_dense()
        shape = list(tensor.shape)  # A nested tensor has none.
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"bin_boundaries is {boundaries!r}, expected numbers") from error
    if len(shape) != 1:
        raise ValueError(f"bin_boundaries has shape {shape}, expected one dimension")
    values: list[float] = tensor.tolist()
    for i, (lowest, value) in enumerate(zip([0.0, *values], values, strict=False)):
        if not lowest <= value <= 1:
            raise ValueError(
                f"bin_boundaries[{i}] is {value}, expected a probability in [{lowest}, 1]: "
                "boundaries never fall"
            )
    return values


def negative_weight(positive_weight: float, downsampled: bool | None) -> float:
    """How many times each negative of a batch counts."""
    if downsampled is None and positive_weight != 1:
        raise ValueError(
            f"downsampled is None, but positive_weight is {positive_weight}: pass downsampled=True "
            "for batches sampled like the training data (each negative then counts "
            "1 / positive_weight times), or downsampled=False for a sample of the traffic to be "
            "served"
        )
    if downsampled not in (None, False, True):
        raise TypeError(f"downsampled is {downsampled!r}, expected True or False")
    return 1 / positive_weight if downsampled else 1.0
