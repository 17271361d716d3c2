"""Calibrating and counting. Each operator takes some of the settings that one function draws."""

import functools
import math
from types import SimpleNamespace

import torch
from checker import FLOATS
from hypothesis import assume

from embmods import HistogramBinningCalibration
from embmods._ops import operator
from embmods.calibration.tally import MAX_LOGIT, MIN_LOGIT, SUMMED_LOGIT_LIMIT, Tally
from properties.subject import Subject, require_ints

DEFAULTS = {
    **dict.fromkeys(["values", "lengths", "boundaries", "curve", "examples"]),
    **{"num_segments": 0, "even_in_logit": False, "span": 1.0, "as_fbgemm": False},
}


def draw_logits(draw):
    """Few distinct values, so that most draws have none on the edge of a bin."""
    extremes = [math.nan, math.inf, -math.inf, -1000, 17][: draw.pick([0, 5])]
    pool = torch.cat([4 * torch.randn(12), torch.tensor(extremes)])
    shape = draw.pick([(draw.batch(),), (draw.batch(), 2), (2, 1, 3), ()])
    return draw.lay_out(pool[torch.randint(len(pool), shape)].to(draw.device, draw.pick(FLOATS)))


def draw_settings(draw, names, as_fbgemm):
    def doubles(values):
        return draw.lay_out(values.to(draw.device, torch.float64))

    logits, bins = draw_logits(draw), draw.number(1, 40)
    segments = draw.number(0, 3) if "values" in names else 0
    kind = "jagged" if as_fbgemm else draw.pick(["jagged", "dense", "none"])
    lengths = torch.tensor([0, 1, 1, 1, 2])[torch.randint(5, (logits.numel(),))]
    num_values = int(lengths.sum()) if kind == "jagged" else logits.numel()
    examples = torch.randint(8, ((segments + 1) * bins,))
    tallies = [*torch.rand(3, len(examples)).double(), torch.rand(segments + 1, 2).double()]
    drawn = {
        "logits": logits,
        "values": draw.ints(torch.randint(-1, 5, (num_values,))) if kind != "none" else None,
        "lengths": draw.ints(lengths) if kind == "jagged" else None,
        "num_bins": bins,
        "num_segments": segments,
        "boundaries": doubles(torch.rand(bins - 1).sort().values),
        "examples": doubles(examples),
        "positives": doubles(examples * torch.rand(len(examples))),
        "curve": doubles(torch.randn(segments + 1, bins + 1)),
        "positive_weight": draw.pick([1.0, 0.4, 3.0]),
        "in_use_after": draw.number(0, 6),
        "share": draw.pick([0.9, 0.0, 1.0]),
        "lower": draw.pick([0.0, 0.25]),
        "upper": draw.pick([1.0, 0.6]),
        "span": draw.pick([1.0, 0.6]),
        "labels": draw.lay_out((torch.rand(logits.shape) * 1.5).clamp(max=1).to(draw.device)),
        "weights": doubles(torch.rand(logits.numel())) if draw.flag() else None,
        "negative_weight": draw.pick([1.0, 2.5]),
        "decay": draw.pick([1.0, 0.5]),
        "tallies": [x.to(draw.device, copy=True) for x in [*tallies, torch.tensor(3)]],
    }
    drawn["labels"] = drawn["labels"].to(draw.pick([*FLOATS, torch.bool, torch.int64]))
    drawn["tables"] = [drawn[n] for n in draw.pick([["examples", "positives"], ["curve"], []])]
    if not as_fbgemm and draw.flag():
        drawn["boundaries"] = None
    return [drawn[name] if name in drawn else draw.flag() for name in names]


def first(tensor, count, s):
    """FBGEMM's operators ignore what is left over."""
    assert tensor.numel() >= count if s.as_fbgemm else tensor.numel() == count
    return tensor.flatten()[:count]


def shifted(s):
    assert s.logits.dtype in FLOATS and s.positive_weight < math.inf
    z = s.logits.flatten().double() + math.log(s.positive_weight)
    if not s.as_fbgemm or s.logits.dtype == torch.float64:
        return z
    rounded = unambiguous(lambda nudge: (z.detach() * (1 + nudge / 1e6)).to(s.logits.dtype))
    return torch.where(z.isfinite(), z + (rounded - z.detach()).nan_to_num(), z)


def unambiguous(function):
    """Rejects a draw in which rounding may decide."""
    low, high = function(-2e-6).nan_to_num(), function(2e-6).nan_to_num()
    assume(torch.equal(low, high))
    return low


def segments(s):
    count = s.logits.numel()
    assert s.num_segments >= 0
    if s.values is None:
        assert s.lengths is None
        return s.logits.new_zeros(count, dtype=torch.int64)
    lengths = s.values.new_ones(count) if s.lengths is None else first(s.lengths, count, s)
    require_ints(s.values, lengths, rank=None)
    assert (lengths >= 0).all()
    values = first(s.values, sum(lengths.tolist()), s).long()
    value = torch.cat([values, values.new_zeros(1)])[lengths.cumsum(0) - lengths]
    return torch.where((lengths == 1) & (value >= 0) & (value < s.num_segments), value + 1, 0)


def along_logits(z):
    return (z - MIN_LOGIT) / (MAX_LOGIT - MIN_LOGIT)


def bin_ids(s):
    z = shifted(s).detach()
    assert s.num_bins > 0 and 0 < s.span < math.inf

    def bins(nudge):
        p = z.sigmoid() * (1 + nudge)
        if s.boundaries is not None:
            edges = s.boundaries.flatten().contiguous()
            assert len(edges) + 1 == s.num_bins and (edges[1:] >= edges[:-1]).all()
            return torch.searchsorted(edges, p)
        position = along_logits(z + nudge) if s.even_in_logit else p / s.span
        return ((position.nan_to_num() * s.num_bins).ceil() - 1).clamp(0, s.num_bins - 1).long()

    return torch.where(z.isnan(), -1, segments(s) * s.num_bins + unambiguous(bins))


def table(tensor, s):
    assert tensor.dtype == torch.float64
    return first(tensor.detach(), (s.num_segments + 1) * s.num_bins, s)


def probabilities(s):
    z = shifted(s)
    if s.curve is not None:
        assert s.curve.dtype == torch.float64 and len(s.curve) == s.num_segments + 1
        curve, rows, last = s.curve.detach(), segments(s), s.curve.shape[1] - 1
        position = (along_logits(z) * last).nan_to_num().clamp(-1e9, 1e9)
        left = unambiguous(lambda nudge: (position + nudge).long().clamp(0, last - 1))
        start, end = curve[rows, left], curve[rows, left + 1]
        result = torch.sigmoid(z + start + (position - left) * (end - start))
    else:
        assert s.in_use_after >= 0 and 0 <= s.share <= 1
        examples, positives = (table(x, s)[bin_ids(s)] for x in (s.examples, s.positives))
        blend = positives / examples * s.share + (1 - s.share) * z.sigmoid()
        result = torch.where((examples > s.in_use_after) & ~z.isnan(), blend, z.sigmoid())
    dtype = s.logits.dtype if s.as_fbgemm else torch.promote_types(s.logits.dtype, torch.float32)
    return result.view(s.logits.shape).to(dtype)


def with_curve(s):
    s.num_segments = len(s.curve) - 1
    return probabilities(s)


def as_fbgemm(s):
    if not hasattr(s, "num_bins"):
        s.num_bins = s.examples.numel() if s.boundaries is None else s.boundaries.numel() + 1
    if s.boundaries is None:
        s.span = s.upper - s.lower
    return probabilities(s), bin_ids(s)


def calibrate(s):
    nothing = s.logits.new_empty(0, dtype=torch.int64)
    if len(s.tables) == 2:
        s.examples, s.positives = s.tables
    elif s.tables:
        (s.curve,) = s.tables
    else:
        dtype = (
            s.logits.dtype if s.as_fbgemm else torch.promote_types(s.logits.dtype, torch.float32)
        )
        return nothing.to(dtype), bin_ids(s), nothing.to(dtype)
    result = probabilities(s)
    ids = bin_ids(s) if s.as_fbgemm and s.curve is None else nothing
    if not s.with_derivative:
        return result, ids, nothing.to(result.dtype)
    s.logits = s.logits.detach().to(result.dtype).requires_grad_()
    (derivative,) = torch.autograd.grad(probabilities(s).sum(), s.logits)
    return result, ids, derivative.to(result.dtype)


def updated(s):
    ids, z = bin_ids(s), shifted(s).detach()
    labels = first(s.labels, len(z), s).double()
    weights = torch.ones_like(z) if s.weights is None else first(s.weights, len(z), s).double()
    assert ((labels >= 0) & (labels <= 1) & (weights >= 0) & weights.isfinite()).all()
    assert 0 <= s.decay <= 1 and 0 <= s.negative_weight < math.inf
    kept = ids >= 0
    ids, z, labels, weights = ids[kept], z[kept], labels[kept], weights[kept]
    class_weights = torch.stack([weights, weights * s.negative_weight], 1)
    shares = class_weights * torch.stack([labels, 1 - labels], 1)
    additions = (
        shares.sum(1),
        shares[:, 0],
        shares.sum(1) * z.clamp(-SUMMED_LOGIT_LIMIT, SUMMED_LOGIT_LIMIT),
    )
    *tables, squares, skipped = s.tallies
    sums = [
        (table(x, s) * s.decay).index_add(0, ids, addition).view(x.shape)
        for x, addition in zip(tables, additions, strict=True)
    ]
    pairs = squares.view(s.num_segments + 1, 2) * s.decay**2
    pairs = pairs.index_add(0, ids // s.num_bins, shares * class_weights)
    return [*sums, pairs.view(squares.shape), skipped + (~kept).sum()]


def update(*arguments):
    operator("calibration_update")(*arguments)
    return arguments[5]


def built(s):
    rule = (None, None) if s.even_in_logit else (s.in_use_after, s.share)
    return HistogramBinningCalibration(
        s.num_bins,
        num_segments=s.num_segments,
        bin_boundaries=s.boundaries,
        positive_weight=s.positive_weight,
        bin_ctr_in_use_after=rule[0],
        bin_ctr_weight_value=rule[1],
        decay=s.decay,
        device=getattr(s.labels, "device", None),
    )


def use_module(s):
    module, feature = built(s), (s.values, s.lengths)
    module.update(s.logits, s.labels, *feature, s.weights, bool(s.downsampled), refit=False)
    set_curve(module)
    tables = [getattr(module, name) for name in Tally._fields]
    return module(s.logits, *feature), module.bin_ids(s.logits, *feature), *tables


def set_curve(module):
    """The fit has tests of its own, and would take most of the time here."""
    if module.bin_ctr_in_use_after is None:
        knots = torch.arange(module.curve.numel(), device=module.curve.device)
        module.curve.copy_((knots / 50).sin().view_as(module.curve))


def module_results(s):
    module = built(s)
    set_curve(module)
    s.num_bins, s.boundaries = module.num_bins, module.bin_boundaries
    s.even_in_logit = module.bin_ctr_in_use_after is None
    s.tallies = [getattr(module, name) for name in Tally._fields]
    s.negative_weight = 1 / s.positive_weight if s.downsampled else 1
    tables = [x.detach() for x in updated(s)]
    s.examples, s.positives, s.curve = *tables[:2], getattr(module, "curve", None)
    return probabilities(s), bin_ids(s), *tables


def by_name(function, names, **fixed):
    def call(*arguments):
        return function(
            SimpleNamespace(**DEFAULTS | fixed | dict(zip(names, arguments, strict=True)))
        )

    return call


def subject(parameters, reference, call=None, **options):
    names, fbgemm = parameters.split(), reference is as_fbgemm
    draw = functools.partial(draw_settings, names=names, as_fbgemm=fbgemm)
    return Subject(draw, by_name(reference, names, as_fbgemm=fbgemm), call, False, **options)


FEATURE = "values lengths"
BINS = "boundaries num_bins num_segments positive_weight"
BLEND = "in_use_after share"
MODULE = f"logits labels weights {FEATURE} {BINS} even_in_logit {BLEND} decay downsampled"
SUBJECTS = {
    "HistogramBinningCalibration": subject(
        MODULE, module_results, by_name(use_module, MODULE.split())
    ),
    "calibrate": subject(
        f"logits {FEATURE} tables {BINS} even_in_logit span {BLEND} as_fbgemm with_derivative",
        calibrate,
    ),
    "calibrate_with_curve": subject(f"logits {FEATURE} curve positive_weight", with_curve),
    "calibrate_with_counts": subject(
        f"logits {FEATURE} examples positives {BINS} {BLEND}", probabilities
    ),
    "calibration_bin_ids": subject(f"logits {FEATURE} {BINS} even_in_logit", bin_ids),
    "calibration_update": subject(
        f"logits labels weights {FEATURE} tallies {BINS} even_in_logit negative_weight decay",
        updated,
        update,
        in_place=True,
    ),
    "histogram_binning_calibration": subject(
        f"logits examples positives positive_weight lower upper {BLEND}", as_fbgemm
    ),
    "histogram_binning_calibration_by_feature": subject(
        f"logits {FEATURE} num_segments examples positives num_bins positive_weight lower upper "
        + BLEND,
        as_fbgemm,
    ),
    "generic_histogram_binning_calibration_by_feature": subject(
        f"logits {FEATURE} num_segments examples positives boundaries positive_weight {BLEND}",
        as_fbgemm,
    ),
}
