"""Every module and operator under PyTorch's tracers, modes and copies."""

import copy
import pickle

import pytest
import torch
from deployment_cases import CASES, MODULES, OPERATORS, SIZED_BY_VALUES, assert_acts_like
from deployment_inputs import assert_same, gradients, make_data, make_inputs, make_settings
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

import embmods

every_case = pytest.mark.parametrize("name", CASES)
every_module = pytest.mark.parametrize("name", MODULES)


def test_the_table_is_complete():
    public = {getattr(embmods, name) for name in embmods.__all__ if name[0].isupper()}
    modules = {cls for cls in public if issubclass(cls, torch.nn.Module)}
    assert {type(make().module) for make in MODULES.values()} == modules
    assert len(OPERATORS) == 15


@pytest.fixture(scope="module", params=["torch.fx", "torchrec.fx"])
def symbolic_trace(request):
    return pytest.importorskip(request.param).symbolic_trace


@every_case
def test_symbolic_trace(name, symbolic_trace):
    case = CASES[name]()
    traced = symbolic_trace(case)
    assert_acts_like(traced, case)
    assert_acts_like(torch.jit.script(traced), case)


@every_module
def test_symbolic_trace_of_the_module_alone(name, symbolic_trace):
    """Here each list argument is one opaque proxy, and so is each argument that may be None."""
    case = CASES[name]()
    calls = []
    hook = case.module.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    case(make_inputs())
    hook.remove()
    args, kwargs, expected = calls[0]
    traced = symbolic_trace(case.module)
    for deployed in (traced, torch.jit.script(traced)):
        blank = {key: torch.zeros_like(out) for key, out in kwargs.items()}
        assert_same(deployed(*args, **blank), expected)


def described(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


@every_case
def test_fake_tensors(name):
    case, x = CASES[name](), make_inputs()
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode:
        fakes = case({key: mode.from_tensor(value, static_shapes=True) for key, value in x.items()})
    reals = case(x)
    if name in SIZED_BY_VALUES:
        assert free_unbacked_symbols(fakes)
        assert [(y.dim(), y.dtype) for y in fakes] == [(y.dim(), y.dtype) for y in reals]
    else:
        assert described(fakes) == described(reals)


@every_case
def test_meta_tensors(name):
    real = make_inputs(requires_grad=True)
    meta = {key: x.detach().to("meta").requires_grad_(x.requires_grad) for key, x in real.items()}
    if name in SIZED_BY_VALUES:
        meta |= make_settings()  # no shape follows without their values
    expected, actual = CASES[name]()(real), CASES[name]().to("meta")(meta)
    assert all(y.is_meta for y in actual)
    assert described(actual) == described(expected)
    assert gradients(actual, meta).keys() == gradients(expected, real).keys()


@every_case
def test_autocast_changes_nothing(name):
    case, x = CASES[name](), make_inputs()
    for key in make_data(2, 2, 2):
        if x[key].is_floating_point():
            # As after an autocast layer: bfloat16 beside float32.
            x[key] = (x[key] if key == "narrow" else x[key].bfloat16()).requires_grad_()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        actual = case(x)
    expected = case(x)
    assert_same(actual, expected)
    assert_same(gradients(actual, x), gradients(expected, x))


@every_case
def test_inference_mode(name):
    with torch.inference_mode():
        actual = CASES[name]()(make_inputs())
    assert_same(actual, CASES[name]()(make_inputs()))


@every_module
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(name, duplicate):
    case = CASES[name]()
    assert_acts_like(duplicate(case), case)


@every_module
def test_construction_on_the_meta_device(name):
    with torch.device("meta"):
        late = CASES[name]()
    late.to_empty(device="cpu")
    case, untrained = CASES[name](), CASES[name]()
    if isinstance(case.module, embmods.HistogramBinningCalibration):
        untrained.module.reset()
    else:
        assert not case.state_dict()
    assert_acts_like(late, untrained)
    late.load_state_dict(case.state_dict())
    assert_acts_like(late, case)
