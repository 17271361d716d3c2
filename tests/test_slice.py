import itertools
import random

import pytest
import references
import torch
from checker import (
    COUNTS,
    DTYPES,
    FLOATS,
    LAYOUTS,
    WIDTHS,
    as_leaves,
    assert_same_bits,
    check,
    check_second_order,
    check_thread_counts,
    data,
)

from embmods import SliceScatter
from embmods.functional import plan_slices, slice_scatter

pytestmark = pytest.mark.operator


def with_reference(starts, ends, dim):
    return SliceScatter(starts, ends, dim), lambda xs: references.slice_scatter(
        xs, starts, ends, dim
    )


def columns(spans):
    return with_reference([[None, s] for s, _ in spans], [[None, e] for _, e in spans], 1)


def random_boxes(shape, dim, count):
    """Slices that overlap, are sometimes empty, and start anywhere in every dimension."""
    rng = random.Random(0)
    starts, ends = [], []
    for _ in range(count):
        sizes = [n - 1 for n in shape]
        sizes[dim] = rng.randint(0, shape[dim])
        starts.append([rng.randint(0, n - size) for n, size in zip(shape, sizes, strict=True)])
        ends.append([start + size for start, size in zip(starts[-1], sizes, strict=True)])
    return with_reference(starts, ends, dim)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rank", "dim"), [(r, d) for r in range(1, 6) for d in range(-r, r)])
def test_ranks_dims_and_strides(rank, dim, layout, device):
    shape = (3, 4, 3, 10, 12)[-rank:]
    a, b = data(shape, device, layout=layout), data(shape, device, torch.bfloat16, layout)
    check(*random_boxes(shape, dim, 7), [a, a, b, a, b, b, a], layout=layout)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_widths(dtype, device):
    x = data((3, 4200), device, dtype)
    check(*columns([(i, i + width) for i, width in enumerate(WIDTHS)]), [x] * len(WIDTHS))


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_promotion_counts_empty_slices(first, device):
    for second, span in itertools.product(DTYPES, [(1, 20), (2, 2)]):
        inputs = [data((3, 21), device, dtype) for dtype in (first, second)]
        check(*columns([(2, 19), span]), inputs)


def test_bounds_follow_python(device):
    bounds = [None, 0, 1, 4, 5, 6, -1, -4, -5, -6, 2**63 - 1, -(2**63), 10**30, -(10**30)]
    spans = list(itertools.product(bounds, repeat=2))
    module, _ = columns(spans)
    result = module([torch.arange(5, device=device)[None]] * len(spans))
    assert result.tolist() == [[i for start, end in spans for i in range(5)[start:end]]]


def test_dimensions_without_bounds_are_whole(device):
    inputs = [data(shape, device) for shape in [(2, 3, 4), (5, 3, 4), (3, 6, 4)]]
    check(*with_reference([[], [1], [None, 2]], [[], [-1], [1, 5]], 0), inputs)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (3, 5)])
def test_empty_results(shape, device):
    x = data(shape, device)
    check(*columns([(4, 1), (2, 2)]), [x, x])
    check(*columns([(0, 2), (1, None)]), [x, x])


@pytest.mark.parametrize("count", COUNTS)
def test_many_inputs(count, device):
    inputs = list(data((count * 2, 3), device).split(2))
    check(*columns([(i % 3, 3 - i % 2) for i in range(count)]), inputs)


@pytest.mark.parametrize("count", COUNTS)
def test_many_overlapping_slices_of_one_source(count, device):
    check(*random_boxes((3, 9), 1, count), [data((3, 9), device, torch.bfloat16)] * count)


def test_constant_inputs(device):
    a, b = data((3, 9), device), data((3, 9), device)
    check(*random_boxes((3, 9), 0, 4), [a, b, a, b], constants=[0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((150_001,), 0), ((301, 203), 1), ((40, 33, 50), 1)])
def test_same_bits_at_any_thread_count(shape, dim, dtype, device):
    check_thread_counts(*random_boxes(shape, dim, 6), [data(shape, device, dtype)] * 6)


def test_second_order(device):
    module, _ = random_boxes((3, 4), 1, 4)
    check_second_order(lambda xs: module(xs * 2), [data((3, 4), device), data((3, 4), device)])


def test_opcheck(device):
    inputs = [data((4, 6), device), data((4, 3), device)]
    plan = plan_slices([[None, 1], []], [[None, -1], []])
    torch.library.opcheck(torch.ops.embmods.slice_scatter, (as_leaves(inputs), *plan, 1))
    out = data((4, 9), device)[:, 1:8]
    torch.library.opcheck(torch.ops.embmods.slice_scatter_out, (inputs, *plan, 1, out))


WINDOWS = {
    "columns": lambda big: big[:, 11:75].unflatten(1, (4, 16)),
    "steps": lambda big: big[:, 1:129:2].unflatten(1, (4, 16)),
    "transposed": lambda big: big[:, 3:67].unflatten(1, (16, 4)).transpose(1, 2),
    "flat": lambda big: big.view(-1)[7 : 7 + 5 * 64].view(5, 4, 16),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("dim", range(3))
def test_out_fills_only_its_window(window, dtype, dim, device):
    whole = [None] * dim
    module, reference = with_reference(
        [[*whole, 3], [*whole, 0]], [[*whole, None], [*whole, 3]], dim
    )
    inputs = [data((5, 4, 16), device, dtype), data((5, 4, 16), device, torch.uint8)]
    big = data((5, 131), device, dtype)
    expected = big.clone()
    WINDOWS[window](expected).copy_(reference(inputs))
    out = WINDOWS[window](big)
    assert module(inputs, out) is out
    assert_same_bits(big, expected)


def test_out_and_inputs_may_be_separate_windows_of_one_buffer(device):
    big = data((6, 20), device)
    expected = torch.cat([big[:, :5], big[:, 16:], big[:, :5], big[:, 14:]], 1)
    slice_scatter([big[:, 16:], big[:, :5]], [[], []], [[], []], 1, out=big[:, 5:14])
    assert_same_bits(big, expected)


def test_out_takes_lazily_conjugated_and_negated_inputs(device):
    x, out = data((3,), device, torch.complex64), data((6,), device, torch.complex64)
    slice_scatter([x.conj(), x._neg_view()], [[], []], [[], []], out=out)
    assert_same_bits(out, torch.cat([x.conj_physical(), -x]))


def test_out_that_is_accepted_shares_nothing_with_the_input(device):
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        buffer, shape = torch.arange(64, device=device), (rng.randint(1, 3), rng.randint(1, 3))
        x, out = (
            buffer.as_strided(shape, (rng.randint(0, 9), rng.randint(0, 9)), rng.randint(0, 9))
            for _ in range(2)
        )
        read, written = x.flatten().tolist(), out.flatten().tolist()
        try:
            slice_scatter([x], [[]], [[]], out=out)
        except ValueError:
            continue
        accepted += 1
        assert len(set(written) - set(read)) == len(written)
        assert out.flatten().tolist() == read
    assert accepted > 200


def test_out_counts_as_an_edit_in_place(device):
    (weight,), out = as_leaves([data((3,), device)]), data((3,), device)
    loss = (weight * out).sum()
    slice_scatter([data((3,), device)], [[]], [[]], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_takes_parameters_without_autograd(device):
    x, out = as_leaves([data((3,), device), data((3,), device)])
    with torch.no_grad():
        assert_same_bits(slice_scatter([x], [[]], [[]], out=out), x)


def test_bad_out_is_left_untouched(device):
    big, x = data((4, 12), device), data((4, 3), device)
    before, window = big.clone(), big[:, :6]
    for inputs, out, error, message in [
        ([x, x], big[:, :5], ValueError, r"out has shape \[4, 5\], expected \[4, 6\]"),
        ([x, x.double()], window, TypeError, "out is torch.float32, expected torch.float64"),
        ([x, x], window.to("meta"), ValueError, "out is on meta"),
        ([x, x], window[:1].expand(4, 6), ValueError, "out has shape .* overlap"),
        ([x, x], big.as_strided((4, 6), (5, 1)), ValueError, "out has shape .* overlap"),
        ([x, big[:, 5:8]], window, ValueError, r"out may share memory with inputs\[1\]"),
        ([x, x], window._neg_view(), ValueError, "out is a conjugated or negated view"),
        ([x, *as_leaves([x])], window, ValueError, r"inputs\[1\] requires a gradient"),
        ([x, x], *as_leaves([window]), ValueError, "out requires a gradient"),
        ([x, x[:3]], window, ValueError, r"inputs\[1\] has size 3"),
    ]:
        with pytest.raises(error, match=message):
            slice_scatter(inputs, [[], []], [[], []], 1, out)
        assert_same_bits(big, before)


@pytest.mark.parametrize(
    ("starts", "ends", "error", "message"),
    [
        ([[0]], [[1], [1]], ValueError, "ends has 2 lists, expected 1"),
        ([[0], [0]], [[1], [1, 1]], ValueError, r"ends\[1\] has 2 bounds, expected 1"),
        ([[0.5]], [[1]], TypeError, r"starts\[0\]\[0\] is 0.5, expected an integer"),
        ([0], [1], TypeError, r"starts\[0\] is 0, expected a list"),
    ],
)
def test_bad_settings(starts, ends, error, message):
    with pytest.raises(error, match=message):
        SliceScatter(starts, ends)


def test_bad_inputs(device):
    x = data((4, 3), device)
    for inputs, dim, error, message in [
        ([x], 0, ValueError, "inputs has 1 entries, expected 2"),
        ([x, x], 2, IndexError, r"dim is 2, expected one in \[-2, 2\)"),
        ([x, x], -3, IndexError, "dim is -3"),
        ([x, x[None]], 0, ValueError, r"inputs\[1\] has 3 dimensions, expected 2"),
        ([x[0], x[0]], 0, IndexError, r"starts\[1\] has 2 bounds, expected at most 1"),
        ([x, x], 0, ValueError, r"inputs\[1\] has size 2 in dimension 1, expected 3"),
        ([x, x.to("meta")], 1, ValueError, r"inputs\[1\] is on meta"),
    ]:
        with pytest.raises(error, match=message):
            SliceScatter([[], [0, 1]], [[], [4, 3]], dim)(inputs)
    with pytest.raises(ValueError, match="inputs is empty"):
        slice_scatter([], [], [])
