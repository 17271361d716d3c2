"""Shapes for the two operators that take flags in a tensor. All others have theirs in C++."""

import torch
from torch import Tensor


def _combined(
    indices: list[Tensor], weights: list[Tensor], num_offsets: int
) -> tuple[Tensor, Tensor, Tensor]:
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # Slow to import.

    num_ids = sum(ids.numel() for ids in indices)
    weighted = any(guard_or_true(entry.numel() != 0) for entry in weights)
    return (
        indices[0].new_empty(num_ids, dtype=torch.int32),
        indices[0].new_empty(num_offsets, dtype=torch.int32),
        indices[0].new_empty(num_ids if weighted else 0, dtype=torch.float32),
    )


def _tbe_input_combine(
    indices: list[Tensor], offsets: list[Tensor], weights: list[Tensor], flags: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if type(flags) is Tensor and not flags.is_meta:  # Real flags beside inputs on the meta device.
        bags = (max(o.numel() - flag, 1) for o, flag in zip(offsets, flags.tolist(), strict=True))
        return _combined(indices, weights, sum(bags) + 1)
    return _combined(indices, weights, torch.library.get_ctx().new_dynamic_size(min=2))


def _padding_fused_tbe_input_combine(
    indices: list[Tensor], offsets: list[Tensor], weights: list[Tensor], flags: Tensor, batch: int
) -> tuple[Tensor, Tensor, Tensor]:
    return _combined(indices, weights, len(offsets) * batch + 1)


def register() -> None:
    torch.library.register_fake("embmods::tbe_input_combine", _tbe_input_combine)
    torch.library.register_fake(
        "embmods::padding_fused_tbe_input_combine", _padding_fused_tbe_input_combine
    )
