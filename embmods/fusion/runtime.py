"""What a fused module calls. All of it scripts.

PyTorch takes some inputs that the operators refuse (sparse tensors, 0-d indices, several devices,
an empty 1-D tensor in a cat of any rank), and only run time shows them. An eager call tries the
operator and falls back, which costs the usual path nothing. TorchScript and the compilers cannot
catch an exception, so there the inputs are looked at first.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from embmods.fusion import plain

# For eager calls, one step shorter than the operators' packets.
_select = torch.ops.embmods.grouped_index_select.op
_select_cat = torch.ops.embmods.grouped_index_select_cat.op
_slice_scatter = torch.ops.embmods.slice_scatter.op
_slice_reshape_scatter = torch.ops.embmods.slice_reshape_scatter.op


def _attempt(fused: Callable[..., Any], fallback: Callable[..., Any], *args: Any) -> Any:
    try:
        return fused(*args)
    except (IndexError, RuntimeError, TypeError, ValueError):
        pass  # Input that is really bad now gets the error that the original module gives.
    return fallback(*args)


def _is_dense_on(x: Tensor, device: torch.device) -> bool:
    return x.layout == torch.strided and not x.is_quantized and x.device == device


def _can_select(inputs: list[Tensor], indices: list[Tensor]) -> bool:
    device = inputs[0].device
    fit = True
    for i, x in enumerate(inputs):
        fit = fit and _is_dense_on(x, device) and x.dim() > 0
        fit = fit and _is_dense_on(indices[i], device) and indices[i].dim() == 1
    return fit


def _can_join(inputs: list[Tensor], dim: int) -> bool:
    # A vector beside other ranks, or along a dim that it lacks, may be empty: cat skips those.
    last = inputs[0]
    device, are_vectors = last.device, last.dim() == 1
    fit = _is_dense_on(last, device) and (not are_vectors or dim in [0, -1])
    for x in inputs:
        if x is not last:  # slices of one tensor mostly come in a row
            fit = fit and _is_dense_on(x, device) and (x.dim() == 1) == are_vectors
            last = x
    return fit


def _is_channels_last(x: Tensor) -> bool:
    # torch.cat keeps this layout, and later views and convolutions count on it.
    return x.dim() > 3 and x.stride(1) < x.stride(-1)


def grouped_index_select(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    if not torch.jit.is_scripting() and not is_compiling():
        return _attempt(_select, plain.grouped_index_select, inputs, indices)
    if _can_select(inputs, indices):
        return torch.ops.embmods.grouped_index_select(inputs, indices)
    return plain.grouped_index_select(inputs, indices)


def grouped_index_select_cat(inputs: list[Tensor], indices: list[Tensor], dim: int) -> Tensor:
    """``dim`` is 1 or -1, which are the same for the 2-D inputs that the operator takes."""
    if inputs[0].dim() != 2:
        return torch.cat(grouped_index_select(inputs, indices), dim)
    if not torch.jit.is_scripting() and not is_compiling():
        fallback = plain.grouped_index_select_cat
        return _attempt(_select_cat, fallback, inputs, indices)
    if _can_select(inputs, indices) and _can_join(inputs, dim):
        return torch.ops.embmods.grouped_index_select_cat(inputs, indices)
    return plain.grouped_index_select_cat(inputs, indices)


def slice_scatter(
    inputs: list[Tensor], starts: list[int], ends: list[int], num_bounds: list[int], dim: int
) -> Tensor:
    args = (inputs, starts, ends, num_bounds, dim)
    if not _is_channels_last(inputs[0]):
        if not torch.jit.is_scripting() and not is_compiling():
            return _attempt(_slice_scatter, plain.slice_scatter, *args)
        if _can_join(inputs, dim):
            return torch.ops.embmods.slice_scatter(*args)
    return plain.slice_scatter(*args)


def slice_reshape_scatter(
    inputs: list[Tensor],
    starts: list[int],
    ends: list[int],
    num_bounds: list[int],
    part_sizes: list[int],
    part_dims: list[int],
    reshape_kinds: list[int],
    reshape_args: list[int],
    num_reshape_args: list[int],
    dim: int,
) -> Tensor:
    slices = (inputs, starts, ends, num_bounds)
    parts = (part_sizes, part_dims, reshape_kinds, reshape_args, num_reshape_args)
    if not _is_channels_last(inputs[0]):
        if not torch.jit.is_scripting() and not is_compiling():
            fallback = plain.slice_reshape_scatter
            if reshape_args and torch.jit.is_tracing() and any(map(torch.is_tensor, reshape_args)):
                return fallback(*slices, *parts, dim)  # it records sizes for PyTorch's own only
            return _attempt(_slice_reshape_scatter, fallback, *slices, *parts, dim)
        if _can_join(inputs, dim):
            return torch.ops.embmods.slice_reshape_scatter(*slices, *parts, dim)
    return plain.slice_reshape_scatter(*slices, *parts, dim)


JOINS = (grouped_index_select_cat, slice_scatter, slice_reshape_scatter)


@torch.fx.has_side_effect
def check_sizes(tensors: list[Tensor], dims: list[int], least: list[int], most: list[int]) -> None:
    """Raise as the fused narrows and splits would have. ``most`` is -1 where there is no limit."""
    for i, x in enumerate(tensors):
        size = x.size(dims[i])
        if size < least[i] or (most[i] >= 0 and size > most[i]):
            expected = f"at least {least[i]}" if size < least[i] else f"at most {most[i]}"
            raise RuntimeError(
                f"narrow or split: dimension {dims[i]} has size {size}, expected {expected}"
            )


@torch.fx.has_side_effect
def check_length(found: int, expected: int) -> None:
    """Raise as ``a, b = values`` would have, which a graph records as two subscripts."""
    if found != expected:
        raise ValueError(f"there are {found} values to unpack, expected {expected}")


@torch.fx.has_side_effect
def check_unchanged(before: Any, after: Any, path: str) -> None:
    """Raise if a submodule edited a list or dict of which the graph holds only the elements."""
    if not torch.jit.is_scripting():
        if isinstance(before, dict):
            before, after = [*before, *before.values()], [*after, *after.values()]
        if len(before) != len(after) or not all(map(operator.is_, before, after)):
            raise RuntimeError(
                f"submodule {path} changed a list or dict that it was given, which a fused module "
                "cannot follow; let it change a copy and return that"
            )
