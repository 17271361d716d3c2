"""What a property test needs to know of a module or an operator, and how it draws arguments."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from checker import DTYPES, FLOATS, INTS, LAYOUTS, data, laid_out, row_ids, whole_numbers_like
from hypothesis import strategies as st


class Subject(NamedTuple):
    arguments: Callable  # Draws valid ones.
    reference: Callable  # Raises for arguments that have no right result.
    call: Callable | None = None  # By default, the operator of the subject's name.
    exact: bool = True
    in_place: bool = False


class Draw:
    """Hypothesis chooses shapes, dtypes and layouts, and the seed from which torch fills them."""

    def __init__(self, source, device):
        self.source, self.device = source, device
        torch.manual_seed(self.number(0, 2**32))

    def number(self, low, high):
        return self.source.draw(st.integers(low, high))

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def pick(self, options):
        return options[self.number(0, len(options) - 1)]

    def flag(self):
        return self.pick([False, True])

    def times(self, low=1, high=4):
        return range(self.number(low, high))

    def batch(self):
        """Some are large enough for threads."""
        return self.number(*self.pick([(1, 9), (1, 40), (0, 1), (1500, 4000)]))

    def width(self):
        return self.pick([3, 1, 0, 2, 5, 8, 16, 17, 33, 64, 67])

    def dtype(self):
        return self.pick(FLOATS + DTYPES)

    def lay_out(self, x):
        """The same values with any strides."""
        return laid_out(x, self.pick([layout for layout in LAYOUTS if layout != "expanded"]))

    def tensor(self, shape, dtype=None):
        return data(shape, self.device, dtype or self.dtype(), self.pick(LAYOUTS))

    def summands(self, shape):
        dtype = self.pick([*FLOATS, torch.complex64])
        return self.lay_out(whole_numbers_like(torch.empty(shape, dtype=dtype, device=self.device)))

    def rows(self, limit, count):
        return row_ids(limit, count, self.device, self.pick(INTS), self.pick(LAYOUTS))

    def ints(self, values):
        return self.lay_out(torch.as_tensor(values, dtype=self.pick(INTS), device=self.device))


def require_ints(*tensors, rank=1):
    assert all(x.dtype in INTS and rank in (None, x.dim()) for x in tensors)


def require_sizes(*lists):
    assert all(size >= 0 for sizes in lists for size in sizes)


def flat(lists):
    return [entry for entries in lists for entry in entries]


def cut(entries, counts):
    require_sizes(counts)
    assert sum(counts) == len(entries)
    edges = [0, *itertools.accumulate(counts)]
    return [entries[start:end] for start, end in itertools.pairwise(edges)]


def add_to(target, source):
    """PyTorch's own sum of complex numbers turns inf into inf + nan * j."""
    if target.is_complex():
        target, source = (
            torch.view_as_real(target),
            torch.view_as_real(source.to(target.dtype).resolve_conj()),
        )
    target.add_(source.real)


def widest(x):
    return x.to(torch.promote_types(x.dtype if x.is_complex() else torch.float64, torch.float64))
