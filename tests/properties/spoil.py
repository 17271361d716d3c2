"""Ways to spoil one argument. Some leave it valid, with the same meaning or another."""

import math
import warnings

import torch
from checker import DTYPES

# Nothing between 2**31 and 2**45: as a size, that is valid and would fill the machine's memory.
WILD_INTS = [-1, 0, 2**45, 2**62, 2**63 - 1, -(2**63), 2**64, -(2**45)]
WILD_FLOATS = [math.nan, math.inf, -math.inf, -1.0, 0.0, 2.0]
WILD_DTYPES = [*DTYPES, torch.float8_e4m3fn, torch.uint32]


def one_wild_element(draw, x):
    x = x.clone(memory_format=torch.contiguous_format)
    if x.numel() > 0:
        at = draw.number(0, x.numel() - 1)
        if x.dtype in (torch.int32, torch.int64):
            limits, old = torch.iinfo(x.dtype), int(x.view(-1)[at])
            nearby = [n for n in (old + 1, old - 1, 2**31, 2**32) if limits.min <= n <= limits.max]
            x.view(-1)[at] = draw.pick([*nearby, -1, limits.max, limits.min])
        elif x.is_floating_point():
            x.view(-1)[at] = draw.pick(WILD_FLOATS)
    return x


def resized(draw, x):
    if x.dim() == 0:
        return x.expand(2)
    dim = draw.number(0, x.dim() - 1)
    size = draw.pick([x.shape[dim] + 1, max(x.shape[dim] - 1, 0), 0])
    return torch.cat([x, x], dim).narrow(dim, 0, min(size, 2 * x.shape[dim]))


TENSOR_SPOILERS = {
    "wild element": one_wild_element,
    "length": resized,
    "dtype": lambda draw, x: x.to(draw.pick(WILD_DTYPES)),
    "higher rank": lambda draw, x: x.unsqueeze(draw.number(0, x.dim())),
    "lower rank": lambda draw, x: x[0] if x.dim() and len(x) else x.new_zeros(()),
    "rank 0": lambda draw, x: x.new_zeros(()),
    "expanded": lambda draw, x: x[(slice(1),) * x.dim()].expand(x.shape),
    "negative view": lambda draw, x: x if x.dtype == torch.bool else x.neg()._neg_view(),
    "conjugate view": lambda draw, x: x.to(torch.complex64).conj(),
    "sparse": lambda draw, x: x.to_sparse(),
    "nested": lambda draw, x: torch.nested.nested_tensor([x, x]),
    "meta": lambda draw, x: x.to("meta"),
    "None": lambda draw, x: None,
}


def spoil(draw, value):
    """The value with one fault in it, and a description of the fault."""
    if isinstance(value, list) and value and draw.number(0, 3) < 3:
        at = draw.number(0, len(value) - 1)
        entry, fault = spoil(draw, value[at])
        return [*value[:at], entry, *value[at + 1 :]], f"[{at}]{fault}"
    if isinstance(value, torch.Tensor):
        fault = draw.pick(list(TENSOR_SPOILERS))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return TENSOR_SPOILERS[fault](draw, value), f": {fault}"
    if isinstance(value, list):
        options = {"shorter": value[:-1], "longer": value + value[-1:], "empty": [], "None": None}
        fault = draw.pick(list(options))
        return options[fault], f": {fault}"
    if isinstance(value, bool):
        options = [not value]
    elif isinstance(value, int):
        options = [value + 1, value - 1, *WILD_INTS, 0.5]
    elif isinstance(value, float):
        options = WILD_FLOATS
    elif isinstance(value, torch.dtype):
        options = [*WILD_DTYPES, torch.qint8, torch.bits8, 100, -1]
    else:
        options = ["", "other"]
    spoilt = draw.pick([*options, None])
    return spoilt, f": {spoilt!r}"
