"""Layouts at which the copy engine merges segments, cuts them, or changes its method."""

import pytest
import references
import torch
from checker import FLOATS, check_gradients, check_thread_counts, check_values, data, row_ids

from embmods.functional import grouped_index_select, slice_scatter

pytestmark = pytest.mark.operator


def check_concatenation(inputs, dim):
    whole = [[]] * len(inputs)
    check_values(
        lambda xs: slice_scatter(xs, whole, whole, dim), lambda xs: torch.cat(xs, dim), inputs
    )


def test_neighbours_whose_rows_step_differently(device):
    x = data((8, 6), device)
    check_concatenation([x[:4, :3], x[::2, 3:]], dim=1)


@pytest.mark.parametrize("rest", [0, 1, 2])
@pytest.mark.parametrize("dtypes", [[torch.uint8] * 2, [torch.float16, torch.float32]], ids=str)
def test_the_end_of_a_long_run(device, dtypes, rest):
    check_concatenation([data((3 * 2**14 + rest,), device, dtype) for dtype in dtypes], dim=0)


@pytest.mark.parametrize("index", [-1, 100_000, 2**40])
def test_adding_to_a_row_outside_a_large_table(device, data_fault, index):
    values, indices = torch.ones(2, 8, device=device), torch.tensor([5, index], device=device)
    with data_fault(IndexError, match=str(index)):
        torch.ops.embmods.grouped_index_add([values], [indices], [100_000])


def test_routes_that_write_one_column_twice_and_another_never(device, data_fault):
    tables = [[0, 0, 0, 0, 2, 0], [0, 0, 2, 1, 2, 0]], [4], [4]
    tables = [torch.tensor(table, dtype=torch.int32, device=device) for table in tables]
    with data_fault(ValueError, match="each column is written once"):
        torch.ops.embmods.permute_multi_embedding([data((2, 4), device)], *tables, [4])


def test_an_infinite_real_term_leaves_the_imaginary_part_alone(device):
    terms = [torch.tensor([value], device=device) for value in (torch.inf, 1 + 2j)]
    routes, complex64 = [0, 0, 0, 0, 1, 1, 0, 0, 0, 1], 9
    (total,) = torch.ops.embmods.sum_routes(terms, routes, [1], [1], [complex64])
    assert total.tolist() == [complex(torch.inf, 2)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 3, 6, 16, 27])
@pytest.mark.parametrize(("rows", "count"), [(5, 300), (90, 100), (4000, 9), (70_000, 200)])
def test_gradients_of_rows_that_are_hit_often_or_seldom(device, rows, count, width, dtype):
    indices = [row_ids(rows, count, device).repeat(2)]
    check_gradients(
        lambda tables: grouped_index_select(tables, indices),
        lambda tables: references.select(tables, indices),
        [torch.zeros(rows, width, dtype=dtype, device=device)],
    )


def test_an_empty_table_of_huge_rows_needs_no_memory(device):
    values = [torch.ones(64, 4, device=device), torch.ones(0, 2**40, device=device)]
    indices = [row_ids(1, len(x), device) for x in values]
    assert torch.ops.embmods.grouped_index_add(values, indices, [1, 0])[0].eq(64).all()


@pytest.mark.parametrize("width", [1, 5, 16])
def test_splitting_a_gradient_into_many_narrow_ones(device, width):
    whole = [[]] * 40
    check_gradients(
        lambda xs: slice_scatter(xs, whole, whole, 1),
        lambda xs: torch.cat(xs, 1),
        [torch.zeros(1 + 5000 // width, width, device=device) for _ in whole],
    )


def test_tables_that_stay_whole_on_few_threads_and_not_on_many(device):
    indices = [row_ids(30_000, 9000, device) for _ in range(8)]
    check_thread_counts(
        lambda tables: grouped_index_select(tables, indices),
        lambda tables: references.select(tables, indices),
        [data((30_000, 5), device, dtype) for dtype in FLOATS * 2],
    )


def test_a_route_with_the_lowest_number_there_is(device):
    route, float32 = [-(2**63), 0, 0, 0, 2, 0, 0, 3], 6
    with pytest.raises(IndexError, match="does not name an input"):
        torch.ops.embmods.sum_routes([data((2, 3), device)], route, [2, 3], [2], [float32])
