"""Whole ranking models, written as people write them, train the same once fused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import embmods
from tests.fuse_checks import assert_same, native_only, operators

FEATURES, WIDTH = 4, 6


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({f"f{k}": nn.Embedding(9, WIDTH) for k in range(FEATURES)})
        self.tables["f3"].weight = self.tables["f0"].weight
        self.tables["f1"].weight.requires_grad_(False)

    def forward(self, ids):
        tables = enumerate(self.tables.values())
        return [torch.index_select(table.weight, 0, ids[:, k] % 9) for k, table in tables]


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.pairs = nn.Buffer(torch.triu_indices(FEATURES + 1, FEATURES + 1, 1), persistent=False)

    def forward(self, dense, rows):
        batch, width = dense.shape
        stacked = torch.cat([dense, *rows], dim=1).view(batch, -1, width)
        dots = torch.bmm(stacked, stacked.transpose(1, 2))
        upper = dots[:, self.pairs[0], self.pairs[1]]
        return torch.cat([dense[:, :3], upper, stacked[:, 1, 2:]], 1)


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.bottom = nn.Sequential(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(True))
        self.interaction = Interaction()
        self.top = nn.Sequential(nn.Dropout(0.2), nn.Linear(17, 1))

    def forward(self, batch, temperature=2.0):
        features = self.interaction(self.bottom(batch["dense"]), self.embeddings(batch["ids"]))
        return {"logits": self.top(features).squeeze(-1) / temperature}


class Cross(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, first, x, mask=None):
        if mask is not None:
            x = x * mask
        return first * self.linear(x) + x


class Noise(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1, self.training)


class DCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.cross = nn.ModuleList([Cross(30)] * 2)
        self.noise = Noise()
        self.deep = nn.Linear(30, 8)
        self.deep.register_forward_hook(lambda _, args, result: result.tanh())
        self.head = nn.Linear(30, 1)
        self.mean = nn.Buffer(torch.zeros(8))

    def forward(self, batch):
        dense = batch["dense"].clone()
        self.mean.lerp_(dense.detach().mean(0), 0.1)
        counts = dense[..., :2]
        dense -= self.mean
        dense.t()[1].clamp_(min=0)
        sparse = torch.cat(self.embeddings(batch["ids"]), -1)
        x = first = torch.concat((counts, sparse, dense.narrow(-1, 4, 4)), dim=1)
        for layer in self.cross:
            x = layer(first, x)
        deep = self.deep(self.noise(first))
        gate, value = deep.chunk(2, 1)
        user, _, item = x.split([10, 8, 12], 1)
        left, right = item.reshape(-1, 2, 6).unbind(1)
        parts = [user[:, 2:], left, right[:, -4:], gate.sigmoid() * value, deep[:, 1:], x[:, :1]]
        return {"logits": self.head(torch.cat(parts, 1))[:, 0]}


def draw_batch(size, dtype):
    return {"dense": torch.randn(size, 8, dtype=dtype), "ids": torch.randint(99, (size, FEATURES))}


def train(module):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    for size in (5, 8, 3):
        optimizer.zero_grad()
        module(draw_batch(size, torch.float64))["logits"].sigmoid().mean().backward()
        optimizer.step()
    gradients = {name: p.grad for name, p in module.named_parameters()}
    return module.eval()(draw_batch(1, torch.float64)), gradients, module.state_dict()


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (DLRM, ["grouped_index_select", "slice_scatter"]),
        (DCN, ["grouped_index_select_cat", "slice_scatter", "slice_scatter"]),
    ],
)
def test_training_gives_the_same_gradients_and_state(build, expected):
    module = build().double()
    fused = embmods.fuse(copy.deepcopy(module))
    assert operators(fused) == expected
    with native_only():
        torch.testing.assert_close(train(fused), train(module), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("build", [DLRM, DCN])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_gives_the_same_bits(build, mode):
    module, batch = build().eval(), draw_batch(5, torch.float32)
    fused = embmods.fuse(copy.deepcopy(module))
    with mode(), torch.autocast("cpu", torch.bfloat16), native_only():
        assert_same(fused(batch), module(batch))


@pytest.mark.parametrize("build", [DLRM, DCN])
def test_export_has_a_dynamic_batch(build):
    module = build().eval()
    rows = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        embmods.fuse(copy.deepcopy(module)),
        (draw_batch(5, torch.float32),),
        dynamic_shapes=({"dense": rows, "ids": rows},),
    )
    assert "embmods.slice_scatter" in program.graph_module.code
    batch = draw_batch(11, torch.float32)
    assert_same(program.module()(batch), module(batch))
