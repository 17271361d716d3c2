"""Routes between CPU matrices are remembered, and run as programs of fixed-size moves."""

import random

import pytest
import references
import torch
from checker import FLOATS, assert_same_bits, check, check_thread_counts, data
from torch.utils._python_dispatch import TorchDispatchMode

import embmods
from embmods import functional

pytestmark = pytest.mark.operator

# Each gives moves of another size; the first three give shuffles with AVX-512.
FEATURE_WIDTHS = [[1], [1, 2], [1, 2, 3], [4], range(1, 9), range(1, 40), [16, 32], [5, 1100]]


def permuting(widths, order):
    return (
        lambda x: functional.permute_pooled_embeddings(x[0], widths, order),
        lambda x: references.permute(x[0], widths, order),
    )


def slicing(starts, ends, dim=1):
    return (
        lambda xs: functional.slice_scatter(xs, starts, ends, dim),
        lambda xs: references.slice_scatter(xs, starts, ends, dim),
    )


@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATS], ids=str)
@pytest.mark.parametrize("choices", FEATURE_WIDTHS, ids=str)
def test_features_of_each_width_at_changing_batch_sizes(device, choices, dtype):
    rng = random.Random(0)
    widths = rng.choices(choices, k=83)
    for order in rng.sample(range(83), 83), rng.choices(range(83), k=101):
        for batch in 3, 1, 0, 14:
            check(*permuting(widths, order), [data((batch, sum(widths)), device, dtype)])


@pytest.mark.parametrize("out_dtype", [None, *FLOATS], ids=str)
@pytest.mark.parametrize("dtypes", [[0, 0], [3, 3], [2, 0], [2, 3], [1, 0]], ids=str)
@pytest.mark.parametrize("choices", [[1], range(1, 9), range(1, 40)], ids=str)
def test_casts_from_two_sources(device, choices, dtypes, out_dtype):
    rng = random.Random(0)
    keys = [[f"{t}.{f}" for f in range(40)] for t in range(2)]
    lengths = [rng.choices(choices, k=40) for _ in keys]
    groups = [rng.choices(keys[0] + keys[1], k=count) for count in (60, 1, 9)]
    settings = keys, lengths, groups, out_dtype
    for batch in 2, 9:
        check(
            lambda values: functional.regroup_pooled_embeddings(values, *settings),
            lambda values: references.regroup(values, *settings),
            [
                data((batch, sum(n)), device, FLOATS[d])
                for n, d in zip(lengths, dtypes, strict=True)
            ],
        )


@pytest.mark.parametrize("choices", FEATURE_WIDTHS[:-1], ids=str)
def test_widths_beyond_the_cache_at_any_thread_count(device, choices):
    rng = random.Random(0)
    widths, order = rng.choices(choices, k=50), rng.choices(range(50), k=60)
    check_thread_counts(
        *permuting(widths, order), [data((500_003 // sum(widths), sum(widths)), device)]
    )


def test_many_sources_take_either_plan_by_the_batch_size(device):
    functions = slicing([[None, 1]] * 30, [[None, -2]] * 30)
    for batch in 2, 700, 5, 900:
        check(*functions, [data((batch, 4 + i), device) for i in range(30)])


def test_both_plans_sum_in_one_order(device):
    widths, order = [3, 17, 1], [1, 0, 1, 2, 1, 1, 0]
    permute = permuting(widths, order)[0]
    x, upstream = data((6, 21), device).requires_grad_(), data((6, 75), device)
    transposed = x.detach().T.contiguous().T.requires_grad_()
    assert_same_bits(*(torch.autograd.grad(permute([y]), y, upstream) for y in (x, transposed)))


@pytest.mark.parametrize("rows", [(0, 4), (None, 4), (-4, None)], ids=str)
def test_bounds_that_took_all_rows_of_an_earlier_batch(device, rows):
    functions = slicing([[rows[0], 1]] * 2, [[rows[1], 5]] * 2)
    for batch in 4, 6, 3:
        check(*functions, [data((batch, 7), device)] * 2)


def test_the_same_settings_on_other_inputs(device):
    functions = slicing([[None, 1], [None, -3]], [[None, None], [None, None]])
    a, b, wide = data((3, 6), device), data((3, 6), device), data((3, 9), device)
    for inputs in [a, a], [a, b], [a, wide], [wide, a], [a, b.half()], [a.int(), b], [a, a]:
        check(*functions, inputs)
    for constants in [0], [1], []:
        check(*functions, [a, b], constants=constants)
    check(*functions, [a.expand(2, 3, 6), b.expand(2, 3, 6)])
    with pytest.raises(ValueError, match=r"inputs\[1\] has size 2 in dimension 0, expected 3"):
        functions[0]([a, b[:2]])


def test_outputs_that_reach_the_loss_change_from_call_to_call(device):
    settings = [["a", "b"]], [[3, 4]], [["a", "b"], ["b", "a"]]
    for unused in [0], [1], []:
        check(
            lambda values: functional.regroup_pooled_embeddings(values, *settings),
            lambda values: references.regroup(values, *settings),
            [data((3, 7), device)],
            unused=unused,
        )


def test_tables_that_are_edited_between_calls(device):
    x = data((2, 6), device)
    offsets, order = (torch.tensor(n, device=device) for n in ([0, 2, 4, 6], [0, 1, 2]))
    for _ in range(3):
        order.copy_(order.roll(1))
        result = torch.ops.embmods.permute_pooled_embs(x, offsets, order, offsets, order)
        assert_same_bits(result, references.permute(x, [2] * 3, order.tolist()))


def test_a_backward_outlives_emptying_the_cache_and_other_batches(device):
    permute, reference = permuting([2, 3], [1, 0, 1])
    permute([data((7, 5), device)])
    x = data((4, 5), device).requires_grad_()
    result = permute([x]).sum()
    embmods.empty_cache()
    for create_graph in True, False:
        found = torch.autograd.grad(result, x, create_graph=create_graph)
        assert_same_bits(found, torch.autograd.grad(reference([x]).sum(), x))


def test_a_mode_sees_the_backward(device):
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    x = data((4, 5), device).requires_grad_()
    loss = functional.permute_pooled_embeddings(x, [2, 3], [1, 0]).sum()
    with Record():
        loss.backward()
    assert torch.ops.embmods.sum_routes.default in seen and x.grad.eq(1).all()


@pytest.mark.parametrize("shape", [(4, 4), (3, 5)], ids=str)
def test_a_node_called_with_too_small_a_gradient(device, shape):
    x = data((4, 5), device).requires_grad_()
    result = functional.permute_pooled_embeddings(x, [2, 3], [1, 0])
    with pytest.raises(IndexError, match="leaves"):
        result.grad_fn(data(shape, device))


def test_a_nan_that_only_passes_through_a_wider_dtype_keeps_its_bits(device):
    nans = torch.full((2, 3), 0x7F81, dtype=torch.int16, device=device).view(torch.bfloat16)
    settings = [["a"], ["b"]], [[3], [1]], [["a", "b"]], torch.bfloat16
    (result,) = functional.regroup_pooled_embeddings([nans, data((2, 1), device)], *settings)
    assert_same_bits(result[:, :3], nans)


def test_more_settings_than_are_remembered(device):
    rng, x = random.Random(0), torch.arange(5000.0, device=device)[None]
    orders = [rng.sample(range(5000), 5000) for _ in range(50)]  # About 30 MiB of plans.
    for order in orders + orders[::-7]:
        assert functional.permute_pooled_embeddings(x, [1] * 5000, order).tolist() == [order]
