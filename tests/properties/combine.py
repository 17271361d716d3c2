"""Combining the ids, bags and weights of features."""

import references
import torch
import torch.nn.functional as F
from checker import FLOATS, INTS

from embmods import TBEInputCombiner
from properties.subject import Subject, require_ints, require_sizes

BAG_LAYOUTS = ["offsets", "lengths"]


def draw_features(draw, layout, padded):
    """Also returns the flags, and a batch size that all features fit."""
    features = []
    for _ in draw.times():
        lengths, has_last = torch.randint(draw.pick([3, 1, 20]), (draw.batch(),)), draw.flag()
        offsets = F.pad(lengths.cumsum(0), (1, 0))[: len(lengths) + has_last]
        padding = draw.width() if padded and has_last else 0
        ids = draw.rows(2**31 - 1, int(lengths.sum()) + padding)
        weights = draw.tensor(ids.shape, draw.pick(FLOATS)) if draw.flag() else None
        bags = draw.ints(offsets if layout == "offsets" else lengths)
        features.append((ids, bags, weights, has_last, len(lengths) + draw.number(0, 3)))
    *lists, sizes = map(list, zip(*features, strict=True))
    return *lists, max(sizes)


def draw_combine(draw):
    layouts = draw.pick(BAG_LAYOUTS), draw.pick(BAG_LAYOUTS)
    padded = "lengths" not in layouts and draw.flag()
    *tensors, flags, batch = draw_features(draw, layouts[0], padded)
    return *tensors, *layouts, flags, draw.pick([None, batch]), draw.pick([None, *INTS]), padded


def require_fit(values, dtype):
    assert dtype in INTS and torch.equal(values.to(dtype).long(), values.long())


def combine(indices, bags, weights, source, target, flags, batch, dtype, padded):
    require_ints(*indices, *bags)
    assert {source, target or source} <= set(BAG_LAYOUTS[: 1 if padded else 2])
    assert weights is None or len(weights) == len(indices)
    for ids, entries, flag in zip(indices, bags, flags, strict=True):
        lengths = references.bag_lengths(entries, len(ids), source, flag)
        require_sizes(
            lengths, [len(ids) - sum(lengths), 0 if batch is None else batch - len(lengths)]
        )
        assert source == "lengths" or entries[:1].tolist() == [0] * (flag or len(entries) > 0)
        require_fit(ids, dtype or torch.int64)
    for ids, entry in zip(indices, weights or [], strict=False):
        assert entry is None or (entry.shape == ids.shape and entry.dtype in FLOATS)
    return references.combine(indices, bags, weights, source, target, flags, batch, dtype, padded)


def concatenate(indices, lengths, weights, batch, dtype):
    """Lengths in and out, which nobody compares with the ids."""
    require_ints(*lengths)
    one_bag = [
        torch.tensor([len(ids)], dtype=x.dtype) for ids, x in zip(indices, lengths, strict=True)
    ]
    flags = [False] * len(indices)
    ids, _, weights = combine(indices, one_bag, weights, "lengths", None, flags, None, dtype, False)
    assert batch is None or batch >= max(map(len, lengths))
    lengths = torch.cat([x if batch is None else F.pad(x, (0, batch - len(x))) for x in lengths])
    require_fit(lengths, ids.dtype)
    return ids, lengths.to(ids.dtype), weights


def with_empty_weights(ids, bags, weights):
    return ids, bags, ids.new_empty(0, dtype=torch.float32) if weights is None else weights


def draw_operator_arguments(draw):
    indices, bags, weights, *settings = draw_combine(draw)
    weighted = [f for f, entry in enumerate(weights) if entry is not None]
    return indices, bags, [weights[f] for f in weighted], weighted, *settings, draw.flag()


def combine_operator(indices, bags, entries, weighted, *settings):
    source, target, _, batch, dtype, _, check_lengths = settings
    assert weighted == sorted(set(weighted) & set(range(len(indices))))
    by_feature = dict(zip(weighted, entries, strict=True))
    weights = [by_feature.get(f) for f in range(len(indices))]
    if source == target == "lengths" and not check_lengths:
        return with_empty_weights(*concatenate(indices, bags, weights, batch, dtype))
    return with_empty_weights(*combine(indices, bags, weights, *settings[:-1]))


def draw_as_fbgemm(draw, layout, fills_batch):
    indices, bags, weights, flags, batch = draw_features(draw, layout, layout == "offsets")
    weights = [torch.empty(0, device=draw.device) if x is None else x for x in weights]
    flags = [draw.lay_out(torch.tensor(flags))] if layout == "offsets" else []
    return indices, bags, weights, *flags, *[batch] * fills_batch


def optional_weights(weights):
    assert all(x.numel() == 0 or x.dtype in FLOATS for x in weights)
    return [x.float() if x.numel() else None for x in weights]


def fbgemm_lengths(indices, lengths, weights, batch=None):
    weights = optional_weights(weights)
    return with_empty_weights(*concatenate(indices, lengths, weights, batch, torch.int32))


def fbgemm_offsets(indices, offsets, weights, flags, batch=None):
    assert flags.dtype == torch.bool
    flags = flags.flatten().tolist()
    if batch is None:  # A feature without bags gets one.
        offsets = [
            F.pad(x, (0, int(len(x) == flag))) for x, flag in zip(offsets, flags, strict=True)
        ]
    settings = "offsets", None, flags, batch, torch.int32, True
    return with_empty_weights(*combine(indices, offsets, optional_weights(weights), *settings))


SUBJECTS = {
    "TBEInputCombiner": Subject(
        draw_combine, combine, lambda *args: TBEInputCombiner(*args[3:])(*args[:3])
    ),
    "combine_tbe_inputs": Subject(draw_operator_arguments, combine_operator),
    "tbe_input_combine": Subject(lambda d: draw_as_fbgemm(d, "offsets", False), fbgemm_offsets),
    "tbe_input_combine_with_length": Subject(
        lambda d: draw_as_fbgemm(d, "lengths", False), fbgemm_lengths
    ),
    "padding_fused_tbe_input_combine": Subject(
        lambda d: draw_as_fbgemm(d, "offsets", True), fbgemm_offsets
    ),
    "padding_fused_tbe_input_combine_with_length": Subject(
        lambda d: draw_as_fbgemm(d, "lengths", True), fbgemm_lengths
    ),
}
