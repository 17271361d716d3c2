"""Selecting rows from many tables, with and without a concatenation."""

import random
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, nn

from benchmarks.case import (
    MIB,
    Args,
    Case,
    Contender,
    Shape,
    Workload,
    draw_indices,
    draw_shape,
    log_uniform,
    noise,
    operator_case,
)
from embmods import GroupedIndexSelect, GroupedIndexSelectCat

CACHE_LINE = 64


class IndexSelect(nn.Module):
    def forward(self, tables: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
        return [table.index_select(0, indices[t]) for t, table in enumerate(tables)]


class Embedding(nn.Module):
    def forward(self, tables: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
        return [F.embedding(indices[t], table) for t, table in enumerate(tables)]


class FbgemmGroup(nn.Module):
    def forward(self, tables: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
        return torch.ops.fbgemm.group_index_select_dim0(tables, indices)


class FbgemmBatch(nn.Module):
    def forward(
        self,
        tables: Tensor,
        indices: Tensor,
        counts: list[int],
        rows: list[int],
        widths: list[int],
        cat: bool,
    ) -> Tensor:
        return torch.ops.fbgemm.batch_index_select_dim0(tables, indices, counts, rows, widths, cat)


class ThenCat(nn.Module):
    def __init__(self, select: nn.Module) -> None:
        super().__init__()
        self.select = select

    def forward(self, tables: list[Tensor], indices: list[Tensor]) -> Tensor:
        return torch.cat(self.select.forward(tables, indices), dim=1)


def build(shape: Shape, cat: bool = False, operator: str | None = None) -> Workload:
    widths = shape.draw_widths()
    tables = [noise(shape.rows, width, dtype=shape.dtype) for width in widths]
    indices = [draw_indices(shape) for _ in widths]
    flat_tables = cache(lambda: torch.cat([table.flatten() for table in tables]))

    def flattened(_: list[Tensor], picks: list[Tensor]) -> Args:
        sizes = [len(pick) for pick in picks], [shape.rows] * len(picks), widths
        return flat_tables(), torch.cat(picks), *sizes, cat

    peers = {"plain": IndexSelect(), "plain:embedding": Embedding(), "fbgemm": FbgemmGroup()}
    row_bytes = max(widths) * shape.dtype.itemsize
    narrow = row_bytes < CACHE_LINE and shape.indices == "uniform"
    workload = Workload(
        lambda batch: (tables, [index[:batch] for index in indices]),
        {
            "embmods": Contender(GroupedIndexSelectCat() if cat else GroupedIndexSelect()),
            **{name: Contender(ThenCat(peer) if cat else peer) for name, peer in peers.items()},
            "fbgemm:batch": Contender(FbgemmBatch(), flattened),
        },
        pieces=shape.features,
        narrow_table_bytes=shape.rows * row_bytes if narrow else 0,
    )
    is_flat = operator == "batch_index_select_dim0"
    return workload.for_operator(operator, flattened if is_flat else None)


def draw(rng: random.Random) -> Shape:
    rows, indices = log_uniform(rng, 16, 1_000_000), rng.choice(["uniform", "zipf", "single"])
    return replace(draw_shape(rng), rows=rows, indices=indices).within(128 * MIB)


select = partial(Case, "select", build)
select_cat = partial(Case, "select_cat", partial(build, cat=True))
TYPICAL = Shape(512, 16, [64], rows=1024)
CASES = [
    select(Shape(1, 26, [16], rows=64)),
    select(Shape(32, 8, [16], rows=64)),
    select(TYPICAL, all_modes=True),
    select(Shape(512, 64, [64], rows=256, indices="zipf")),
    select(Shape(64, 1000, range(1, 33), rows=32)),
    select(Shape(2048, 12, range(1, 130), float16, rows=4096, indices="zipf")),
    select(Shape(16_384, 4, [128], bfloat16, rows=1024, indices="single")),
    select(Shape(65_536, 4, [4], rows=2_500_000), backward=False),
    select(Shape(4096, 8, [512], rows=2048)),
    select(Shape(8192, 32, [512], rows=1024), backward=False),
    select_cat(Shape(1, 8, [32], rows=64)),
    select_cat(TYPICAL, all_modes=True),
    select_cat(Shape(1024, 200, range(1, 9), bfloat16, rows=128, indices="zipf")),
    select_cat(Shape(4096, 8, [128], rows=512, indices="single")),
    select_cat(Shape(16_384, 16, [128], rows=2048), backward=False),
    operator_case("group_index_select_dim0", build, TYPICAL),
    operator_case("batch_index_select_dim0", build, TYPICAL, cat=True),
]
SCALING = [case(Shape(4096, 64, [64], rows=4096)) for case in (select, select_cat)]
