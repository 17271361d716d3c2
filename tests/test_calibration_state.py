"""The calibration module in checkpoints, copies, casts and traced graphs."""

import copy
import io
import pickle

import pytest
import torch
from calibration_reference import (
    BOUNDARIES,
    FBGEMM_RULE,
    SETTINGS,
    assert_state,
    batch,
    fitted,
    snapshot,
)
from torch import nn

from embmods import HistogramBinningCalibration

pytestmark = pytest.mark.operator
every_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
both_rules = pytest.mark.parametrize("name", ["default_segments", "fbgemm_boundaries"])


def saved_and_loaded(save, load, value):
    file = io.BytesIO()
    save(value, file)
    return load(io.BytesIO(file.getvalue()))


def restored(module, settings, how):
    if how in ("deepcopy", "pickle"):
        return copy.deepcopy(module) if how == "deepcopy" else pickle.loads(pickle.dumps(module))
    device = module.layout.device
    with torch.device(device if how == "load" else "meta"):
        model = nn.Sequential(HistogramBinningCalibration(**settings))
    if how == "to_empty":
        model.to_empty(device=device)
    state = saved_and_loaded(torch.save, torch.load, nn.Sequential(module).state_dict())
    model.load_state_dict(state, assign=how == "assign")
    return model[0]


@every_setting
@pytest.mark.parametrize("how", ["load", "to_empty", "assign", "deepcopy", "pickle"])
def test_a_restored_module_predicts_the_same_and_goes_on_counting(settings, how, device):
    module = fitted(settings, device)
    logits, labels, *feature = batch(100, device)
    module.update(logits, labels, *feature, downsampled=True, refit=False)
    twin = restored(module, settings, how)
    assert torch.equal(twin(logits, *feature), module(logits, *feature))
    for each in (module, twin):
        each.update(logits, 1 - labels, *feature, downsampled=False)
    # On a GPU, the order in which examples are summed varies.
    exactly = {"rtol": 0, "atol": 0} if device.type == "cpu" else {}
    torch.testing.assert_close(twin(logits, *feature), module(logits, *feature), **exactly)
    torch.testing.assert_close(snapshot(twin), snapshot(module), **exactly)


def test_counts_stay_where_a_captured_graph_would_write_them(device):
    module = fitted({}, device)
    before = module._unshared.tally()
    module.sync()
    module.load_state_dict(module.state_dict())
    module.reset()
    assert module._unshared.tally() is before
    assert not any(sums.any() for sums in before)


@pytest.mark.parametrize(
    ("saved", "loading", "reason"),
    [
        ({"num_bins": 10}, {"num_bins": 20}, "num_bins is 10 in the checkpoint, expected 20"),
        ({"num_bins": 10, "num_segments": 1}, {"num_bins": 20}, "num_bins is 10"),
        ({"num_segments": 1}, {}, "num_segments is 1"),
        ({"positive_weight": 0.5}, {}, "positive_weight is 0.5"),
        (FBGEMM_RULE, {}, "follows_fbgemm_rule is True"),
        ({"bin_boundaries": [0.5]}, {"num_bins": 2}, "has_boundaries is True"),
        ({"num_bins": 2}, {"bin_boundaries": [0.5]}, "has_boundaries is False"),
        ({"bin_boundaries": [0.1, 0.5]}, {"bin_boundaries": [0.1, 0.6]}, r"\[1\] is 0.5"),
    ],
)
def test_refuses_a_checkpoint_of_other_bins(saved, loading, reason):
    module = fitted(loading)
    before = snapshot(module)
    with pytest.raises(ValueError, match=reason):
        module.load_state_dict(fitted(saved).state_dict(), strict=False)
    assert_state(module, before)


def test_refuses_a_checkpoint_that_was_cast():
    state = {name: tensor.half() for name, tensor in fitted({}).state_dict().items()}
    with pytest.raises(RuntimeError, match=r"bin_num_examples is torch\.float16"):
        HistogramBinningCalibration().load_state_dict(state)


def test_bare_tables_load_only_into_bins_that_can_be_theirs():
    tables = {"bin_num_examples": torch.full((6,), 1e4), "bin_num_positives": torch.full((6,), 1e3)}
    tables = {name: table.double() for name, table in tables.items()}
    module = HistogramBinningCalibration(bin_boundaries=BOUNDARIES)
    module.load_state_dict(tables, strict=False)
    assert module(torch.zeros(1)).item() == pytest.approx(0.1, abs=0.01)
    with pytest.raises(ValueError, match="even in the logit"):
        HistogramBinningCalibration(6).load_state_dict(tables, strict=False)


@every_setting
def test_to_empty_leaves_empty_tables(settings, device):
    empty = snapshot(HistogramBinningCalibration(**settings, device=device))
    for module in (fitted(settings), HistogramBinningCalibration(**settings, device="meta")):
        assert_state(nn.Sequential(module).to_empty(device=device)[0], empty)


@every_setting
def test_casts_leave_the_tables_alone(settings, device):
    module = fitted(settings).to(device)
    before = snapshot(module)
    nn.Sequential(module).half().to(torch.bfloat16).float().type(torch.float16).to(device)
    assert_state(module, before)
    module.update(*batch(10, device), downsampled=False)
    assert module.bin_num_examples.sum() == 510


@both_rules
def test_inference_mode_and_autocast(name, device):
    module = fitted(SETTINGS[name], device)
    twin, data = copy.deepcopy(module), batch(100, device)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        twin.reset()
        twin.update(*data, downsampled=False)
        result = twin(data[0])
    module.reset()
    module.update(*data, downsampled=False)
    assert torch.equal(result, module(data[0]))
    twin.update(*data, downsampled=False)
    assert twin.bin_num_examples.sum() == 200


def exported(module, inputs):
    size, num_values = torch.export.Dim("size"), torch.export.Dim("num_values")
    shapes = [{0: size}, {0: num_values}, {0: size}]
    program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    return saved_and_loaded(torch.export.save, torch.export.load, program).module()


def scripted(module, inputs=None):
    return saved_and_loaded(torch.jit.save, torch.jit.load, torch.jit.script(module))


CAPTURES = {
    "script": scripted,
    "trace": torch.jit.trace,
    "fx": lambda module, _: torch.fx.symbolic_trace(module),
    "compile": lambda module, _: torch.compile(
        module, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
    "export": exported,
}


@both_rules
@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_captured_graphs_take_other_batch_sizes(name, capture, device):
    module = fitted(SETTINGS[name], device)
    logits, _, *feature = batch(20, device)
    graph = capture(module, (logits, *feature))
    for size in (20, 33):
        logits, _, *feature = batch(size, device)
        assert torch.equal(graph(logits, *feature), module(logits, *feature))


@every_setting
def test_bin_ids_survive_scripting(settings, device):
    module, logits = fitted(settings, device), torch.randn(9, device=device)
    assert torch.equal(scripted(module).bin_ids(logits), module.bin_ids(logits))


@both_rules
@pytest.mark.parametrize("capture", [scripted, exported])
def test_a_captured_module_that_was_cast_raises(name, capture):
    logits, _, *feature = batch(20)
    graph = capture(fitted(SETTINGS[name]), (logits, *feature)).half()
    with pytest.raises((RuntimeError, TypeError), match="float64"):
        graph(logits, *feature)


def test_counting_compiles():
    module, twin = HistogramBinningCalibration(decay=0.9), HistogramBinningCalibration(decay=0.9)
    count = torch.compile(
        lambda *data: module.update(*data, refit=False), fullgraph=True, backend="aot_eager"
    )
    for _ in range(2):
        data = batch(20)[:2]
        count(*data)
        twin.update(*data, refit=False)
    assert_state(module, snapshot(twin))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_refuses_nested_boundaries():
    with pytest.raises(TypeError, match="bin_boundaries"):
        HistogramBinningCalibration(bin_boundaries=torch.nested.nested_tensor([torch.ones(1)]))
