"""Reordering the features of pooled embeddings, with and without repeats."""

import random
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, bfloat16, float16, nn

from benchmarks.case import Case, Contender, Shape, Workload, draw_shape, noise, operator_case
from embmods import PermutePooledEmbeddings


class SplitCat(nn.Module):
    def __init__(self, widths: list[int], order: list[int]) -> None:
        super().__init__()
        self.widths, self.order = widths, order

    def forward(self, pooled: Tensor) -> Tensor:
        parts = pooled.split_with_sizes(self.widths, dim=1)
        return torch.cat([parts[feature] for feature in self.order], dim=1)


class Gather(nn.Module):
    """On precomputed columns, as is ``IndexSelect``. Either can be the faster one."""

    def __init__(self, widths: list[int], order: list[int]) -> None:
        super().__init__()
        self.columns = SplitCat(widths, order)(torch.arange(sum(widths))[None])

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled.gather(1, self.columns.expand(pooled.size(0), -1))


class IndexSelect(Gather):
    def __init__(self, widths: list[int], order: list[int]) -> None:
        super().__init__(widths, order)
        self.columns = self.columns[0]

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled.index_select(1, self.columns)


def gathering_may_win(shape: Shape) -> bool:
    """Element by element, a large batch of wide features is far behind, and slow to time."""
    return shape.batch < 1024 or shape.row_bytes() < 32 * shape.features * shape.dtype.itemsize


def plain_spellings(shape: Shape, widths: list[int], order: list[int]) -> dict[str, Contender]:
    spellings: dict[str, type[SplitCat | Gather]] = {"plain": SplitCat}
    if gathering_may_win(shape):
        spellings |= {"plain:gather": Gather, "plain:index_select": IndexSelect}
    return {name: Contender(spelling(widths, order)) for name, spelling in spellings.items()}


class Fbgemm(nn.Module):
    def __init__(self, widths: list[int], order: list[int]) -> None:
        super().__init__()
        self.repeats = len(order) > len(widths)
        position = {feature: at for at, feature in enumerate(order)}
        self.tables = (
            torch.tensor([0, *accumulate(widths)]),
            torch.tensor(order),
            torch.tensor([0, *accumulate(widths[feature] for feature in order)]),
            torch.tensor([position.get(feature, 0) for feature in range(len(order))]),
        )

    def forward(self, pooled: Tensor) -> Tensor:
        if self.repeats:
            return torch.ops.fbgemm.permute_duplicate_pooled_embs_auto_grad(pooled, *self.tables)
        return torch.ops.fbgemm.permute_pooled_embs_auto_grad(pooled, *self.tables)


def build(shape: Shape, repeats: bool = False, operator: str | None = None) -> Workload:
    widths, order = shape.draw_widths(), list(range(shape.features))
    if repeats:
        order += random.choices(order, k=max(shape.features // 4, 1))
    random.shuffle(order)
    pooled = noise(shape.batch, sum(widths), dtype=shape.dtype)
    fbgemm = Fbgemm(widths, order)
    contenders = {
        "embmods": Contender(PermutePooledEmbeddings(widths, order)),
        **plain_spellings(shape, widths, order),
        "fbgemm": Contender(fbgemm),
    }
    workload = Workload(lambda batch: (pooled[:batch],), contenders, pieces=len(order))
    return workload.for_operator(operator, lambda pooled: (pooled, *fbgemm.tables))


draw = draw_shape
permute = partial(Case, "permute", build)
permute_repeats = partial(Case, "permute_repeats", partial(build, repeats=True))
TYPICAL = Shape(512, 26, [16, 32, 64, 128])
CASES = [
    permute(Shape(1, 26, [16])),
    permute(Shape(64, 4, [32])),
    permute(TYPICAL, all_modes=True),
    permute(Shape(512, 100, [16, 32, 64, 128])),
    permute(Shape(256, 1000, range(1, 9))),
    permute(Shape(4096, 100, [1])),
    permute(Shape(2048, 100, range(1, 130), bfloat16)),
    permute(Shape(4096, 256, [128]), backward=False),
    permute_repeats(Shape(1024, 100, [16, 32, 64], float16)),
    permute_repeats(Shape(4096, 8, [512])),
    operator_case("permute_pooled_embs", build, TYPICAL, backward=False),
    operator_case("permute_pooled_embs_auto_grad", build, TYPICAL),
    operator_case("permute_duplicate_pooled_embs", build, TYPICAL, backward=False, repeats=True),
    operator_case("permute_duplicate_pooled_embs_auto_grad", build, TYPICAL, repeats=True),
]
SCALING = [permute(Shape(4096, 64, [64]))]
