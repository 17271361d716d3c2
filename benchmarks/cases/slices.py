"""Concatenating column slices, from one wide tensor or from many."""

import random
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, bfloat16, float16, nn

from benchmarks.case import MIB, Args, Case, Contender, Shape, Workload, draw_shape, noise
from benchmarks.cases.permute import plain_spellings
from embmods import SliceScatter

MARGIN = 3  # columns before each slice that nobody reads


class SliceCat(nn.Module):
    def __init__(self, bounds: list[tuple[int, int]]) -> None:
        super().__init__()
        self.bounds = bounds

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat([inputs[i].narrow(1, at, n) for i, (at, n) in enumerate(self.bounds)], 1)


def spread(widths: list[int]) -> tuple[list[tuple[int, int]], int]:
    """The start and width of slices that lie apart in one tensor, and that tensor's width."""
    ends = list(accumulate(MARGIN + width for width in widths))
    return [(end - width, width) for end, width in zip(ends, widths, strict=True)], ends[-1]


def contenders(bounds: list[tuple[int, int]]) -> dict[str, Contender]:
    starts: list[list[int | None]] = [[None, at] for at, _ in bounds]
    ends: list[list[int | None]] = [[None, at + width] for at, width in bounds]
    ours = SliceScatter(starts, ends, dim=1)
    return {"embmods": Contender(ours), "plain": Contender(SliceCat(bounds))}


def from_many(shape: Shape) -> Workload:
    widths = shape.draw_widths()
    inputs = [noise(shape.batch, width + 2 * MARGIN, dtype=shape.dtype) for width in widths]
    bounds = [(MARGIN, width) for width in widths]
    return Workload(lambda batch: ([x[:batch] for x in inputs],), contenders(bounds), len(widths))


def from_one(shape: Shape) -> Workload:
    widths = shape.draw_widths()
    bounds, total = spread(widths)
    order = random.sample(range(len(widths)), len(widths))
    wide = noise(shape.batch, total, dtype=shape.dtype)

    def only_tensor(inputs: list[Tensor]) -> Args:
        return (inputs[0],)

    # Slices that do not overlap are also a permutation that drops the margins. Written so, the
    # backward pass makes no full-size tensor for each slice.
    with_margins = [n for width in widths for n in (MARGIN, width)]
    peers = plain_spellings(shape, with_margins, [2 * f + 1 for f in order])
    peers["plain:split"] = peers.pop("plain")
    return Workload(
        lambda batch: ([wide[:batch]] * len(widths),),
        contenders([bounds[f] for f in order])
        | {name: Contender(peer.call, only_tensor) for name, peer in peers.items()},
        pieces=len(widths),
    )


def draw(rng: random.Random) -> Shape:
    shape = draw_shape(rng)
    return shape.within(512 * MIB // shape.features)  # the plain backward pass is quadratic


slice_one = partial(Case, "slice_one", from_one)
slice_many = partial(Case, "slice_many", from_many)
CASES = [
    slice_one(Shape(1, 100, [16])),
    slice_one(Shape(256, 16, [16, 32, 64]), all_modes=True),
    slice_one(Shape(256, 140, [8, 16, 32])),
    slice_one(Shape(16, 1000, range(1, 17), bfloat16)),
    slice_many(Shape(1, 100, [16])),
    slice_many(Shape(512, 161, range(1, 65))),
    slice_many(Shape(64, 1000, [8], float16)),
    slice_many(Shape(2048, 100, [128])),
]
SCALING = [slice_many(Shape(4096, 64, [64]))]
