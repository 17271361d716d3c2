"""Sibling index_select calls."""

import pytest
import torch
from torch import nn

import embmods
from tests.fuse_checks import assert_same, calls, check, model, numbers, operators, reasons


@pytest.fixture
def inputs(device):
    indices = torch.tensor([[2, 0, 2], [1, 1, 3]], device=device)
    return numbers(4, 2, device=device), numbers(5, 2, device=device), indices


def _joined(dim):
    def forward(_, a, b, i):
        return torch.cat([a.index_select(0, i[0]), torch.index_select(b, index=i[1], dim=0)], dim)

    return model(forward)


@pytest.mark.parametrize("dim", [1, -1])
def test_selects_side_by_side_become_one_operator(dim, inputs):
    assert calls(check(_joined(dim), *inputs)) == ["getitem", "getitem", "grouped_index_select_cat"]


def test_selects_under_another_cat_are_grouped(inputs):
    assert operators(check(_joined(0), *inputs)) == ["grouped_index_select"]


@pytest.mark.parametrize(("shape", "dim"), [((4,), -1), ((4, 2, 3), 1), ((4, 2, 3), -1)])
def test_tables_of_other_ranks_are_joined_as_by_cat(shape, dim, inputs, device):
    check(_joined(dim), numbers(*shape, device=device), numbers(*shape, device=device), inputs[2])


def test_selects_whose_uses_lie_between_them_are_grouped(inputs, device):
    def forward(self, a, b, i):
        return [self.fc(t.index_select(0, i[k] % 3).relu_()) for k, t in enumerate([a, b])]

    fused = check(model(forward, fc=nn.Linear(2, 1).to(device, torch.float64)), *inputs)
    assert operators(fused) == ["grouped_index_select"]
    assert "index_select" not in calls(fused)


def test_chains_of_selects_are_grouped_link_by_link(inputs):
    def forward(_, a, b, i):
        return [t.index_select(0, i[k].index_select(0, i[0])) * 2 for k, t in enumerate([a, b])]

    assert operators(check(model(forward), *inputs)) == ["grouped_index_select"] * 2


def test_random_numbers_are_drawn_in_the_same_order(inputs, device):
    def forward(_, a, b, i):
        first = a.index_select(0, i[0]) + torch.randint(9, (1,), device=device)
        return first, b.index_select(0, torch.randint(5, (3,), device=device))

    assert operators(check(model(forward), *inputs)) == []


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda _, a, b, i: a.index_select(0, i[0]).index_select(0, i[0]), "no other select"),
        (lambda _, a, b, i: [t.index_select(1, i[1, :2]) for t in (a, b)], "dim is not 0"),
    ],
)
def test_selects_that_are_no_siblings_are_left(forward, reason, inputs):
    fused = check(model(forward), *inputs)
    assert operators(fused) == []
    assert reason in reasons(fused)


def test_a_result_without_gradient_needs_none(inputs):
    check(model(lambda _, a, b, i: [t.index_select(0, i[0]) for t in (a, b.detach())]), *inputs)


@pytest.mark.parametrize("dim", [0, 1])
def test_scalar_indices_work_as_in_pytorch(dim):
    module, inputs = _joined(dim), (numbers(4, 2), numbers(5, 2), torch.tensor([3, 1]))
    fused = check(module, *inputs, fallback=True)
    assert_same(torch.jit.script(fused)(*inputs), module(*inputs))
    assert_same(torch.export.export(fused, inputs).module()(*inputs), module(*inputs))


@pytest.mark.parametrize("convert", [lambda x: x.to("meta"), lambda x: x.to_sparse()])
def test_siblings_may_differ_in_device_or_layout(convert):
    module = model(lambda _, a, b, i: [a.index_select(0, i), b.index_select(0, i.to(b.device))])
    inputs = numbers(4, 2), convert(numbers(5, 2)), torch.tensor([3, 1])
    fused = embmods.fuse(module)
    assert operators(fused) == ["grouped_index_select"]
    for candidate in (fused, torch.jit.script(fused)):
        assert_same(candidate(*inputs), module(*inputs))


def test_an_index_out_of_range_still_raises():
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        embmods.fuse(_joined(1))(numbers(4, 2), numbers(5, 2), torch.tensor([[4], [0]]))


def test_thousands_of_selects(inputs):
    def forward(_, a, b, i):
        return torch.stack([a.index_select(0, i[k % 2]) * k for k in range(1000)])

    assert operators(check(model(forward), *inputs)) == ["grouped_index_select"]
