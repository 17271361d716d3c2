"""What the modules that move data mean, in plain PyTorch."""

import itertools

import torch


def select(inputs, indices):
    return [x.index_select(0, i) for x, i in zip(inputs, indices, strict=True)]


def select_cat(inputs, indices):
    return torch.cat(select(inputs, indices), dim=1)


def permute(pooled_embs, embs_dims, order):
    parts = pooled_embs.split(embs_dims, dim=1)
    return torch.cat([pooled_embs[:, :0], *(parts[p] for p in order)], dim=1)


def regroup(values, keys, lengths, groups, out_dtype=None):
    part = {}
    for names, widths, value in zip(keys, lengths, values, strict=True):
        part.update(zip(names, value.split(widths, dim=1), strict=True))
    joined = [torch.cat([part[k] for k in g] or [values[0][:, :0].detach()], dim=1) for g in groups]
    return [x.to(out_dtype or x.dtype) for x in joined]


def slice_scatter(inputs, starts, ends, dim=0):
    bounds = zip(inputs, starts, ends, strict=True)
    return torch.cat([x[tuple(map(slice, s, e))] for x, s, e in bounds], dim)


def bag_lengths(bags, num_ids, layout, has_last):
    if layout == "lengths":
        return bags.tolist()
    edges = bags.tolist() + ([] if has_last else [num_ids])
    return [end - start for start, end in itertools.pairwise(edges)]


def combine(
    indices,
    bags,
    per_sample_weights=None,
    input_layout="offsets",
    output_layout=None,
    include_last_offsets=True,
    batch_size=None,
    index_dtype=None,
    allow_padding=False,
):
    flags = include_last_offsets
    flags = [flags] * len(indices) if isinstance(flags, bool) else flags
    weights = per_sample_weights or [None] * len(indices)
    device = indices[0].device
    ones = torch.ones(sum(map(len, indices)), dtype=torch.float32, device=device)
    lengths, used_ids, used_weights, padding = [], [], [], []
    for ids, entries, weight, flag in zip(indices, bags, weights, flags, strict=True):
        own = bag_lengths(entries, len(ids), input_layout, flag)
        used = sum(own)
        assert allow_padding or used == len(ids)
        lengths += own + [0] * (0 if batch_size is None else batch_size - len(own))
        used_ids.append(ids[:used])
        used_weights.append((ones if weight is None else weight)[:used])
        padding.append(ids[used:])
    if (output_layout or input_layout) == "offsets":
        lengths = [0, *itertools.accumulate(lengths)]
    dtype = index_dtype or max((x.dtype for x in [*indices, *bags]), key=lambda d: d.itemsize)
    return (
        torch.cat(used_ids + padding).to(dtype),
        torch.tensor(lengths, dtype=dtype, device=device),
        torch.cat([*used_weights, ones[sum(map(len, used_ids)) :]])
        if any(weight is not None for weight in weights)
        else None,
    )
