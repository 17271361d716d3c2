"""The 15 operators under FBGEMM's names, against the real ones wherever those are right."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import embmods  # noqa: F401
from tests.fbgemm_inputs import INPUTS, permute_tables

pytestmark = pytest.mark.operator
T = torch.tensor
MOVERS = [name for name in INPUTS if "calibration" not in name and "combine" not in name]
CALIBRATORS = [name for name in INPUTS if "calibration" in name]
COMBINERS = [name for name in INPUTS if "combine" in name]


def ours(name):
    return getattr(torch.ops.embmods, name).default


def theirs(name):
    pytest.importorskip("fbgemm_gpu")
    return getattr(torch.ops.fbgemm, name).default


def seeded(name, dtype=torch.float32, seeds=20):
    for seed in range(seeds):
        torch.manual_seed(seed)
        yield INPUTS[name](dtype)


def on(device, args):
    """As in FBGEMM, `include_last_offsets` stays on the host."""
    return tree_map_only(torch.Tensor, lambda t: t if t.dtype == torch.bool else t.to(device), args)


def assert_agrees(name, args, device):
    exact = {} if name in CALIBRATORS else {"rtol": 0, "atol": 0}
    found, expected = ours(name)(*on(device, args)), theirs(name)(*args)
    torch.testing.assert_close(found, expected, check_device=False, **exact)
    assert all(result.device.type == device.type for result in tree_leaves(found))


def as_function(operator, args):
    """Return the operator as a function of its data, which is not its float64 tables, and that."""
    leaves, spec = tree_flatten(args)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    data = [i for i, tensor in tensors.items() if tensor.dtype == torch.float32]

    def function(*values):
        given = dict(zip(data, values, strict=True))
        filled = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        results = tree_leaves(operator(*tree_unflatten(filled, spec)))
        return tuple(result for result in results if result.is_floating_point())

    return function, [leaves[i].clone().requires_grad_() for i in data]


def gradients(function, data):
    results = function(*data)
    torch.manual_seed(0)
    upstream = [torch.randn(result.shape).to(result.device) for result in results]
    return torch.autograd.grad(results, data, upstream, materialize_grads=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MOVERS + CALIBRATORS)
def test_values_dtypes_and_shapes_are_fbgemms(name, dtype, device):
    for args in seeded(name, dtype):
        assert_agrees(name, args, device)


@pytest.mark.parametrize("name", COMBINERS)
def test_combined_inputs_are_fbgemms(name, device):
    for args in seeded(name, seeds=50):
        assert_agrees(name, args, device)


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("view", ["strided", "unaligned"])
def test_views_give_what_their_copies_give_on_the_cpu(name, view, device):
    def spread(tensor):
        if view == "strided":
            return torch.stack([torch.zeros_like(tensor), tensor], dim=-1)[..., 1]
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    for args in seeded(name, seeds=5):
        views = tree_map_only(torch.Tensor, spread, on(device, args))
        torch.testing.assert_close(ours(name)(*views), ours(name)(*args), check_device=False)


@pytest.mark.parametrize("name", [name for name in MOVERS if "duplicate" not in name])
@pytest.mark.filterwarnings("ignore:fbgemm.*autograd kernel was not registered")
def test_gradients_are_fbgemms(name, device):
    for args in seeded(name, seeds=10):
        if name == "group_index_select_dim0":  # FBGEMM's backward needs one rank in all groups
            args = [x.reshape(len(x), -1) for x in args[0]], args[1]
        pair = as_function(ours(name), on(device, args)), as_function(theirs(name), args)
        torch.testing.assert_close(*(gradients(*each) for each in pair), check_device=False)


@pytest.mark.parametrize("name", MOVERS + CALIBRATORS)
def test_gradients_match_finite_differences(name, device):
    for args in seeded(name, seeds=3):
        function, data = as_function(ours(name), on(device, args))
        data = [tensor.detach().double().requires_grad_() for tensor in data]
        assert torch.autograd.gradcheck(function, data, fast_mode=True)
        if name in MOVERS:
            assert torch.autograd.gradgradcheck(function, data, fast_mode=True)


@pytest.mark.parametrize("name", INPUTS)
def test_opcheck(name, device):
    args = on(device, list(seeded(name, seeds=2))[-1])
    # opcheck cannot sum a float result that follows an integer one; the next test does that part.
    if name not in COMBINERS:
        tree_map_only(torch.Tensor, lambda t: t.requires_grad_(t.dtype == torch.float32), args)
    assert set(torch.library.opcheck(ours(name), args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", COMBINERS)
def test_compiled_gradients_of_combined_weights(name, device):
    ids, bags, _, *rest = next(seeded(name))
    args = on(device, (ids, bags, [torch.rand(len(feature)) for feature in ids], *rest))
    compiled = torch.compile(ours(name), backend="aot_eager", fullgraph=True, dynamic=True)
    found, expected = (gradients(*as_function(op, args)) for op in (compiled, ours(name)))
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in INPUTS if "duplicate" not in name])
def test_shapes_on_the_meta_device(name):
    def describe(results):
        return [(result.shape, result.dtype) for result in tree_leaves(results)]

    for args in seeded(name, seeds=5):
        assert describe(ours(name)(*on("meta", args))) == describe(ours(name)(*args))


ROW = torch.arange(6.0).view(1, 6)
LOGITS = T([0.1, 1.0, -1.0])
TABLES = torch.full((12,), 5.0, dtype=torch.float64), torch.arange(12, dtype=torch.float64) / 3
BOUNDARIES = T([0.1, 0.3, 0.3, 0.6, 0.9], dtype=torch.float64)
RULE = 1.0, 0.0, 1.0, 0, 0.9
IDS, WEIGHTS = [T([1, 2, 3, 9]), T([4, 5, 8])], [T([0.1, 0.2, 0.3, 0.9]), T([])]
BY_FEATURE = "histogram_binning_calibration_by_feature"
LENIENCIES = {
    "0-d indices": ("group_index_select_dim0", [ROW.view(3, 2), ROW[0]], [T(1), T(4)]),
    "no tables": ("batch_index_select_dim0", T([]), T([]).long(), [], [], []),
    "repeats in the plain permute": ("permute_pooled_embs", ROW, *permute_tables([3, 3], [1, 1])),
    "a key listed twice": (
        "regroup_keyed_tensor",
        *([ROW, -ROW], [["a", "b"], ["a", "c"]], [[1, 5], [2, 4]], [["a", "c"]]),
    ),
    "no groups": ("regroup_keyed_tensor", [ROW], [["a"]], [[6]], []),
    "2-D logits": ("histogram_binning_calibration", LOGITS.view(3, 1), *TABLES, *RULE),
    "larger tables": (BY_FEATURE, LOGITS, T([0, 0]), T([1, 0, 1]), 1, *TABLES, 4, *RULE),
    "surplus values": (BY_FEATURE, LOGITS, T([0, 7, 0, 0]), T([1, 0, 1]), 1, *TABLES, 6, *RULE),
    "surplus lengths": (BY_FEATURE, LOGITS[:2], T([0, 0]), T([1, 0, 1]), 1, *TABLES, 6, *RULE),
    "lengths [N, 1]": (BY_FEATURE, LOGITS, T([0, 0]), T([[1], [0], [1]]), 1, *TABLES, 6, *RULE),
    "equal boundaries, surplus values, lengths [N, 1]": (
        "generic_" + BY_FEATURE,
        *(LOGITS, T([0, 0, 0, 0]), T([[1], [0], [1]]), 1, *TABLES, BOUNDARIES, 1.0, 0, 0.9),
    ),
    "padding": ("tbe_input_combine", IDS, [T([0, 1, 3]), T([0, 0, 2])], WEIGHTS, T([True, True])),
    "lengths that do not add up": ("tbe_input_combine_with_length", IDS, [T([1]), T([7])], WEIGHTS),
    "negative lengths": ("tbe_input_combine_with_length", IDS, [T([4]), T([4, -1])], WEIGHTS),
    "the same, filled up": (
        "padding_fused_tbe_input_combine_with_length",
        *(IDS, [T([1]), T([7, -1])], WEIGHTS, 3),
    ),
}


@pytest.mark.parametrize("case", LENIENCIES)
def test_what_fbgemm_accepts_is_accepted(case, device):
    name, *args = LENIENCIES[case]
    assert_agrees(name, args, device)
