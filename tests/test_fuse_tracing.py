"""What a graph cannot hold stays untraced in a submodule, and is refused in the root."""

import functools
import gc
import random
import sys
from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import embmods
from tests.fuse_checks import assert_same, calls, check, model, numbers, operators, reasons


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@functools.cache
def _ramp(count):
    return torch.arange(count)


def _no_grad(_, x):
    with torch.no_grad():
        scale = x.sum()
    return x * scale


def _autocast(_, x):
    with torch.autocast("cpu", enabled=False):
        return x * 2


def _count(self, x):
    self.calls += 1
    return x * self.calls


def _count_in_object(self, x):
    self.totals.calls += 1
    return x * self.totals.calls


def _remember(self, x):
    self.history["inputs"].append(x.detach())
    return x * len(self.history["inputs"])


def _rebind_buffer(self, x):
    self.mean = self.mean + x.detach().sum()
    return x * self.mean


def _assign_data(_, x):
    x.data = x.data * 2
    return x


def _test_in_list(_, x):
    values = [x.grad_fn]
    return x if values[0] is None else x * 2


def _test_of_local(_, x):
    y = x.grad_fn
    return x if y is None else x * 2


def _test_over_lines(_, x):
    missing = (
        getattr(  # noqa: B009
            x, "grad_fn"
        )
        is None
    )
    return x if missing else x * 2


def _swallow(_, x):
    try:
        return x * len(x)
    except RuntimeError:
        return x


def _fork_rng(_, x):
    with torch.random.fork_rng():
        noise = torch.rand_like(x)
    return x + (noise - torch.rand_like(x))


UNTRACEABLE = {
    "forks the random": _fork_rng,
    "checkpointing": lambda _, x: checkpoint(torch.square, x, use_reentrant=False),
    "tests with `is`": _test_over_lines,
    "'len' is not supported": _swallow,
    "key of a dict or set": lambda _, x: x * 2 if x.dtype in {torch.float64} else x,
    "put in a string": lambda _, x: x * 2 if f"{x.device}" == "cpu" else x,
    "tests the type": lambda self, x: x * 2 if torch.is_tensor(self.relu(x)) else x,
    "counter gives other values": lambda self, x: x * next(self.counter),
    "python_rng gives other values": lambda self, x: x * self.python_rng.randint(1, 99),
    "numpy_rng gives other values": lambda self, x: x * self.numpy_rng.integers(99),
    "reads self.training": lambda self, x: F.dropout(x, 0.5, self.training),
    "control flow": lambda _, x: x if x.sum() > 0 else -x,
    "loop over": lambda _, x: torch.stack([row * 2 for row in x]),
    "torch.no_grad": _no_grad,
    "torch.autocast": _autocast,
    "is_grad_enabled": lambda _, x: x * torch.is_grad_enabled(),
    "autograd.Function": lambda _, x: ReverseGradient.apply(x),
    "the type of `x`": lambda _, x: x * 2 if isinstance(x, torch.Tensor) else x,
    "`is` on `x`": lambda _, x: x * 2 if x.grad_fn is None else x,
    "`is` on `y`": _test_of_local,
    "`is` on `values`": _test_in_list,
    "uses random": lambda _, x: x * (random.random() < 2) * (np.random.rand() < 2),
    "attribute Model.calls": _count,
    "attribute Model.totals": _count_in_object,
    "attribute Model.history": _remember,
    "attribute Model.mean": _rebind_buffer,
    "assign to .data": _assign_data,
}


def _stateful(forward):
    state = {"calls": 0, "totals": SimpleNamespace(calls=0), "history": {"inputs": []}}
    state |= {"python_rng": random.Random(0), "numpy_rng": np.random.default_rng(0)}
    state |= {"counter": iter(range(9)), "relu": nn.ReLU()}
    return model(forward, mean=nn.Buffer(torch.zeros(())), **state)


def _around(inner):
    return model(lambda m, x: torch.cat([m.inner(x * 1)[:, 1:], x[:, :1]], 1), inner=inner)


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_a_submodule_is_called_as_it_is(reason):
    module = _around(_around(_stateful(UNTRACEABLE[reason])))
    fused = check(module, numbers(3, 4))
    assert operators(fused) == ["slice_scatter"] * 2
    (entry,) = fused.fusion_report.left
    assert entry.subject == "submodule inner.inner"
    assert reason in entry.detail


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_a_root_is_refused_and_left_as_it_was(reason):
    module = _stateful(UNTRACEABLE[reason])
    before = dict(vars(module))
    with pytest.raises(ValueError, match="cannot fuse Model") as refusal:
        embmods.fuse(module)
    assert reason in str(refusal.value)
    assert vars(module) == before
    assert (module.totals.calls, module.history, module.mean) == (0, {"inputs": []}, 0)


def test_a_nonlocal_variable_is_traced_only_if_it_ends_with_the_call():
    def cursor(_, x):
        end = 0

        def take(count):
            nonlocal end
            end += count
            return x[end - count : end]

        return torch.cat([take(1), take(2)][::-1])

    count = 0

    def counter(_, x):
        nonlocal count
        count += 1
        return x * count

    assert operators(check(model(cursor), numbers(4))) == ["slice_scatter"]
    with pytest.raises(ValueError, match="uses count"):
        embmods.fuse(model(counter))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda _, *xs, scale=2: xs[0] * scale, r"keyword-only arguments after \*xs"),
        (lambda _, x, shift=1, *, scale: x * scale + shift, "required keyword-only"),
        (lambda _, x, scale=torch.ones(1): x * scale, "tensor as a default"),  # noqa: B008
        (lambda _, x: defaultdict(list, x=x), "cannot make a defaultdict"),
    ],
)
def test_an_interface_that_a_graph_cannot_have_is_refused(forward, reason):
    with pytest.raises(ValueError, match=reason):
        embmods.fuse(model(forward))


def test_arguments_and_results_keep_their_forms():
    def forward(_, batch, shift=1, *, scale=2.0, **options):
        x, y = batch["pair"]
        joined = torch.cat([x[1:], y[:1]]) * scale + shift + options.get("bias", 0)
        return OrderedDict(joined=joined, rest=(x, [y]))

    module, batch = model(forward), {"pair": (numbers(3), numbers(3))}
    fused = embmods.fuse(module)
    assert operators(fused) == ["slice_scatter"]
    assert type(fused(batch)) is OrderedDict
    for options in ({}, {"shift": 3}, {"scale": 5.0, "bias": 7}):
        assert_same(fused(batch, **options), module(batch, **options))


def test_the_report_gives_file_and_line():
    line = sys._getframe().f_lineno
    inner = model(lambda self, x: x * self.training)
    module = model(lambda self, x: torch.cat([self.inner(x)[1:], x[::2]]), inner=inner)
    assert str(embmods.fuse(module).fusion_report).splitlines() == [
        f"fused cat at test_fuse_tracing.py:{line + 2}: slice_scatter of 2 inputs",
        f"left  submodule inner at test_fuse_tracing.py:{line + 1}: it reads self.training",
        f"left  part of cat at test_fuse_tracing.py:{line + 2}: a slice has a step",
    ]


def test_training_mode_reaches_an_untraced_submodule():
    module = _around(model(UNTRACEABLE["reads self.training"]))
    fused, x = embmods.fuse(module.eval()), torch.ones(8, 8)
    assert not fused.training
    assert_same(fused(x), x)
    assert (fused.train()(x) == 0).any()
    assert_same(fused.eval()(x), x)


def test_an_optional_argument_is_not_taken_for_given():
    def masked(_, x, mask=None):
        return x if mask is None else x * 2

    with pytest.raises(ValueError, match="`mask`"):
        embmods.fuse(model(masked))
    module = model(lambda self, x, mask=None: self.inner(x, mask), inner=model(masked))
    check(module, numbers(2))
    check(module, numbers(2), numbers(2))


def test_a_test_for_none_with_a_known_answer_is_traced():
    def forward(self, x: torch.Tensor):
        total = None
        for value in (x, x * 2, self.weight, None):
            if value is not None:
                total = value if total is None else total + value
        return total

    check(model(forward, weight=nn.Parameter(numbers(2))), numbers(2))


def test_what_an_untraced_submodule_stores_is_not_frozen():
    def route(self, x):
        if x.sum() > 0:
            self.loss = x.sum()
        return x

    inner = model(route, loss=0.0)
    fused = check(
        _around(model(lambda m, x: m.inner(x) + m.inner.loss, inner=inner)), torch.ones(2, 2)
    )
    assert "reads Model.loss" in reasons(fused)


def _append_loss(self, x):
    if self.training:
        self.losses.append(x.sum())
    return x


def _set_losses(self, x):
    if self.training:
        setattr(self, "losses", [x.sum()])  # noqa: B010
    return x


@pytest.mark.parametrize("forward", [_append_loss, _set_losses])
def test_what_is_stored_only_in_training_is_not_frozen(forward):
    module = model(lambda m, x: m.inner(x) + sum(m.inner.losses), inner=model(forward, losses=[]))
    with pytest.raises(ValueError, match=r"reads Model\.losses"):
        embmods.fuse(module.eval())


def test_caches_outside_the_model_hold_no_proxy_afterwards():
    table = {}

    def from_table(_, x):
        return x * table.setdefault("ramp", torch.arange(3))

    def from_class(self, x):
        return x * self.shared.setdefault("ramp", torch.arange(3))

    with_class_cache = model(from_class)
    type(with_class_cache).shared = {}
    for inner in (model(from_table), with_class_cache, model(lambda _, x: x * _ramp(3))):
        module, x = _around(inner), numbers(2, 3)
        fused = embmods.fuse(module)
        assert_same(module(x), torch.cat([x[:, 1:] * torch.tensor([1, 2]), x[:, :1]], 1))
        assert_same(fused(x), module(x))


def test_a_first_import_inside_forward_is_not_traced(tmp_path, monkeypatch):
    (tmp_path / "late_constants.py").write_text("import time, torch\nRAMP = torch.arange(3)")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(_, x):
        from late_constants import RAMP

        return x * RAMP

    fused = embmods.fuse(model(forward))
    assert_same(sys.modules.pop("late_constants").RAMP, torch.arange(3))
    assert fused(torch.ones(3)).tolist() == [0, 1, 2]


def test_postponed_annotations_reach_torchscript():
    def forward(_, xs: "list[torch.Tensor]") -> "torch.Tensor":
        return torch.cat([xs[0][1:], xs[1][:1]])

    scripted = torch.jit.script(embmods.fuse(model(forward)))
    assert scripted([torch.arange(3), torch.arange(3)]).tolist() == [1, 2, 0]


def test_what_a_hook_stores_is_not_frozen():
    module = model(lambda self, x: self.fc(x) + self.seen["fc"], fc=nn.Linear(2, 2), seen={})
    module.fc.register_forward_hook(lambda _, args, result: module.seen.update(fc=result))
    module(torch.ones(2))
    with pytest.raises(ValueError, match=r"reads Model\.seen"):
        embmods.fuse(module)


def test_hooks_run_once_a_call_and_never_while_fusing():
    seen = []
    module = _around(_around(nn.Identity()))
    module.register_forward_pre_hook(lambda *_: seen.append("root"))
    module.inner.register_forward_hook(lambda *_: seen.append("inner"))
    module.inner.register_full_backward_hook(lambda *_: seen.append("backward"))
    fused = embmods.fuse(module)
    fused(torch.ones(2, 2, requires_grad=True)).sum().backward()
    assert seen == ["root", "inner", "backward"]
    assert "has hooks" in reasons(fused)


class AlwaysEvaluating(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


class Doubled(nn.Module):
    def __call__(self, x):
        return super().__call__(x * 2)

    def forward(self, x):
        return x * self.training


def test_overridden_methods_stay_in_force():
    frozen = AlwaysEvaluating(nn.Dropout())
    assert_same(embmods.fuse(_around(frozen)).train()(torch.ones(4, 4)), torch.ones(4, 4))
    check(_around(_around(Doubled())), numbers(2, 3))
    with pytest.raises(ValueError, match=r"overrides train\(\)"):
        embmods.fuse(frozen)
    with pytest.raises(ValueError, match="other than its class's forward"):
        embmods.fuse(Doubled())


def test_scripted_and_parametrized_submodules():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    check(_around(nn.Sequential(torch.jit.script(nn.Linear(3, 3)), layer)), torch.randn(2, 3))


def test_the_modules_of_this_library_are_traced_through():
    swap = embmods.SliceScatter([[None, 1], [None, None]], [[None, None], [None, 1]], dim=1)
    fused = check(_around(model(lambda m, x: m.swap([x, x]), swap=swap)), numbers(2, 3))
    assert fused.fusion_report.left == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: (-2) ** x,
        lambda self, x: self.buffer.expand(x.size(0), -1),
        lambda self, x: x * 2 if isinstance(self.buffer, torch.Tensor) else x,
        lambda self, x: (2 / self.plain + self.plain.T[1:] // 2 - self.plain**2)[x.long() % 2],
        lambda self, x: x * sum(buffer.sum() for buffer in self.buffers()),
    ],
)
def test_expressions_that_the_stock_tracer_gets_wrong_or_refuses(forward):
    check(model(forward, buffer=nn.Buffer(numbers(1, 3)), plain=torch.rand(2, 2)), numbers(9))


def test_a_default_device_set_in_forward_is_kept():
    def forward(_):
        with torch.device("meta"):
            return torch.ones(1)

    assert embmods.fuse(model(forward))().is_meta


def test_unpacking_checks_the_length():
    def forward(_, x):
        rows, columns = x.shape
        return x.view(columns, rows)

    with pytest.raises(ValueError, match="3 values to unpack, expected 2"):
        check(model(forward), numbers(2, 3))(numbers(2, 3, 1))


def test_profiler_ranges_are_no_obstacle():
    def forward(_, x):
        with torch.profiler.record_function("swap"):
            return torch.cat([x[1:], x[:1]]).to(torch.device("cpu"))

    assert calls(check(model(forward), numbers(3))) == ["slice_scatter", "to"]


def test_tracing_leaves_nothing_behind():
    before = dict(vars(nn.Module)), sys.gettrace()
    with pytest.raises(ValueError, match="control flow"):
        embmods.fuse(model(UNTRACEABLE["control flow"]))
    assert (dict(vars(nn.Module)), sys.gettrace()) == before
    assert torch.ones(1).item() == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"module is a function, expected a torch\.nn\.Module"):
        embmods.fuse(lambda x: x)
    with pytest.raises(ValueError, match="needs the name 'graph'"):
        embmods.fuse(model(lambda self, x: self.graph(x), graph=nn.ReLU()))


def test_a_forward_that_edits_an_array_is_refused():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = np.zeros(1)

        def forward(self, x):
            self.calls[0] += 1
            return x * float(self.calls[0])

    model = Counts()
    with pytest.raises(ValueError, match="calls"):
        embmods.fuse(model)
    assert model.calls[0] == 0


def test_the_garbage_collectors_callbacks_are_no_part_of_the_model():
    def forward(_, x):
        litter = [[] for _ in range(10_000)]
        return torch.cat([x[:, 1:], x[:, :1]], 1) * bool(litter)

    def callback(phase, info):
        random.random()

    gc.callbacks.append(callback)
    try:
        assert operators(embmods.fuse(model(forward))) == ["slice_scatter"]
    finally:
        gc.callbacks.remove(callback)
    assert gc.isenabled()
