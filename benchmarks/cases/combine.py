"""Combining jagged features for one lookup. A feature's width is the mean length of its bags."""

import random
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, int32, int64, nn

from benchmarks.case import (
    MIB,
    Args,
    Case,
    Contender,
    Shape,
    Workload,
    draw_shape,
    log_uniform,
    operator_case,
)
from embmods import TBEInputCombiner


class Plain(nn.Module):
    """Relies on one batch size for all features, and checks nothing."""

    def __init__(self, offsets: bool, padded_size: int) -> None:
        super().__init__()
        self.offsets, self.padded_size = offsets, padded_size

    def forward(
        self, indices: list[Tensor], bags: list[Tensor], weights: list[Tensor | None] | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        table = torch.stack(bags)
        if self.offsets:
            counts = table[:, -1:]
            if self.padded_size > 0:
                table = torch.cat(
                    [table, counts.expand(-1, self.padded_size + 1 - table.size(1))], 1
                )
            table = F.pad((table[:, 1:] + (counts.cumsum(0) - counts)).flatten(), (1, 0))
        elif self.padded_size > 0:
            table = F.pad(table, (0, self.padded_size - table.size(1)))
        ids, flat_bags = torch.cat(indices).to(torch.int32), table.flatten().to(torch.int32)
        if weights is None:
            return ids, flat_bags, None
        one = torch.ones(1, device=ids.device)
        parts = [one.expand(indices[f].size(0)) if w is None else w for f, w in enumerate(weights)]
        return ids, flat_bags, torch.cat(parts)


class Fbgemm(nn.Module):
    def __init__(self, offsets: bool, padded_size: int, features: int) -> None:
        super().__init__()
        self.offsets, self.padded_size = offsets, padded_size
        self.flags = torch.ones(features, dtype=torch.bool, device="cpu")

    def forward(
        self, indices: list[Tensor], bags: list[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.padded_size > 0 and self.offsets:
            return torch.ops.fbgemm.padding_fused_tbe_input_combine(
                indices, bags, weights, self.flags, self.padded_size
            )
        if self.padded_size > 0:
            return torch.ops.fbgemm.padding_fused_tbe_input_combine_with_length(
                indices, bags, weights, self.padded_size
            )
        if self.offsets:
            return torch.ops.fbgemm.tbe_input_combine(indices, bags, weights, self.flags)
        return torch.ops.fbgemm.tbe_input_combine_with_length(indices, bags, weights)


def build(
    shape: Shape,
    offsets: bool = True,
    weighted: bool = False,
    padded: bool = False,
    operator: str | None = None,
) -> Workload:
    lengths = [torch.randint(1, 2 * w, (shape.batch,)) for w in shape.draw_widths()]
    starts = [F.pad(n.cumsum(0), (1, 0)) for n in lengths]
    ids = [torch.randint(1_000_000, (int(s[-1]),), dtype=shape.dtype) for s in starts]
    bags = [x.to(shape.dtype) for x in (starts if offsets else lengths)]
    weights = [torch.rand(len(x)) if weighted and f % 2 == 0 else None for f, x in enumerate(ids)]
    padded_size = shape.batch if padded else 0
    fbgemm = Fbgemm(offsets, padded_size, shape.features)

    def arguments(batch: int) -> Args:
        used = [x[: int(s[batch])] for x, s in zip(ids, starts, strict=True)]
        shares = [w if w is None else w[: len(x)] for w, x in zip(weights, used, strict=True)]
        return used, [x[: batch + offsets] for x in bags], shares if weighted else None

    def fbgemm_arguments(ids: list[Tensor], bags: list[Tensor], weights: list | None) -> Args:
        return ids, bags, [torch.empty(0) if w is None else w for w in weights or [None] * len(ids)]

    ours = TBEInputCombiner(
        "offsets" if offsets else "lengths", batch_size=padded_size or None, index_dtype=int32
    )
    contenders = {
        "embmods": Contender(ours),
        "plain": Contender(Plain(offsets, padded_size)),
        "fbgemm": Contender(fbgemm, fbgemm_arguments),
    }
    settings = [fbgemm.flags] * offsets + [padded_size] * padded
    workload = Workload(arguments, contenders, pieces=2 * shape.features, trained=2)
    return workload.for_operator(operator, lambda *args: (*fbgemm_arguments(*args), *settings))


def draw(rng: random.Random) -> Shape:
    widths, dtype = range(1, log_uniform(rng, 1, 50) + 1), rng.choice([int32, int64])
    return replace(draw_shape(rng), widths=widths, dtype=dtype).within(64 * MIB)


by_offsets = partial(Case, "combine_offsets", build, backward=False)
by_lengths = partial(Case, "combine_lengths", partial(build, offsets=False), backward=False)
with_weights = partial(Case, "combine_weighted", partial(build, weighted=True))
TYPICAL = Shape(512, 12, range(1, 21), int64)
operator = partial(operator_case, builder=build, shape=TYPICAL, backward=False, weighted=True)
CASES = [
    by_offsets(Shape(1, 26, range(1, 21), int64)),
    by_offsets(Shape(512, 100, range(1, 21), int64)),
    by_offsets(Shape(32, 1000, range(1, 5), int32)),
    by_offsets(Shape(16_384, 40, [20], int64)),
    by_lengths(Shape(32, 4, [2], int32)),
    by_lengths(Shape(2048, 100, range(1, 21), int32)),
    with_weights(TYPICAL, all_modes=True),
    with_weights(Shape(4096, 100, range(1, 21), int32)),
    operator("tbe_input_combine"),
    operator("tbe_input_combine_with_length", offsets=False),
    operator("padding_fused_tbe_input_combine", padded=True),
    operator("padding_fused_tbe_input_combine_with_length", offsets=False, padded=True),
]
SCALING = [by_offsets(Shape(16_384, 32, [20], int64))]
