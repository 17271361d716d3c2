import pytest
import references
import torch
from checker import (
    COUNTS,
    DTYPES,
    FLOATS,
    INTS,
    LAYOUTS,
    STORAGE_DTYPES,
    WIDTHS,
    as_leaves,
    assert_same_bits,
    check,
    check_second_order,
    check_thread_counts,
    check_values,
    data,
    listed,
    row_ids,
)

from embmods import GroupedIndexSelect, GroupedIndexSelectCat

pytestmark = pytest.mark.operator

select, select_cat = GroupedIndexSelect(), GroupedIndexSelectCat()
both = pytest.mark.parametrize("module", [select, select_cat], ids=["list", "cat"])


def with_reference(module, indices):
    reference = references.select if module is select else references.select_cat
    return lambda inputs: module(inputs, indices), lambda inputs: reference(inputs, indices)


def random_rows(module, inputs, count):
    indices = [row_ids(len(x), count, x.device, INTS[g % 2]) for g, x in enumerate(inputs)]
    return *with_reference(module, indices), inputs


@both
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_widths(module, dtype, device):
    check(*random_rows(module, [data((5, width), device, dtype) for width in WIDTHS], 13))


@both
@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_storage_dtypes(module, dtype, device):
    raw = [data((5, width * dtype.itemsize), device, torch.uint8) for width in (3, 40)]
    function, reference, _ = random_rows(module, raw, 7)
    typed = [x.view(dtype) for x in raw]
    expected = reference(raw)
    expected = [x.view(dtype) for x in expected] if module is select else expected.view(dtype)
    assert_same_bits(function(typed), expected)


@both
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides(module, layout, dtype, device):
    inputs = [data((9, width), device, dtype, layout) for width in (1, 5, 16, 67)]
    indices = [row_ids(9, 21, device, INTS[g % 2], layout) for g in range(4)]
    check(*with_reference(module, indices), inputs, layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_group_keeps_its_rank_dtype_and_count(layout, device):
    shapes = [(6,), (4, 3), (5, 2, 9), (3, 2, 1, 4), (2, 3, 2, 3, 2), (7, 0, 2)] * 2
    inputs = [data(shape, device, d, layout) for shape, d in zip(shapes, DTYPES, strict=True)]
    indices = [row_ids(len(x), 12 - g, device, INTS[g % 2]) for g, x in enumerate(inputs)]
    check(*with_reference(select, indices), inputs, layout=layout)


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_cat_promotes(first, device):
    for second in DTYPES:
        inputs = [data((4, 19), device, first), data((6, 35), device, second)]
        check(*random_rows(select_cat, inputs, 9))


@both
@pytest.mark.parametrize("count", COUNTS)
def test_many_groups(module, count, device):
    inputs = list(data((count * 3, 2), device).split(3))
    indices = list(row_ids(3, count * 4, device).split(4))
    check(*with_reference(module, indices), inputs)


@both
@pytest.mark.parametrize(("rows", "width", "count"), [(5, 3, 0), (0, 3, 0), (5, 0, 4), (0, 0, 0)])
def test_empty(module, rows, width, count, device):
    inputs = [data((rows, width), device), data((2, 3), device)]
    check(*random_rows(module, inputs, count))
    check(*random_rows(module, inputs[:1], count))


def test_no_groups():
    assert select([], []) == []
    with pytest.raises(ValueError, match="inputs is empty"):
        select_cat([], [])


@both
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [60_001, 100_000])  # The second is infinite in float16.
def test_hot_row_is_rounded_once(module, dtype, count, device):
    (table,) = as_leaves([data((4, 3), device, dtype)])
    (result,) = listed(module([table], [torch.full((count,), 2, device=device)]))
    result.sum().backward()
    expected = torch.tensor([[0.0], [0], [count], [0]], device=device).to(dtype)
    assert_same_bits(table.grad, expected.expand(4, 3))


@both
def test_shared_tables_constants_and_unused_results(module, device):
    a, b, c = (data((5, width), device) for width in (3, 8, 2))
    check(*random_rows(module, [a, b, a, c, a], 6), constants=[1], unused=[2, 3])


@both
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_same_bits_at_any_thread_count(module, dtype, device):
    shapes = [(3, 33), (5000, 40), (90_000, 1), (300, 129)]
    check_thread_counts(*random_rows(module, [data(s, device, dtype) for s in shapes], 3001))


@both
def test_rows_wider_than_a_cache_block(module, device):
    inputs = [data((3, 70_001), device, dtype) for dtype in (torch.bfloat16, torch.float32)]
    check(*random_rows(module, inputs, 4))


@both
def test_every_bit_pattern_survives(module, device):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(256, 256)
    function, reference = with_reference(module, [torch.randperm(256).to(device)])
    check_values(function, reference, [patterns.view(torch.float16)])


@both
def test_second_order(module, device):
    function, _, inputs = random_rows(module, [data((3, 2), device), data((2, 3), device)], 4)
    check_second_order(function, inputs)


@pytest.mark.parametrize("name", ["grouped_index_select", "grouped_index_select_cat"])
def test_opcheck(name, device):
    inputs = as_leaves([data((3, 2), device), data((5, 4), device, torch.float64, "transposed")])
    indices = [row_ids(3, 6, device, dtype) for dtype in INTS]
    torch.library.opcheck(getattr(torch.ops.embmods, name), (inputs, indices))


def test_results_may_be_changed_in_place(device):
    def scaled(function):
        return lambda inputs: [x.mul_(g + 2) for g, x in enumerate(function(inputs))]

    function, reference, inputs = random_rows(select, [data((4, 3), device) for _ in range(3)], 5)
    check(scaled(function), scaled(reference), inputs)


def test_changed_indices_are_noticed_by_backward(device):
    indices = torch.tensor([0, 1], device=device)
    (result,) = select(as_leaves([data((4, 3), device)]), [indices])
    indices += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@both
@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.parametrize("bad", [4, -1, 2**32, -(2**63)])
def test_index_out_of_range(module, width, bad, device, data_fault):
    indices = torch.tensor([[0, 1, 2], [0, 1, bad]], device=device).unbind()
    with data_fault(IndexError, rf"indices\[1\]\[2\] is {bad}, .*group 1, in \[0, 4\)"):
        module([data((4, width), device)] * 2, list(indices))


@both
def test_index_into_no_rows(module, device, data_fault):
    with data_fault(IndexError, r"indices\[0\]\[0\] is 0, .*\[0, 0\)"):
        module([data((0, 3), device)], [torch.tensor([0], device=device)])


@both
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_bad_arguments(module, device):
    x, i = data((4, 3), device), row_ids(4, 2, device)
    for inputs, indices, error, message in [
        ([x, x], [i], ValueError, "indices has 1 entries, expected 2"),
        ([x], [i, i], ValueError, "indices has 2 entries, expected 1"),
        ([x, x[0, 0]], [i, i], ValueError, r"inputs\[1\] has 0 dimensions"),
        ([x, x], [i, i[None]], ValueError, r"indices\[1\] has 2 dimensions, expected 1"),
        ([x], [i.float()], TypeError, r"indices\[0\] is torch.float32, expected torch.int32 or"),
        ([x], [i.bool()], TypeError, r"indices\[0\] is torch.bool"),
        ([x, x.to("meta")], [i, i], ValueError, r"inputs\[1\] is on meta, expected"),
        ([x], [i.to("meta")], ValueError, r"indices\[0\] is on meta, expected"),
        ([x.to_sparse()], [i], TypeError, r"inputs\[0\] is a sparse"),
        ([torch.nested.nested_tensor([x, x])], [i], TypeError, "NestedTensor"),
        ([x, None], [i, i], TypeError, "inputs"),
        ([x], [[0, 1]], TypeError, "indices"),
    ]:
        with pytest.raises(error, match=message):
            module(inputs, indices)


def test_cat_needs_matrices_one_count_and_a_common_dtype(device):
    x, i = data((4, 3), device), row_ids(4, 2, device)
    with pytest.raises(TypeError, match="Float8_e5m2 and Float"):
        select_cat([x.to(torch.float8_e5m2), x], [i, i])
    with pytest.raises(ValueError, match=r"inputs\[1\] has 3 dimensions, expected 2"):
        select_cat([x, x[None]], [i, i])
    with pytest.raises(ValueError, match=r"indices\[1\] has length 1, expected 2"):
        select_cat([x, x], [i, i[:1]])
