"""Permuting and regrouping columns."""

import functools
import itertools

import references
import torch
from checker import FLOATS

from embmods import PermutePooledEmbeddings, RegroupPooledEmbeddings
from embmods.functional import plan_regroup
from properties.subject import Subject, add_to, cut, flat, require_ints, require_sizes, widest


def draw_permute(draw, repeats=True):
    dims = [draw.width() for _ in draw.times(1, 6)]
    order = torch.randperm(len(dims)).tolist()
    if repeats:
        order = draw.numbers(0, len(dims) - 1, draw.number(0, 8))
    return draw.tensor((draw.batch(), sum(dims))), dims, order


def permute(pooled_embs, dims, order):
    assert pooled_embs.dim() == 2
    require_sizes(dims, order)
    return references.permute(pooled_embs, dims or [0], order)


def running_sums(sizes):
    return [0, *itertools.accumulate(sizes)]


def draw_permute_tables(draw, repeats):
    pooled_embs, dims, order = draw_permute(draw, repeats)
    inverse = [order.index(f) if f in order else 0 for f in range(len(dims))]
    tables = running_sums(dims), order, running_sums(dims[f] for f in order), inverse
    return pooled_embs, *map(draw.ints, tables)


def permute_by_tables(pooled_embs, offsets, order, *inverses):
    require_ints(offsets, order)
    offsets, order = offsets.tolist(), order.tolist()
    assert offsets[-1] == pooled_embs.shape[1]
    require_sizes(order)
    spans = [(offsets[f], offsets[f + 1]) for f in order]
    assert all(0 <= start <= end <= offsets[-1] for start, end in spans)
    return torch.cat([pooled_embs[:, start:end] for start, end in [(0, 0), *spans]], 1)


def draw_regroup(draw, dtype=None):
    lengths = [[draw.width() for _ in draw.times()] for _ in draw.times(1, 3)]
    keys = [[f"{t}.{i}" for i in range(len(widths))] for t, widths in enumerate(lengths)]
    groups = [[draw.pick(flat(keys)) for _ in draw.times(0, 5)] for _ in draw.times(1, 3)]
    batch = draw.batch()
    return [draw.tensor((batch, sum(widths)), dtype) for widths in lengths], keys, lengths, groups


def draw_regroup_and_cast(draw):
    values, *settings = draw_regroup(draw)
    targets = [torch.complex64] if any(x.is_complex() for x in values) else FLOATS
    return values, *settings, draw.pick([None, None, *targets])


def require_one_batch(values):
    assert all(x.dim() == 2 and len(x) == len(values[0]) for x in values)


def regroup(values, keys, lengths, groups, out_dtype=None):
    require_one_batch(values)
    assert len(set(flat(keys))) == len(flat(keys))
    return references.regroup(values, keys, lengths, groups, out_dtype)


def draw_regroup_plan(draw):
    values, *settings, out_dtype = draw_regroup_and_cast(draw)
    return values, *plan_regroup(*settings), out_dtype


def regroup_by_numbers(values, lengths, keys_per_value, members, group_sizes, out_dtype):
    keys = cut(range(len(lengths)), keys_per_value)
    return regroup(values, keys, cut(lengths, keys_per_value), cut(members, group_sizes), out_dtype)


def draw_routes(draw):
    values, keys, lengths, groups = draw_regroup(draw, draw.dtype())
    places = {
        key: (t, start, width)
        for t, widths in enumerate(lengths)
        for key, start, width in zip(keys[t], running_sums(widths), widths, strict=False)
    }
    routes, out_widths = [], [0] * len(groups)
    for g, group in enumerate(groups):
        for t, start, width in map(places.get, group):
            routes.append([t, g, start, out_widths[g], width, 0])
            out_widths[g] += width
    routes = torch.tensor(routes).view(-1, 6)[torch.randperm(len(routes))]
    in_widths = draw.ints(list(map(sum, lengths)))
    return values, draw.ints(routes), in_widths, draw.ints(out_widths), out_widths


def follow_routes(inputs, routes, out_widths, reverse):
    """Forward, each column must be written once. In reverse, each is read once and summed."""
    require_one_batch(inputs)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
    inputs = [widest(x.to(dtype)) if reverse else x.to(dtype) for x in inputs]
    outputs = [inputs[0].new_zeros(len(inputs[0]), width) for width in out_widths]
    for output in outputs:  # Every output depends on every input, since the routes are data.
        output[:, :0] = torch.cat([x[:, :0] for x in inputs], 1)
    visits = [torch.zeros(x.shape[1]) for x in (inputs if reverse else outputs)]
    for source, target, source_start, target_start, width in routes:
        require_sizes([source, target, source_start, target_start])
        visits[target].narrow(0, target_start, width).add_(1)
        if reverse:
            part = inputs[target].narrow(1, target_start, width)
            add_to(outputs[source].narrow(1, source_start, width), part)
        else:
            part = inputs[source].narrow(1, source_start, width)
            outputs[target].narrow(1, target_start, width).copy_(part)
    assert all((counts == 1).all() for counts in visits)
    return [x.to(dtype) for x in outputs]


def route_columns(inputs, table, out_widths, reverse):
    if len(table) == 2:
        require_ints(*table, rank=None)
        routes, widths = [row[:5] for row in table[0].tolist()], table[1].tolist()
    else:
        require_ints(*table)
        offsets, order = table[0].tolist(), table[1].tolist()
        require_sizes(order)
        sizes, widths = [offsets[f + 1] - offsets[f] for f in order], offsets[-1:]
        places = zip(order, running_sums(sizes), sizes, strict=False)
        routes = [(0, 0, offsets[f], start, size) for f, start, size in places]
    assert widths == (out_widths if reverse else [x.shape[1] for x in inputs])
    return follow_routes(inputs, routes, out_widths, reverse)


def permute_multi(values, routes, in_widths, unused_widths, out_widths):
    return route_columns(values, [routes, in_widths], out_widths, False) if out_widths else []


def draw_route_columns(draw):
    if draw.flag():
        inputs, *table, _, out_widths = draw_routes(draw)
    else:
        pooled_embs, *table, _ = draw_permute_tables(draw, repeats=True)
        inputs, out_widths = [pooled_embs], table[2][-1:].tolist()
    if draw.flag():
        return inputs, table, out_widths, False
    gradients = [draw.summands((len(inputs[0]), width)) for width in out_widths]
    return gradients, table, [x.shape[1] for x in inputs], True


PERMUTATION = Subject(lambda draw: draw_permute_tables(draw, False), permute_by_tables)
WITH_REPEATS = Subject(lambda draw: draw_permute_tables(draw, True), permute_by_tables)
SUBJECTS = {
    "PermutePooledEmbeddings": Subject(
        draw_permute, permute, lambda x, *settings: PermutePooledEmbeddings(*settings)(x)
    ),
    "RegroupPooledEmbeddings": Subject(
        draw_regroup_and_cast, regroup, lambda xs, *settings: RegroupPooledEmbeddings(*settings)(xs)
    ),
    "permute_pooled_embeddings": Subject(draw_permute, permute),
    "regroup_pooled_embeddings": Subject(draw_regroup_plan, regroup_by_numbers),
    "route_columns": Subject(draw_route_columns, route_columns),
    "permute_pooled_embs": PERMUTATION,
    "permute_pooled_embs_auto_grad": PERMUTATION,
    "permute_duplicate_pooled_embs": WITH_REPEATS,
    "permute_duplicate_pooled_embs_auto_grad": WITH_REPEATS,
    "regroup_keyed_tensor": Subject(draw_regroup, regroup),
    "permute_multi_embedding": Subject(draw_routes, permute_multi),
}
