"""Models rewritten by ``embmods.fuse``, beside the same models as they were written."""

import random
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, bfloat16, nn

import embmods
from benchmarks.case import Case, Contender, Shape, Workload, draw_indices, noise
from benchmarks.cases import slices


class Model(nn.Module):
    """Slices of a wide tensor and rows of user tables, joined in two steps."""

    def __init__(self, bounds: list[tuple[int, int]], num_tables: int) -> None:
        super().__init__()
        self.bounds, self.num_tables = bounds, num_tables

    def forward(self, tables: list[Tensor], users: Tensor) -> tuple[Tensor, Tensor]:
        wide = tables[self.num_tables]
        items = torch.cat([wide[:, at : at + width] for at, width in self.bounds], dim=1)
        rows = [tables[t].index_select(0, users) for t in range(self.num_tables)]
        return torch.cat([wide[:, :2], items], dim=1), torch.cat(rows, dim=1)


def build(shape: Shape) -> Workload:
    widths, num_tables = shape.draw_widths(), shape.features // 4
    tables = [noise(shape.rows, width, dtype=shape.dtype) for width in widths[:num_tables]]
    bounds, total = slices.spread(widths[num_tables:])
    random.shuffle(bounds)
    wide, users = noise(shape.batch, total, dtype=shape.dtype), draw_indices(shape)
    model = Model(bounds, num_tables)
    return Workload(
        lambda batch: ([*tables, wide[:batch]], users[:batch]),
        {"embmods": Contender(embmods.fuse(model)), "plain": Contender(model)},
        pieces=shape.features,
    )


def draw(rng: random.Random) -> Shape:
    shape = slices.draw(rng)
    return replace(shape, rows=max(shape.batch // 8, 2))


fused = partial(Case, "fused", build)
CASES = [
    fused(Shape(1, 140, [16], rows=2)),
    fused(Shape(256, 16, [16, 32, 64], rows=32), all_modes=True),
    fused(Shape(512, 140, range(1, 65), bfloat16, rows=64)),
]
SCALING: list[Case] = []
