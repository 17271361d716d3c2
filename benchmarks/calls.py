"""Turning a contender into calls of one pass, and checking what they return."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.case import PERIOD, Args

Step = Callable[[], Any]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]


class Gradients:
    """Dense gradients, cut from one sequence: outputs get the same ones however they are split."""

    def __init__(self) -> None:
        self.values: dict[torch.dtype, Tensor] = {}

    def like(self, outputs: list[Tensor]) -> list[Tensor]:
        sizes, dtype = [output.numel() for output in outputs], outputs[0].dtype
        if len(self.values.get(dtype, ())) < sum(sizes):
            # Small integers, so that the order of a sum hardly matters.
            tile = torch.randint(-2, 3, (PERIOD,), generator=torch.Generator().manual_seed(0))
            self.values[dtype] = tile.to(outputs[0]).repeat(sum(sizes) // PERIOD + 1)
        parts = self.values[dtype][: sum(sizes)].split_with_sizes(sizes)
        return [part.view(output.shape) for part, output in zip(parts, outputs, strict=True)]


class Batch:
    """The arguments of one call. Where ``trained`` names one of them, the call has a backward."""

    def __init__(self, args: Args, trained: int | None, gradients: Gradients) -> None:
        self.args, self.gradients = list(args), gradients
        self.output_gradients: list[Tensor] = []
        self.leaves: list[Tensor] = []
        if trained is not None:
            as_leaf = cache(lambda x: x.detach().requires_grad_())  # one for a tensor passed twice
            self.args[trained] = tree_map_only(Tensor, as_leaf, args[trained])
            self.leaves = list(dict.fromkeys(tensors_in(self.args[trained])))

    def step(self, call: Callable[..., Any]) -> Step:
        return partial(self._train, call) if self.leaves else partial(call, *self.args)

    def _train(self, call: Callable[..., Any]) -> tuple[Any, tuple[Tensor, ...]]:
        result = call(*self.args)
        outputs = [result] if isinstance(result, Tensor) else result
        if not outputs[0].is_floating_point():
            outputs = outputs[-1:]  # ids, bags and weights
        if not self.output_gradients:
            self.output_gradients = self.gradients.like(outputs)
        return result, torch.autograd.grad(outputs, self.leaves, self.output_gradients)


def check(actual: Any, expected: Any, exact: bool, same_dtype: bool, is_sum: bool = False) -> None:
    """Raise unless the values agree. A peer may return flat tensors in place of shaped ones."""
    found, wanted = tensors_in(actual), tensors_in(expected)
    if [x.numel() for x in found] != [x.numel() for x in wanted]:
        found, wanted = ([torch.cat([x.flatten() for x in xs])] for xs in (found, wanted))
    for x, y in zip(found, wanted, strict=True):
        if x.numel() != y.numel() or (same_dtype and x.dtype != y.dtype):
            raise ValueError(f"{x.dtype} {list(x.shape)}, expected {y.dtype} {list(y.shape)}")
        x, y = x.detach().flatten(), y.detach().flatten().to(x.dtype)
        if torch.equal(x, y):
            continue
        rounding = 4 * torch.finfo(x.dtype).eps if x.is_floating_point() else 0.0
        if exact:
            tolerance = rounding * float(y.abs().max()) if is_sum else 0.0
            wrong, allowed = int((~((x - y).abs() <= tolerance)).sum()), 0
        else:  # a logit at the edge of a bin may land on either side
            close = torch.isclose(x, y, rtol=rounding and max(rounding, 1e-3), atol=1e-5)
            wrong, allowed = int((~close).sum()), len(x) // 100
        if wrong > allowed:
            raise ValueError(f"{wrong} of {len(x)} {'gradients' if is_sum else 'values'} differ")
