"""The default rule: its guarantees, and its quality where the true rates are known."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calibration_reference import batch
from torch.nn.functional import binary_cross_entropy
from torch.testing import assert_close

from benchmarks import calibration_quality as quality
from benchmarks.calibration_data import MODELS, draw
from embmods import HistogramBinningCalibration

AWKWARD_LABELS = {
    "all_negative": lambda logits: logits * 0,
    "all_positive": lambda logits: logits * 0 + 1,
    "separable": lambda logits: logits > logits.median(),
    "reversed": lambda logits: logits < logits.median(),
    "up_and_down": lambda logits: (3 * logits).sin() > 0,
    "noise": lambda logits: torch.rand_like(logits) < 0.5,
}


def excess_loss(predictions, rates):
    """By what share the expected log loss exceeds that of the true rates."""
    return binary_cross_entropy(predictions, rates) / binary_cross_entropy(rates, rates) - 1


@pytest.mark.parametrize("label", AWKWARD_LABELS.values(), ids=AWKWARD_LABELS)
@pytest.mark.parametrize(
    ("size", "spread"), [(1, 1), (7, 30), (50_000, 0), (50_000, 0.05), (50_000, 8)]
)
@pytest.mark.parametrize("num_segments", [0, 2])
def test_keeps_the_order_and_is_never_certain(label, size, spread, num_segments):
    module = HistogramBinningCalibration(num_segments=num_segments)
    logits = spread * torch.randn(size)
    module.update(logits, label(logits), torch.randint(2, (size,)))
    grid = torch.linspace(-12, 12, 2001)
    for value in range(-1, num_segments):
        values = torch.full((len(grid),), value)
        result = module(grid, values)
        assert result.min() > 0 and result.max() < 1
        assert (result.diff() >= 0).all()
        assert (module(grid.double(), values).diff() > 0).all()


@pytest.mark.parametrize("factor", [1e-30, 1e-3, 7, 1e30])
@pytest.mark.parametrize("size", [64, 5000])
def test_scaling_all_weights_changes_nothing(factor, size):
    logits, labels, *feature = batch(size)
    results = []
    for scale in (1, factor):
        module = HistogramBinningCalibration(num_segments=3, positive_weight=0.3, decay=0.9)
        for weights in (torch.ones(size), logits.abs()):
            module.update(logits, labels, *feature, scale * weights.double(), downsampled=True)
        results.append(module(logits, *feature))
    assert_close(*results)


def test_the_same_bits_at_any_thread_count():
    data, curves, threads = batch(100_000), [], torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            module = HistogramBinningCalibration(num_segments=40)
            module.update(*data[:2], (100 * data[0]).long() % 40)
            curves.append(module.curve)
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(curve, curves[0]) for curve in curves)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("rate", "size", "margin"), [(0.3, 1667, 0.002), (0.01, 2000, 0.015)])
def test_is_as_good_as_the_best_peer(model, rate, size, margin, monkeypatch):
    monkeypatch.setattr(quality, "HELD_OUT", 10_000)
    loss = quality.mean_over_seeds(lambda: quality.measure_model(model, rate, size), seeds=5)
    assert loss["embmods"] <= (1 + margin) * min(loss["none"], loss["sigmoid"], loss["isotonic"])
    assert loss["auc fall"] <= 0.001


@pytest.mark.parametrize(
    "distort", [lambda true: 10 * true + 20, lambda true: true + 0.5 * (true + 2) ** 3]
)
def test_tames_logits_beyond_the_range_of_the_bins(distort):
    true = 1.2 * torch.randn(100_000) - 2
    logits, module = distort(true), HistogramBinningCalibration()
    assert logits.min() < -32 and logits.max() > 32
    module.update(logits, true.sigmoid().bernoulli())
    assert excess_loss(module(logits), true.sigmoid()) < 0.002


@pytest.mark.parametrize("logit", [-math.inf, math.inf])
@pytest.mark.parametrize("label", [0, 1])
def test_one_infinite_logit_does_not_spoil_the_rest(logit, label):
    train, test = draw("shifted", 0.3, 2000), draw("shifted", 0.3, 10_000)
    train.logits[0], train.labels[0] = logit, label
    module = HistogramBinningCalibration()
    module.update(train.logits, train.labels)
    assert excess_loss(module(test.logits), test.true_rates) < 0.005


def test_threads_leave_the_fit_of_all_their_counts():
    module, batches = HistogramBinningCalibration(), [batch(500)[:2] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            list(pool.map(lambda data: module.update(*data), batches))
            curve = module.curve.clone()
            module.refit()
            assert torch.equal(curve, module.curve)
    assert module.bin_num_examples.sum() == 20_000


def test_forty_segments_beat_one_curve_and_separate_fits():
    loss = quality.measure_segments(20_000)
    assert loss["embmods"] < min(loss["one embmods curve"], loss["isotonic by segment"])
    assert loss["embmods"] < 1.01 * loss["true rates"]


def test_large_segments_get_their_own_curves_and_empty_ones_borrow():
    true, values = 1.2 * torch.randn(300_000) - 2, torch.randint(3, (300_000,))
    logits = torch.stack([true + 6, 2 * true + 6, true + 0.5 * (1.5 * true).sin() + 3])
    logits = logits.gather(0, values[None])[0]
    module = HistogramBinningCalibration(num_segments=4)
    module.update(logits, true.sigmoid().bernoulli(), values)
    assert excess_loss(module(logits, values), true.sigmoid()) < 0.001
    assert module(torch.tensor([2.0]), torch.tensor([3])) < 0.3


def test_resolves_one_in_a_million():
    logits = torch.tensor([-14.0, -13.0, -12.0]).repeat_interleave(100_000)
    rates = torch.tensor([1e-6, 2e-6, 8e-6]).repeat_interleave(100_000)
    # Each negative stands for 100,000, as if down-sampled.
    labels = (rates * 1e5 / (1 + rates * 1e5)).bernoulli()
    module = HistogramBinningCalibration()
    module.update(logits, labels, weights=labels + 1e5 * (1 - labels))
    assert_close(module(logits), rates, rtol=0.05, atol=0)


def test_both_ways_to_undo_downsampling():
    traffic = draw("right", 0.02, 300_000)
    logits = traffic.logits - torch.tensor(0.1).log() + 0.5
    kept = (traffic.labels == 1) | (torch.rand(len(logits)) < 0.1)
    for downsampled, rows in [(True, kept), (False, slice(None))]:
        module = HistogramBinningCalibration(positive_weight=0.1)
        module.update(logits[rows], traffic.labels[rows], downsampled=downsampled)
        assert excess_loss(module(logits), traffic.true_rates) < 0.001


def test_decay_follows_drift():
    module = HistogramBinningCalibration(decay=0.7)
    for model in ["shifted"] * 20 + ["overconfident"] * 20:
        sample = draw(model, 0.2, 3000)
        module.update(sample.logits, sample.labels, refit=False)
    module.refit()
    assert excess_loss(module(sample.logits), sample.true_rates) < 0.002


@pytest.mark.parametrize("updates", ["none", "before", "after"])
def test_fits_tables_that_were_copied_in(updates):
    sample = draw("shifted", 0.2, 20_000)
    old = HistogramBinningCalibration(1000, bin_ctr_in_use_after=0, bin_ctr_weight_value=1.0)
    old.update(sample.logits, sample.labels)
    module = HistogramBinningCalibration(bin_boundaries=torch.arange(1, 1000) / 1000)
    if updates == "before":
        module.update(sample.logits[:20], sample.labels[:20])
    module.bin_num_examples.copy_(old.bin_num_examples)
    module.bin_num_positives.copy_(old.bin_num_positives)
    if updates == "after":
        module.update(sample.logits[:20], sample.labels[:20])
    module.refit()
    assert excess_loss(module(sample.logits), sample.true_rates) < 0.0005


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_keeps_the_order_of_the_closest_logits(dtype):
    module, logits = HistogramBinningCalibration(), 3 * torch.randn(20_000)
    module.update(logits, (logits / 4 - 1).sigmoid().bernoulli())
    knots, tiny = torch.arange(-512, 257) / 16, torch.randn(20_000) * 1e-12
    low = torch.cat([logits, knots, tiny]).to(dtype)
    for direction in torch.tensor([-torch.inf, torch.inf], dtype=dtype):
        rise = module(low.nextafter(direction)) - module(low)
        assert (rise * direction.sign()).min() >= 0
