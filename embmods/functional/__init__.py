"""The functions behind the modules."""

from embmods.functional.calibrate import (
    calibration_bin_ids,
    curve_calibration,
    histogram_binning_calibration,
)
from embmods.functional.combine import combine_tbe_inputs
from embmods.functional.permute import permute_pooled_embeddings
from embmods.functional.regroup import plan_regroup, regroup_by_plan, regroup_pooled_embeddings
from embmods.functional.select import grouped_index_select, grouped_index_select_cat
from embmods.functional.slice import plan_slices, slice_scatter, slice_scatter_by_plan

__all__ = [
    "calibration_bin_ids",
    "combine_tbe_inputs",
    "curve_calibration",
    "grouped_index_select",
    "grouped_index_select_cat",
    "histogram_binning_calibration",
    "permute_pooled_embeddings",
    "plan_regroup",
    "plan_slices",
    "regroup_by_plan",
    "regroup_pooled_embeddings",
    "slice_scatter",
    "slice_scatter_by_plan",
]
