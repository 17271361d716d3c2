"""Combining the inputs of many features for one table-batched embedding lookup."""

import torch
import torch.fx
from torch import Tensor

from embmods._ops import operator

_combine = operator("combine_tbe_inputs")


# A leaf of torch.fx, whose tracer can neither count the features nor see which weights are None.
@torch.fx.wrap
def _combine_features(
    indices: list[Tensor],
    bags: list[Tensor],
    per_sample_weights: list[Tensor | None] | None,
    input_layout: str,
    output_layout: str,
    include_last_offsets: bool | list[bool],
    batch_size: int | None,
    index_dtype: torch.dtype | None,
    allow_padding: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if indices is None:
        raise TypeError("indices is None, expected a list of tensors")
    weights: list[Tensor] = []
    weighted: list[int] = []
    if per_sample_weights is not None:
        if len(per_sample_weights) != len(indices):
            raise ValueError(
                f"per_sample_weights has {len(per_sample_weights)} entries, "
                f"expected {len(indices)}, as indices has"
            )
        for feature, entry in enumerate(per_sample_weights):
            if entry is not None:
                weights.append(entry)
                weighted.append(feature)
    if isinstance(include_last_offsets, bool):
        flags = [int(include_last_offsets)] * len(indices)
    else:
        flags = [int(flag) for flag in include_last_offsets]
    all_indices, all_bags, all_weights = _combine(
        indices,
        bags,
        weights,
        weighted,
        input_layout,
        output_layout,
        flags,
        batch_size,
        index_dtype,
        allow_padding,
    )
    return all_indices, all_bags, all_weights if len(weights) > 0 else None


def combine_tbe_inputs(
    indices: list[Tensor],
    bags: list[Tensor],
    per_sample_weights: list[Tensor | None] | None = None,
    input_layout: str = "offsets",
    output_layout: str | None = None,
    include_last_offsets: bool | list[bool] = True,
    batch_size: int | None = None,
    index_dtype: torch.dtype | None = None,
    allow_padding: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Join features so that pooling the result gives, bag for bag, what pooling each one gives.

    Args:
        indices: the ids of each feature, 1-D, int32 or int64.
        bags: the offsets or the lengths of each feature's bags.
        per_sample_weights: for each feature, one weight for each id, or ``None`` for all ones.
        input_layout: what ``bags`` holds, ``"offsets"`` or ``"lengths"``.
        output_layout: the same for the result; by default as the input.
        include_last_offsets: whether offsets end with the end of the last bag; one flag, or one
            for each feature. The result's offsets always do.
        batch_size: if given, each feature is filled up to this many bags with empty ones.
        index_dtype: the dtype of the indices and bags returned; by default the widest given.
        allow_padding: accept ids after a feature's last offset, and move them behind the last bag.

    Returns:
        The indices, the bags, and the weights, which are ``None`` where no feature has any.

    Example:
        >>> ids = [torch.tensor([7, 8, 9]), torch.tensor([5])]
        >>> combine_tbe_inputs(ids, [torch.tensor([0, 1, 3]), torch.tensor([0, 0, 1])])
        (tensor([7, 8, 9, 5]), tensor([0, 1, 3, 3, 4]), None)
    """
    combined = _combine_features(
        indices,
        bags,
        per_sample_weights,
        input_layout,
        input_layout if output_layout is None else output_layout,
        include_last_offsets,
        batch_size,
        index_dtype,
        allow_padding,
    )
    return combined[0], combined[1], combined[2]
