"""Calibration in plain PyTorch, and the settings that its tests run over."""

import math

import torch

from embmods import HistogramBinningCalibration

FBGEMM_RULE = {"bin_ctr_in_use_after": 2, "bin_ctr_weight_value": 0.9}
BOUNDARIES = [0.01, 0.1, 0.1, 0.3, 0.6]
SETTINGS = {
    "default": {},
    "default_segments": {"num_bins": 301, "num_segments": 3, "positive_weight": 0.4},
    "default_boundaries": {"bin_boundaries": BOUNDARIES, "num_segments": 3},
    "fbgemm": {"num_bins": 21, **FBGEMM_RULE},
    "fbgemm_segments": {"num_bins": 7, "num_segments": 3, "positive_weight": 0.4, **FBGEMM_RULE},
    "fbgemm_boundaries": {"bin_boundaries": BOUNDARIES, "num_segments": 3, **FBGEMM_RULE},
}


def batch(size, device="cpu"):
    """Logits of an overconfident model, labels, and a jagged feature with every kind of example."""
    logits = 2 * torch.randn(size)
    lengths = torch.tensor([0, 1, 1, 1, 1, 2])[torch.randint(6, (size,))]
    values = torch.randint(-1, 5, (int(lengths.sum()),))
    labels = torch.sigmoid(logits / 2 - 1).bernoulli()
    return tuple(t.to(device) for t in (logits, labels, values, lengths))


def fitted(settings, device="cpu"):
    module = HistogramBinningCalibration(**settings, device=device)
    module.update(*batch(500, device), downsampled=False)
    return module


def shifted_logits(module, logits):
    return logits.flatten().double() + math.log(module.positive_weight)


def segments(module, logits, values=None, lengths=None):
    if values is None:
        return torch.zeros(logits.numel(), dtype=torch.int64, device=logits.device)
    bags = values.cpu().split(1 if lengths is None else lengths.tolist())
    known = range(module.num_segments)
    found = [int(bag) + 1 if len(bag) == 1 and int(bag) in known else 0 for bag in bags]
    return torch.tensor(found, dtype=torch.int64, device=logits.device)


def bin_ids(module, logits, *feature):
    z = shifted_logits(module, logits)
    if module.bin_boundaries is not None:
        bins = torch.searchsorted(module.bin_boundaries, z.sigmoid())
    else:
        position = (z + 32) / 48 if module.bin_ctr_in_use_after is None else z.sigmoid()
        bins = ((position * module.num_bins).ceil() - 1).clamp(0, module.num_bins - 1).long()
    return segments(module, logits, *feature) * module.num_bins + bins


def calibrate(module, logits, *feature):
    z = shifted_logits(module, logits)
    if module.bin_ctr_in_use_after is None:
        last = module.curve.shape[1] - 1
        position = (z + 32) / 48 * last
        left = position.clamp(0, last - 1).long()
        rows = segments(module, logits, *feature)
        ends = module.curve[rows, left], module.curve[rows, left + 1]
        result = torch.sigmoid(z + torch.lerp(*ends, position - left))
    else:
        ids = bin_ids(module, logits, *feature)
        examples, w = module.bin_num_examples[ids], module.bin_ctr_weight_value
        blend = w * module.bin_num_positives[ids] / examples + (1 - w) * z.sigmoid()
        result = torch.where(examples > module.bin_ctr_in_use_after, blend, z.sigmoid())
    return result.view(logits.shape).to(torch.promote_types(logits.dtype, torch.float32))


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_state(module, expected):
    torch.testing.assert_close(snapshot(module), expected, rtol=0, atol=0)
