"""Selecting rows, and adding them back."""

import torch

from embmods import GroupedIndexSelect, GroupedIndexSelectCat
from properties.subject import Subject, cut, require_ints, require_sizes, widest


def table_shape(draw):
    rows = draw.pick([4, 1, 9, 3000])
    return (rows, *draw.pick([[draw.width()], [], [2, draw.width()], [3, 1, 2]]))


def draw_groups(draw):
    inputs = [draw.tensor(table_shape(draw)) for _ in draw.times()]
    return inputs, [draw.rows(len(x), draw.batch()) for x in inputs]


def draw_matrices(draw):
    inputs, count = (
        [draw.tensor((draw.number(1, 9), draw.width())) for _ in draw.times()],
        draw.batch(),
    )
    return inputs, [draw.rows(len(x), count) for x in inputs]


def select(inputs, indices):
    require_ints(*indices)
    for x, rows in zip(inputs, indices, strict=True):
        assert ((rows >= 0) & (rows.long() < len(x))).all()
    return [x[rows] for x, rows in zip(inputs, indices, strict=True)]


def select_cat(inputs, indices):
    assert all(x.dim() == 2 for x in inputs)
    return torch.cat(select(inputs, indices), 1)


def select_with_scalars(inputs, indices):
    results = select(*([*map(torch.atleast_1d, tensors)] for tensors in (inputs, indices)))
    return [y if x.dim() else y.squeeze(0) for x, y in zip(inputs, results, strict=True)]


def draw_additions(draw):
    shapes = [table_shape(draw) for _ in draw.times()]
    indices = [draw.rows(shape[0], draw.batch()) for shape in shapes]
    values = [draw.summands((len(i), *s[1:])) for i, s in zip(indices, shapes, strict=True)]
    return values, indices, [shape[0] for shape in shapes]


def index_add(values, indices, num_rows):
    require_ints(*indices)
    return [
        widest(x).new_zeros(count, *x.shape[1:]).index_add(0, rows.long(), widest(x)).to(x.dtype)
        for x, rows, count in zip(values, indices, num_rows, strict=True)
    ]


def products(first, second):
    require_sizes(first, second)
    return [a * b for a, b in zip(first, second, strict=True)]


def draw_flat_groups(draw, adds):
    side_by_side, groups = draw.flag(), draw.times()
    counts = [draw.batch()] * len(groups) if side_by_side else [draw.batch() for _ in groups]
    rows, columns = draw.numbers(1, 9, len(groups)), [draw.width() for _ in groups]
    indices = torch.cat([torch.randint(r, (n,)) for r, n in zip(rows, counts, strict=True)])
    shape = (sum(products(counts if adds else rows, columns)),)
    values = draw.summands(shape) if adds else draw.tensor(shape)
    return values, draw.ints(indices), counts, rows, columns, side_by_side


def as_matrices(values, rows, columns):
    assert values.dim() == 1
    parts = cut(values, products(rows, columns))
    return [x.view(r, c) for x, r, c in zip(parts, rows, columns, strict=True)]


def joined(matrices, like):
    return torch.cat([like[:0], *(x.flatten() for x in matrices)])


def batch_select(inputs, indices, counts, rows, columns, side_by_side):
    results = select(as_matrices(inputs, rows, columns), cut(indices, counts))
    return joined([torch.cat(results, 1)] if side_by_side else results, inputs)


def batch_add(values, indices, counts, rows, columns, side_by_side):
    parts = as_matrices(values, counts, columns)
    if side_by_side:
        parts = values.view(counts[0], sum(columns)).split(columns, 1)
    return joined(index_add(parts, cut(indices, counts), rows), values)


SUBJECTS = {
    "GroupedIndexSelect": Subject(draw_groups, select, GroupedIndexSelect()),
    "GroupedIndexSelectCat": Subject(draw_matrices, select_cat, GroupedIndexSelectCat()),
    "grouped_index_select": Subject(draw_groups, select),
    "grouped_index_select_cat": Subject(draw_matrices, select_cat),
    "grouped_index_add": Subject(draw_additions, index_add),
    "group_index_select_dim0": Subject(draw_groups, select_with_scalars),
    "batch_index_select_dim0": Subject(lambda draw: draw_flat_groups(draw, False), batch_select),
    "batch_index_add_dim0": Subject(lambda draw: draw_flat_groups(draw, True), batch_add),
}
