"""Calling the calibration module: values, bins, gradients and settings."""

import math

import calibration_reference as reference
import pytest
import torch
from calibration_reference import FBGEMM_RULE, SETTINGS, batch, fitted
from torch.testing import assert_close

from embmods import HistogramBinningCalibration
from embmods.functional import curve_calibration

pytestmark = pytest.mark.operator
every_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@every_setting
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_matches_plain_pytorch(settings, dtype, device):
    module = fitted(settings, device)
    before = reference.snapshot(module)
    logits, _, values, lengths = batch(303, device)
    logits = logits.to(dtype).view(3, 101)
    one_each = torch.randint(-1, 5, (303,), device=device, dtype=torch.int32)
    for feature in [(), (one_each,), (values, lengths.int()), (values.int(), lengths)]:
        assert_close(module(logits, *feature), reference.calibrate(module, logits, *feature))
        assert_close(module.bin_ids(logits, *feature), reference.bin_ids(module, logits, *feature))
    reference.assert_state(module, before)


@every_setting
def test_gives_p_before_any_update_and_after_reset(settings, device):
    used = fitted(settings, device)
    used.reset()
    fresh = HistogramBinningCalibration(**settings, device=device)
    reference.assert_state(used, reference.snapshot(fresh))
    logits = torch.linspace(-40, 40, 999, device=device, dtype=torch.float64)
    expected = reference.shifted_logits(fresh, logits).sigmoid()
    assert_close(fresh(logits), expected, rtol=1e-12, atol=0)


@every_setting
@pytest.mark.parametrize("shape", [(), (0,), (0, 1), (5, 1), (2, 3, 4)])
def test_keeps_the_shape(settings, shape, device):
    module, logits = fitted(settings, device), torch.randn(shape, device=device)
    assert_close(module(logits), reference.calibrate(module, logits))
    assert module.bin_ids(logits).shape == (logits.numel(),)


@every_setting
def test_strided_logits(settings, device):
    module, wide = fitted(settings, device), torch.randn(40, 3, device=device)
    for logits in [wide[:, 1], wide.T, wide[:1].expand(7, 3), wide.flatten()[1:]]:
        values = torch.randint(3, (2 * logits.numel(),), device=device)[::2]
        assert torch.equal(module(logits, values), module(logits.contiguous(), values.clone()))


@pytest.mark.parametrize("rule", [{}, FBGEMM_RULE])
@pytest.mark.parametrize("num_bins", [1, 3, 49, 5000])
def test_extreme_logits_fall_into_the_end_bins(rule, num_bins, device):
    module = HistogramBinningCalibration(num_bins, **rule, device=device)
    logits = torch.tensor([-89, -1000, -math.inf, 17, 1000, math.inf, math.nan], device=device)
    assert module.bin_ids(logits).tolist() == [0] * 3 + [num_bins - 1] * 3 + [-1]
    module.update(logits, logits > 0)
    assert module(logits).isnan().tolist() == [False] * 6 + [True]


@every_setting
def test_logits_far_beyond_the_data(settings, device):
    module = fitted(settings, device)
    logits = torch.tensor([-500, -70, -33, 17, 25, 500], dtype=torch.float64, device=device)
    assert_close(module(logits), reference.calibrate(module, logits), rtol=1e-9, atol=1e-300)
    assert torch.autograd.gradcheck(lambda x: module(x).log(), logits[1:-1].requires_grad_())
    assert module(logits.new_tensor([-math.inf, -1e300, 1e300, math.inf])).isfinite().all()


def test_bins_are_closed_on_the_right(device):
    logits = torch.tensor([0.0, 1e-3], device=device)
    for settings in [{"num_bins": 2, **FBGEMM_RULE}, {"bin_boundaries": [0.5]}]:
        module = HistogramBinningCalibration(**settings, device=device)
        assert module.bin_ids(logits).tolist() == [0, 1]


def test_known_values_of_fbgemms_rule(device):
    module = HistogramBinningCalibration(
        positive_weight=0.4, bin_ctr_in_use_after=10_000, bin_ctr_weight_value=0.9995, device=device
    )
    logits = torch.tensor([-0.0018, 0.0085, 0.0090, 0.0003, 0.0029], device=device)
    expected = [0.2853, 0.2875, 0.2876, 0.2858, 0.2863]
    assert module(logits).tolist() == pytest.approx(expected, abs=5e-5)
    assert module.bin_ids(logits).tolist() == [1426, 1437, 1437, 1428, 1431]
    # Tables that are copied in reach the next call, in bins with more than the threshold.
    module.bin_num_examples[[1426, 1437]] = module.layout.new_tensor([10_001, 10_000])
    assert module(logits).tolist() == pytest.approx([0.0005 * 0.2853, *expected[1:]], abs=5e-5)


@every_setting
def test_gradient(settings, device):
    module = fitted(settings, device)
    logits, _, *feature = batch(30, device)
    logits = logits.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: module(x, *feature), logits)

    (expected,) = torch.autograd.grad(module(logits, *feature).sum(), logits)
    result = module(logits, *feature)
    module.update(logits, torch.ones_like(logits), *feature, downsampled=False)
    assert_close(torch.autograd.grad(result.sum(), logits)[0], expected)
    assert not any(buffer.requires_grad for buffer in module.buffers())


def test_opcheck(device):
    module = fitted(SETTINGS["default_boundaries"], device)
    logits, labels, *feature = batch(20, device)
    tally, bins = list(module._tally()), (module.bin_boundaries, module.num_bins, 3, 0.4)
    leaf, ops = logits.clone().requires_grad_(), torch.ops.embmods
    for op, args in [
        (ops.calibrate_with_curve, (leaf, *feature, module.curve, 0.4)),
        (ops.calibrate_with_counts, (leaf, *feature, *tally[:2], *bins, 2, 0.9)),
        (ops.calibration_bin_ids, (logits, *feature, *bins, True)),
        (ops.calibration_update, (logits, labels, None, *feature, tally, *bins, True, 2.5, 0.9)),
    ]:
        torch.library.opcheck(op.default, args)


@every_setting
def test_refuses_bad_calls(settings, device):
    module, logits = fitted(settings, device), torch.zeros(4, device=device)
    ones = torch.ones(4, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="segment_lengths"):
        module(logits, ones, ones[:3])
    with pytest.raises(ValueError, match="segment_value"):
        module(logits, ones[:3])
    with pytest.raises(TypeError, match="segment_value"):
        module(logits, ones.float())
    for not_floats in (ones, [0.5], None):
        with pytest.raises(TypeError, match="logits"):
            module(not_floats)
    with pytest.raises(ValueError, match="segment_value"):
        module(logits, ones.to("meta"))


def test_refuses_boundaries_that_were_made_to_fall(device, data_fault):
    module = fitted(SETTINGS["fbgemm_boundaries"], device)
    module.bin_boundaries[3] = 0.05
    with data_fault(ValueError, match=r"bin_boundaries\[3\] is 0.05"):
        module(torch.zeros(4, device=device))


def test_refuses_tables_that_are_too_short(device):
    module = fitted(SETTINGS["fbgemm"], device)
    module.bin_num_positives = module.bin_num_positives[:-1]
    with pytest.raises(ValueError, match="bin_num_positives"):
        module(torch.zeros(4, device=device))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"num_bins": 0}, ValueError, "num_bins is 0"),
        ({"num_bins": 2.5}, TypeError, "num_bins is 2.5"),
        ({"num_segments": -1}, ValueError, "num_segments is -1"),
        ({"num_bins": 2**40}, ValueError, "num_bins is 1099511627776"),
        ({"num_bins": 1, "num_segments": 2**27}, ValueError, "num_segments"),
        ({"bin_boundaries": [0.2, 0.1]}, ValueError, r"bin_boundaries\[1\] is 0.1"),
        ({"bin_boundaries": [0.2, math.nan]}, ValueError, r"bin_boundaries\[1\] is nan"),
        ({"bin_boundaries": [-2.0, 2.0]}, ValueError, r"bin_boundaries\[0\] is -2.0"),
        ({"bin_boundaries": [[0.5]]}, ValueError, "bin_boundaries has shape"),
        ({"bin_boundaries": "0.5"}, TypeError, "bin_boundaries is '0.5'"),
        ({"positive_weight": 0}, ValueError, "positive_weight is 0"),
        ({"positive_weight": math.inf}, ValueError, "positive_weight is inf"),
        ({"positive_weight": "1"}, TypeError, "positive_weight is '1'"),
        ({"decay": 1.5}, ValueError, "decay is 1.5"),
        ({"bin_ctr_in_use_after": 0}, ValueError, "expected both"),
        ({"bin_ctr_weight_value": 0.5}, ValueError, "expected both"),
        ({**FBGEMM_RULE, "bin_ctr_weight_value": 2}, ValueError, "bin_ctr_weight_value is 2"),
    ],
)
def test_refuses_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        HistogramBinningCalibration(**settings)


def test_repr_shows_the_settings():
    assert repr(HistogramBinningCalibration(bin_boundaries=[0.5], decay=0.9, **FBGEMM_RULE)) == (
        "HistogramBinningCalibration(num_bins=2, num_segments=0, positive_weight=1.0, decay=0.9, "
        "bin_ctr_in_use_after=2, bin_ctr_weight_value=0.9, bin_boundaries=[0.5])"
    )


@pytest.mark.parametrize("name", ["default_segments", "fbgemm_segments", "fbgemm_boundaries"])
def test_a_result_does_not_depend_on_the_batch_around_it(device, name):
    module = reference.fitted(reference.SETTINGS[name], device)
    logits, values = 3 * torch.randn(600, device=device), torch.randint(4, (600,), device=device)
    apart = [module(*pair) for pair in zip(logits.split(3), values.split(3), strict=True)]
    assert torch.equal(module(logits, values), torch.cat(apart))


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_the_sigmoid_of_every_float_is_close_and_in_order(device, sign):
    module, step = HistogramBinningCalibration(device=device), 1 << 22
    for first in range(0, int(torch.tensor(100.0).view(torch.int32)), step):
        bits = torch.arange(first, first + step + 1, dtype=torch.int32, device=device)
        logits = sign * bits.view(torch.float32)
        p = module(logits)
        assert (sign * p.diff()).min() >= 0
        assert_close(p[::97].double(), logits[::97].double().sigmoid(), rtol=2e-7, atol=1e-38)


@pytest.mark.parametrize("ends", [(0, 0), (24, -24), (60, -60)], ids=["rising", "level", "falling"])
def test_infinite_logits_are_certain_on_any_curve(device, ends):
    curve = torch.tensor([ends], dtype=torch.float64, device=device)
    logits = torch.tensor([-math.inf, math.inf], device=device)
    assert curve_calibration(logits, curve).tolist() == [0, 1]
