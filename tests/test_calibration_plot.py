"""The reliability plot shows what the tables hold."""

import io

import pytest
import torch
from calibration_reference import SETTINGS, fitted

from benchmarks.calibration_data import draw
from embmods import HistogramBinningCalibration, plot_reliability


def drawn(figure):
    """The predicted and observed rates before, the same after, and the counts before."""
    rates, counts = figure.axes
    before, after = (torch.tensor(bars.lines[0].get_xydata()).T for bars in rates.containers)
    return before, after, counts.lines[0].get_ydata()


def test_shows_one_segment_before_and_after(device):
    module = HistogramBinningCalibration(num_segments=2, positive_weight=0.5, device=device)
    sample = draw("right", 0.2, 100_000)
    values = (torch.arange(100_000) >= 60_000).long()
    data = (sample.logits + 2 * values, sample.labels, values)
    module.update(*(t.to(device) for t in data), downsampled=False)

    before, after, counts = drawn(plot_reliability(module, segment=2))
    assert counts.sum() == pytest.approx(40_000)
    assert (before[0] - before[1]).max() > 0.2
    assert (after[0] - after[1]).abs().max() < 0.03
    # The other segment's own logits are right, whatever positive_weight makes of them.
    assert drawn(plot_reliability(module, segment=1))[0].diff(dim=0).abs().max() < 0.03
    assert drawn(plot_reliability(module))[2].sum() == pytest.approx(100_000)


@pytest.mark.parametrize("weight", [1.0, 1000.0])
def test_the_interval_is_wilsons_whatever_the_weights(weight):
    module = HistogramBinningCalibration()
    module.update(torch.zeros(100), torch.arange(100) < 20, weights=torch.full((100,), weight))
    (bar,) = plot_reliability(module).axes[0].containers[0].lines[2][0].get_segments()
    assert bar.flatten().tolist() == pytest.approx([0.5, 0.1334, 0.5, 0.2888], abs=1e-4)


def test_tables_that_were_copied_in():
    module = HistogramBinningCalibration(2, bin_ctr_in_use_after=0, bin_ctr_weight_value=1.0)
    module.bin_num_examples.fill_(100)
    module.bin_num_positives.copy_(torch.tensor([10, 40]))
    before, after, _ = drawn(plot_reliability(module))
    assert before.flatten().tolist() == pytest.approx([0.25, 0.75, 0.1, 0.4])
    assert after.flatten().tolist() == pytest.approx([0.1, 0.4, 0.1, 0.4])


def test_rare_events_get_a_log_scale():
    module = HistogramBinningCalibration()
    module.update(*draw("shifted", 0.002, 200_000)[:2])
    figure, file = plot_reliability(module), io.BytesIO()
    figure.savefig(file, format="png", dpi=30)
    assert figure.axes[0].get_yscale() == "log"
    assert file.getvalue().startswith(b"\x89PNG")


def test_refuses_what_it_cannot_show():
    with pytest.raises(ValueError, match="no examples"):
        plot_reliability(HistogramBinningCalibration())
    with pytest.raises(IndexError, match="segment is 4"):
        plot_reliability(fitted(SETTINGS["default_segments"]), segment=4)
    with pytest.raises(ValueError, match="num_points is 0"):
        plot_reliability(fitted({}), num_points=0)
    with pytest.raises(TypeError, match="module has type Identity"):
        plot_reliability(torch.nn.Identity())
