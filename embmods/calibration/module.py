"""The module that counts outcomes and calibrates logits by them."""

import os
import reprlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from embmods import functional
from embmods._ops import operator
from embmods.calibration import settings
from embmods.calibration.checkpoint import Layout, check_checkpoint
from embmods.calibration.curve import NUM_KNOTS
from embmods.calibration.distributed import UnsharedCounts, sign
from embmods.calibration.fit import fit_curve
from embmods.calibration.tally import Histogram, Tally, empty_tally

_update = operator("calibration_update")

# Without it, a thread's fit of older counts could replace another's fit of newer ones.
_refitting = threading.Lock()
os.register_at_fork(
    before=_refitting.acquire, after_in_parent=_refitting.release, after_in_child=_refitting.release
)


class HistogramBinningCalibration(nn.Module):
    """Turn logits into probabilities that match the rates seen by :meth:`update`.

    Args:
        num_bins: the bins of each segment.
        num_segments: how many values of ``segment_value`` are calibrated on their own.
        bin_boundaries: probabilities between the bins, in place of ``num_bins`` even ones.
        positive_weight: the share of negatives that training kept.
        bin_ctr_in_use_after: with ``bin_ctr_weight_value``, chooses FBGEMM's rule; see
            :func:`embmods.functional.histogram_binning_calibration`. The default rule fits a
            rising curve, as detailed as the data allows.
        bin_ctr_weight_value: the share of a bin's rate in the result of FBGEMM's rule.
        decay: each update first multiplies the counts by this.
        device: where the tables are.

    Example:
        >>> calibration = HistogramBinningCalibration()
        >>> calibration.update(torch.zeros(10_000), labels=torch.arange(10_000) < 2_000)
        >>> calibration(torch.zeros(1)).round(decimals=2)
        tensor([0.2000])
    """

    bin_num_examples: Tensor
    bin_num_positives: Tensor
    num_skipped: Tensor
    counted_by: Tensor
    curve: Tensor
    layout: Tensor
    bin_boundaries: Tensor | None

    def __init__(
        self,
        num_bins: int = 5000,
        *,
        num_segments: int = 0,
        bin_boundaries: Sequence[float] | Tensor | None = None,
        positive_weight: float = 1.0,
        bin_ctr_in_use_after: int | None = None,
        bin_ctr_weight_value: float | None = None,
        decay: float = 1.0,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        # Also kept as a list, which outlasts the meta device and `to_empty`.
        self._boundaries = None
        if bin_boundaries is not None:
            self._boundaries = settings.as_boundaries(bin_boundaries)
            num_bins = len(self._boundaries) + 1
        num_knots = NUM_KNOTS if bin_ctr_in_use_after is None else 0
        self.num_bins, self.num_segments = settings.as_table_shape(
            num_bins, num_segments, num_knots
        )
        self.positive_weight = settings.as_positive_weight(positive_weight)
        self.bin_ctr_in_use_after, self.bin_ctr_weight_value = settings.as_fbgemm_rule(
            bin_ctr_in_use_after, bin_ctr_weight_value
        )
        self.decay = settings.as_fraction("decay", decay)
        self._create_buffers(device)

    def forward(
        self,
        logits: Tensor,
        segment_value: Tensor | None = None,
        segment_lengths: Tensor | None = None,
    ) -> Tensor:
        if self.bin_ctr_in_use_after is None:
            curve = self.curve if torch.jit.is_scripting() else self._tables()["curve"]
            return functional.curve_calibration(
                logits, curve, segment_value, segment_lengths, self.positive_weight
            )
        else:
            if torch.jit.is_scripting():
                examples, positives = self.bin_num_examples, self.bin_num_positives
                boundaries = self.bin_boundaries
            else:
                tables = self._tables()
                examples, positives = tables["bin_num_examples"], tables["bin_num_positives"]
                boundaries = tables["bin_boundaries"]
            return functional.histogram_binning_calibration(
                logits,
                examples,
                positives,
                self.num_bins,
                self.bin_ctr_in_use_after,
                self.bin_ctr_weight_value,
                segment_value,
                segment_lengths,
                self.num_segments,
                boundaries,
                self.positive_weight,
            )

    @torch.jit.export
    def bin_ids(
        self,
        logits: Tensor,
        segment_value: Tensor | None = None,
        segment_lengths: Tensor | None = None,
    ) -> Tensor:
        """Where in the tables each logit is counted, or -1 for NaN, as a flat int64 tensor."""
        return functional.calibration_bin_ids(
            logits,
            self.num_bins,
            segment_value,
            segment_lengths,
            self.num_segments,
            self.bin_boundaries,
            self.positive_weight,
            self.bin_ctr_in_use_after is None,
        )

    def update(
        self,
        logits: Tensor,
        labels: Tensor,
        segment_value: Tensor | None = None,
        segment_lengths: Tensor | None = None,
        weights: Tensor | None = None,
        downsampled: bool | None = None,
        refit: bool = True,
    ) -> None:
        """Count a batch of examples.

        Args:
            logits: as for a call. NaN logits are skipped, and counted in ``num_skipped``.
            labels: one for each logit, within [0, 1].
            segment_value: as for a call.
            segment_lengths: as for a call.
            weights: one for each logit, finite and not negative.
            downsampled: whether the batch is sampled like the training data, and not like the
                traffic to be served. Required where ``positive_weight`` is not 1.
            refit: ``False`` only counts, and leaves the default rule's results as they are.
        """
        buffers = self._tables()
        _update(
            logits,
            labels,
            weights,
            segment_value,
            segment_lengths,
            [*[buffers[name] for name in Tally._fields], *self._unshared.tally()],
            buffers["bin_boundaries"],
            self.num_bins,
            self.num_segments,
            self.positive_weight,
            self.bin_ctr_in_use_after is None,
            settings.negative_weight(self.positive_weight, downsampled),
            self.decay,
        )
        sign(buffers["counted_by"])
        if refit:
            self.refit()

    def refit(self) -> None:
        """Fit the default rule to the tables. This waits for the device."""
        if self.bin_ctr_in_use_after is None and not self.curve.is_meta:
            with _refitting:
                self.curve.copy_(fit_curve(self._histogram()))

    def sync(self, group: "torch.distributed.ProcessGroup | None" = None) -> None:
        """Give each rank of ``group`` the counts of all, and refit. Every rank must call it."""
        self._unshared.merge_into(self._tally(), self.counted_by, group)
        self.refit()

    def reset(self) -> None:
        """Forget all examples."""
        for sums in self._tally():
            sums.zero_()
        self._take_as_shared()
        self.refit()

    def extra_repr(self) -> str:
        names = ["num_bins", "num_segments", "positive_weight", "decay"]
        if self.bin_ctr_in_use_after is not None:
            names += ["bin_ctr_in_use_after", "bin_ctr_weight_value"]
        shown = [f"{name}={getattr(self, name)}" for name in names]
        if self._boundaries is not None:
            shown.append(f"bin_boundaries={reprlib.repr(self._boundaries)}")
        return ", ".join(shown)

    def _tables(self) -> dict[str, Any]:
        """Reading a buffer as an attribute is slow enough to show in a small call."""
        return self._buffers

    def _tally(self) -> Tally:
        return Tally(*[getattr(self, name) for name in Tally._fields])

    def _histogram(self) -> Histogram:
        return Histogram.of(self._tally(), self.bin_boundaries, self.bin_ctr_in_use_after is None)

    def _layout(self) -> Layout:
        flags = (self._boundaries is not None, self.bin_ctr_in_use_after is not None)
        return Layout(self.num_bins, self.num_segments, self.positive_weight, *flags)

    def _create_buffers(self, device: torch.device | str | None) -> None:
        def as_buffer(values: Sequence[float] | None) -> Tensor | None:
            return None if values is None else tally.squared_weights.new_tensor(values)

        tally = empty_tally(self.num_bins, self.num_segments, device)
        for name, sums in tally._asdict().items():
            self.register_buffer(name, sums)
        if self.bin_ctr_in_use_after is None:
            curve = tally.squared_weights.new_zeros(self.num_segments + 1, NUM_KNOTS)
            self.register_buffer("curve", curve)
        self.register_buffer("bin_boundaries", as_buffer(self._boundaries))
        self.register_buffer("layout", as_buffer(self._layout()))
        self.register_buffer("counted_by", torch.zeros_like(tally.num_skipped))
        self._unshared = UnsharedCounts(tally)

    def _take_as_shared(self) -> None:
        self.counted_by.zero_()
        if self._unshared.tally().num_skipped.device == self.num_skipped.device:
            self._unshared.clear()
        else:  # load_state_dict(assign=True) has moved the buffers
            self._unshared = UnsharedCounts(self._tally())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow ``to`` and its like to another device, but never to another dtype."""

        def keep_dtype(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        # A parent's `to_empty` reaches this module only as the function that it applies.
        if "to_empty" in getattr(fn, "__qualname__", "") or self.layout.is_meta:
            self._create_buffers(fn(self.layout).device)
        else:
            super()._apply(keep_dtype, recurse)
            self._unshared.move_to(self.layout.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        own = dict(self.named_buffers())
        saved = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        check_checkpoint(saved, own, self._layout(), self._boundaries)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if "bin_num_examples" in saved:
            self._take_as_shared()
            if "curve" not in saved:
                self.refit()
