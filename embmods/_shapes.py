"""Shapes for the two operators that take flags in a tensor. All others have theirs in C++."""

import torch
from torch import Tensor


def _combined(
    indices: list[Tensor],
    offsets: list[Tensor],
    weights: list[Tensor],
    flags: Tensor,
    batch_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    # The operator for lengths makes the same checks, and returns the same ids and weights.
    ids, _, all_weights = torch.ops.embmods.tbe_input_combine_with_length(indices, offsets, weights)
    if flags.dtype != torch.bool:
        raise TypeError(f"include_last_offsets is {flags.dtype}, expected torch.bool")
    if flags.numel() != len(indices):
        raise ValueError(
            f"include_last_offsets has {flags.numel()} entries, expected {len(indices)}, "
            "as indices_list has"
        )
    # One tensor on meta brings a call here, even if the others are real and the result must be too.
    unchecked = {f"per_sample_weights[{f}]": entry for f, entry in enumerate(weights)}
    for name, tensor in {"include_last_offsets": flags, **unchecked}.items():
        if tensor.is_meta and not ids.is_meta:
            raise ValueError(f"{name} is on meta, expected {ids.device}, where indices_list is")
    num_offsets: int | torch.SymInt
    if batch_size is not None:
        num_offsets = len(offsets) * batch_size + 1
    elif type(flags) is Tensor and not flags.is_meta:  # Real flags beside inputs on meta.
        pairs = zip(offsets, flags.flatten().tolist(), strict=True)
        num_offsets = 1 + sum(max(entries.numel() - flag, 1) for entries, flag in pairs)
    else:
        num_offsets = torch.library.get_ctx().new_dynamic_size(min=2)
    return ids, ids.new_empty(num_offsets), all_weights


def register() -> None:
    for name in "tbe_input_combine", "padding_fused_tbe_input_combine":
        torch.library.register_fake(f"embmods::{name}", _combined)
