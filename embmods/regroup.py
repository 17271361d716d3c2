"""The module that regroups named features of pooled embeddings."""

import torch
from torch import Tensor, nn

from embmods._settings import as_list, as_sizes
from embmods.functional.regroup import RegroupPlan, plan_regroup, regroup_by_plan


def _as_lists(name: str, lists: list[list[str]]) -> list[list[str]]:
    return [as_list(f"{name}[{i}]", names) for i, names in enumerate(as_list(name, lists))]


class RegroupPooledEmbeddings(nn.Module):
    """Gather named features from several tensors into one tensor for each group.

    See :func:`embmods.functional.regroup_pooled_embeddings` for the arguments.

    Example:
        >>> regroup = RegroupPooledEmbeddings([["a", "b"], ["c"]], [[2, 1], [1]], [["c", "a"]])
        >>> regroup([torch.tensor([[1, 2, 3]]), torch.tensor([[4]])])
        [tensor([[4, 1, 2]])]
    """

    plan: RegroupPlan
    out_dtype: torch.dtype | None

    def __init__(
        self,
        keys: list[list[str]],
        lengths: list[list[int]],
        groups: list[list[str]],
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(out_dtype, torch.dtype | None):
            raise TypeError(f"out_dtype is {out_dtype!r}, expected a torch.dtype or None")
        self.keys = _as_lists("keys", keys)
        self.lengths = [
            as_sizes(f"lengths[{t}]", sizes) for t, sizes in enumerate(as_list("lengths", lengths))
        ]
        self.groups = _as_lists("groups", groups)
        self.out_dtype = out_dtype
        self.plan = plan_regroup(self.keys, self.lengths, self.groups)

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        return regroup_by_plan(values, self.plan, self.out_dtype)

    def extra_repr(self) -> str:
        return (
            f"keys={self.keys}, lengths={self.lengths}, groups={self.groups}, "
            f"out_dtype={self.out_dtype}"
        )
