"""Slicing and concatenating, and the summing of boxes that is its backward."""

import math

import references
import torch
from checker import FLOATS

from embmods import SliceScatter
from embmods._ops import operator
from embmods.functional import plan_slices
from properties.subject import Subject, add_to, cut, flat, require_sizes, widest

# As c10::ScalarType numbers them.
DTYPE_NUMBERS = {5: torch.half, 6: torch.float, 7: torch.double, 8: torch.complex32}
DTYPE_NUMBERS |= {9: torch.complex64, 10: torch.complex128, 15: torch.bfloat16}


def draw_shape(draw, batch):
    return [batch, *draw.numbers(1, 3, draw.number(0, 3)), draw.width()][draw.number(0, 1) :]


def draw_slice(draw, piece):
    """A tensor, and bounds in any spelling that cut the shape `piece` out of it."""
    shape, starts, ends = list(piece), [], []
    for d in draw.times(0, len(piece)):
        before, after = draw.numbers(0, 2, 2)
        shape[d] += before + after
        from_end = [before - shape[d]] if before < shape[d] else []
        starts.append(draw.pick([before, *from_end] if before else [0, None, -shape[d] - 3]))
        ends.append(draw.pick([shape[d] - after, -after] if after else [None, shape[d] + 3]))
    return draw.tensor(shape), starts, ends


def draw_slices(draw, shape=None):
    shape = shape or draw_shape(draw, draw.batch())
    dim = draw.number(-len(shape), len(shape) - 1)
    edges = sorted([0, shape[dim], *draw.numbers(0, shape[dim], draw.number(0, 3))])
    slices = []
    for size in torch.tensor(edges).diff().tolist():
        piece = list(shape)
        piece[dim] = size
        slices.append(draw_slice(draw, piece))
    return *map(list, zip(*slices, strict=True)), dim


def slice_scatter(inputs, starts, ends, dim):
    assert all(x.dim() == inputs[0].dim() for x in inputs)
    assert list(map(len, starts)) == list(map(len, ends))
    # Python clips bounds of any size; torch warns about those.
    starts, ends = (
        [[bound and max(-(2**61), min(bound, 2**61)) for bound in bounds] for bounds in lists]
        for lists in (starts, ends)
    )
    return references.slice_scatter(inputs, starts, ends, dim)


def draw_plan(draw, shape=None):
    inputs, starts, ends, dim = draw_slices(draw, shape)
    return inputs, *plan_slices(starts, ends), dim


def nested_bounds(inputs, bounds, num_bounds):
    """A negative count stands for that many bounds of the last dimensions."""
    lists = cut(bounds, list(map(abs, num_bounds)))
    return [
        [None] * (x.dim() + count if count < 0 else 0) + own
        for x, own, count in zip(inputs, lists, num_bounds, strict=True)
    ]


def slice_by_plan(inputs, starts, ends, num_bounds, dim):
    return slice_scatter(
        inputs, *(nested_bounds(inputs, b, num_bounds) for b in (starts, ends)), dim
    )


def draw_plan_and_out(draw):
    arguments = draw_plan(draw)
    return *arguments, draw.lay_out(torch.zeros_like(slice_by_plan(*arguments)))


def fill(*arguments):
    operator("slice_scatter_out")(*arguments)
    return arguments[-1]


def filled(*arguments):
    return slice_by_plan(*arguments[:-1])


def draw_nested(draw):
    batch, parts, reshapes = draw.batch(), [], []
    for _ in draw.times(1, 3):
        inner = [draw.number(1, 3), draw.width()]
        size = math.prod(inner)
        options = [(0, []), (2, [1, -1]), (1, [batch, size]), (1, [-2, -1 if batch else size])]
        reshapes.append(draw.pick(options))
        parts.append(draw_plan(draw, [batch, *inner] if reshapes[-1][0] else [batch, size]))
    *lists, dims = zip(*parts, strict=True)
    kinds, arguments = zip(*reshapes, strict=True)
    sizes, counts = list(map(len, lists[0])), list(map(len, arguments))
    return *map(flat, lists), sizes, list(dims), list(kinds), flat(arguments), counts, 1


def reshaped(x, kind, arguments):
    if kind == 1:
        return x.reshape([x.shape[-2 - size] if size < -1 else size for size in arguments])
    assert (kind, len(arguments)) in [(0, 0), (2, 2)]
    return x.flatten(*arguments) if kind else x


def slice_reshape_scatter(inputs, starts, ends, num_bounds, sizes, dims, kinds, args, counts, dim):
    bounds = [cut(nested_bounds(inputs, b, num_bounds), sizes) for b in (starts, ends)]
    parts = [slice_scatter(*part) for part in zip(cut(inputs, sizes), *bounds, dims, strict=True)]
    return torch.cat([reshaped(*r) for r in zip(parts, kinds, cut(args, counts), strict=True)], dim)


def draw_boxes(draw):
    shape = draw_shape(draw, draw.batch())
    inputs = [draw.summands([n + draw.number(0, 2) for n in shape]) for _ in draw.times(1, 2)]
    outputs = [[n + draw.number(0, 2) for n in shape] for _ in draw.times(1, 2)]
    routes = []
    for target in [*range(len(outputs)), *draw.numbers(0, len(outputs) - 1, draw.number(0, 4))]:
        source = draw.number(0, len(inputs) - 1)
        routes += [source, target]
        for n, *limits in zip(shape, inputs[source].shape, outputs[target], strict=True):
            size = n - draw.number(0, n // 2)
            routes += [*(draw.number(0, limit - size) for limit in limits), size]
    numbers = [n for n, dtype in DTYPE_NUMBERS.items() if dtype in [*FLOATS, torch.complex64]]
    dtypes = [draw.pick(numbers) for _ in outputs]
    return inputs, routes, flat(outputs), list(map(len, outputs)), dtypes


def sum_routes(inputs, routes, sizes, ranks, dtypes):
    require_sizes(routes)
    dtypes = [DTYPE_NUMBERS[number] for number in dtypes]
    outputs = [
        widest(torch.zeros(shape, dtype=dtype, device=inputs[0].device))
        for shape, dtype in zip(cut(sizes, ranks), dtypes, strict=True)
    ]
    while routes:
        source, target = widest(inputs[routes[0]]), outputs[routes[1]]
        assert source.dim() == target.dim()
        for d in range(source.dim()):
            source_start, target_start, size = routes[2 + 3 * d : 5 + 3 * d]
            source = source.narrow(d, source_start, size)
            target = target.narrow(d, target_start, size)
        add_to(target, source)
        routes = routes[2 + 3 * source.dim() :]
    return [x.to(dtype) for x, dtype in zip(outputs, dtypes, strict=True)]


SUBJECTS = {
    "SliceScatter": Subject(
        draw_slices, slice_scatter, lambda xs, *settings: SliceScatter(*settings)(xs)
    ),
    "slice_scatter": Subject(draw_plan, slice_by_plan),
    "slice_scatter_out": Subject(draw_plan_and_out, filled, fill, in_place=True),
    "slice_reshape_scatter": Subject(draw_nested, slice_reshape_scatter),
    "sum_routes": Subject(draw_boxes, sum_routes),
}
