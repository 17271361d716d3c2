import copy
import io
import logging
import pickle
import subprocess
import sys

import pytest
import torch
import torchrec
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.regroup import KTRegroupAsDict

from embmods.torchrec import accelerate, replaced
from tests.torchrec_model import GROUPS, Model, batch, fbgemm_copies, library_calls, tables

EVERYTHING = {"sparse": ["variable batch"], "regroup": ["regroup"]}
OURS = {"embmods::grouped_index_select_cat", "embmods::regroup_pooled_embeddings"}


def pair(**settings):
    plain = Model(**settings)
    return plain, accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("variable", [False, True])
def test_outputs_and_gradients_equal_the_plain_models(variable, is_weighted):
    plain, fast = pair(is_weighted=is_weighted)
    for seed, size in enumerate([6, 1, 33]):
        outputs = [model(batch(seed, variable, size, is_weighted)) for model in (plain, fast)]
        assert torch.equal(*outputs)
        expected = torch.autograd.grad(outputs[0].square().sum(), list(plain.parameters()))
        found = torch.autograd.grad(outputs[1].square().sum(), list(fast.parameters()))
        torch.testing.assert_close(found, expected)


def test_the_work_moves_to_embmods_in_this_model_only():
    plain, fast = pair()
    calls = library_calls(lambda: fast(batch(0)).sum().backward())
    assert calls >= OURS
    assert not fbgemm_copies(calls)
    assert replaced(fast) == EVERYTHING
    for other in plain, Model():
        assert replaced(other) == {}
        assert len(fbgemm_copies(library_calls(lambda: other(batch(0))))) >= 2  # noqa: B023


def test_a_key_in_no_group_gets_a_zero_gradient():
    model = accelerate(Model([["c", "a@t0"], ["b", "a@t2"]]))
    model(batch(0)).sum().backward()
    assert torch.equal(model.sparse.embedding_bags["t3"].weight.grad, torch.zeros(20, 24))


def test_parameters_state_and_optimizer_are_untouched():
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    model(batch(0)).sum().backward()
    optimizer.step()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert accelerate(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert set(optimizer.state) == set(model.parameters())
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_each_replacement_is_logged_and_a_second_call_does_nothing(caplog, recwarn):
    with caplog.at_level(logging.INFO, "embmods.torchrec"):
        model = accelerate(accelerate(Model()))
    assert [r.message for r in caplog.records if r.name == "embmods.torchrec"] == [
        "replaced the variable batch of sparse (EmbeddingBagCollection)",
        "replaced the regroup of regroup (KTRegroupAsDict)",
    ]
    assert replaced(model) == EVERYTHING
    assert not recwarn


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load]
)
def test_a_copy_is_accelerated_and_uses_its_own_weights(duplicate):
    model = accelerate(Model())
    expected = model(batch(0))
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert replaced(twin) == EVERYTHING
    assert torch.equal(twin(batch(0)), expected)


def test_a_shallow_copy_uses_its_own_attributes():
    shallow = copy.copy(accelerate(tables()))
    shallow._embedding_names = list("vwxyz")
    assert shallow(batch(0)).keys() == list("vwxyz")


def test_an_accelerated_model_can_still_be_planned_for_sharding_and_quantized():
    model = accelerate(Model())
    planner = EmbeddingShardingPlanner(Topology(world_size=2, compute_device="cpu"))
    assert list(planner.plan(model, get_default_sharders()).plan) == ["sparse"]
    quantized = quantize_embeddings(model, torch.qint8, inplace=False)
    assert isinstance(quantized.sparse, torchrec.quant.EmbeddingBagCollection)


def test_hooks_on_the_tables_still_run():
    model, seen = accelerate(Model()), []
    model.sparse.embedding_bags["t1"].register_forward_hook(lambda *a: seen.append(a[-1].size(1)))
    model(batch(0))
    assert seen == [16]


def test_autocast_gives_the_plain_result():
    plain, fast = pair()
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(batch(0)), plain(batch(0)), rtol=0, atol=0)


def test_an_inverse_index_out_of_range_is_refused():
    features = batch(0)
    features.inverse_indices()[1][0, 2] = 99
    with pytest.raises(IndexError, match="99"):
        accelerate(Model())(features)


def test_an_untested_release_is_left_alone_with_a_warning(monkeypatch):
    monkeypatch.setattr(torchrec, "__version__", "1.80.0")
    with pytest.warns(UserWarning, match=r"as it was: torchrec 1\.80\.0 is untested") as caught:
        model = accelerate(Model())
    assert len(caught) == 2
    assert replaced(model) == {}


def test_a_users_own_forward_is_left_alone_with_a_warning():
    class Doubled(KTRegroupAsDict):
        def forward(self, keyed_tensors):
            return {name: 2 * group for name, group in super().forward(keyed_tensors).items()}

    model = Model()
    model.regroup = Doubled(GROUPS, ["user", "item"])
    stock_forward = model.sparse.forward
    model.sparse.forward = lambda features: stock_forward(features)
    expected = model(batch(0))
    with pytest.warns(UserWarning, match="not TorchRec's own") as caught:
        accelerate(model)
    assert len(caught) == 2
    assert replaced(model) == {}
    assert torch.equal(model(batch(0)), expected)


def test_a_place_that_differs_is_left_and_the_others_are_replaced():
    model = Model()
    del model.regroup._emb_dtype
    with pytest.warns(UserWarning, match="regroup of regroup .* no attribute _emb_dtype"):
        assert replaced(accelerate(model)) == {"sparse": ["variable batch"]}


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match="model is 3"):
        accelerate(3)


def test_torchrec_is_imported_on_first_use():
    program = (
        "import sys, embmods; assert 'torchrec' not in sys.modules;"
        "assert not hasattr(embmods, 'other'); print(embmods.torchrec.accelerate.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("ate\n")
