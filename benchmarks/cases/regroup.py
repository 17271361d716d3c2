"""Regrouping the features of two tensors into three, with and without a cast."""

import random
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, bfloat16, float16, nn

from benchmarks.case import Args, Case, Contender, Shape, Workload, draw_shape, noise, operator_case
from benchmarks.cases.permute import gathering_may_win
from embmods import RegroupPooledEmbeddings

NUM_INPUTS, NUM_GROUPS = 2, 3
Groups = list[list[tuple[int, int]]]  # each member is (input, feature of that input)


class Peer(nn.Module):
    dtype: torch.dtype | None

    def __init__(self, lengths: list[list[int]], groups: Groups, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.lengths, self.groups, self.dtype = lengths, groups, dtype

    def narrowed(self, tensors: list[Tensor]) -> list[Tensor]:
        """A cast to fewer bytes is cheaper before the regrouping, any other after it."""
        dtype = self.dtype
        if dtype is not None and dtype != torch.float32:
            return [x.to(dtype) for x in tensors]
        return tensors

    def widened(self, tensors: list[Tensor]) -> list[Tensor]:
        dtype = self.dtype
        if dtype is not None and dtype == torch.float32:
            return [x.float() for x in tensors]
        return tensors


class SplitCat(Peer):
    def forward(self, values: list[Tensor]) -> list[Tensor]:
        values = self.narrowed(values)
        parts = [x.split_with_sizes(self.lengths[t], 1) for t, x in enumerate(values)]
        return self.widened([torch.cat([parts[t][f] for t, f in g], dim=1) for g in self.groups])


class Gather(Peer):
    def __init__(self, lengths: list[list[int]], groups: Groups, dtype: torch.dtype | None) -> None:
        super().__init__(lengths, groups, dtype)
        widths = [sum(sizes) for sizes in lengths]
        columns = torch.arange(sum(widths))[None].split_with_sizes(widths, dim=1)
        self.columns = SplitCat(lengths, groups, None)(columns)

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        joined = torch.cat(self.narrowed(values), dim=1)
        return self.widened([joined.gather(1, c.expand(joined.size(0), -1)) for c in self.columns])


class Fbgemm(Peer):
    def __init__(self, lengths: list[list[int]], groups: Groups, dtype: torch.dtype | None) -> None:
        super().__init__(lengths, groups, dtype)
        starts = [[0, *accumulate(sizes)] for sizes in lengths]
        permutes, out_widths = [], [0] * len(groups)
        for g, group in enumerate(groups):
            for t, f in group:
                permutes.append([t, g, starts[t][f], out_widths[g], lengths[t][f], 0])
                out_widths[g] += lengths[t][f]
        self.permutes = torch.tensor(permutes, dtype=torch.int32)
        self.in_shapes = torch.tensor([ends[-1] for ends in starts], dtype=torch.int32)
        self.out_shapes = torch.tensor(out_widths, dtype=torch.int32)
        self.out_widths = out_widths

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        outputs = torch.ops.fbgemm.permute_multi_embedding(
            self.narrowed(values), self.permutes, self.in_shapes, self.out_shapes, self.out_widths
        )
        return self.widened(outputs)


def build(shape: Shape, cast: bool = False, operator: str | None = None) -> Workload:
    widths = shape.draw_widths()
    lengths = [widths[t::NUM_INPUTS] for t in range(NUM_INPUTS)]
    members = [(t, f) for t, sizes in enumerate(lengths) for f in range(len(sizes))]
    random.shuffle(members)
    groups = [members[g::NUM_GROUPS] for g in range(NUM_GROUPS)]
    keys = [[f"{t}.{f}" for f in range(len(sizes))] for t, sizes in enumerate(lengths)]
    names = [[keys[t][f] for t, f in group] for group in groups]
    values = [noise(shape.batch, sum(sizes), dtype=shape.dtype) for sizes in lengths]
    dtype = (bfloat16 if shape.dtype == torch.float32 else torch.float32) if cast else None
    fbgemm = Fbgemm(lengths, groups, dtype)

    def operator_arguments(values: list[Tensor]) -> Args:
        if operator == "regroup_keyed_tensor":
            return values, keys, lengths, names
        return values, fbgemm.permutes, fbgemm.in_shapes, fbgemm.out_shapes, fbgemm.out_widths

    contenders = {
        "embmods": Contender(RegroupPooledEmbeddings(keys, lengths, names, dtype)),
        "plain": Contender(SplitCat(lengths, groups, dtype)),
        "fbgemm": Contender(fbgemm),
    }
    if gathering_may_win(shape):
        contenders["plain:gather"] = Contender(Gather(lengths, groups, dtype))
    workload = Workload(lambda batch: ([x[:batch] for x in values],), contenders, shape.features)
    return workload.for_operator(operator, operator_arguments)


draw = draw_shape
regroup = partial(Case, "regroup", build)
regroup_cast = partial(Case, "regroup_cast", partial(build, cast=True))
TYPICAL = Shape(512, 26, [16, 32, 64, 128])
CASES = [
    regroup(Shape(1, 26, [16, 32])),
    regroup(TYPICAL, all_modes=True),
    regroup(Shape(128, 1000, range(1, 17), float16)),
    regroup(Shape(2048, 100, [128])),
    regroup_cast(TYPICAL),
    regroup_cast(Shape(1024, 100, range(1, 130), bfloat16)),
    operator_case("regroup_keyed_tensor", build, TYPICAL),
    operator_case("permute_multi_embedding", build, TYPICAL),
]
SCALING = [regroup(Shape(4096, 64, [64]))]
