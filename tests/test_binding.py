"""The binding reads plain arguments in place. Every call must act as it does through torch."""

import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import embmods
from embmods import _binding
from embmods._native.build import binding_beside

permute = torch.ops.embmods.permute_pooled_embeddings
X = torch.tensor([[1.0, 2.0, 3.0]])
SWAPPED = [[3.0, 1.0, 2.0]]
both_ways = pytest.mark.parametrize("op", [permute, permute.default], ids=["packet", "overload"])


def test_it_is_built_and_in_use():
    assert binding_beside(Path(embmods.library_path())).exists()
    assert permute.op.__doc__.startswith("An operator of embmods")


def test_the_library_works_without_it(tmp_path):
    code = """
import embmods, embmods.__main__, torch
embmods.__main__.main()
print(embmods.PermutePooledEmbeddings([2, 1], [1, 0])(torch.tensor([[1, 2, 3]])).tolist())
"""
    env = os.environ | {"EMBMODS_LIBRARY": shutil.copy(embmods.library_path(), tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert "it needs Python's headers" in output and output.endswith("[[3, 1, 2]]\n")


@both_ways
@pytest.mark.parametrize(
    "order", [[1, 0], (1, 0), torch.Size([1, 0]), [True, False], list(np.array([1, 0]))], ids=repr
)
def test_lists_of_any_integers(op, order):
    assert op(X, [2, 1], order).tolist() == SWAPPED


@both_ways
def test_keywords(op):
    assert op(X, permute=[1, 0], embs_dims=[2, 1]).tolist() == SWAPPED


@pytest.mark.parametrize("last", [(), (None,), (torch.float16,)], ids=str)
def test_defaults(last):
    (result,) = torch.ops.embmods.regroup_pooled_embeddings([X], [2, 1], [2], [1, 0], [2], *last)
    assert (result.tolist(), result.dtype) == (SWAPPED, (last and last[0]) or X.dtype)


@both_ways
@pytest.mark.parametrize(
    "args", [(), (X, [2, 1]), (X, [2, 1], [1], 0), (X, [2, 1], [1.0]), (X, [2, 1], [2**64])]
)
def test_arguments_that_do_not_fit_the_schema(op, args):
    with pytest.raises(RuntimeError, match="permute_pooled_embeddings"):
        op(*args)


def test_keys_in_any_script():
    keys = [["größe", "a" * 100]]
    (result,) = torch.ops.embmods.regroup_keyed_tensor([X], keys, [[2, 1]], [keys[0][::-1]])
    assert result.tolist() == SWAPPED


def test_a_list_that_is_edited_between_calls():
    x, order = torch.arange(1000.0)[None], list(range(1000))
    for position in range(0, 1000, 7):
        order[position] = 999 - position
        assert permute(x, [1] * 1000, order).tolist() == [order]


def test_subclasses_and_modes_see_the_call():
    class Tagged(torch.Tensor):
        pass

    class Answer(TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            return op

    assert type(permute(X.as_subclass(Tagged), [2, 1], [1, 0])) is Tagged
    joined = torch.ops.embmods.slice_scatter([X, X.as_subclass(Tagged)], [], [], [0, 0], 1)
    assert type(joined) is Tagged
    with Answer():
        assert permute.default(X, [2, 1], [1, 0]) is permute.default


def test_the_profiler_sees_the_call():
    with torch.autograd.profiler.profile() as profile:
        permute(X, [2, 1], [1, 0])
    assert "embmods::permute_pooled_embeddings" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("index", [0, 9, None], ids=["fine", "out of range", "wrong type"])
def test_it_keeps_and_drops_no_reference(index):
    table = torch.ones(2, 3)
    rows = "no tensor" if index is None else torch.tensor([index])
    counts = sys.getrefcount(table), table._use_count()
    try:
        result = weakref.ref(torch.ops.embmods.grouped_index_select([table] * 40, [rows] * 40)[0])
        assert index == 0 and result() is None
    except (IndexError, RuntimeError):
        assert index != 0
    assert (sys.getrefcount(table), table._use_count()) == counts


def test_a_tensor_cannot_be_swapped_away_during_a_call():
    table, rows, done = torch.ones(2000, 2000), [torch.arange(2000)], threading.Event()

    def serve():
        while not done.is_set():
            assert torch.ops.embmods.grouped_index_select([table], rows)[0][-1, -1] == 1

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve)
        try:
            with pytest.raises(RuntimeError, match="Expected"):
                for _ in range(5000):
                    torch.utils.swap_tensors(table, torch.ones(2000, 2000))
        finally:
            done.set()
        server.result()


def test_attaching_again_changes_nothing():
    before = hash(permute), hash(permute.default)
    _binding.attach(embmods.library_path())
    assert (hash(permute), hash(permute.default)) == before
