"""Combining under FBGEMM's names, on input that FBGEMM gets wrong or refuses."""

import pytest
import torch

import embmods  # noqa: F401

pytestmark = pytest.mark.operator
ops = torch.ops.embmods
T = torch.tensor
WITH_OFFSETS = ["tbe_input_combine", "padding_fused_tbe_input_combine"]
NAMES = WITH_OFFSETS + [name + "_with_length" for name in WITH_OFFSETS]
BATCH_SIZE = 3


@pytest.fixture(autouse=True)
def _tensors_on(device):
    with device:
        yield


def combine(name, ids, bags=None, weights=None, flags=(True, True)):
    """Two features, by default with one bag each and no weights."""
    ids = [torch.as_tensor(feature) for feature in ids]
    bags = bags or [[0, len(i)] if name in WITH_OFFSETS else [len(i)] for i in ids]
    arguments = [ids, [T(feature) for feature in bags], weights or [T([]), T([])]]
    if name in WITH_OFFSETS:
        arguments.append(T(flags, device="cpu"))
    if name.startswith("padding_fused"):
        arguments.append(BATCH_SIZE)
    return getattr(ops, name)(*arguments)


def bags_and_tail(name, *args, **kwargs):
    """Each feature's two bags, and the ids that are in none."""
    ids, offsets, _ = combine(name, *args, **kwargs)
    *bags, tail = [part.tolist() for part in ids.tensor_split(offsets[1:].tolist())]
    if name.startswith("padding_fused"):
        assert bags[2::BATCH_SIZE] == [[], []]
        del bags[2::BATCH_SIZE]
    return bags, tail


@pytest.mark.parametrize("name", WITH_OFFSETS)
def test_padding_behind_empty_bags_goes_to_the_tail(name):
    found = bags_and_tail(name, [[8, 9], [1, 2]], [[0, 0, 0], [0, 1, 2]])
    assert found == ([[], [], [1], [2]], [8, 9])


@pytest.mark.parametrize("name", WITH_OFFSETS)
def test_padding_joins_no_bag(name):
    ids, bags = [[1, 2, 9], [3, 4, 5]], [[1], [2], [3]]
    assert bags_and_tail(name, ids, [[0, 1, 2], [0, 1, 2]]) == ([*bags, [4]], [9, 5])
    mixed = bags_and_tail(name, ids, [[0, 1, 2], [0, 1]], flags=(True, False))
    assert mixed == ([*bags, [4, 5]], [9])


@pytest.mark.parametrize("name", WITH_OFFSETS)
def test_padding_has_weight_one_and_no_gradient(name):
    weights = [T([2.0, 3.0], requires_grad=True), T([4.0])]
    combined = combine(name, [[1, 9], [2]], [[0, 1], [0, 1]], weights)[2]
    assert combined.tolist() == [2, 4, 1]
    combined.sum().backward()
    assert weights[0].grad.tolist() == [1, 0]


@pytest.mark.parametrize("wide", [2**31, -(2**31) - 1])
@pytest.mark.parametrize("name", NAMES)
def test_an_id_that_int32_cannot_hold(name, wide, data_fault):
    assert combine(name, [[1], [2**31 - 1]])[0].tolist() == [1, 2**31 - 1]
    with data_fault(ValueError, match=str(wide)):
        combine(name, [[1], [wide]])


@pytest.mark.parametrize(("offsets", "position"), [([1, 3], 0), ([0, 2, 1, 3], 2), ([0, 4], 1)])
@pytest.mark.parametrize("name", WITH_OFFSETS)
def test_offsets_that_start_late_fall_or_pass_the_end(name, offsets, position, data_fault):
    with data_fault(ValueError, match=rf"\[1\]\[{position}\]"):
        combine(name, [[1], [2, 3, 4]], [[0, 1], offsets])


@pytest.mark.parametrize("name", NAMES[1::2])
def test_more_bags_than_batch_size(name):
    bags = [[0, 1], [0, 0, 0, 0, 1]] if name in WITH_OFFSETS else [[1], [0, 0, 0, 1]]
    with pytest.raises(ValueError, match=r"\[1\].*batch_size"):
        combine(name, [[1], [2]], bags)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", NAMES)
def test_weights_of_any_dtype_get_their_gradient(name, dtype):
    weights = T([0.5, 2], dtype=dtype, requires_grad=True)
    ids, _, combined = combine(name, [[7], torch.arange(4)[::2]], weights=[T([]), weights])
    assert ids.tolist() == [7, 0, 2]
    torch.testing.assert_close(combined, T([1, 0.5, 2]), rtol=0, atol=0)
    combined.backward(T([3.0, 4, 5]))
    torch.testing.assert_close(weights.grad, T([4, 5], dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_weights_of_another_length(name, count):
    with pytest.raises(ValueError, match=r"per_sample_weights\[1\]"):
        combine(name, [[1], [2, 3]], weights=[T([]), torch.ones(count)])


@pytest.mark.parametrize("name", NAMES)
def test_weights_on_another_device(name):
    with pytest.raises(ValueError, match=r"per_sample_weights\[1\]"):
        combine(name, [[1], [2]], weights=[T([]), torch.ones(1, device="meta")])


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("name", WITH_OFFSETS)
def test_flags_of_the_wrong_number_or_dtype(name, where):
    with torch.device(where):
        with pytest.raises(ValueError, match="include_last_offsets has 1 entries, expected 2"):
            combine(name, [[1], [2]], flags=[True])
        with pytest.raises(TypeError, match=r"include_last_offsets is torch\.int64"):
            combine(name, [[1], [2]], flags=[1, 1])


def test_flags_without_data_beside_real_inputs():
    with pytest.raises(ValueError, match="include_last_offsets is on meta"):
        flags = T([True], device="meta")
        ops.padding_fused_tbe_input_combine([T([1])], [T([0, 1])], [T([])], flags, 1)
