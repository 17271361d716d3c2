"""In-place edits are recorded, and no read is moved across one."""

from collections import OrderedDict
from dataclasses import make_dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import embmods
from tests.fuse_checks import assert_same, check, model, numbers, operators, reasons


@torch.fx.wrap
def opaque_edit(x):
    x.mul_(2)


class Untraceable(nn.Module):
    def forward(self, x):
        if x.numel():
            x.mul_(2)


def _add(_, y):
    y += 1


def _add_to_view(_, y):
    view = y.t()[1:]
    view *= 3


def _assign(_, y):
    y[..., 1] = 7


def _through_list(_, y):
    (y.unbind(0) + y.unbind(0))[1].zero_()


def _hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, args, result: result.mul_(2))
    return layer


EDITS = {
    "method": lambda _, y: y.add_(1),
    "function": lambda _, y: torch.relu_(y),
    "+=": _add,
    "*= on a view": _add_to_view,
    "assignment": _assign,
    "out=": lambda _, y: torch.full((4, 6), 5.0, out=y.detach()),
    "inplace=True": lambda _, y: F.relu(y, inplace=True),
    "inplace by position": lambda _, y: F.relu(y, True),
    "in-place layer": lambda self, y: self.relu(y),
    "through .data": lambda _, y: y.data.neg_(),
    "through a layer": lambda self, y: self.identity(y).neg_(),
    "through dropout": lambda _, y: F.dropout(y, 0.0).neg_(),
    "through a cast": lambda _, y: y.double().contiguous().neg_(),
    "through a list": lambda _, y: _through_list(_, y.detach()),
    "torch.ops": lambda _, y: torch.ops.aten.neg_.default(y),
    "foreach": lambda _, y: torch._foreach_neg_([y]),
    "max_norm": lambda _, y: F.embedding(torch.tensor([0, 1]), y.detach(), max_norm=1.0),
    "unknown function": lambda _, y: opaque_edit(y),
    "untraced submodule": lambda self, y: self.untraceable(y),
    "hook": lambda self, y: self.hooked(y),
}


def _with_layers(forward):
    layers = {"relu": nn.ReLU(inplace=True), "identity": nn.Identity()}
    return model(forward, untraceable=Untraceable(), hooked=_hooked(), **layers)


@pytest.mark.parametrize("name", EDITS)
def test_nothing_is_fused_across_an_edit(name):
    def forward(self, x, i):
        y = x.clone()
        window, inner, rows = y[:, :2], torch.cat([y, y], 1), y.index_select(0, i)
        EDITS[name](self, y)
        return (
            torch.cat([window, x], 1),
            torch.cat([inner, x], 1),
            torch.cat([rows, y.index_select(0, i)], 1),
        )

    fused = check(_with_layers(forward), numbers(4, 6), torch.tensor([1, 0]))
    assert operators(fused) == []
    assert "may change a tensor in place" in reasons(fused)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_another_tensor_is_no_obstacle(name):
    def forward(self, x):
        y, other = x.clone(), x.clone()
        window = y[:, :2]
        EDITS[name](self, other)
        return torch.cat([window, other], 1)

    assert operators(check(_with_layers(forward), numbers(4, 6))) == ["slice_scatter"]


def test_a_change_of_shape_after_the_slice():
    def forward(_, x):
        y = x.clone()
        window, shape = y[:1], y.shape
        y.t_()
        return torch.cat([window, x]), y.reshape(shape)

    check(model(forward), numbers(2, 3))


def test_two_arguments_may_be_one_tensor():
    def forward(_, a, b, i):
        first = a.index_select(0, i)
        b.add_(1)
        return first, a.index_select(0, i)

    x = torch.zeros(1)
    assert_same(embmods.fuse(model(forward))(x, x, torch.tensor([0])), (x - 1, x))


def test_an_edit_of_the_indices():
    def forward(_, x, i):
        first = x.detach().index_select(0, i)
        i -= 1
        return first, x.index_select(0, i)

    check(model(forward), numbers(3, 2), torch.tensor([2, 1]))


def test_batch_norm_is_an_obstacle_only_if_its_statistics_are_read():
    def slices(self, x):
        return torch.cat([x[:, :1], self.norm(x[:, 1:])], 1)

    def statistics(self, x):
        before = torch.cat([self.norm.running_mean, self.norm.running_var])
        return torch.cat([before, self.norm(x[:, 1:])[0]])

    for forward, expected in ((slices, ["slice_scatter"]), (statistics, [])):
        module = model(forward, norm=nn.BatchNorm1d(2).double())
        assert operators(check(module, numbers(4, 3))) == expected


def test_adding_to_an_integer_leaves_its_other_names_alone():
    def forward(_, x):
        rows = more = x.size(0)
        more += 1
        return x.new_ones(rows, more)

    fused = check(model(forward), numbers(2))
    assert torch.jit.script(fused)(numbers(2)).shape == (2, 3)


@pytest.mark.parametrize("make", [lambda: torch.zeros(3), lambda: torch.FloatTensor([0, 0, 0])])
def test_a_tensor_made_in_forward_is_new_on_each_call(make):
    def forward(_, x):
        total = make()
        total[1:] += x
        return total

    check(model(forward), numbers(2, dtype=torch.float32))


def test_a_tensor_from_outside_the_model_is_shared():
    total = torch.zeros(2)
    fused = embmods.fuse(model(lambda _, x: total.add_(x)))
    fused(torch.ones(2))
    fused(torch.ones(2))
    assert total.tolist() == [2, 2]


def test_buffers_and_plain_tensors_are_changed_by_calls_and_not_by_fusing():
    def forward(self, x):
        self.steps += 1
        self.plain.mul_(2)
        return x * self.steps + self.plain + torch.randint(9, (2,))

    module = model(forward, steps=nn.Buffer(torch.zeros(())), plain=torch.ones(2))
    generator = torch.get_rng_state()
    embmods.fuse(module)
    assert (module.steps, module.plain.tolist()) == (0, [1, 1])
    assert torch.equal(generator, torch.get_rng_state())
    assert check(module, numbers(2)).steps == 2


@pytest.mark.parametrize("pack", [lambda x: [x], lambda x: (x,), lambda x: OrderedDict({0: x})])
def test_an_untraced_submodule_that_edits_its_list_raises(pack):
    def append(self, context):
        if context[0][0].sum() > 0:
            context[0].append(context[0][0])

    def forward(self, x):
        parts = [x]
        self.grow(pack(parts))
        return torch.cat(parts)

    fused = embmods.fuse(model(forward, grow=model(append)))
    assert fused(-torch.ones(1)).tolist() == [-1]
    with pytest.raises(RuntimeError, match="grow changed a list"):
        fused(torch.ones(1))


def test_an_untraced_submodule_is_not_given_a_copy_of_a_dataclass():
    context = make_dataclass("Context", ["loss"])
    inner = model(lambda self, given: given.loss * self.training)
    with pytest.raises(ValueError, match="gives a Context to inner"):
        embmods.fuse(model(lambda self, x: self.inner(context(x)), inner=inner))
