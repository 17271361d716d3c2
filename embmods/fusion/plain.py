"""The fused operators in plain PyTorch, for inputs that only PyTorch takes. All of it scripts."""

import torch
from torch import Tensor


def grouped_index_select(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    return [x.index_select(0, indices[i]) for i, x in enumerate(inputs)]


def grouped_index_select_cat(inputs: list[Tensor], indices: list[Tensor]) -> Tensor:
    return torch.cat(grouped_index_select(inputs, indices), 1)


def _slices(
    inputs: list[Tensor], starts: list[int], ends: list[int], num_bounds: list[int]
) -> list[Tensor]:
    slices: list[Tensor] = []
    bound = 0
    for i, x in enumerate(inputs):
        for dim in range(min(num_bounds[i], 0), max(num_bounds[i], 0)):
            x = torch.ops.aten.slice(x, dim, starts[bound], ends[bound])
            bound += 1
        slices.append(x)
    return slices


def slice_scatter(
    inputs: list[Tensor], starts: list[int], ends: list[int], num_bounds: list[int], dim: int
) -> Tensor:
    return torch.cat(_slices(inputs, starts, ends, num_bounds), dim)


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
    slices = _slices(inputs, starts, ends, num_bounds)
    parts: list[Tensor] = []
    first_slice, first_arg = 0, 0
    for p, count in enumerate(part_sizes):
        part = slices[first_slice]
        if count > 1:
            part = torch.cat(slices[first_slice : first_slice + count], part_dims[p])
        args = reshape_args[first_arg : first_arg + num_reshape_args[p]]
        if reshape_kinds[p] == 1:
            part = part.reshape([part.size(-2 - size) if size < -1 else size for size in args])
        elif reshape_kinds[p] == 2:
            part = part.flatten(args[0], args[1])
        parts.append(part)
        first_slice += count
        first_arg += num_reshape_args[p]
    return torch.cat(parts, dim)
