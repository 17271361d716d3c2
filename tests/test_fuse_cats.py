"""Slices and concatenations that feed a concatenation."""

import numpy as np
import pytest
import torch
from torch import nn

import embmods
from tests.fuse_checks import assert_same, calls, check, model, numbers, operators, reasons

SPELLINGS = {
    "subscripts": lambda _, x: torch.cat([x[:, 4:], x[:, :3], x[:, 2:5]], 1),
    "tuple and keywords": lambda _, x: torch.cat(tensors=(x[:, 4:], x[:, :3]), dim=-2),
    "concat, default dim": lambda _, x: torch.concat([x[1:], x[:1]]),
    "concatenate, axis": lambda _, x: torch.concatenate([x[:, -2:], x[:, :-5]], axis=1),
    "whole tensors too": lambda _, x: torch.cat([x, x[:, 1:2], x * 2], 1),
    "empty and past the end": lambda _, x: torch.cat([x[:, 5:2], x[:, -99 : 10**30]], 1),
    "step of one": lambda _, x: torch.cat([x[:, 1:3:1], x[::1]], 1),
    "several dimensions": lambda _, x: torch.cat([x[1:, :2, 1:], x[:-1, 3:, :-1]], 1),
    "leading ellipsis": lambda _, x: torch.cat([x[..., 1:3, :2], x[..., :2, 1:]], -1),
    "trailing ellipsis": lambda _, x: torch.cat([x[:1, ...], x[2:, ...]]),
    "numpy bounds": lambda _, x: torch.cat([x[:, np.int64(2) :], x[:, : np.int32(1)]], 1),
    "slices of slices": lambda _, x: torch.cat([x[:, 2:7][:, 1:9], x[:, -3:][:9]], 1),
    "narrow": lambda _, x: torch.cat([x.narrow(1, 2, 3), torch.narrow(x, 1, -2, 2)], 1),
    "narrow, keywords": lambda _, x: torch.cat([x.narrow(dim=-2, start=-3, length=1), x], 1),
    "narrow to nothing": lambda _, x: torch.cat([x.narrow(-1, 1, 0), x], 2),
    "split": lambda _, x: torch.cat(x.split([3, 0, 5], 1)[::-1], 1),
    "split, whole result": lambda _, x: torch.cat(torch.split(x, [4, 4], dim=1), 0),
    "split, loop": lambda _, x: torch.cat([p[:, :1] for p in x.split_with_sizes([6, 2], 1)], 1),
    "split, one size": lambda _, x: torch.cat([x.split(3, -2)[2], x.split(3, dim=1)[0]], 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("batch", [0, 4])
def test_every_spelling_becomes_one_operator(name, batch, device):
    fused = check(model(SPELLINGS[name]), numbers(batch, 8, 3, device=device))
    assert [c for c in calls(fused) if c not in ("check_sizes", "mul")] == ["slice_scatter"]


def _reshaped(reshape):
    def forward(self, x):
        inner = torch.cat([x[:, :2], x[:, 5:]], 1)
        return torch.cat([x[:, 0], reshape(self, x, inner), x[:, 1]], 1)

    return forward


NESTED = {
    "same dim": lambda _, x: torch.cat([torch.cat([x[:, :2], x[:, 5:]], 1), x[:, 1:]], 1),
    "other dim": lambda _, x: torch.cat([torch.cat([x[:, :2], x[:, 6:]], 0)] * 2, 2),
    "whole tensors": lambda _, x: torch.cat([torch.cat([x, x], 1), x], 1),
    "reshaped slice": lambda _, x: torch.cat([x[:, 2:4].flatten(1), x[:, 0]], 1),
    "view": _reshaped(lambda _, x, y: y.view(-1, 15)),
    "reshape": _reshaped(lambda _, x, y: torch.reshape(y, shape=(4, 15))),
    "another's size": _reshaped(lambda _, x, y: y.reshape([x.size(0), -1])),
    "own size": _reshaped(lambda _, x, y: y.view(y.size(0), -1)),
    "own shape": _reshaped(lambda _, x, y: y.view(y.shape[0], -1)),
    "own size()": _reshaped(lambda _, x, y: y.view(y.size()[0], 15)),
    "flatten": _reshaped(lambda _, x, y: torch.flatten(y, start_dim=-2)),
    "Flatten": _reshaped(lambda self, x, y: self.flatten(y)),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_cats_become_one_operator(name, device):
    fused = check(model(NESTED[name], flatten=nn.Flatten()), numbers(4, 8, 3, device=device))
    assert [c for c in calls(fused) if c not in ("getitem", "size")] == ["slice_reshape_scatter"]


def test_three_levels_take_two_operators(device):
    def forward(_, x):
        return torch.cat([torch.cat([torch.cat([x[1:], x[:1]]), x[2:]]), x[:2]])

    fused = check(model(forward), numbers(4, 2, device=device))
    assert calls(fused) == ["slice_scatter", "slice_reshape_scatter"]


def test_an_inner_cat_with_another_user_is_fused_by_itself(device):
    def forward(_, x):
        y = torch.cat([x[:, :2], x[:, 5:]], 1)
        return torch.cat([y.view(y.size(0), -1), y.new_ones(4, 1)], 1)

    fused = check(model(forward), numbers(4, 8, 3, device=device))
    assert operators(fused) == ["slice_scatter"]
    assert "also used elsewhere" in reasons(fused)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda _, x: torch.cat([x[:, ::2], x[:, 1::2]], 1), "step"),
        (lambda _, x: torch.cat([x[:, : x.size(0)], x], 1), "bounds known only at run time"),
        (lambda _, x: torch.cat([x.narrow(1, x.size(0), 1), x], 1), "only at run time"),
        (lambda _, x: torch.cat([x.split(3, 1)[-1], x.chunk(2, 1)[0]], 1), "only at run time"),
        (lambda _, x: torch.cat(x.split(4, 1), 0), "number of its inputs"),
        (lambda _, x: torch.cat([x[1:], x[1:]], x.dim() - 1), "its dim"),
        (lambda _, x: torch.cat([x[0, 1:], x[None, :2][0, 0]]), "holds an index"),
        (lambda _, x: torch.cat([x[1:, ..., :2], x[1:, ..., 2:]], 1), "inner ellipsis"),
        (lambda _, x: torch.cat([x, x]), "whole tensors only"),
        (lambda _, x: torch.cat([x.detach()[1:]], out=x.new_empty(3, 8)), "out="),
        (lambda _, x: torch.cat([torch.cat([x, x]).view(torch.int64), x]), "whole tensors only"),
    ],
)
def test_what_is_not_proven_is_left_with_a_reason(forward, reason, device):
    fused = check(model(forward), numbers(4, 8, device=device))
    assert operators(fused) == []
    assert reason in reasons(fused)


def test_a_slice_with_another_reader_stays_for_it(device):
    def forward(_, x):
        a, b = x[:, :2], x[:, 2:]
        return torch.cat([b, a], 1), a * 2

    fused = check(model(forward), numbers(3, 5, device=device))
    assert calls(fused) == ["getitem", "slice_scatter", "mul"]


def test_a_returned_slice_stays_on_the_path_of_the_gradient():
    def forward(_, x):
        a = x[:, :2]
        return torch.cat([x[:, 2:], a], 1), a

    y, a = embmods.fuse(model(forward))(torch.ones(1, 5, requires_grad=True))
    assert_same(torch.autograd.grad(y.sum(), a)[0], torch.ones(1, 2))


def _unpack(_, x):
    a, b = x.split(3, 1)
    return torch.cat([b, a], 1)


@pytest.mark.parametrize(
    ("forward", "widths"),
    [
        (lambda _, x: torch.cat([x.narrow(1, 2, 3), x], 1), range(5, 9)),
        (lambda _, x: torch.cat([x.narrow(-1, -4, 1), x], 1), range(4, 9)),
        (lambda _, x: torch.cat([x.narrow(1, -1, 2), x[:, 1:]], 1), []),
        (lambda _, x: torch.cat([x.narrow(1, 2, 3)[:, :1], x], 1), range(5, 9)),
        (lambda _, x: torch.cat([x.split([1, 4], 1)[0], x], 1), [5]),
        (lambda _, x: torch.cat([x.split(3, 1)[2], x], 1), [7, 8]),
        (lambda _, x: torch.cat([x.split(3, 1)[0], x], 1), range(9)),
        (_unpack, [4, 5, 6]),
    ],
)
def test_narrow_and_split_take_the_same_widths_as_before(forward, widths):
    module = model(forward)
    fused = embmods.fuse(module)
    for candidate in (module, fused, torch.jit.script(fused)):
        for width in range(9):
            x = numbers(2, width)
            if width in widths:
                assert_same(candidate(x), module(x))
            else:
                with pytest.raises((RuntimeError, IndexError, ValueError, torch.jit.Error)):
                    candidate(x)


def test_one_fused_module_serves_every_rank(device):
    module = model(lambda _, x: torch.cat([x[..., 2:], x.narrow(-1, 0, 1)], -1))
    for rank in range(1, 6):
        check(module, numbers(*[3] * rank, device=device))


def test_dtypes_promote_as_in_the_nested_cats(device):
    module = model(lambda _, a, b, c: torch.cat([torch.cat([a[:1], b[1:]]), c[:1]]))
    a = torch.tensor([2049, 0], device=device)  # float16 rounds this, float32 would not
    b, c = (numbers(2, dtype=dtype, device=device) for dtype in (torch.float16, torch.float32))
    assert check(module, a, b, c)(a, b, c)[0] == 2048


def test_autocast_gives_the_dtype_of_cat():
    module = model(lambda m, x: torch.cat([m.fc(x)[:, :2], x[:, 1:]], 1), fc=nn.Linear(4, 4))
    x = torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(embmods.fuse(module)(x), module(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x, empty: torch.cat([empty, x[:, 1:], empty[:3]], 1),
        lambda _, x, empty: torch.cat([torch.cat([empty, x[:, 1:]], 1), empty], 1),
        lambda _, x, empty: torch.cat([empty[1:], empty], 1),
    ],
)
def test_empty_vectors_are_skipped_as_by_cat(forward):
    module, inputs = model(forward), (numbers(2, 3, dtype=torch.float32), numbers(0))
    fused = check(module, *inputs, fallback=True)
    assert_same(torch.jit.script(fused)(*inputs), module(*inputs))
    assert_same(torch.export.export(fused, inputs).module()(*inputs), module(*inputs))


def test_channels_last_is_kept():
    module = model(lambda _, x: torch.cat([x[:, 2:], x[:, :2]], 1))
    x = numbers(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    assert embmods.fuse(module)(x).stride() == module(x).stride()


def test_sparse_tensors_are_joined_as_by_cat():
    module = model(lambda _, x: torch.cat([torch.cat([x, x]), x]))
    x = numbers(2, 3).to_sparse()
    assert_same(embmods.fuse(module)(x), module(x))


def test_bad_shapes_raise_the_error_of_cat():
    fused = embmods.fuse(model(lambda _, x: torch.cat([x[1:], x[:, 1:]], 1)))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fused(numbers(3, 3))


def test_a_parameter_is_read_once_for_all_its_slices():
    def forward(self):
        return torch.cat([self.weight[k:] for k in range(3)])

    fused = check(model(forward, weight=nn.Parameter(numbers(3))))
    assert [node.op for node in fused.graph.nodes] == ["get_attr", "call_function", "output"]


def test_thousands_of_slices(device):
    def forward(_, x):
        return torch.cat([x[:, i % 7 : i % 7 + 2] for i in range(3000)], 1)

    assert calls(check(model(forward), numbers(2, 8, device=device))) == ["slice_scatter"]


def test_a_long_chain_of_remainders(device):
    def forward(_, rest):
        heads = []
        for _ in range(1200):
            heads.append(rest[:, :1])
            rest = rest[:, 2:]
        return torch.cat(heads, 1), rest.sum()

    assert operators(check(model(forward), numbers(1, 2401, device=device))) == ["slice_scatter"]
