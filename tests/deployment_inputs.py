"""The tensors that every deployment case reads, and the comparison of its results."""

import torch
from torch.export import Dim

# Graphs are captured at the first (batch, table rows, ids), and must serve the others.
SIZES = [(5, 7, 11), (2, 2, 2), (40, 3, 300)]


def make_data(batch, rows, count):
    rng = {"generator": torch.Generator().manual_seed(batch)}
    cuts = torch.randint(count + 1, (batch - 1,), **rng).sort().values
    offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([count])])
    return {
        "table": torch.randn(rows, 4, **rng),
        "wide": torch.randn(batch, 6, **rng),
        "narrow": torch.randn(batch, 3, **rng),
        "logits": torch.randn(batch, **rng),
        "weights": torch.rand(count, **rng),
        "rows": torch.randint(rows, (batch,), **rng),
        "ids": torch.randint(batch, (count,), dtype=torch.int32, **rng),
        "offsets": offsets.int(),
        "lengths": offsets.diff().int(),
        "segments": torch.randint(3, (batch,), **rng),
        "segment_lengths": torch.randint(2, (batch,), **rng),
    }


def make_settings():
    """What the operators under FBGEMM's names take as tensors, though it is not data."""
    return {
        "dims": torch.tensor([0, 1, 3, 6]),
        "order": torch.tensor([2, 0, 1]),
        "inverse_dims": torch.tensor([0, 3, 4, 6]),
        "inverse_order": torch.tensor([1, 2, 0]),
        "repeats": torch.tensor([2, 0, 1, 2]),
        "repeats_dims": torch.tensor([0, 3, 4, 6, 9]),
        "repeats_inverse": torch.tensor([1, 2, 3, 0]),
        "permutes": torch.tensor(
            [[1, 0, 0, 0, 3, 0], [0, 0, 0, 3, 2, 0], [0, 1, 2, 0, 4, 0]], dtype=torch.int32
        ),
        "in_shapes": torch.tensor([6, 3], dtype=torch.int32),
        "out_shapes": torch.tensor([5, 4], dtype=torch.int32),
        "examples": torch.arange(12, dtype=torch.float64) + 1,
        "positives": torch.arange(12, dtype=torch.float64).sqrt(),
        "boundaries": torch.tensor([0.1, 0.3, 0.6], dtype=torch.float64),
        "include_last": torch.tensor([True, False]),
    }


def make_inputs(size=SIZES[0], requires_grad=False):
    data = make_data(*size)
    for tensor in data.values():
        tensor.requires_grad_(requires_grad and tensor.is_floating_point())
    return data | make_settings()


def dynamic_shapes(max_batch=None):
    """For torch.export: the first dimension of all data is free."""
    batch, rows, count = SIZES[0]
    dims = {batch: Dim("batch", max=max_batch), rows: Dim("rows"), count: Dim("count")}
    dims[batch + 1] = dims[batch] + 1
    free = {name: {0: dims[len(tensor)]} for name, tensor in make_data(*SIZES[0]).items()}
    return (free | dict.fromkeys(make_settings()),)


def gradients(outputs, inputs):
    """The gradient, by input name, of a loss that weighs each element differently."""
    terms = [
        (y.flatten() * torch.arange(y.numel(), device=y.device).cos()).sum()
        for y in outputs
        if y.requires_grad
    ]
    if not terms:
        return {}
    leaves = {name: x for name, x in inputs.items() if x.requires_grad}
    grads = torch.autograd.grad(
        sum(terms), list(leaves.values()), retain_graph=True, materialize_grads=True
    )
    return dict(zip(leaves, grads, strict=True))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
