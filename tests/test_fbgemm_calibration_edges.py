"""Calibration under FBGEMM's names, on input that FBGEMM gets wrong or refuses."""

from math import inf, nan

import pytest
import torch

import embmods

pytestmark = pytest.mark.operator
ops = torch.ops.embmods
T = torch.tensor
KINDS = ["plain", "by feature", "generic"]


@pytest.fixture(autouse=True)
def _tensors_on(device):
    with device:
        yield


def tables(size):
    """With weight 1 for the rate, bin `b` predicts `b / size`."""
    return torch.full((size,), float(size)).double(), torch.arange(size).double()


def calibrate(kind, logits, bins=10, upper_bound=1.0, **changes):
    """Equal bins, and where the operator has segments, every example in the one numbered 0."""
    examples, positives = tables(bins if kind == "plain" else 2 * bins)
    arguments = {"bin_num_examples": examples, "bin_num_positives": positives}
    arguments |= {"positive_weight": 1.0, "bin_ctr_in_use_after": 0, "bin_ctr_weight_value": 1.0}
    operator = ops.histogram_binning_calibration
    if kind != "plain":
        operator = ops.histogram_binning_calibration_by_feature
        none = torch.zeros(logits.numel(), dtype=torch.int64)
        arguments |= {"segment_value": none[:0], "segment_lengths": none, "num_segments": 1}
    if kind == "by feature":
        arguments["num_bins"] = bins
    if kind == "generic":
        operator = ops.generic_histogram_binning_calibration_by_feature
        arguments["bin_boundaries"] = torch.arange(1, bins).double() * upper_bound / bins
    else:
        arguments |= {"lower_bound": 0.0, "upper_bound": upper_bound}
    return operator(logits, **(arguments | changes))


@pytest.mark.parametrize("bins", [1, 10, 49, 103, 5000])  # 1 / (1 / 49) exceeds 49
@pytest.mark.parametrize("kind", KINDS)
def test_extreme_logits_fall_into_the_end_bins(kind, bins):
    rates, ids = calibrate(kind, T([-89, -1000, -inf, 17, 1000, inf]), bins)
    assert ids.tolist() == [0] * 3 + [bins - 1] * 3
    torch.testing.assert_close(rates, ids / (bins if kind == "plain" else 2 * bins))


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_logit(kind):
    rates, ids = calibrate(kind, T([nan, 0.1]))
    assert rates.isnan().tolist() == [True, False]
    assert ids.tolist() == [-1, 5]


@pytest.mark.parametrize("kind", KINDS)
def test_a_probability_past_the_upper_bound(kind):
    assert calibrate(kind, T([0.9]).logit(), upper_bound=0.6)[1].tolist() == [9]


@pytest.mark.parametrize("kind", KINDS)
def test_strided_and_empty_logits(kind):
    wide = torch.randn(7, 3)
    for logits in wide[:, 1], wide.t(), wide[:0]:
        found = calibrate(kind, logits)
        torch.testing.assert_close(found, calibrate(kind, logits.contiguous()))
        assert (found[0].shape, found[1].shape) == (logits.shape, (logits.numel(),))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, "bin_num_positives") for kind in KINDS]
    + [(kind, name) for kind in KINDS[1:] for name in ("bin_num_examples", "segment_lengths")],
)
def test_an_argument_that_is_too_short(kind, name):
    dtype = torch.int64 if name == "segment_lengths" else torch.float64
    with pytest.raises(ValueError, match=name):
        calibrate(kind, torch.zeros(4), **{name: torch.zeros(3, dtype=dtype)})


@pytest.mark.parametrize("kind", KINDS[1:])
def test_segment_values_that_are_too_few(kind, data_fault):
    with data_fault(ValueError, match="segment_"):
        calibrate(kind, torch.zeros(2), segment_value=T([0]), segment_lengths=T([1, 1]))


def test_boundaries_that_fall(data_fault):
    with data_fault(ValueError, match="bin_boundaries"):
        calibrate("generic", torch.zeros(1), 3, bin_boundaries=T([0.6, 0.4]).double())


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_on_another_device(kind):
    table = tables(10 if kind == "plain" else 20)[1].to("meta")
    with pytest.raises(ValueError, match="bin_num_positives"):
        calibrate(kind, torch.zeros(1), bin_num_positives=table)


@pytest.mark.parametrize(
    ("dtype", "bins"),
    [
        (torch.float32, [1426, 1437, 1437, 1428, 1431]),
        (torch.bfloat16, [1426, 1438, 1438, 1430, 1430]),
    ],
)
def test_known_values(dtype, bins):
    logits, empty = T([-0.0018, 0.0085, 0.0090, 0.0003, 0.0029]), torch.zeros(5000).double()
    rates, ids = ops.histogram_binning_calibration(
        logits.to(dtype), empty, empty, 0.4, 0.0, 1.0, 10_000, 0.9995
    )
    assert ids.tolist() == bins
    expected = T([0.2853, 0.2875, 0.2876, 0.2858, 0.2863]).to(dtype)
    torch.testing.assert_close(rates, expected, atol=5e-5, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize(("lower", "upper"), [(0.0, 1.0), (0.0, 0.6), (0.2, 0.7), (0.0, 2.0)])
def test_the_module_reproduces_any_bounds_with_bin_boundaries(lower, upper, device):
    module = embmods.HistogramBinningCalibration(
        bin_boundaries=(torch.arange(1, 10).double() * (upper - lower) / 10).clamp(max=1),
        bin_ctr_in_use_after=0,
        bin_ctr_weight_value=1.0,
        device=device,
    )
    examples, positives = tables(10)
    module.bin_num_examples.copy_(examples)
    module.bin_num_positives.copy_(positives)
    logits = 3 * torch.randn(1000)
    expected = calibrate("plain", logits, upper_bound=upper, lower_bound=lower)
    torch.testing.assert_close((module(logits), module.bin_ids(logits)), expected)
