"""Regrouping named features from several tensors of pooled embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor

from embmods._ops import operator

_regroup = operator("regroup_pooled_embeddings")


class RegroupPlan(NamedTuple):
    """Keys and groups as the operator takes them: flat lists, with keys numbered in order."""

    lengths: list[int]
    keys_per_value: list[int]
    members: list[int]
    group_sizes: list[int]


def plan_regroup(
    keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> RegroupPlan:
    """Check and flatten the settings once, for :func:`regroup_by_plan`."""
    if len(keys) != len(lengths):
        raise ValueError(f"lengths has {len(lengths)} lists, expected {len(keys)}, as keys has")
    numbers: dict[str, int] = {}
    flat_lengths: list[int] = []
    for t, names in enumerate(keys):
        if len(names) != len(lengths[t]):
            raise ValueError(
                f"lengths[{t}] has {len(lengths[t])} entries, expected {len(names)}, "
                f"as keys[{t}] has"
            )
        for i, name in enumerate(names):
            if name in numbers:
                raise ValueError(f"keys[{t}][{i}] repeats '{name}', expected each key once")
            numbers[name] = len(numbers)
        flat_lengths.extend(lengths[t])
    members: list[int] = []
    for g, group in enumerate(groups):
        for i, name in enumerate(group):
            if name not in numbers:
                raise ValueError(f"groups[{g}][{i}] is '{name}', expected a key that keys lists")
            members.append(numbers[name])
    return RegroupPlan(flat_lengths, [len(k) for k in keys], members, [len(g) for g in groups])


def regroup_by_plan(
    values: list[Tensor], plan: RegroupPlan, out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """:func:`regroup_pooled_embeddings` with settings that :func:`plan_regroup` prepared."""
    return _regroup(
        values, plan.lengths, plan.keys_per_value, plan.members, plan.group_sizes, out_dtype
    )


def regroup_pooled_embeddings(
    values: list[Tensor],
    keys: list[list[str]],
    lengths: list[list[int]],
    groups: list[list[str]],
    out_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Return one tensor for each group, holding the columns of its keys side by side.

    Args:
        values: ``values[t]`` is ``[batch, sum(lengths[t])]``.
        keys: the names of the features in each tensor.
        lengths: the width of each of those features.
        groups: the keys of each result. A key may be used any number of times.
        out_dtype: if given, the results are cast to it in the same pass.

    Example:
        >>> values = [torch.tensor([[1, 2, 3]]), torch.tensor([[4]])]
        >>> regroup_pooled_embeddings(values, [["a", "b"], ["c"]], [[2, 1], [1]], [["c", "a"]])
        [tensor([[4, 1, 2]])]
    """
    return regroup_by_plan(values, plan_regroup(keys, lengths, groups), out_dtype)
