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
    check_values,
    data,
)

from embmods import RegroupPooledEmbeddings
from embmods.functional import plan_regroup, regroup_pooled_embeddings

pytestmark = pytest.mark.operator

KEYS = [["a", "b", "unused"], ["c", "empty", "d"], ["e"]]
LENGTHS = [[3, 16, 2], [1, 0, 37], [8]]
GROUPS = [["d", "a", "d"], ["b"], ["e", "empty", "c", "a"], ["empty"], []]


def with_reference(keys=KEYS, lengths=LENGTHS, groups=GROUPS, out_dtype=None):
    return (
        RegroupPooledEmbeddings(keys, lengths, groups, out_dtype),
        lambda values: references.regroup(values, keys, lengths, groups, out_dtype),
    )


def values_for(batch, device, dtypes=FLOATS[:1] * 3, layout="contiguous", lengths=LENGTHS):
    return [data((batch, sum(w)), device, d, layout) for w, d in zip(lengths, dtypes, strict=True)]


def random_groups(lengths, num_groups, out_dtype=None):
    keys = [[f"{t}.{i}" for i in range(len(widths))] for t, widths in enumerate(lengths)]
    names = [name for names in keys for name in names]
    members = [names[i] for i in torch.randint(len(names), (2 * len(names),)).tolist()]
    groups = [members[g::num_groups] for g in range(num_groups)]
    return with_reference(keys, lengths, groups, out_dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("batch", [0, 1, 9])
def test_dtypes(dtype, batch, device):
    check(*with_reference(), values_for(batch, device, [dtype] * 3))


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_each_group_promotes_alone(first, device):
    for second in DTYPES:
        check(*with_reference(), values_for(3, device, [first, second, first]))


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
def test_casts_at_every_width(source, out_dtype, device):
    values = values_for(5, device, [source], "unaligned", [WIDTHS])
    check(*random_groups([WIDTHS], 2, out_dtype), values)


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
def test_casts_round_as_torch_does(source, out_dtype, device):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    halves = torch.cat([patterns.view(d).double() for d in (torch.float16, torch.bfloat16)])
    ties = (halves[1:] + halves[:-1]) / 2
    x = torch.stack([halves[1:], ties, ties * (1 + 2**-22), ties * (1 - 2**-22)]).to(device, source)
    (result,) = regroup_pooled_embeddings([x], [["a"]], [[x.shape[1]]], [["a"]], out_dtype)
    assert torch.equal(result.isnan(), x.isnan())
    assert_same_bits(result[~x.isnan()], x.to(out_dtype)[~x.isnan()])


@pytest.mark.parametrize(
    ("dtypes", "out_dtype"),
    [
        ([torch.float32] * 3, torch.int32),
        ([torch.float32] * 3, torch.bool),
        ([torch.float32] * 3, torch.complex64),
        ([torch.int32] * 3, torch.bfloat16),
        ([torch.int32, torch.bfloat16, torch.int32], torch.float64),
        ([torch.float16, torch.bfloat16, torch.float64], torch.float16),
    ],
    ids=str,
)
def test_cast_follows_promotion(dtypes, out_dtype, device):
    check(*with_reference(out_dtype=out_dtype), values_for(4, device, dtypes))


def test_cast_to_float8(device):
    check_values(*with_reference(out_dtype=torch.float8_e4m3fn), values_for(4, device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16], ids=str)
def test_strides(layout, out_dtype, device):
    values = values_for(19, device, layout=layout)
    check(*with_reference(out_dtype=out_dtype), values, layout=layout)


def test_constants_unused_results_and_unread_inputs(device):
    check(*with_reference(), values_for(4, device), constants=[0], unused=[2])
    check(*with_reference(groups=[["c"]]), values_for(4, device))


def test_no_groups(device):
    assert RegroupPooledEmbeddings(KEYS, LENGTHS, [])(values_for(2, device)) == []


@pytest.mark.parametrize("count", COUNTS)
def test_many_inputs(count, device):
    values = list(data((count * 2, 3), device).split(2))
    check(*random_groups([[3]] * count, count // 50), values)


@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16, torch.float64], ids=str)
def test_same_bits_at_any_thread_count(out_dtype, device):
    lengths = [WIDTHS[:22], [64] * 4, [129, 3]]
    values = values_for(
        601, device, [torch.float32, torch.bfloat16, torch.float16], lengths=lengths
    )
    check_thread_counts(*random_groups(lengths, 3, out_dtype), values)


def test_second_order(device):
    lengths = [[1, 2, 1], [1, 0, 2], [1]]
    module = RegroupPooledEmbeddings(KEYS, lengths, GROUPS[:3])
    check_second_order(module, values_for(2, device, lengths=lengths))


def test_opcheck(device):
    arguments = as_leaves(values_for(4, device)), *plan_regroup(KEYS, LENGTHS, GROUPS[:3])
    torch.library.opcheck(torch.ops.embmods.regroup_pooled_embeddings, (*arguments, torch.float64))


@pytest.mark.parametrize(
    ("keys", "lengths", "groups", "error", "message"),
    [
        ([["a"]], [[1]], [["a", "b"]], ValueError, r"groups\[0\]\[1\] is 'b', expected"),
        ([["a"], ["a"]], [[1], [1]], [], ValueError, r"keys\[1\]\[0\] repeats 'a'"),
        ([["a"]], [[1], [1]], [], ValueError, "lengths has 2 lists, expected 1"),
        ([["a"]], [[1, 1]], [], ValueError, r"lengths\[0\] has 2 entries, expected 1"),
        ([["a"]], [[-1]], [], ValueError, r"lengths\[0\]\[0\] is -1"),
        (["ab"], [[1, 1]], [], TypeError, r"keys\[0\] is 'ab', expected a list"),
        ([["a"]], [[1]], ["a"], TypeError, r"groups\[0\] is 'a', expected a list"),
    ],
)
def test_bad_settings(keys, lengths, groups, error, message):
    with pytest.raises(error, match=message):
        RegroupPooledEmbeddings(keys, lengths, groups)


def test_bad_out_dtype(device):
    for out_dtype in (torch.qint8, torch.bits8, -1, 100):
        with pytest.raises(TypeError, match=r"out_dtype is \w+, expected a bool"):
            regroup_pooled_embeddings(values_for(2, device), KEYS, LENGTHS, GROUPS, out_dtype)
    with pytest.raises(TypeError, match="out_dtype is 'half', expected"):
        RegroupPooledEmbeddings(KEYS, LENGTHS, GROUPS, "half")


def test_bad_values(device):
    a, b, c = values_for(4, device)
    for values, message in [
        ([a, b], "values has 2 entries, expected 3"),
        ([a, b[:3], c], r"values\[1\] has batch size 3, expected 4"),
        ([a, b, c[:, 1:]], r"values\[2\] has width 7, expected 8"),
        ([a, b[0], c], r"values\[1\] has 1 dimensions, expected 2"),
        ([a, b, c.to("meta")], r"values\[2\] is on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            RegroupPooledEmbeddings(KEYS, LENGTHS, GROUPS)(values)
