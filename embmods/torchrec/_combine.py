"""Combining JaggedTensors into the arguments of a table-batched embedding."""

import torch
import torch.fx
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor

from embmods.functional import combine_tbe_inputs


@torch.fx.wrap
def _combine(
    features: list[JaggedTensor],
    batch_size: int | None,
    index_dtype: torch.dtype | None,
    variable_batch: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    # Take the layout that the features hold already: the other costs an operator call for each.
    has_offsets = all([feature.offsets_or_none() is not None for feature in features])  # noqa: C419
    bags = [feature.offsets() if has_offsets else feature.lengths() for feature in features]
    if batch_size is None and not variable_batch:
        extra = 1 if has_offsets else 0
        for f, entries in enumerate(bags):
            if entries.numel() != bags[0].numel():
                raise ValueError(
                    f"features[{f}] has {entries.numel() - extra} bags, expected "
                    f"{bags[0].numel() - extra}, as the first; pass batch_size to fill up with "
                    "empty bags, or variable_batch=True"
                )
    weights: list[Tensor | None] = [feature.weights_or_none() for feature in features]
    return combine_tbe_inputs(
        [feature.values() for feature in features],
        bags,
        weights,
        input_layout="offsets" if has_offsets else "lengths",
        output_layout="offsets",
        batch_size=batch_size,
        index_dtype=index_dtype,
    )


def combine_jagged_tensors(
    features: list[JaggedTensor],
    batch_size: int | None = None,
    index_dtype: torch.dtype | None = None,
    variable_batch: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the ``indices``, ``offsets`` and ``per_sample_weights`` of one FBGEMM TBE call.

    Args:
        features: one for each feature of the TBE, in its order. Those without weights get 1.
        batch_size: if given, each feature is filled up to this many bags with empty ones.
        index_dtype: the dtype of the indices and offsets; by default the widest given.
        variable_batch: accept features with different numbers of bags, for a TBE that is also
            given ``batch_size_per_feature_per_rank``. Any other would mix up their bags.

    Example:
        >>> clicks = JaggedTensor(torch.tensor([7, 8, 9]), lengths=torch.tensor([1, 2]))
        >>> likes = JaggedTensor(torch.tensor([5]), lengths=torch.tensor([0, 1]))
        >>> combine_jagged_tensors([clicks, likes])
        (tensor([7, 8, 9, 5]), tensor([0, 1, 3, 3, 4]), None)
    """
    combined = _combine(features, batch_size, index_dtype, variable_batch)
    return combined[0], combined[1], combined[2]
