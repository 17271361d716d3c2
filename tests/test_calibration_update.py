"""Counting examples."""

import math

import calibration_reference as reference
import pytest
import torch
from calibration_reference import FBGEMM_RULE, SETTINGS, batch, fitted
from torch.testing import assert_close

from embmods import HistogramBinningCalibration

pytestmark = pytest.mark.operator


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("downsampled", [False, True])
def test_matches_plain_pytorch(settings, downsampled, device):
    module = HistogramBinningCalibration(**settings, decay=0.8, device=device)
    examples, positives = module.bin_num_examples.clone(), module.bin_num_positives.clone()
    negative_weight = 1 / module.positive_weight if downsampled else 1
    for _ in range(3):
        logits, _, *feature = batch(200, device)
        labels, weights = torch.rand(2, 200, dtype=torch.float64, device=device)
        module.update(logits[:, None], labels, *feature, weights, downsampled)
        ids = reference.bin_ids(module, logits, *feature)
        examples.mul_(0.8).index_add_(0, ids, weights * (labels + (1 - labels) * negative_weight))
        positives.mul_(0.8).index_add_(0, ids, weights * labels)
    assert_close(module.bin_num_examples, examples)
    assert_close(module.bin_num_positives, positives)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half])
def test_labels_of_any_dtype(dtype, device):
    module = HistogramBinningCalibration(1, device=device)
    module.update(torch.zeros(3, device=device), torch.tensor([1, 0, 1], device=device).to(dtype))
    assert (module.bin_num_examples.item(), module.bin_num_positives.item()) == (3, 2)


def test_strided_arguments(device):
    module, twin = (HistogramBinningCalibration(num_segments=3, device=device) for _ in range(2))
    logits, labels, weights = torch.rand(20, 5, 3, device=device).transpose(0, 2)
    arguments = (logits, labels, torch.randint(3, (20, 5), device=device).T, None, weights)
    module.update(*arguments)
    twin.update(*(None if tensor is None else tensor.flatten() for tensor in arguments))
    assert_close(module.state_dict(), twin.state_dict())


def test_nan_logits_are_skipped(device):
    module = HistogramBinningCalibration(device=device)
    module.update(
        torch.tensor([math.nan, 0, math.nan], device=device), torch.ones(3, device=device)
    )
    assert module.num_skipped == 2
    assert module.bin_num_examples.sum() == 1
    assert module.curve.isfinite().all()


def test_counts_stay_exact_after_half(device):
    model = torch.nn.Sequential(HistogramBinningCalibration(device=device)).half()
    logits = torch.zeros(2_000_001, dtype=torch.half, device=device)
    for _ in range(10):
        model[0].update(logits, logits == 0, refit=False)
    assert model[0].bin_num_examples.max() == model[0].bin_num_positives.max() == 20_000_010


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("finish", ["refit", "sync", "update"])
def test_results_change_at_the_next_refit(training, finish, device):
    module, eager = (HistogramBinningCalibration(device=device).train(training) for _ in range(2))
    logits, labels, *_ = batch(500, device)
    eager.update(logits, labels)
    module.update(logits, labels, refit=False)
    assert_close(module(logits), logits.sigmoid())
    getattr(module, finish)(*([logits[:0], labels[:0]] if finish == "update" else []))
    assert torch.equal(module(logits), eager(logits))
    assert (module(logits) - logits.sigmoid()).abs().max() > 0.1


def test_fbgemms_rule_needs_no_refit(device):
    module = HistogramBinningCalibration(**FBGEMM_RULE, device=device)
    logits = torch.zeros(3, device=device)
    module.update(logits, logits + 1, refit=False)
    assert_close(module(logits), logits + 0.95)


def test_downsampled_must_be_stated():
    module = HistogramBinningCalibration(positive_weight=0.1)
    with pytest.raises(ValueError, match=r"downsampled=True .* downsampled=False"):
        module.update(torch.zeros(1), torch.zeros(1))
    with pytest.raises(TypeError, match="downsampled is 'no'"):
        module.update(torch.zeros(1), torch.zeros(1), downsampled="no")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("labels", [0, 1, 2]),
        ("labels", [0, 1, -1]),
        ("labels", [0, 1, math.nan]),
        ("labels", [0, 1]),
        ("weights", [1, 1, -1.0]),
        ("weights", [1, 1, math.inf]),
        ("weights", [1, 1, math.nan]),
        ("weights", [1.0]),
        ("segment_lengths", [2, 2, -1]),
        ("segment_lengths", [1, 1, 2]),
    ],
)
def test_a_refused_update_changes_nothing(name, values, device, data_fault):
    module = fitted({"num_segments": 2, "decay": 0.5}, device)
    before = reference.snapshot(module)
    ones = torch.ones(3, dtype=torch.int64, device=device)
    arguments = {"labels": ones, "segment_value": ones, name: torch.tensor(values, device=device)}
    with (data_fault if len(values) == 3 else pytest.raises)(ValueError, match=name):
        module.update(ones.float(), **arguments)
    reference.assert_state(module, before)
