"""Random valid arguments for each operator of FBGEMM's name, from torch's seeded generator."""

from itertools import accumulate

import torch
import torch.nn.functional as F

INDEX_DTYPES = [torch.int32, torch.int64]


def number(low, high):
    return int(torch.randint(low, high + 1, ()))


def numbers(low, high, count):
    return torch.randint(low, high + 1, (count,)).tolist()


def pick(options):
    return options[number(0, len(options) - 1)]


def group_select(dtype):
    shapes = [numbers(1, 9, number(1, 3)) for _ in range(number(1, 6))]
    indices = [torch.randint(s[0], (number(1, 12),), dtype=pick(INDEX_DTYPES)) for s in shapes]
    return [torch.randn(shape, dtype=dtype) for shape in shapes], indices


def batch_select(dtype):
    count, side_by_side = number(1, 6), pick([False, True])
    rows, columns = numbers(1, 9, count), numbers(1, 20, count)
    picks = [number(1, 12)] * count if side_by_side else numbers(1, 12, count)
    tables = torch.randn(sum(r * c for r, c in zip(rows, columns, strict=True)), dtype=dtype)
    indices = torch.cat([torch.randint(r, (n,)) for r, n in zip(rows, picks, strict=True)])
    return tables, indices.to(pick(INDEX_DTYPES)), picks, rows, columns, side_by_side


def permute_tables(dims, order):
    """The four tensors that FBGEMM's own module makes; an entry out of range has width 1."""
    inverse = [order.index(f) if f in order else 0 for f in range(len(order))]
    widths = [dims[f] if f in range(len(dims)) else 1 for f in order]
    lists = [0, *accumulate(dims)], order, [0, *accumulate(widths)], inverse
    return [torch.tensor(values, dtype=torch.int64) for values in lists]


def permute(dtype, repeats=0):
    dims = numbers(1, 20, number(1, 8))
    order = list(range(len(dims))) + numbers(0, len(dims) - 1, repeats)
    order = [order[i] for i in torch.randperm(len(order))]
    return torch.randn(number(2, 9), sum(dims), dtype=dtype), *permute_tables(dims, order)


def permute_with_repeats(dtype):
    return permute(dtype, repeats=number(1, 4))


def regroup(dtype):
    """Every key is in a group, and some are in two."""
    lengths = [numbers(1, 20, number(1, 4)) for _ in range(number(1, 3))]
    keys = [[f"{t}.{i}" for i in range(len(sizes))] for t, sizes in enumerate(lengths)]
    flat = [key for names in keys for key in names]
    members = [flat[i] for i in torch.randperm(len(flat))] + [pick(flat), pick(flat)]
    batch, count = number(2, 9), number(1, 3)
    values = [torch.randn(batch, sum(sizes), dtype=dtype) for sizes in lengths]
    return values, keys, lengths, [members[g::count] for g in range(count)]


def as_permute_multi(values, keys, lengths, groups):
    """What FBGEMM's kt_regroup_arguments plans."""
    source = {
        key: (t, start, width)
        for t, (names, widths) in enumerate(zip(keys, lengths, strict=True))
        for key, start, width in zip(names, accumulate([0, *widths]), widths, strict=False)
    }
    members = [key for group in groups for key in group]
    rows, out_widths = [], [0] * len(groups)
    for g, group in enumerate(groups):
        for key in group:
            t, start, width = source[key]
            readers = [r for r, member in enumerate(members) if member == key]
            following = next((r for r in readers if r > len(rows)), len(members))
            link = following % len(members) if readers[0] == len(rows) else -following
            rows.append([t, g, start, out_widths[g], width, link])
            out_widths[g] += width
    tables = rows, [sum(widths) for widths in lengths], out_widths
    return values, *(torch.tensor(table, dtype=torch.int32) for table in tables), out_widths


def permute_multi(dtype):
    return as_permute_multi(*regroup(dtype))


def logits_and_tables(dtype, size):
    examples = torch.randint(20, (size,), dtype=torch.float64)
    return torch.randn(number(2, 40), dtype=dtype), examples, (examples * torch.rand(size)).floor()


def segments(count, num_segments):
    """Examples with no, one and two values, some of which are out of range."""
    lengths = torch.tensor([pick([0, 1, 1, 1, 2]) for _ in range(count)], dtype=pick(INDEX_DTYPES))
    values = torch.randint(-2, num_segments + 2, (int(lengths.sum()),), dtype=pick(INDEX_DTYPES))
    return values, lengths, num_segments


def calibrate(dtype):
    bounds = pick([(0.0, 1.0), (0.25, 1.25), (0.0, 2.0)])
    return *logits_and_tables(dtype, number(1, 50)), pick([0.4, 1.0]), *bounds, number(0, 15), 0.9


def calibrate_by_feature(dtype):
    bins, count = number(1, 20), number(1, 4)
    logits, *tables = logits_and_tables(dtype, (count + 1) * bins)
    return logits, *segments(len(logits), count), *tables, bins, 0.4, 0.0, 1.0, number(0, 15), 0.9


def calibrate_with_boundaries(dtype):
    bins, count = number(2, 20), number(1, 4)
    logits, *tables = logits_and_tables(dtype, (count + 1) * bins)
    boundaries = torch.rand(bins - 1, dtype=torch.float64).sort().values
    return logits, *segments(len(logits), count), *tables, boundaries, 0.4, number(0, 15), 0.9


def combine_lengths(dtype):
    """FBGEMM takes float32 weights only, so `dtype` is not used."""
    lengths = [
        torch.randint(1, 4, (number(1, 6),), dtype=pick(INDEX_DTYPES)) for _ in range(number(1, 5))
    ]
    indices = [torch.randint(1000, (int(n.sum()),), dtype=pick(INDEX_DTYPES)) for n in lengths]
    weighted = pick([[False], [True], [False, True]])
    return indices, lengths, [torch.rand(len(ids) if pick(weighted) else 0) for ids in indices]


def combine_offsets(dtype):
    indices, lengths, weights = combine_lengths(dtype)
    flags = [pick([False, True]) for _ in lengths]
    offsets = [F.pad(n.cumsum(0, dtype=n.dtype), (1, 0)) for n in lengths]
    offsets = [o if flag else o[:-1] for o, flag in zip(offsets, flags, strict=True)]
    return indices, offsets, weights, torch.tensor(flags)


INPUTS = {
    "group_index_select_dim0": group_select,
    "batch_index_select_dim0": batch_select,
    "permute_pooled_embs": permute,
    "permute_pooled_embs_auto_grad": permute,
    "permute_duplicate_pooled_embs": permute_with_repeats,
    "permute_duplicate_pooled_embs_auto_grad": permute_with_repeats,
    "regroup_keyed_tensor": regroup,
    "permute_multi_embedding": permute_multi,
    "histogram_binning_calibration": calibrate,
    "histogram_binning_calibration_by_feature": calibrate_by_feature,
    "generic_histogram_binning_calibration_by_feature": calibrate_with_boundaries,
    "tbe_input_combine": combine_offsets,
    "tbe_input_combine_with_length": combine_lengths,
    "padding_fused_tbe_input_combine": lambda dtype: (*combine_offsets(dtype), number(6, 8)),
    "padding_fused_tbe_input_combine_with_length": lambda d: (*combine_lengths(d), number(6, 8)),
}
