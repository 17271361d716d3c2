"""Slicing many tensors and concatenating the slices."""

from typing import NamedTuple

import torch.fx
from torch import Tensor

from embmods._ops import operator

_slice_scatter = operator("slice_scatter")
_slice_scatter_out = operator("slice_scatter_out")


class SlicePlan(NamedTuple):
    """Bounds as the operator takes them: flat lists, with no ``None``."""

    starts: list[int]
    ends: list[int]
    num_bounds: list[int]


def plan_slices(starts: list[list[int | None]], ends: list[list[int | None]]) -> SlicePlan:
    """Check and flatten the bounds once, for :func:`slice_scatter_by_plan`."""
    if len(starts) != len(ends):
        raise ValueError(f"ends has {len(ends)} lists, expected {len(starts)}, as starts has")
    past_any_end = 9223372036854775807
    flat_starts: list[int] = []
    flat_ends: list[int] = []
    for i, bounds in enumerate(starts):
        if len(bounds) != len(ends[i]):
            raise ValueError(
                f"ends[{i}] has {len(ends[i])} bounds, expected {len(bounds)}, as starts[{i}] has"
            )
        for start in bounds:
            flat_starts.append(0 if start is None else start)
        for end in ends[i]:
            flat_ends.append(past_any_end if end is None else end)
    return SlicePlan(flat_starts, flat_ends, [len(bounds) for bounds in starts])


# A leaf of torch.fx, whose tracer cannot tell whether `out` will be None.
@torch.fx.wrap
def _fill_or_create(
    inputs: list[Tensor],
    starts: list[int],
    ends: list[int],
    num_bounds: list[int],
    dim: int,
    out: Tensor | None,
) -> Tensor:
    if out is None:
        return _slice_scatter(inputs, starts, ends, num_bounds, dim)
    _slice_scatter_out(inputs, starts, ends, num_bounds, dim, out)
    return out


def slice_scatter_by_plan(
    inputs: list[Tensor], plan: SlicePlan, dim: int = 0, out: Tensor | None = None
) -> Tensor:
    """:func:`slice_scatter` with bounds that :func:`plan_slices` prepared."""
    return _fill_or_create(inputs, plan.starts, plan.ends, plan.num_bounds, dim, out)


def slice_scatter(
    inputs: list[Tensor],
    starts: list[list[int | None]],
    ends: list[list[int | None]],
    dim: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Slice each input and concatenate the slices. This is not ``torch.slice_scatter``.

    Args:
        inputs: tensors of one rank. One tensor may appear many times.
        starts: for each input, where its slice starts in its leading dimensions, as in Python.
        ends: where it ends. Dimensions beyond these lists are taken whole.
        dim: the dimension to concatenate along.
        out: a tensor, or a window of one, to fill and return. It takes no gradient.

    Example:
        >>> x = torch.tensor([[0, 1, 2, 3]])
        >>> slice_scatter([x, x], [[None, -1], [None, 0]], [[None, None], [None, 2]], dim=1)
        tensor([[3, 0, 1]])
    """
    return slice_scatter_by_plan(inputs, plan_slices(starts, ends), dim, out)
