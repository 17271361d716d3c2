"""Turning logits into calibrated probabilities."""

from torch import Tensor

from embmods._ops import operator

_with_counts = operator("calibrate_with_counts")
_with_curve = operator("calibrate_with_curve")
_bin_ids = operator("calibration_bin_ids")


def histogram_binning_calibration(
    logits: Tensor,
    bin_num_examples: Tensor,
    bin_num_positives: Tensor,
    num_bins: int,
    bin_ctr_in_use_after: int,
    bin_ctr_weight_value: float,
    segment_value: Tensor | None = None,
    segment_lengths: Tensor | None = None,
    num_segments: int = 0,
    bin_boundaries: Tensor | None = None,
    positive_weight: float = 1.0,
) -> Tensor:
    """Calibrate by FBGEMM's rule: blend ``p`` with the observed rate of its bin.

    Args:
        logits: of any shape. ``p`` is ``sigmoid(logits + log(positive_weight))``.
        bin_num_examples: float64, ``[(num_segments + 1) * num_bins]``.
        bin_num_positives: the same for the positives.
        num_bins: the bins of each segment, which split [0, 1] evenly.
        bin_ctr_in_use_after: a bin with no more examples than this leaves ``p`` as it is.
        bin_ctr_weight_value: the share of the bin's rate in the blend.
        segment_value: an example with exactly one value ``v`` in ``range(num_segments)`` is in
            segment ``v + 1``, any other in segment 0.
        segment_lengths: how many values each example has; by default one.
        num_segments: how many values have a segment of their own.
        bin_boundaries: ``num_bins - 1`` float64 probabilities between the bins, if not even.
        positive_weight: the share of negatives that training kept.

    Returns:
        Probabilities in the logits' shape: float32, or float64 for float64 logits.

    Example:
        >>> examples, positives = torch.tensor([[8, 0], [1, 0]], dtype=torch.float64)
        >>> histogram_binning_calibration(torch.tensor([-1.0, 1.0]), examples, positives, 2, 0, 1.0)
        tensor([0.1250, 0.7311])
    """
    return _with_counts(
        logits,
        segment_value,
        segment_lengths,
        bin_num_examples,
        bin_num_positives,
        bin_boundaries,
        num_bins,
        num_segments,
        positive_weight,
        bin_ctr_in_use_after,
        bin_ctr_weight_value,
    )


def curve_calibration(
    logits: Tensor,
    curve: Tensor,
    segment_value: Tensor | None = None,
    segment_lengths: Tensor | None = None,
    positive_weight: float = 1.0,
) -> Tensor:
    """Calibrate by the default rule: ``sigmoid(z + correction(z))``, where ``z = logit(p)``.

    Args:
        curve: float64, ``[num_segments + 1, knots]``, such as a fitted module's ``curve``. Each
            row holds corrections at knots spread evenly over [-32, 16]; they are linear between
            the knots, and the end pieces go on beyond them.

    See :func:`histogram_binning_calibration` for the other arguments and the result.

    Example:
        >>> curve_calibration(torch.tensor([1.0]), torch.tensor([[-1, -1]], dtype=torch.float64))
        tensor([0.5000])
    """
    return _with_curve(logits, segment_value, segment_lengths, curve, positive_weight)


def calibration_bin_ids(
    logits: Tensor,
    num_bins: int,
    segment_value: Tensor | None = None,
    segment_lengths: Tensor | None = None,
    num_segments: int = 0,
    bin_boundaries: Tensor | None = None,
    positive_weight: float = 1.0,
    even_in_logit: bool = False,
) -> Tensor:
    """``segment * num_bins + bin`` for each logit, or -1 for NaN, as a flat int64 tensor.

    Args:
        even_in_logit: without ``bin_boundaries``, split [-32, 16] evenly in ``logit(p)``, as the
            default rule does, and not [0, 1] in ``p``.

    See :func:`histogram_binning_calibration` for the other arguments.

    Example:
        >>> calibration_bin_ids(torch.tensor([-9.0, 0.0, 9.0]), num_bins=10)
        tensor([0, 4, 9])
    """
    return _bin_ids(
        logits,
        segment_value,
        segment_lengths,
        bin_boundaries,
        num_bins,
        num_segments,
        positive_weight,
        even_in_logit,
    )
