"""Select, permute and regroup under FBGEMM's names, on input that FBGEMM gets wrong or refuses."""

import pytest
import torch

import embmods  # noqa: F401
from tests.fbgemm_inputs import as_permute_multi, permute_tables

pytestmark = pytest.mark.operator
ops = torch.ops.embmods
PERMUTES = [
    f"permute_{kind}pooled_embs{grad}" for kind in ("", "duplicate_") for grad in ("", "_auto_grad")
]


@pytest.fixture(autouse=True)
def _tensors_on(device):
    with device:
        yield


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def select_from_flat(inputs, indices):
    """batch_index_select_dim0 behind the interface of group_index_select_dim0, for 2-D tables."""
    counts, (rows, columns) = (
        [len(i) for i in indices],
        zip(*(x.shape for x in inputs), strict=True),
    )
    tables = torch.cat([x.flatten() for x in inputs])
    flat = ops.batch_index_select_dim0(tables, torch.cat(indices), counts, rows, columns)
    shapes = [torch.Size(shape) for shape in zip(counts, columns, strict=True)]
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@pytest.fixture(params=["group", "batch"])
def select(request):
    return ops.group_index_select_dim0 if request.param == "group" else select_from_flat


def assert_selects(select, inputs, indices, used=slice(None)):
    found = select(inputs, indices)
    expected = [x.index_select(0, i) for x, i in zip(inputs, indices, strict=True)]
    assert_same(found, expected)
    learnt = [x for x in inputs if x.requires_grad]
    gradients = [
        torch.autograd.grad(sum(y.sum() for y in results[used]), learnt, materialize_grads=True)
        for results in (found, expected)
    ]
    assert_same(*gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [50_000, 100_000])  # float16 ends at 65,504
def test_a_hot_rows_gradient_is_rounded_once(select, dtype, count):
    table = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
    (rows,) = select([table], [torch.ones(count, dtype=torch.int64)])
    rows.backward(torch.ones_like(rows))
    assert_same(table.grad, torch.tensor([[0.0] * 2, [count] * 2, [0] * 2]).to(dtype))


def test_groups_keep_their_dtypes_ranks_and_counts():
    kinds = [((4,), torch.float64), ((3, 5), torch.bfloat16), ((2, 3, 2), torch.float32)]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape, dtype in kinds]
    indices = [torch.tensor([3, 3, 0]), torch.tensor([2]).int(), torch.tensor([1, 0])]
    assert_selects(ops.group_index_select_dim0, inputs, indices)


def test_no_groups():
    assert ops.group_index_select_dim0([], []) == []


@pytest.mark.parametrize(("tables", "lists"), [(3, 2), (2, 3)])
def test_counts_that_differ_are_both_named(tables, lists):
    both = f"(?=.*{tables})(?=.*{lists})"
    with pytest.raises(ValueError, match=both):
        ops.group_index_select_dim0([torch.ones(1)] * tables, [torch.tensor([0])] * lists)
    with pytest.raises(ValueError, match=both):
        flat, rows = torch.ones(tables), torch.zeros(lists, dtype=torch.int64)
        ops.batch_index_select_dim0(flat, rows, [1] * lists, [1] * tables, [1] * tables)


@pytest.mark.parametrize(("elements", "indices"), [(5, 1), (6, 0)])
def test_flat_arguments_that_are_too_short(elements, indices):
    with pytest.raises(ValueError, match="inputs" if elements == 5 else "indices"):
        ops.batch_index_select_dim0(
            torch.ones(elements), torch.zeros(indices).long(), [1], [2], [3]
        )


@pytest.mark.parametrize("index", [7, -1])
def test_an_index_out_of_range(select, index, data_fault):
    position = r"\[3\]" if select is select_from_flat else r"\[1\]\[2\]"
    with data_fault(IndexError, match=f"indices{position} is {index}, .*group 1"):
        select(
            [torch.ones(9, 3), torch.ones(7, 3)], [torch.tensor([8]), torch.tensor([0, 0, index])]
        )


@pytest.mark.parametrize(("shape", "count"), [((3, 2), 0), ((0, 2), 0), ((3, 0), 4)])
def test_empty_selections(select, shape, count):
    table = torch.ones(shape, requires_grad=True)
    assert_selects(select, [table], [torch.zeros(count, dtype=torch.int64)])


def test_shared_tables_unused_outputs_and_frozen_inputs(select):
    shared, unused = (torch.randn(4, 3, requires_grad=True) for _ in range(2))
    indices = [torch.randint(4, (5,)) for _ in range(4)]
    assert_selects(select, [shared, torch.randn(4, 2), shared, unused], indices, slice(3))


@pytest.mark.parametrize("groups", [56, 1000, 30_000])
def test_many_groups(select, groups):
    tables, rows = torch.randn(groups, 3, 2), torch.randint(3, (groups, 2))
    expected = torch.take_along_dim(tables, rows[..., None], dim=1)
    assert_same(torch.stack(select(tables.unbind(), rows.unbind())), expected)


@pytest.mark.parametrize("batch", [3, 0])
@pytest.mark.parametrize("order", [[2, 0, 2, 1, 2], [2, 0], [1, 1, 0], []], ids=str)
@pytest.mark.parametrize("name", PERMUTES[2:])
def test_repeated_and_omitted_features(name, order, batch):
    pooled = torch.randn(batch, 9, requires_grad=True)
    parts = pooled.split([2, 3, 4], dim=1)
    expected = torch.cat([pooled[:, :0]] + [parts[f] for f in order], dim=1)
    found = getattr(ops, name)(pooled, *permute_tables([2, 3, 4], order))
    assert_same(found, expected)
    upstream = torch.randint_like(found, 9)
    assert_same(*(torch.autograd.grad(result, pooled, upstream) for result in (found, expected)))


@pytest.mark.parametrize("width", [8, 11])
@pytest.mark.parametrize("name", PERMUTES)
def test_permute_of_the_wrong_width(name, width, data_fault):
    with data_fault(ValueError, match=f"(?=.*{width})(?=.*9)"):
        getattr(ops, name)(torch.ones(2, width), *permute_tables([2, 3, 4], [2, 0, 1]))


@pytest.mark.parametrize("entry", [3, -1, 10**9])
@pytest.mark.parametrize("name", PERMUTES)
def test_permute_entry_out_of_range(name, entry, data_fault):
    with data_fault(IndexError, match=rf"permute.*\[1\].*{entry}"):
        getattr(ops, name)(torch.ones(2, 3), *permute_tables([1, 1, 1], [2, entry, 1]))


@pytest.fixture(params=["keyed", "multi"])
def regroup(request):
    """Take "c" and "a" from one tensor of "a" and "b" and one of "c"."""
    settings = [["a", "b"], ["c"]], [[2, 3], [4]], [["c", "a"], ["a"]]
    if request.param == "keyed":
        return lambda values: ops.regroup_keyed_tensor(values, *settings)
    return lambda values: ops.permute_multi_embedding(*as_permute_multi(values, *settings))


def test_a_key_in_no_group_gets_a_zero_gradient(regroup):
    values = [torch.randn(64, width, requires_grad=True) for width in (5, 4)]
    loss = sum(group.sum() for group in regroup(values))
    torch.full((64, 5), torch.nan)  # freed at once, for the gradient to reuse
    loss.backward()
    assert_same(values[0].grad, torch.tensor([2.0, 2, 0, 0, 0]).expand(64, 5))


def test_regroup_promotes_dtypes(regroup):
    first, second = torch.randn(2, 5).bfloat16(), torch.randn(2, 4)
    assert_same(regroup([first, second])[0], torch.cat([second, first[:, :2]], dim=1))


def test_regroup_of_different_batch_sizes(regroup):
    with pytest.raises(ValueError, match=r"\[1\]"):
        regroup([torch.ones(2, 5), torch.ones(3, 4)])


@pytest.mark.parametrize("width", [3, 6])
def test_regroup_of_the_wrong_width(regroup, width, data_fault, request):
    widths_are_data = request.node.callspec.params["regroup"] != "keyed"
    with (data_fault if widths_are_data else pytest.raises)(ValueError, match=rf"\[1\].*{width}"):
        regroup([torch.ones(2, 5), torch.ones(2, width)])


@pytest.mark.parametrize("value", [-1, 99])
@pytest.mark.parametrize("column", range(5))
def test_a_row_of_permutes_that_leaves_its_tensors(column, value, data_fault):
    permutes, widths = torch.tensor([[0, 0, 0, 0, 3, 0]]).int(), torch.tensor([3]).int()
    permutes[0, column] = value
    with data_fault((ValueError, IndexError), match="permutes"):
        ops.permute_multi_embedding([torch.ones(2, 3)], permutes, widths, widths, [3])


def test_inputs_on_different_devices(regroup):
    with pytest.raises(ValueError, match=r"indices.*\[0\]"):
        ops.group_index_select_dim0([torch.ones(2)], [torch.tensor([0], device="meta")])
    with pytest.raises(ValueError, match=r"\[1\]"):
        regroup([torch.ones(2, 5), torch.ones(2, 4, device="meta")])


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    rows, far = 2**21 + 1, torch.arange(1024).to(torch.uint8)
    table = torch.empty(rows, 1024, dtype=torch.uint8)
    table[-1], last = far, torch.tensor([rows - 1], dtype=torch.int32)
    assert_same(ops.group_index_select_dim0([table], [last])[0][0], far)
    assert_same(ops.batch_index_select_dim0(table.view(-1), last, [1], [rows], [1024]), far)
    narrow = ops.permute_duplicate_pooled_embs(table, *permute_tables([1020, 4], [1]))
    assert_same(narrow[-1], far[-4:])
    keyed = [table], [["a", "b"]], [[1020, 4]], [["b"]]
    assert_same(ops.regroup_keyed_tensor(*keyed)[0][-1], far[-4:])
    assert_same(ops.permute_multi_embedding(*as_permute_multi(*keyed))[0][-1], far[-4:])
