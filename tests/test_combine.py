import itertools

import pytest
import references
import torch
import torch.nn.functional as F
from checker import (
    COUNTS,
    FLOATS,
    INTS,
    LAYOUTS,
    WIDTHS,
    as_leaves,
    check,
    check_second_order,
    check_thread_counts,
    data,
    laid_out,
    row_ids,
)

from embmods import TBEInputCombiner
from embmods.functional import combine_tbe_inputs

pytestmark = pytest.mark.operator

BAG_LAYOUTS = list(itertools.product(["offsets", "lengths"], repeat=2))
LENGTHS = [[2, 0, 3], [0, 0], [], [1, 40, 0, 0], [0, 5]]
FLAGS = [True, False, True, False, True]


def features(lengths, device, padding=(), dtypes=INTS, layout="contiguous", **settings):
    """Ids and bags, as a combiner with `settings` takes them, for the given lengths of bags."""
    flags = settings.get("include_last_offsets", True)
    indices, bags = [], []
    for f, own in enumerate(lengths):
        entries = own
        if settings.get("input_layout") != "lengths":
            has_last = flags if isinstance(flags, bool) else flags[f]
            entries = [0, *itertools.accumulate(own)][: len(own) + has_last]
        count = sum(own) + (padding[f] if padding else 0)
        indices.append(row_ids(100, count, device, dtypes[f % len(dtypes)], layout))
        entries = torch.tensor(entries, dtype=dtypes[f // 2 % len(dtypes)], device=device)
        bags.append(laid_out(entries, "contiguous" if layout == "expanded" else layout))
    return indices, bags


def case(
    lengths, device, padding=(), dtypes=INTS, layout="contiguous", weights=FLOATS[:1], **settings
):
    indices, bags = features(lengths, device, padding, dtypes, layout, **settings)
    module = TBEInputCombiner(**settings)
    return (
        lambda weights: module(indices, bags, weights),
        lambda weights: references.combine(indices, bags, weights, **settings),
        [
            dtype and data(ids.shape, device, dtype, layout)
            for ids, dtype in zip(indices, itertools.cycle(weights))
        ],
    )


def tensors(device, *lists):
    return [torch.tensor(values, dtype=torch.int64, device=device) for values in lists]


@pytest.mark.parametrize(("source", "target"), BAG_LAYOUTS)
@pytest.mark.parametrize("flags", [True, False, FLAGS], ids=str)
@pytest.mark.parametrize("batch_size", [None, 4, 7])
def test_layouts(source, target, flags, batch_size, device):
    settings = {"input_layout": source, "output_layout": target, "include_last_offsets": flags}
    check(*case(LENGTHS, device, weights=[torch.float32, None], batch_size=batch_size, **settings))


@pytest.mark.parametrize(("source", "target"), BAG_LAYOUTS)
@pytest.mark.parametrize("dtypes", [INTS, INTS[:1], INTS[1:]], ids=str)
@pytest.mark.parametrize("index_dtype", [None, *INTS], ids=str)
def test_index_dtypes_at_every_length(source, target, dtypes, index_dtype, device):
    lengths = [torch.randint(3, (width,)).tolist() for width in WIDTHS]
    settings = {"input_layout": source, "output_layout": target, "index_dtype": index_dtype}
    check(*case(lengths, device, dtypes=dtypes, **settings))


@pytest.mark.parametrize("weights", [*([d] for d in FLOATS), [None], [*FLOATS, None]], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_strides(weights, layout, device):
    lengths = [[width // 2, width - width // 2] for width in WIDTHS]
    check(*case(lengths, device, layout=layout, weights=weights), constants=[1], layout=layout)


def test_no_weights(device):
    assert TBEInputCombiner()(*features(LENGTHS, device))[2] is None


@pytest.mark.parametrize(("source", "target"), BAG_LAYOUTS)
@pytest.mark.parametrize("lengths", [[[]], [[], []], [[0, 0], [0]]], ids=str)
def test_no_ids(source, target, lengths, device):
    check(*case(lengths, device, input_layout=source, output_layout=target))


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("allow_padding", [False, True])
def test_many_features(count, allow_padding, device):
    lengths = torch.randint(3, (count, 2)).tolist()
    padding = [f % 3 * allow_padding for f in range(count)]
    weights = [None, torch.float32, None]
    check(*case(lengths, device, padding, weights=weights, allow_padding=allow_padding))


@pytest.mark.parametrize("batch_size", [None, 6])
def test_padding_moves_to_the_tail(batch_size, device):
    settings = {"include_last_offsets": FLAGS, "batch_size": batch_size, "allow_padding": True}
    check(*case(LENGTHS, device, [2, 0, 3, 0, 19], weights=[*FLOATS[:3], None], **settings))


def test_padding_of_a_feature_with_only_empty_bags(device):
    indices, bags = tensors(device, [7, 8], [1, 2, 9]), tensors(device, [0, 0, 0], [0, 1, 2])
    weights = [torch.full((2,), 5.0, device=device), torch.full((3,), 3.0, device=device)]
    combined = TBEInputCombiner(allow_padding=True)(indices, bags, weights)
    assert [x.tolist() for x in combined] == [[1, 2, 7, 8, 9], [0, 0, 0, 1, 2], [3, 3, 1, 1, 1]]


def test_pooling_the_result_pools_each_feature(device):
    lengths, table = [own for own in LENGTHS if own], data((100, 3), device)
    indices, bags = features(lengths, device, dtypes=INTS[:1], include_last_offsets=False)
    weights = [data(ids.shape, device) for ids in indices]

    def pool(ids, offsets, weights):
        return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)

    ids, offsets, all_weights = TBEInputCombiner(include_last_offsets=False)(indices, bags, weights)
    alone = torch.cat(list(map(pool, indices, bags, weights)))
    torch.testing.assert_close(pool(ids, offsets[:-1], all_weights), alone)


@pytest.mark.parametrize(
    ("source", "target", "padded"), [*((*x, False) for x in BAG_LAYOUTS), (*BAG_LAYOUTS[0], True)]
)
def test_same_bits_at_any_thread_count(source, target, padded, device):
    lengths = [torch.randint(7, (count,)).tolist() for count in (9000, 0, 3, 20_001, 1)]
    padding = [5000, 7, 0, 20_000, 1] if padded else ()
    settings = {"input_layout": source, "output_layout": target, "allow_padding": padded}
    check_thread_counts(*case(lengths, device, padding, weights=[torch.float16, None], **settings))


@pytest.mark.parametrize("padding", [(), (2, 1)])
def test_second_order(padding, device):
    function, _, weights = case([[1, 2], [2]], device, padding, allow_padding=bool(padding))
    check_second_order(function, weights)


@pytest.mark.parametrize("padding", [(), (2, 1)])
def test_opcheck(padding, device):
    indices, bags = features([[1, 2], [2, 2]], device, padding)
    weights = [data(indices[1].shape, device)]
    settings = [1], "offsets", "offsets", [True, True], 3, None, bool(padding)
    operator = torch.ops.embmods.combine_tbe_inputs
    torch.library.opcheck(operator, (indices, bags, weights, *settings))
    # Its test of compiled gradients adds the float result to the integer ones in place, and fails.
    others = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(
        operator, (indices, bags, as_leaves(weights), *settings), test_utils=others
    )


def test_ids_at_the_ends_of_int32(device, data_fault):
    narrow, bags = TBEInputCombiner(index_dtype=torch.int32), tensors(device, [0, 2])
    extremes = [2**31 - 1, -(2**31)]
    assert narrow(tensors(device, extremes), bags)[0].tolist() == extremes
    for bad in (2**31, -(2**31) - 1, 2**32):
        assert TBEInputCombiner()(tensors(device, [0, bad]), bags)[0].tolist() == [0, bad]
        with data_fault(ValueError, rf"indices\[0\]\[1\] is {bad}, .*index_dtype=torch.int64"):
            narrow(tensors(device, [0, bad]), bags)


@pytest.mark.parametrize("target", ["offsets", "lengths"])
@pytest.mark.parametrize(
    ("source", "has_last", "entries", "message"),
    [
        ("offsets", True, [1, 3], r"bags\[1\]\[0\] is 1, .*start at 0"),
        ("offsets", False, [-1, 3], r"bags\[1\]\[0\] is -1, .*start at 0"),
        ("offsets", True, [0, 2, 1, 3], r"bags\[1\]\[2\] is 1, expected an offset from 2"),
        ("offsets", True, [0, 1, 4], r"bags\[1\]\[2\] is 4, expected .* to 3"),
        ("offsets", False, [0, 2**32], rf"bags\[1\]\[1\] is {2**32}, expected .* to 3"),
        ("offsets", True, [0, 2], r"bags\[1\] ends at offset 2, expected 3.*allow_padding=True"),
        ("offsets", False, [], r"bags\[1\] ends at offset 0, expected 3"),
        ("lengths", True, [2, -1, 2], r"bags\[1\]\[1\] is -1, expected a length"),
        ("lengths", True, [1, 1], r"bags\[1\] sum to 2, expected 3"),
        ("lengths", True, [2, 2], r"bags\[1\] sum to 4, expected 3"),
        ("lengths", True, [2**62] * 4 + [3], r"bags\[1\]\[0\] is \d+, expected a length"),
    ],
)
def test_bad_bags(source, target, has_last, entries, message, device, data_fault):
    module = TBEInputCombiner(source, target, [False, has_last])
    with data_fault(ValueError, message):
        module(tensors(device, [], [7, 8, 9]), tensors(device, [0], entries))


def test_bad_arguments(device):
    ids, offsets = tensors(device, [7, 8, 9], [0, 1, 3])
    weight = data((3,), device)
    for second, error, message in [
        ((ids[None], offsets, None), ValueError, r"indices\[1\] has 2 dimensions, expected 1"),
        ((weight, offsets, None), TypeError, r"indices\[1\] is torch.float32, expected"),
        ((ids, offsets.short(), None), TypeError, r"bags\[1\] is torch.int16, expected"),
        ((ids, offsets[:0], None), ValueError, r"bags\[1\] is empty"),
        ((ids, offsets.repeat(2), None), ValueError, r"bags\[1\] has 5 bags, .*batch_size, 2"),
        ((ids, offsets.to("meta"), None), ValueError, r"bags\[1\] is on meta"),
        ((ids, offsets, weight[:2]), ValueError, r"weights\[1\] has 2 weights, expected 3"),
        ((ids, offsets, weight[:0]), ValueError, r"weights\[1\] has 0 weights, expected 3"),
        ((ids, offsets, ids), TypeError, r"per_sample_weights\[1\] is torch.int64"),
        ((ids, offsets, weight.to("meta")), ValueError, r"per_sample_weights\[1\] is on meta"),
    ]:
        with pytest.raises(error, match=message):
            TBEInputCombiner(batch_size=2)(
                *map(list, zip((ids, offsets, None), second, strict=True))
            )


def test_bad_counts(device):
    indices, bags = features([[1], [2]], device)
    for flags, arguments, message in [
        (True, ([], []), "indices is empty"),
        (True, (indices, bags[:1]), "bags has 1 entries, expected 2"),
        (True, (indices, bags, [None]), "per_sample_weights has 1 entries, expected 2"),
        ([True] * 3, (indices, bags), "include_last_offsets has 3 entries, expected 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            TBEInputCombiner(include_last_offsets=flags)(*arguments)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"input_layout": "csr"}, ValueError, "input_layout is 'csr', expected"),
        ({"output_layout": "csr"}, ValueError, "output_layout is 'csr', expected"),
        ({"batch_size": -1}, ValueError, "batch_size is -1, expected"),
        ({"batch_size": 2**40}, ValueError, f"batch_size is {2**40}, expected 0 to {2**31 - 1}"),
        ({"index_dtype": torch.int16}, TypeError, "index_dtype is torch.int16, expected"),
        ({"include_last_offsets": [True, "no"]}, TypeError, r"include_last_offsets\[1\] is 'no'"),
        ({"allow_padding": True, "output_layout": "lengths"}, ValueError, "allow_padding"),
        ({"allow_padding": True, "input_layout": "lengths"}, ValueError, "allow_padding"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        TBEInputCombiner(**settings)


def test_a_number_is_no_index_dtype(device):
    with pytest.raises(TypeError, match="index_dtype is the number -1"):
        combine_tbe_inputs(*features([[1]], device), index_dtype=-1)


def test_empty_weights_on_meta_do_not_make_a_real_call_a_fake_one(device):
    arguments = *features([[1]], device), [torch.empty(0, device="meta")], torch.tensor([True])
    with pytest.raises(ValueError, match=r"per_sample_weights\[0\] is on meta"):
        torch.ops.embmods.tbe_input_combine(*arguments)
