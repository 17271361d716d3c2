"""What a benchmark case is, and the data that cases are made of."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

MIB = 2**20
PERIOD = 100_003  # random data repeats after this prime, since drawing gigabytes takes seconds
Args = tuple[Any, ...]


@dataclass(frozen=True)
class Shape:
    batch: int
    features: int
    widths: Sequence[int] = ()  # each feature draws one of these
    dtype: torch.dtype = torch.float32
    rows: int = 0  # of each table
    indices: str = "uniform"  # or "zipf", or "single"

    def __str__(self) -> str:
        words = [f"b={self.batch}", f"f={self.features}"]
        if self.widths:
            words.append("w=" + "-".join(map(str, sorted({min(self.widths), max(self.widths)}))))
        words.append(str(self.dtype).removeprefix("torch."))
        if self.rows:
            words += [f"rows={self.rows}", self.indices]
        return " ".join(words)

    def draw_widths(self) -> list[int]:
        return random.choices(self.widths, k=self.features)

    def row_bytes(self) -> int:
        return self.features * self.dtype.itemsize * sum(self.widths) // len(self.widths)

    def within(self, num_bytes: int) -> "Shape":
        """The same with fewer rows, where the batch or the tables would take more memory."""
        most = max(num_bytes // self.row_bytes(), 1)
        return replace(self, batch=min(self.batch, most), rows=min(self.rows, most))


@dataclass(frozen=True)
class Contender:
    call: Callable[..., Any]
    adapt: Callable[..., Args] | None = None  # turns the arguments into its own, before the timing
    checked: bool = True  # False where it follows another rule on purpose


@dataclass(frozen=True)
class Workload:
    arguments: Callable[[int], Args]  # for a batch size
    # "embmods", the reference "plain", and further peers named "plain:..." or "fbgemm[:...]".
    contenders: dict[str, Contender]
    pieces: int  # how many tensors the plain expression handles one by one
    trained: int = 0  # the argument that gets gradients
    exact: bool = True
    narrow_table_bytes: int = 0  # of a table whose rows, under a cache line, are read at random

    def for_operator(self, name: str | None, adapt: Callable[..., Args] | None) -> "Workload":
        """With a name, time that operator of both libraries, and call no peer through a module."""
        if name is None:
            return self
        contenders = {"embmods": Contender(getattr(torch.ops.embmods, name), adapt)}
        for peer, plain in self.contenders.items():
            if peer.startswith("plain") and isinstance(plain.call, nn.Module):
                contenders[peer] = replace(plain, call=plain.call.forward)
        if hasattr(torch.ops.fbgemm, name):
            contenders["fbgemm"] = Contender(getattr(torch.ops.fbgemm, name), adapt)
        return replace(self, contenders=contenders)


@dataclass(frozen=True)
class Case:
    kind: str
    builder: Callable[[Shape], Workload]
    shape: Shape
    backward: bool = True
    all_modes: bool = False  # also scripted and compiled
    threads: int | None = None  # None: every count that the run asks for

    @property
    def name(self) -> str:
        return f"{self.kind} {self.shape}"

    def build(self) -> Workload:
        """The same data on each run, so that Inductor's cache serves the next one."""
        random.seed(str(self.shape))
        torch.manual_seed(0)
        return self.builder(self.shape)


def operator_case(
    name: str, builder: Callable[..., Workload], shape: Shape, backward: bool = True, **options: Any
) -> Case:
    return Case(f"op.{name}", lambda s: builder(s, operator=name, **options), shape, backward)


def noise(*sizes: int, dtype: torch.dtype) -> Tensor:
    count = math.prod(sizes)
    tile = torch.randn(min(count, PERIOD)).to(dtype)
    return tile.repeat(math.ceil(count / len(tile)))[:count].view(sizes).detach()


def draw_indices(shape: Shape) -> Tensor:
    if shape.indices == "uniform":
        return torch.randint(shape.rows, (shape.batch,))
    if shape.indices == "single":
        return torch.full((shape.batch,), random.randrange(shape.rows))
    ranks = (shape.rows ** torch.rand(shape.batch)).long()  # Zipf with exponent 1
    return ranks * 1_000_003 % shape.rows  # hot rows are not neighbours


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())


def draw_shape(rng: random.Random) -> Shape:
    widest = log_uniform(rng, 1, 512)
    step = rng.choice([1, 4, 16]) if widest >= 16 else 1
    widths = rng.choice([[widest // step * step], range(step, widest + 1, step)])
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    shape = Shape(log_uniform(rng, 1, 65_536), log_uniform(rng, 4, 1000), widths, dtype)
    return shape.within(128 * MIB)
