"""Held-out log loss and AUC of the default rule, beside scikit-learn's calibration."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import mean

import torch
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from benchmarks.calibration_data import MODELS, Sample, draw, draw_segments
from embmods import HistogramBinningCalibration

HELD_OUT = 100_000
MAX_AUC_FALL = 0.001
# Base rate, examples, and by how many percent the log loss may exceed the best peer's.
CASES = [
    *((rate, round(500 / rate), 0.2) for rate in (0.3, 0.05, 0.01, 0.001, 0.0001)),
    (0.3, 1_000_000, 0.2),
    *((rate, 2_000, 1.5) for rate in (0.3, 0.05, 0.01)),
]


def default_rule(train: Sample, test: Sample, num_segments: int = 0) -> Tensor:
    module = HistogramBinningCalibration(num_segments=num_segments)
    module.update(train.logits, train.labels, train.segments)
    return module(test.logits, test.segments)


def sigmoid(train: Sample, test: Sample) -> Tensor:
    fit = LogisticRegression(C=1e9, solver="newton-cholesky", tol=1e-9)
    fit.fit(train.logits.double()[:, None].numpy(), train.labels.numpy())
    return torch.from_numpy(fit.predict_proba(test.logits.double()[:, None].numpy())[:, 1])


def isotonic(train: Sample, test: Sample) -> Tensor:
    # Left to predict 0 and 1, isotonic regression would lose by an infinite log loss.
    lowest = test.true_rates.mean().item() / 30
    fit = IsotonicRegression(y_min=lowest, y_max=0.995, out_of_bounds="clip")
    fit.fit(train.logits.double().numpy(), train.labels.double().numpy())
    return torch.from_numpy(fit.predict(test.logits.double().numpy()))


def isotonic_by_segment(train: Sample, test: Sample) -> Tensor:
    assert train.segments is not None and test.segments is not None
    result = isotonic(train, test)
    for segment in set(train.segments.tolist()) & set(test.segments.tolist()):
        parts = [Sample(*(t[s.segments == segment] for t in s[:3])) for s in (train, test)]
        result[test.segments == segment] = isotonic(*parts)
    return result


def log_loss(predictions: Tensor, test: Sample) -> float:
    """The expected log loss, which the true rates give without the noise of drawn labels."""
    return binary_cross_entropy(predictions.double(), test.true_rates.double()).item()


def auc(predictions: Tensor, test: Sample) -> float:
    """The expected AUC: each example is a positive and a negative, weighted by its true rate."""
    labels = torch.arange(2 * len(predictions)) < len(predictions)
    weights = torch.cat([test.true_rates, 1 - test.true_rates]).double()
    return roc_auc_score(labels, predictions.repeat(2), sample_weight=weights)


def mean_over_seeds(measure: Callable[[], dict[str, float]], seeds: int) -> dict[str, float]:
    figures = defaultdict(list)
    for seed in range(seeds):
        torch.manual_seed(seed)
        for name, value in measure().items():
            figures[name].append(value)
    return {name: mean(values) for name, values in figures.items()}


def measure_model(model: str, base_rate: float, size: int) -> dict[str, float]:
    train, test = draw(model, base_rate, size), draw(model, base_rate, HELD_OUT)
    ours = default_rule(train, test)
    return {
        "none": log_loss(test.logits.double().sigmoid(), test),
        "sigmoid": log_loss(sigmoid(train, test), test),
        "isotonic": log_loss(isotonic(train, test), test),
        "embmods": log_loss(ours, test),
        "auc fall": auc(test.logits, test) - auc(ours, test),
    }


def measure_segments(size: int, num_segments: int = 40) -> dict[str, float]:
    biases = 0.7 * torch.randn(num_segments)
    train, test = draw_segments(biases, 0.05, size), draw_segments(biases, 0.05, HELD_OUT)
    predictions = {
        "none": test.logits.sigmoid(),
        "one sigmoid": sigmoid(train, test),
        "one embmods curve": default_rule(train, test),
        "isotonic by segment": isotonic_by_segment(train, test),
        "embmods": default_rule(train, test, num_segments),
        "true rates": test.true_rates,
    }
    return {name: log_loss(values, test) for name, values in predictions.items()}


def report(seeds: int, max_size: int) -> bool:
    """Print the tables, and return whether every target is met."""
    met = True
    print(f"Log loss above the best of none, sigmoid and isotonic; mean of {seeds} seeds\n")
    print(f"| base rate | examples | {' | '.join(MODELS)} | target | largest fall in AUC |")
    print("|---" * (len(MODELS) + 4) + "|")
    for rate, size, target in (case for case in CASES if case[1] <= max_size):
        rows = [mean_over_seeds(partial(measure_model, m, rate, size), seeds) for m in MODELS]
        gaps = [
            100 * (r["embmods"] / min(r["none"], r["sigmoid"], r["isotonic"]) - 1) for r in rows
        ]
        fall = max(row["auc fall"] for row in rows)
        met &= max(gaps) <= target and fall <= MAX_AUC_FALL
        cells = " | ".join(f"{gap:+.2f}%" for gap in gaps)
        print(f"| {100 * rate:g}% | {size:,} | {cells} | {target}% | {fall:.5f} |", flush=True)

    print("\nLog loss with 40 segments\n")
    for i, size in enumerate(size for size in (5_000, 50_000, 500_000) if size <= max_size):
        losses = mean_over_seeds(partial(measure_segments, size), seeds)
        if i == 0:
            print(f"| examples | {' | '.join(losses)} |\n" + "|---" * (len(losses) + 1) + "|")
        print(f"| {size:,} | {' | '.join(f'{loss:.4f}' for loss in losses.values())} |", flush=True)
        del losses["true rates"]
        met &= losses["embmods"] == min(losses.values())
    return met
