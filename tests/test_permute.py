import numpy as np
import pytest
import references
import torch
from checker import (
    COUNTS,
    DTYPES,
    FLOATS,
    LAYOUTS,
    STORAGE_DTYPES,
    WIDTHS,
    as_leaves,
    check,
    check_second_order,
    check_thread_counts,
    check_values,
    data,
    row_ids,
)

from embmods import PermutePooledEmbeddings
from embmods.functional import permute_pooled_embeddings

pytestmark = pytest.mark.operator


def case(dims, order, batch, *options):
    module = PermutePooledEmbeddings(dims, order)
    return (
        lambda inputs: module(inputs[0]),
        lambda inputs: references.permute(inputs[0], dims, order),
        [data((batch, sum(dims)), *options)],
    )


def with_repeats(count):
    return torch.randint(count, (count * 3 // 2,)).tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("batch", [1, 11])
def test_dtypes_and_widths(dtype, batch, device):
    check(*case(WIDTHS, torch.randperm(len(WIDTHS)).tolist(), batch, device, dtype))
    check(*case(WIDTHS, [*range(len(WIDTHS))][::-1] * 3, batch, device, dtype))


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_storage_dtypes(dtype, device):
    check_values(*case([3, 70, 1], [2, 0, 1, 0], 5, device, dtype))


@pytest.mark.parametrize("batch", [0, 1, 300])
@pytest.mark.parametrize(
    "order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 2, 0, 2], [3], [1], [], [2, 3, 2, 3], [0] * 700]
)
def test_repeats_omissions_and_empty_features(order, batch, device):
    check(*case([3, 0, 17, 1], order, batch, device, torch.bfloat16))


def test_no_features(device):
    check(*case([], [], 3, device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_strides(layout, dtype, device):
    check(*case([1, 16, 5, 67], [3, 1, 0, 1], 19, device, dtype, layout), layout=layout)


@pytest.mark.parametrize("count", COUNTS)
def test_many_features(count, device):
    check(*case(torch.randint(4, (count,)).tolist(), with_repeats(count), 2, device))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("batch", "dims"), [(701, WIDTHS[:26]), (1, [100_003, 7, 40_000, 65_536])])
def test_same_bits_at_any_thread_count(batch, dims, dtype, device):
    check_thread_counts(*case(dims, [0, 0, 0, *with_repeats(len(dims))], batch, device, dtype))


def test_second_order(device):
    function, _, inputs = case([2, 1, 0, 3], [3, 0, 3, 2], 2, device)
    check_second_order(function, inputs)


def test_opcheck(device):
    (x,) = as_leaves([data((4, 6), device)])
    torch.library.opcheck(torch.ops.embmods.permute_pooled_embeddings, (x, [2, 1, 3], [2, 0, 2]))


def test_settings_may_be_any_integers_and_are_copied(device):
    order = [1, 0]
    module = PermutePooledEmbeddings(np.array([1, 2]), order, device=device)
    order.reverse()
    assert module(torch.tensor([[1, 2, 3]], device=device)).tolist() == [[2, 3, 1]]


@pytest.mark.parametrize(
    ("dims", "order", "error", "message"),
    [
        ([2, 3], [0, 2], IndexError, r"permute\[1\] is 2, expected a feature in \[0, 2\)"),
        ([2, 3], [-1], IndexError, r"permute\[0\] is -1, expected a feature in \[0, 2\)"),
        ([6, -1], [0], ValueError, r"embs_dims\[1\] is -1, expected"),
        ([2.5, 2.5], [0], TypeError, "embs_dims"),
        ([2, 3], None, TypeError, "permute"),
    ],
)
def test_bad_settings(dims, order, error, message, device):
    with pytest.raises(error, match=message):
        PermutePooledEmbeddings(dims, order)
    with pytest.raises(error, match=message):
        permute_pooled_embeddings(data((2, 5), device), dims, order)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 4), "pooled_embs has width 4, expected 5"),
        ((0, 6), "pooled_embs has width 6, expected 5"),
        ((5,), "pooled_embs has 1 dimensions, expected 2"),
        ((2, 5, 1), "pooled_embs has 3 dimensions, expected 2"),
    ],
)
def test_bad_shape(shape, message, device):
    with pytest.raises(ValueError, match=message):
        PermutePooledEmbeddings([2, 3], [1, 0])(data(shape, device))


def test_tables_on_a_device_must_hold_the_result_width():
    x, table = data((2, 5), "meta"), row_ids(1, 2, "meta")
    with pytest.raises(ValueError, match="inv_offset_dim_list is empty"):
        torch.ops.embmods.permute_duplicate_pooled_embs(x, table, table, table[:0], table)
