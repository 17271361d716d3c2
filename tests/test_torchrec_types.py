"""KeyedTensors into a regroup, and JaggedTensors into FBGEMM's real lookups."""

import pytest
import torch
import torch.nn.functional as F
import torchrec.fx
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import JaggedTensor, KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.types import DataType

from embmods.torchrec import accelerate, combine_jagged_tensors, regroup_keyed_tensors

GROUPS = [["c", "a"], ["b", "c", "c"]]
ROWS, DIMS = 30, [8, 16, 8]


def keyed(others=(5,), key_dim=1, **widths):
    shape = list(others)
    shape.insert(key_dim, sum(widths.values()))
    return KeyedTensor(list(widths), list(widths.values()), torch.randn(shape), key_dim)


def plain_regroup(keyed_tensors, groups):
    part = {key: value for tensor in keyed_tensors for key, value in tensor.to_dict().items()}
    return [torch.cat([part[key] for key in g], keyed_tensors[0].key_dim()) for g in groups]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("others", "key_dim"), [((5,), 1), ((0,), 1), ((5,), 0), ((), 0), ((2, 3), 1), ((2, 0), 2)]
)
def test_regroup_along_any_key_dim(others, key_dim):
    tensors = [keyed(others, key_dim, a=2, b=3), keyed(others, key_dim, unused=1, c=4)]
    assert_same(regroup_keyed_tensors(tensors, GROUPS), plain_regroup(tensors, GROUPS))


@pytest.mark.parametrize("emb_dtype", [None, DataType.FP16, DataType.BF16])
@pytest.mark.parametrize("key_dim", [0, 1])
def test_accelerated_module_equals_torchrecs(key_dim, emb_dtype):
    tensors = [keyed((5,), key_dim, a=2, b=3), keyed((5,), key_dim, c=4)]
    plain, fast = (KTRegroupAsDict(GROUPS, ["x", "y"], emb_dtype) for _ in range(2))
    assert_same(accelerate(fast)(tensors), plain(tensors))


def test_of_a_repeated_key_the_last_counts_as_in_torchrec():
    tensors = [keyed(a=2, c=3), keyed(b=1, c=4)]
    plain, fast = (KTRegroupAsDict(GROUPS, ["x", "y"]) for _ in range(2))
    assert_same(accelerate(fast)(tensors), plain(tensors))


def test_the_plan_follows_keys_that_change():
    regroup = accelerate(KTRegroupAsDict(GROUPS, ["x", "y"]))
    edited = keyed(a=2, b=2, c=3)
    for tensors in [keyed(b=2, a=2, c=3)], [keyed(b=3, a=2, c=2)], [keyed(b=3), keyed(a=2, c=2)]:
        assert_same(list(regroup(tensors).values()), plain_regroup(tensors, GROUPS))
    for _ in range(2):
        edited.keys().reverse()
        fresh = KeyedTensor(edited.keys(), edited.length_per_key(), edited.values())
        assert_same(list(regroup([edited]).values()), plain_regroup([fresh], GROUPS))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([keyed(a=1, b=1)], r"groups\[0\]\[0\] is 'c'"),
        ([keyed(a=1, b=1), keyed(key_dim=0, c=5)], r"keyed_tensors\[1\] has key_dim 0"),
        ([keyed((2, 3), a=1, b=1), keyed((3, 2), c=5)], r"keyed_tensors\[1\] .* \[3, 2\]"),
        ([KeyedTensor(list("abc"), [1, 1], torch.ones(1, 2))], "has 2 lengths, expected 3"),
        ([keyed(a=1, b=1), keyed((4,), c=1)], r"\[1\]"),
    ],
)
def test_regroup_refuses(tensors, message):
    with pytest.raises(ValueError, match=message):
        regroup_keyed_tensors(tensors, GROUPS)


def jagged(bags, layout="lengths", weighted=False):
    lengths = torch.randint(4, (bags,))
    values = torch.randint(ROWS, (int(lengths.sum()),))
    weights = torch.rand(len(values)) if weighted else None
    if layout == "lengths":
        return JaggedTensor(values, weights, lengths=lengths)
    return JaggedTensor(values, weights, offsets=F.pad(lengths.cumsum(0), (1, 0)))


def pool_each(features, tables):
    return [
        F.embedding_bag(
            f.values(),
            table,
            f.offsets(),
            mode="sum",
            per_sample_weights=f.weights_or_none(),
            include_last_offset=True,
        )
        for f, table in zip(features, tables, strict=True)
    ]


def training_tbe():
    specs = [(ROWS, dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for dim in DIMS]
    tbe = SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=0.5)
    return tbe, [table.clone().requires_grad_() for table in tbe.split_embedding_weights()]


FEATURE_KINDS = {
    "lengths": [("lengths", False)] * 3,
    "weighted offsets": [("offsets", True)] * 3,
    "mixed": [("offsets", False), ("lengths", True), ("offsets", False)],
}


@pytest.mark.parametrize("kind", FEATURE_KINDS)
def test_training_tbe_pools_and_learns_as_each_table_alone(kind):
    features = [jagged(7, *settings) for settings in FEATURE_KINDS[kind]]
    tbe, tables = training_tbe()
    found = tbe(*combine_jagged_tensors(features))
    expected = torch.cat(pool_each(features, tables), dim=1)
    torch.testing.assert_close(found, expected)
    gradient = torch.randn_like(found)
    torch.autograd.backward([found, expected], [gradient, gradient])
    stepped = [table.detach() - 0.5 * table.grad for table in tables]
    torch.testing.assert_close(tbe.split_embedding_weights(), stepped)


@pytest.mark.parametrize("kind", FEATURE_KINDS)
def test_quantized_tbe_pools_as_each_table_alone(kind):
    features = [jagged(7, *settings) for settings in FEATURE_KINDS[kind]]
    specs = [("", ROWS, dim, SparseType.INT8, EmbeddingLocation.HOST) for dim in DIMS]
    packed = [
        torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(torch.randn(ROWS, dim), 8)
        for dim in DIMS
    ]
    tbe = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs,
        device="cpu",
        output_dtype=SparseType.FP32,
        weight_lists=[(rows[:, :-4], rows[:, -4:]) for rows in packed],
    )
    scales_and_biases = [rows[:, -4:].contiguous().view(torch.float16).float() for rows in packed]
    tables = [
        r[:, :-4] * s[:, :1] + s[:, 1:] for r, s in zip(packed, scales_and_biases, strict=True)
    ]
    found = tbe(*combine_jagged_tensors(features, index_dtype=torch.int32))
    torch.testing.assert_close(found, torch.cat(pool_each(features, tables), dim=1))


def test_unequal_batches_are_refused_filled_up_or_passed_on():
    features = [jagged(bags, "offsets") for bags in (4, 2, 6)]  # 12 bags would pass for 3 x 4
    tbe, tables = training_tbe()
    each = pool_each(features, tables)
    with pytest.raises(ValueError, match=r"features\[1\] has 2 bags, expected 4"):
        combine_jagged_tensors(features)
    filled = torch.cat([F.pad(pooled, (0, 0, 0, 6 - len(pooled))) for pooled in each], dim=1)
    torch.testing.assert_close(tbe(*combine_jagged_tensors(features, batch_size=6)), filled)
    inputs = combine_jagged_tensors(features, variable_batch=True)
    found = tbe(*inputs, batch_size_per_feature_per_rank=[[4], [2], [6]])
    torch.testing.assert_close(found.flatten(), torch.cat([pooled.flatten() for pooled in each]))


class Both(torch.nn.Module):
    def forward(self, features: list[JaggedTensor], pooled: list[KeyedTensor]):
        return combine_jagged_tensors(features), regroup_keyed_tensors(pooled, [["b", "a"]])


@pytest.mark.parametrize("convert", [torch.jit.script, torchrec.fx.symbolic_trace])
def test_the_functions_script_and_trace(convert):
    inputs = [jagged(3), jagged(3, weighted=True)], [keyed(a=1, b=2)]
    assert_same(convert(Both())(*inputs), Both()(*inputs))
