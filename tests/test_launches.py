"""A short tour of the CUDA kernels' less common paths, which compute-sanitizer also takes."""

import pytest
import torch
from checker import check, data

import embmods
from embmods import functional

pytestmark = pytest.mark.operator


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [3, 8])
def test_hot_rows_that_start_and_end_anywhere_in_a_chunk(device, dtype, width):
    repeats = torch.tensor([5, 0, 31, 32, 33, 1, 1023, 2100, 70_000, 64, 0, 7])
    ids = torch.repeat_interleave(repeats)
    indices = [ids[torch.randperm(len(ids))].to(device), ids[:300].int().to(device)]
    check(
        lambda tables: functional.grouped_index_select(tables, indices),
        lambda tables: [x[i] for x, i in zip(tables, indices, strict=True)],
        [data((len(repeats), width), device, dtype) for _ in indices],
    )


@pytest.mark.parametrize("count", [3, 257])
def test_more_groups_than_a_launch_holds(device, count):
    indices = [torch.randint(5, (count,), device=device) for _ in range(600)]
    check(
        lambda tables: functional.grouped_index_select_cat(tables, indices),
        lambda tables: torch.cat([x[i] for x, i in zip(tables, indices, strict=True)], 1),
        [data((5, 1 + g % 4), device) for g in range(600)],
    )


@pytest.mark.parametrize("num_inputs", [2, 900])
@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64, torch.complex128])
def test_routes_that_are_read_on_the_device(device, num_inputs, dtype):
    """Columns are read never, once and twice, in whole packs and across their borders."""
    pieces = [(0, 16), (8, 8), (19, 5), (3, 3)]
    rows, width = [], 0
    for t in reversed(range(num_inputs)):
        for start, length in pieces:
            rows.append([t, 0, start, width, length, 0])
            width += length
    tables = [rows, [32] * num_inputs, [width]]
    tables = [torch.tensor(table, dtype=torch.int32, device=device) for table in tables]
    check(
        lambda inputs: torch.ops.embmods.permute_multi_embedding(inputs, *tables, [width]),
        lambda inputs: torch.cat([inputs[t].narrow(1, s, n) for t, _, s, _, n, _ in rows], 1),
        [data((3, 32), device, dtype) for _ in range(num_inputs)],
    )


@pytest.mark.parametrize("layout", ["lengths", "offsets"])
def test_more_features_than_a_launch_holds(device, layout):
    """With offsets, the last of each feature's five ids is padding."""
    padded = layout == "offsets"
    ids = torch.arange(3000, device=device).view(600, 5)
    bags = torch.tensor([0, 1, 4] if padded else [1, 4], device=device)
    combine = embmods.TBEInputCombiner(layout, "offsets", allow_padding=padded)
    all_ids, offsets, _ = combine(list(ids), [bags] * 600)
    used = 5 - padded
    assert torch.equal(all_ids, torch.cat([ids[:, :used].flatten(), ids[:, used:].flatten()]))
    assert offsets.diff().tolist() == [1, used - 1] * 600


def test_counting_several_examples_in_a_thread(device):
    count = 200_001
    module = embmods.HistogramBinningCalibration(50, num_segments=2, decay=0.5, device=device)
    logits, segments = torch.randn(count, device=device), torch.arange(count, device=device) % 3
    for _ in range(2):
        module.update(logits, logits > 0, segments, torch.ones_like(segments), refit=False)
    expected = module.bin_ids(logits, segments).bincount(minlength=150) * 1.5
    assert torch.equal(module.bin_num_examples, expected.double())
