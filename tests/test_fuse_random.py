"""Seeded random models give the same outputs, edits and gradients once fused."""

import random
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import embmods
from tests.fuse_checks import (
    OPERATORS,
    assert_same,
    model,
    native_only,
    numbers,
    observe,
    operators,
)

SEEDS_PER_TEST = 50


class Negate(nn.Module):
    """Changes its argument where the tracer cannot see it."""

    def forward(self, x):
        return x.neg_() if self.training else x


def build(lines):
    scope = {"torch": torch, "F": F}
    exec("\n    ".join(["def forward(self, x, y, i, j):", *lines]), scope)
    table = torch.arange(24.0, dtype=torch.float64).view(4, 6)
    state = {"weight": nn.Parameter(table), "buffer": nn.Buffer(table - 9)}
    return model(scope["forward"], negate=Negate(), **state)


def draw_inputs(batch, device):
    tensors = numbers(batch, 6, device=device), numbers(batch, 4, 3, device=device)
    return (*tensors, *torch.randint(2, (2, batch), device=device))


class Writer:
    """Writes a forward line by line, running each to keep only those that PyTorch accepts."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = ["x", "y", "self.weight", "self.buffer"]
        self.lines = []
        self.inputs = draw_inputs(4, "cpu")
        self._replay()

    def write(self):
        kinds = [self.view, self.select, self.reshape, self.compute, self.edit, self.cat]
        for _ in range(self.random.randint(8, 30)):
            (kind,) = self.random.choices(kinds, [3, 3, 1, 1, 3, 6])
            self._try(kind())
        results = self.random.sample(self.names, 3) + self.names[-3:]
        return [*self.lines, f"return {', '.join(results)}"]

    def _replay(self):
        inputs = [t.requires_grad_(t.is_floating_point()).clone() for t in self.inputs]
        self.scope = dict(zip("xyij", inputs, strict=True), self=build(["pass"]), torch=torch, F=F)
        exec("\n".join(self.lines), self.scope)

    def _try(self, line):
        name = f"v{len(self.lines)}"
        line = line.replace("NEW", name)
        try:
            exec(line, self.scope)
            if name in self.scope and self.scope[name].numel() > 2000:
                raise ValueError("too large")
        except (RuntimeError, IndexError, ValueError):
            return self._replay()
        self.lines.append(line)
        self.names += [name] if name in self.scope else []

    def pick(self, *options):
        return self.random.choice(options)

    def tensor(self):
        return self.pick(*self.names, *self.names[-3:] * 2)

    def shape(self, name):
        return eval(name, self.scope).shape

    def window(self, name, dim):
        """Some spelling of a part of a tensor along a dimension."""
        rank, size = len(self.shape(name)), self.shape(name)[dim]
        start, end = (self.pick("", *range(-size - 1, size + 2)) for _ in range(2))
        cut = self.random.randint(0, size)
        either, before = self.pick(dim, dim - rank), ":, " * dim
        return self.pick(
            f"{name}[{before}{start}:{end}]",
            f"{name}[{before}{cut}:]",
            f"{name}[{before}{start}:][{before}:{end}]",
            f"{name}[..., {start}:{end}{', :' * (rank - dim - 1)}]",
            f"{name}[{before}{start}::2]",
            f"{name}[{before}:i.size(0)]",
            f"{name}.narrow({either}, {self.pick(cut, cut - size)}, {min(2, size - cut)})",
            f"{name}.split([{cut}, {size - cut}], {either})[{self.pick(0, 1)}]",
            f"torch.split({name}, 2, dim={either})[{self.pick(0, 1, -1)}]",
        )

    def view(self):
        name = self.tensor()
        return f"NEW = {self.window(name, self.random.randrange(len(self.shape(name))))}"

    def rows(self, name):
        return f"{name}.index_select(0, {self.pick('i', 'j', '1 - i', 'j.index_select(0, i)')})"

    def select(self):
        return f"NEW = {self.rows(self.tensor())}"

    def reshaped(self, name):
        return name + self.pick(
            f".reshape({name}.size(0), -1)",
            f".reshape({name}.shape[0], -1, 1)",
            ".reshape(i.size(0), -1)",
            ".flatten(1)",
            ".flatten()",
            ".reshape(-1, 2)",
        )

    def reshape(self):
        name = self.tensor()
        return f"NEW = {self.pick(self.reshaped(name), f'{name}.transpose(0, -1)')}"

    def compute(self):
        return f"NEW = {self.tensor()}{self.pick(' * 2', '.clone()', '.float()', '.detach()')}"

    def edit(self):
        name = self.tensor()
        return self.pick(
            f"{name} += 1",
            f"{name}[..., :1] = 3",
            f"{name}[1:] *= 2",
            f"{name}.detach().neg_()",
            f"{name}.add_({self.tensor()}.sum().detach() % 3)",
            f"torch.neg({name}.detach(), out={name}.detach())",
            f"F.leaky_relu({name}.detach(), 2.0, inplace=True)",
            f"self.negate({name})",
            "i ^= 1",
        )

    def cat(self):
        first = self.tensor()
        shape = self.shape(first)
        dim = self.random.randrange(len(shape))

        def fits(other):
            return len(other) == len(shape) and all(
                d == dim or size == shape[d] for d, size in enumerate(other)
            )

        fitting = [name for name in self.names if fits(self.shape(name))]
        names = [first, *self.random.choices(fitting, k=self.random.randint(1, 3))]
        parts = [self.pick(name, self.window(name, dim)) for name in names]
        if self.random.random() < 0.15:
            parts = [self.rows(name) for name in names]
        joined = f"torch.cat([{', '.join(parts)}], {self.pick(dim, dim - len(shape))})"
        if self.random.random() < 0.7:
            return f"NEW = {joined}"
        outer = f"torch.cat([{self.reshaped('inner')}, {self.reshaped(first)}], -1)"
        return f"inner = {joined}; {self.pick('pass', self.edit())}; NEW = {outer}"


def attempt(module, inputs):
    try:
        return observe(module, inputs)
    except (RuntimeError, IndexError):
        return None


def check_seed(seed, device, seen):
    torch.manual_seed(seed)
    lines = Writer(seed).write()
    module, fused = build(lines).to(device), embmods.fuse(build(lines).to(device))
    print(f"seed {seed}", *lines, sep="\n")  # pytest shows this on a failure
    for batch in (4, 3):  # written for 4, so at 3 some models raise
        inputs = draw_inputs(batch, device)
        with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
            expected = attempt(module, inputs)
        if expected is None:
            assert attempt(fused, inputs) is None
            return
        has_empty_vector = any(x.shape == (0,) for c in cat.call_args_list for x in c.args[0])
        with nullcontext() if has_empty_vector else native_only():
            assert_same(observe(fused, inputs), expected)
        seen.update(["compared", *operators(fused)])


@pytest.mark.parametrize(
    "block", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))]
)
def test_random_models(block, device, capsys):
    seen = Counter()
    for seed in range(block * SEEDS_PER_TEST, (block + 1) * SEEDS_PER_TEST):
        capsys.readouterr()
        # Backward keeps copies of the indices, so that it can still run once they are edited.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            check_seed(seed, device, seen)
    assert seen["compared"] >= SEEDS_PER_TEST / 2
    assert all(seen[name] for name in OPERATORS), seen
