"""The fused module keeps the original's state, and goes wherever a module goes."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import embmods
from tests.fuse_checks import OPERATORS, assert_same, native_only, operators


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ParameterList(torch.randn(5, 2) for _ in range(2))
        self.scale = nn.Buffer(torch.tensor(2.0), persistent=False)
        self.shift = torch.ones(4)

    def forward(self, ids):
        rows = {k: table.index_select(0, ids[:, k]) for k, table in enumerate(self.tables)}
        return torch.cat([*rows.values()], 1) * self.scale + self.shift  # TorchScript refuses this


class Gate(nn.Module):
    def forward(self, parts: list[torch.Tensor]):
        return parts[0] * 2 if self.training else parts[1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(1))
        self.spare = Tower()
        self.tower = Tower()
        self.gate = Gate()
        self.head = nn.Sequential(nn.Linear(18, 18), nn.ReLU(inplace=True), nn.Linear(18, 18))
        self.head[2].weight = self.head[0].weight
        self.same_tower = self.tower
        self.steps = nn.Buffer(torch.zeros(()))
        self.offsets = [torch.ones(18)]

    def forward(self, x, ids):
        self.steps += 1
        y = x * 1
        early = y[:, :1]
        y += 1
        y[..., 2:3] = 0.5
        a, b = y.split(4, dim=1)
        first, second = (table.index_select(0, ids[:, 0]) for table in self.tower.tables)
        pairs = torch.cat([y.narrow(-1, 1, 2), self.gate([first, second])], 1)
        nested = torch.cat([pairs, b[:, 1:]], 1).view(x.size(0), -1)
        features = torch.cat([nested, self.tower(ids), a, early, x[:, :2]], 1)
        return self.head(torch.cat([features[:, 9:], features[:, :9]], 1)) + self.offsets[0]


def batch(size):
    return torch.randn(size, 8), torch.randint(5, (size, 2))


@pytest.fixture
def module():
    return Model()


@pytest.fixture
def fused(module):
    fused = embmods.fuse(module)
    assert isinstance(fused, torch.fx.GraphModule)
    assert set(operators(fused)) == set(OPERATORS)
    return fused


def test_state_is_shared_under_the_same_keys(module, fused):
    ours, theirs = fused.state_dict(keep_vars=True), module.state_dict(keep_vars=True)
    assert list(ours) == list(theirs)
    assert all(ours[key] is theirs[key] for key in theirs)
    assert [name for name, _ in fused.named_buffers()] == [n for n, _ in module.named_buffers()]
    other = Model()
    fused.load_state_dict(other.state_dict())
    inputs = batch(3)
    assert_same(fused(*inputs), other(*inputs))


def test_the_argument_is_left_as_it_is(module):
    attributes = {m: (dict(vars(m)), dict(m._modules)) for m in module.modules()}
    state = copy.deepcopy(module.state_dict())
    embmods.fuse(module)
    assert {m: (vars(m), m._modules) for m in module.modules()} == attributes
    assert_same(module.state_dict(), state)


def test_it_trains_like_the_original(module):
    module.double()
    fused = embmods.fuse(copy.deepcopy(module))
    x, ids = batch(6)
    for candidate in (module, fused):
        optimizer = torch.optim.SGD(candidate.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            with native_only():
                candidate(x.double(), ids).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), module.state_dict(), rtol=1e-12, atol=1e-12)
    assert fused.unused.grad is None


def _save_and_load(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    file.seek(0)
    return torch.jit.load(file)


def _export(module, strict=False):
    rows = {0: torch.export.Dim("batch")}
    program = torch.export.export(module, batch(4), dynamic_shapes=(rows, rows), strict=strict)
    assert all(f"embmods.{name}." in program.graph_module.code for name in OPERATORS)
    return program.module()


CONVERSIONS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "fuse again": embmods.fuse,
    "script": _save_and_load,
    "pickle, then script": lambda module: torch.jit.script(pickle.loads(pickle.dumps(module))),
    "trace": lambda module: torch.jit.trace(module, batch(4)),
    "export": _export,
    "strict export": lambda module: _export(module, strict=True),
    "compile": lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions_keep_the_results_at_any_batch_size(name, module, fused):
    converted = CONVERSIONS[name](fused)
    for size in (2, 7):
        inputs = batch(size)
        assert_same(converted(*inputs), module(*inputs))


@pytest.mark.parametrize("name", ["deepcopy", "pickle"])
def test_copies_have_their_own_state_under_the_same_keys(name, module, fused):
    duplicate = CONVERSIONS[name](fused)
    assert list(duplicate.state_dict()) == list(module.state_dict())
    assert duplicate.fusion_report == fused.fusion_report
    assert duplicate.head.get_submodule("0").weight is duplicate.head.get_submodule("2").weight
    duplicate(*batch(2))
    assert (duplicate.steps, fused.steps) == (1, 0)


def test_a_model_on_the_meta_device_is_fused():
    with torch.device("meta"):
        assert set(operators(embmods.fuse(Model()))) == set(OPERATORS)
