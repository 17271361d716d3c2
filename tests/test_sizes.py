"""Tensors of more than 2**31 elements work, and sizes that cannot exist are refused at once."""

import pytest
import torch
from checker import assert_same_bits, data

import embmods
from embmods import functional

pytestmark = pytest.mark.operator

ROWS, WIDTH = 2**21 + 3, 1024


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    embmods.empty_cache()


def mostly_untouched(shape, device, dtype=torch.uint8):
    """Only the last three rows are written, so on the CPU the others take no memory."""
    x = torch.empty(shape, dtype=dtype, device=device)
    x[-3:] = data(x[-3:].shape, device, dtype)
    return x


def expanded_leaf(device):
    return torch.zeros((), dtype=torch.bfloat16, device=device).expand(ROWS, WIDTH).requires_grad_()


@pytest.mark.slow
def test_select_far_rows(device):
    table = mostly_untouched((ROWS, WIDTH), device)
    rows = torch.tensor([ROWS - 1, ROWS - 3], dtype=torch.int32, device=device)
    assert_same_bits(functional.grouped_index_select([table], [rows]), table[rows])
    flat = torch.ops.embmods.batch_index_select_dim0(table.view(-1), rows, [2], [ROWS], [WIDTH])
    assert_same_bits(flat, table[rows].flatten())


@pytest.mark.slow
def test_select_into_far_rows(device):
    table, rows = data((7, WIDTH // 2), device, torch.uint8), torch.arange(ROWS, device=device) % 7
    result = functional.grouped_index_select_cat([table, table], [rows, rows])
    assert_same_bits(result[-3:], table[rows[-3:]].repeat(1, 2))


@pytest.mark.slow
def test_select_gradient_of_far_rows(device):
    table, rows = expanded_leaf(device), torch.tensor([ROWS - 1] * 2, device=device)
    (gradient,) = torch.autograd.grad(
        functional.grouped_index_select([table], [rows])[0].sum(), table
    )
    assert gradient[-1].eq(2).all() and gradient.count_nonzero() == WIDTH


@pytest.mark.slow
def test_permute_and_regroup_far_rows(device):
    x, dims = mostly_untouched((ROWS, WIDTH), device), [1000, 24]
    expected = x[-3:].roll(24, 1)
    assert_same_bits(functional.permute_pooled_embeddings(x, dims, [1, 0])[-3:], expected)
    (result,) = functional.regroup_pooled_embeddings([x], [["a", "b"]], [dims], [["b", "a"]])
    assert_same_bits(result[-3:], expected)


@pytest.mark.slow
def test_slice_far_elements(device):
    x = mostly_untouched((ROWS * WIDTH,), device)
    result = functional.slice_scatter([x, x], [[1], [-3]], [[None], [-1]])
    assert_same_bits(result[-5:], torch.cat([x[-3:], x[-3:-1]]))


@pytest.mark.slow
def test_slice_into_a_far_window(device):
    big, column = mostly_untouched((ROWS, WIDTH), device), data((ROWS, 1), device, torch.uint8)
    functional.slice_scatter([column[::1024]], [[]], [[]], out=big[2::1024, 5:6])
    assert big[-1, 5] == column[-3, 0]


@pytest.mark.slow
def test_slice_gradient_of_far_rows(device):
    x = expanded_leaf(device)
    result = functional.slice_scatter([x, x], [[-2], [-1]], [[None], [None]])
    (gradient,) = torch.autograd.grad(result.sum(), x)
    assert gradient[-2:, -1].tolist() == [1, 2] and gradient.count_nonzero() == 2 * WIDTH


@pytest.mark.slow
def test_combine_far_ids(device):
    ids = torch.empty(2**31 + 1, dtype=torch.int32, device=device)[:: 2**29]
    weights = torch.empty(2**31 + 1, dtype=torch.float16, device=device)[:: 2**29]
    ids[:] = weights[:] = torch.arange(5, device=device)
    combined = functional.combine_tbe_inputs(
        [ids], [torch.tensor([0, 5], device=device)], [weights]
    )
    assert combined[0].tolist() == combined[2].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_calibration_counts_far_examples(device):
    logits = torch.full((2**31 + 3,), -1, dtype=torch.bfloat16, device=device)
    logits[-1] = 1
    rule = {"bin_ctr_in_use_after": 0, "bin_ctr_weight_value": 1.0}
    module = embmods.HistogramBinningCalibration(2, **rule, device=device)
    module.update(logits, logits.new_ones(()).expand(logits.shape))
    assert module.bin_num_positives.tolist() == [2**31 + 2, 1]


def test_more_ids_than_int32_offsets_can_count(device):
    ids = torch.zeros(1, dtype=torch.int32, device=device).expand(2**30)
    with pytest.raises(ValueError, match=r"2147483648 ids .*index_dtype=torch\.int64"):
        embmods.TBEInputCombiner(include_last_offsets=False)([ids, ids], [ids[:1]] * 2)


def huge(device, *shape):
    return torch.zeros((), dtype=torch.int64, device=device).expand(shape)


TOO_LARGE = {
    "select": lambda d: functional.grouped_index_select([huge(d, 1, 2**40)], [huge(d, 2**40)]),
    "select, strides only": lambda d: functional.grouped_index_select(
        [huge(d, 1, 2**40, 0)], [huge(d, 2**40)]
    ),
    "select and cat": lambda d: functional.grouped_index_select_cat(
        [huge(d, 1, 2**55)] * 512, [huge(d, 0)] * 512
    ),
    "permute": lambda d: functional.permute_pooled_embeddings(
        huge(d, 2**30, 2**25), [2**25], [0] * 512
    ),
    "sum of widths": lambda d: functional.permute_pooled_embeddings(
        huge(d, 1, 0), [2**62] * 4, [0]
    ),
    "regroup": lambda d: functional.regroup_pooled_embeddings(
        [huge(d, 1, 2**55)], [["a"]], [[2**55]], [["a"] * 512]
    ),
    "slice": lambda d: functional.slice_scatter([huge(d, 2**55)] * 512, [[]] * 512, [[]] * 512),
    "combine": lambda d: embmods.TBEInputCombiner()([huge(d, 2**55)] * 512, [huge(d, 1)] * 512),
    "batch_size": lambda d: embmods.TBEInputCombiner(batch_size=2**62),
    "num_bins": lambda d: embmods.HistogramBinningCalibration(2**62, device=d),
    "segments": lambda d: embmods.HistogramBinningCalibration(2**20, num_segments=2**44, device=d),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_the_refusal_states_the_limit(name, device):
    with pytest.raises(ValueError, match=rf"expected .*(2\*\*56|{2**31 - 1}|{2**28})"):
        TOO_LARGE[name](device)


def test_a_result_that_no_machine_can_hold(device):
    with pytest.raises(torch.OutOfMemoryError):
        functional.slice_scatter([huge(device, 2**55)], [[]], [[]])
