"""The module that slices many tensors and concatenates the slices."""

import sys

from torch import Tensor, nn

from embmods._settings import as_int, as_list
from embmods.functional.slice import SlicePlan, plan_slices, slice_scatter_by_plan


def _as_bound(name: str, bound: int | None) -> int | None:
    # Python's slices take integers of any size, the operator those of 64 bits.
    return None if bound is None else max(-sys.maxsize, min(as_int(name, bound), sys.maxsize))


def _as_bounds(name: str, lists: list[list[int | None]]) -> list[list[int | None]]:
    return [
        [_as_bound(f"{name}[{i}][{d}]", b) for d, b in enumerate(as_list(f"{name}[{i}]", bounds))]
        for i, bounds in enumerate(as_list(name, lists))
    ]


class SliceScatter(nn.Module):
    """Slice each input and concatenate the slices, as AITemplate's ``slice_scatter`` does.

    See :func:`embmods.functional.slice_scatter` for the arguments.

    Example:
        >>> x = torch.arange(5)
        >>> SliceScatter(starts=[[3], [None]], ends=[[None], [1]])([x, x])
        tensor([3, 4, 0])
    """

    plan: SlicePlan

    def __init__(
        self, starts: list[list[int | None]], ends: list[list[int | None]], dim: int = 0
    ) -> None:
        super().__init__()
        self.starts = _as_bounds("starts", starts)
        self.ends = _as_bounds("ends", ends)
        self.dim = as_int("dim", dim)
        self.plan = plan_slices(self.starts, self.ends)

    def forward(self, inputs: list[Tensor], out: Tensor | None = None) -> Tensor:
        return slice_scatter_by_plan(inputs, self.plan, self.dim, out)

    def extra_repr(self) -> str:
        return f"starts={self.starts}, ends={self.ends}, dim={self.dim}"
