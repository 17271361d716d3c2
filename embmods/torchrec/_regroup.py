"""Regrouping KeyedTensors: a function, and the replacement of KTRegroupAsDict."""

from typing import Any, NamedTuple

import torch
import torch.fx
from torch import Tensor
from torchrec.modules import regroup as stock
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.sparse.jagged_tensor import KeyedTensor

from embmods.functional.regroup import RegroupPlan, regroup_by_plan
from embmods.torchrec._place import Place, override_obstacle


class Layout(NamedTuple):
    """A plan, and the keys of all the tensors that it was made for."""

    keys: list[str]
    plan: RegroupPlan


@torch.fx.wrap
def _layout_of(
    keyed_tensors: list[KeyedTensor], groups: list[list[str]], known: Layout | None
) -> Layout:
    """Return ``known`` if it fits these tensors, and otherwise plan anew."""
    keys: list[str] = []
    lengths: list[int] = []
    counts: list[int] = []
    for t, keyed in enumerate(keyed_tensors):
        names, sizes = keyed.keys(), keyed.length_per_key()
        if len(names) != len(sizes):
            raise ValueError(
                f"keyed_tensors[{t}] has {len(sizes)} lengths, expected {len(names)}, one a key"
            )
        keys.extend(names)
        lengths.extend(sizes)
        counts.append(len(names))
    if known is not None:
        plan = known.plan
        if known.keys == keys and plan.lengths == lengths and plan.keys_per_value == counts:
            return known
    # Unlike plan_regroup, TorchRec accepts a key twice and takes the last.
    numbers = {key: number for number, key in enumerate(keys)}
    members: list[int] = []
    for g, group in enumerate(groups):
        for i, key in enumerate(group):
            if key not in numbers:
                raise ValueError(f"groups[{g}][{i}] is '{key}', expected a key of keyed_tensors")
            members.append(numbers[key])
    return Layout(keys, RegroupPlan(lengths, counts, members, [len(group) for group in groups]))


@torch.fx.wrap
def _regroup(
    keyed_tensors: list[KeyedTensor], layout: Layout, out_dtype: torch.dtype | None
) -> list[Tensor]:
    values = [keyed.values() for keyed in keyed_tensors]
    if len(values) == 0:
        raise ValueError("keyed_tensors is empty, expected one KeyedTensor or more")
    dim = keyed_tensors[0].key_dim()
    for t, keyed in enumerate(keyed_tensors):
        if keyed.key_dim() != dim:
            raise ValueError(
                f"keyed_tensors[{t}] has key_dim {keyed.key_dim()}, expected {dim}, as the first"
            )
    if dim == 1 and values[0].dim() == 2:
        return regroup_by_plan(values, layout.plan, out_dtype)
    return _regroup_along(dim, values, layout.plan, out_dtype)


def _regroup_along(
    dim: int, values: list[Tensor], plan: RegroupPlan, out_dtype: torch.dtype | None
) -> list[Tensor]:
    """Regroup along any dimension, by viewing all the others as the batch."""
    values = [value.movedim(dim, -1) for value in values]
    batch = list(values[0].shape[:-1])
    for t, value in enumerate(values):
        if list(value.shape[:-1]) != batch:
            raise ValueError(
                f"keyed_tensors[{t}] has the sizes {list(value.shape[:-1])} beside its key_dim, "
                f"expected {batch}, as the first"
            )
    rows = [value.unsqueeze(0).flatten(0, -2) for value in values]
    return [
        group.view(batch + [group.size(1)]).movedim(-1, dim).contiguous()  # noqa: RUF005
        for group in regroup_by_plan(rows, plan, out_dtype)
    ]


def regroup_keyed_tensors(
    keyed_tensors: list[KeyedTensor], groups: list[list[str]], out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Return one tensor for each group of keys, as ``KeyedTensor.regroup`` does.

    Args:
        keyed_tensors: one or more, with the same ``key_dim``. Of a repeated key, the last counts.
        groups: the keys of each result. A key may be used any number of times.
        out_dtype: if given, the results are cast to it in the same pass.

    Example:
        >>> pooled = KeyedTensor(["a", "b"], [2, 1], torch.tensor([[1, 2, 3]]))
        >>> regroup_keyed_tensors([pooled], [["b", "a"], ["b"]])
        [tensor([[3, 1, 2]]), tensor([[3]])]
    """
    return _regroup(keyed_tensors, _layout_of(keyed_tensors, groups, None), out_dtype)


@torch.fx.wrap
def _by_name(names: list[str], tensors: list[Tensor]) -> dict[str, Tensor]:
    return {name: tensors[i] for i, name in enumerate(names)}


class KTRegroupAsDict(stock.KTRegroupAsDict):
    """It keeps TorchRec's name, by which tracers find leaf modules."""

    _layout: Layout | None
    _out_dtype: torch.dtype | None

    def forward(self, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
        layout = _layout_of(keyed_tensors, self._groups, self._layout)
        # Threads of a C++ host share a scripted module, so that one must not write attributes.
        if not torch.jit.is_scripting():  # noqa: SIM102
            if layout is not self._layout and isinstance(layout, Layout):
                self._layout = layout
        return _by_name(self._keys, _regroup(keyed_tensors, layout, self._out_dtype))

    def extra_repr(self) -> str:
        return "accelerated by embmods"


class Regroup(Place):
    name = "regroup"

    def is_in(self, module: Any) -> bool:
        return isinstance(module, stock.KTRegroupAsDict)

    def is_replaced(self, module: Any) -> bool:
        return isinstance(module, KTRegroupAsDict)

    def obstacle(self, module: Any) -> str | None:
        is_stock = type(module) is stock.KTRegroupAsDict and "forward" not in vars(module)
        return override_obstacle(module, is_stock, ["_groups", "_keys", "_emb_dtype"])

    def replace(self, module: Any) -> None:
        cast = module._emb_dtype
        module._out_dtype = None if cast is None else data_type_to_dtype(cast)
        module._layout = None
        module.__class__ = KTRegroupAsDict
