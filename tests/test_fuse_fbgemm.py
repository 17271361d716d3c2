"""Calls of FBGEMM's real operators become calls of ours."""

import pickle

import fbgemm_gpu  # noqa: F401
import pytest
import torch
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from torch.utils._pytree import tree_flatten, tree_unflatten

import embmods
from tests.fbgemm_inputs import INPUTS
from tests.fuse_checks import assert_same, check, model, numbers, operators, reasons

fbgemm = torch.ops.fbgemm


@pytest.mark.parametrize("overload", [False, True])
@pytest.mark.parametrize("name", INPUTS)
def test_each_operator_is_replaced_and_gives_the_same_results(name, overload):
    theirs = getattr(fbgemm, name).default if overload else getattr(fbgemm, name)
    leaves, spec = tree_flatten(INPUTS[name](torch.float32))

    def forward(_, given):
        args = [given[i] if isinstance(x, torch.Tensor) else x for i, x in enumerate(leaves)]
        return theirs(*tree_unflatten(args, spec))

    module = model(forward)
    fused = embmods.fuse(module)
    assert f"torch.ops.embmods.{name}(" in fused.code
    assert "ops.fbgemm" not in fused.code
    assert [entry.detail for entry in fused.fusion_report.fused] == [f"embmods.{name}"]
    exact = {} if "calibration" in name else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(fused(leaves), module(leaves), **exact)


def test_fbgemms_own_module_is_traced_through():
    permute = PermutePooledEmbeddings([1, 3, 2], [2, 0, 1], torch.device("cpu"))
    module = model(lambda m, x: m.permute(torch.cat([x[:, 2:], x[:, :2]], 1)), permute=permute)
    fused = check(module, numbers(3, 6, dtype=torch.float32))
    assert operators(fused) == ["slice_scatter"]
    assert "torch.ops.embmods.permute_pooled_embs_auto_grad(" in fused.code


def test_a_model_that_calls_fbgemm_trains_scripts_pickles_and_exports():
    def forward(_, a, b, i):
        first, second = fbgemm.group_index_select_dim0([a, b], indices_group=[i[0], i[1]])
        tables = [torch.tensor(t) for t in ([0, 1, 4], [1, 0], [0, 3, 4], [1, 0])]
        return (
            fbgemm.permute_pooled_embs_auto_grad(torch.cat([first, second], 1), *tables),
            fbgemm.asynchronous_complete_cumsum(i[0]),
        )

    tables = [numbers(4, 2, dtype=torch.float32) for _ in range(2)]
    inputs = (*tables, torch.tensor([[2, 0, 2], [1, 1, 3]]))
    fused = check(model(forward), *inputs)
    assert fused.code.count("torch.ops.embmods.") == len(fused.fusion_report.fused) == 2
    assert "embmods has no such operator" in reasons(fused)
    exported = torch.export.export(fused, inputs).module()
    for copy in (torch.jit.script(fused), pickle.loads(pickle.dumps(fused)), exported):
        assert_same(copy(*inputs), fused(*inputs))


def test_an_operator_with_other_arguments_than_ours_is_left():
    with torch.library._scoped_library("fbgemm", "FRAGMENT") as library:
        library.define("grouped_index_select(Tensor x) -> Tensor")
        library.impl("grouped_index_select", torch.neg, "CompositeImplicitAutograd")
        fused = check(model(lambda _, x: fbgemm.grouped_index_select(x)), numbers(2))
    assert "differs in this version" in reasons(fused)
