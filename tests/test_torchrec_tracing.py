"""An accelerated model traces and scripts wherever the plain one does."""

import copy
import io

import pytest
import torch
import torchrec.fx
from torch import nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.types import DataType

from embmods.torchrec import accelerate
from tests.torchrec_model import FEATURES, Model, batch, fbgemm_copies, library_calls

LEAVES = ["EmbeddingBagCollection", "KTRegroupAsDict"]


def reload(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


CONVERSIONS = {
    "script": torch.jit.script,
    "fx": torch.fx.symbolic_trace,
    "torchrec fx": torchrec.fx.symbolic_trace,
    "torchrec fx with leaves": lambda m: torchrec.fx.symbolic_trace(m, leaf_modules=LEAVES),
    "torchrec fx, then script": lambda m: torch.jit.script(torchrec.fx.symbolic_trace(m)),
    "compile": lambda m: torch.compile(m, backend="aot_eager"),
}


@pytest.mark.parametrize("called", ["before accelerate", "after accelerate"])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_converted_model_equals_the_plain_one_and_runs_embmods(conversion, called):
    plain = Model()
    fast = copy.deepcopy(plain)
    if called == "after accelerate":
        accelerate(fast)
    fast(batch(0))
    converted = CONVERSIONS[conversion](accelerate(fast))
    for seed, variable in enumerate([True, False]):
        found = converted(batch(seed, variable, 9))
        assert torch.equal(found, plain(batch(seed, variable, 9)))
    calls = library_calls(lambda: converted(batch(0, size=9)))
    assert {"embmods::grouped_index_select_cat", "embmods::regroup_pooled_embeddings"} <= calls
    assert not fbgemm_copies(calls)


def test_scripting_one_kind_of_model_does_not_reach_the_other():
    plain, fast = Model(), accelerate(Model())
    plain(batch(0))
    for model, uses_fbgemm in (plain, True), (fast, False), (plain, True):
        scripted = torch.jit.script(model)
        calls = library_calls(lambda: scripted(batch(0)))  # noqa: B023
        assert bool(fbgemm_copies(calls)) == uses_fbgemm


def test_leaves_are_found_by_torchrecs_class_names():
    graph = CONVERSIONS["torchrec fx with leaves"](accelerate(Model())).graph
    leaves = [node.target for node in graph.find_nodes(op="call_module")]
    assert leaves == ["sparse", "regroup", "user", "item"]


class FromTensors(nn.Module):
    """`trace`, `export` and a saved model take tensors only."""

    def __init__(self):
        super().__init__()
        self.model = Model()
        self.keys = FEATURES

    def forward(self, values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.model(KeyedJaggedTensor(self.keys, values, lengths=lengths))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda m, _: reload(torch.jit.script(m)),
        lambda m, inputs: reload(torch.jit.trace(m, inputs)),
        lambda m, inputs: torch.export.export(m, inputs).module(),
        lambda m, _: torch.compile(m, backend="aot_eager", fullgraph=True),
    ],
    ids=["script", "trace", "export", "one graph"],
)
def test_a_model_of_tensors(convert):
    plain, features = FromTensors(), batch(0, variable=False)
    fast = accelerate(copy.deepcopy(plain))
    values, lengths = features.values(), features.lengths()
    fast(values, lengths)
    converted = convert(fast, (values, lengths))
    assert torch.equal(converted(values.flip(0), lengths), plain(values.flip(0), lengths))


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("conversion", ["script", "torchrec fx", "torchrec fx, then script"])
def test_regroup_alone_with_a_cast(conversion, called):
    regroup = accelerate(KTRegroupAsDict([["b", "a"]], ["all"], DataType.FP16))
    pooled = [KeyedTensor(["a", "b"], [1, 2], torch.tensor([[1.0, 2.0, 3.0]]))]
    if called:
        regroup(pooled)
    found = CONVERSIONS[conversion](regroup)(pooled)
    torch.testing.assert_close(found, {"all": torch.tensor([[2, 3, 1]], dtype=torch.float16)})
