"""Outputs too large for the processor's cache, which the CPU kernels write another way."""

import pytest
import references
import torch
from checker import check, check_values, data, row_ids

from embmods import functional

pytestmark = pytest.mark.operator

BYTES = 36 << 20
# In float32: whole cache lines, lines and a rest, less than a line, and rows longer than a tile.
WIDTHS = [[16, 64, 32], [16, 24, 24], [100, 7, 50], [1, 2, 4], [9000, 3, 7001]]


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_permute(device, widths):
    order = [2, 0, 1, 0]
    check_values(
        lambda x: functional.permute_pooled_embeddings(x[0], widths, order),
        lambda x: torch.cat([x[0].split(widths, 1)[f] for f in order], 1),
        [torch.randn(BYTES // 4 // sum(widths), sum(widths), device=device)],
    )


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@pytest.mark.parametrize("select", ["grouped_index_select", "grouped_index_select_cat"])
def test_select(device, widths, select):
    indices = [row_ids(50, BYTES // 4 // sum(widths), device) for _ in widths]
    check_values(
        lambda tables: getattr(functional, select)(tables, indices),
        lambda tables: getattr(references, select.removeprefix("grouped_index_"))(tables, indices),
        [data((50, width), device) for width in widths],
    )


@pytest.mark.parametrize("window", [slice(16, 116), slice(3, 103)], ids=str)
def test_a_window_leaves_its_surroundings(device, window):
    x = torch.randn(BYTES // 400, 100, device=device)
    out = torch.zeros(len(x), 128, device=device)
    expected = out.clone()
    expected[:, window] = x.roll(-36, 1)
    functional.slice_scatter([x, x], [[0, 36], [0, 0]], [[None] * 2, [None, 36]], 1, out[:, window])
    assert torch.equal(out, expected)


def test_casts_sums_and_zeros(device):
    settings = [["a", "b", "c"]], [[48, 37, 16]], [["b", "a"], ["a"]], torch.bfloat16
    check(
        lambda values: functional.regroup_pooled_embeddings(values, *settings),
        lambda values: references.regroup(values, *settings),
        [torch.randn(BYTES // 266, 101, device=device)],
    )


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_combine(device, index_dtype):
    counts = [1, BYTES // 16 + 3, 77, BYTES // 16]
    ids = [row_ids(2**31, count, device) for count in counts]
    weights = [
        None,
        torch.rand(counts[1], device=device).half(),
        torch.rand(77, device=device),
        None,
    ]
    lengths = [torch.tensor([count], device=device) for count in counts]
    settings = {"input_layout": "lengths", "index_dtype": index_dtype}
    all_ids, _, all_weights = functional.combine_tbe_inputs(ids, lengths, weights, **settings)
    assert torch.equal(all_ids, torch.cat(ids).to(index_dtype))
    filled = [torch.ones_like(x) if w is None else w for x, w in zip(ids, weights, strict=True)]
    assert torch.equal(all_weights, torch.cat([w.float() for w in filled]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_a_table_with_untouched_stretches(device, dtype):
    indices = [row_ids(100_000, 5000, device)]
    check(
        lambda tables: functional.grouped_index_select(tables, indices),
        lambda tables: references.select(tables, indices),
        [torch.randn(BYTES // 4 // 25, 25, device=device).to(dtype)],
    )
