"""A variable batch in one fused lookup, against FBGEMM's own handling of it."""

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import KeyedJaggedTensor
from torchrec.distributed import batched_embedding_kernel as stock
from torchrec.distributed.embedding_types import (
    EmbeddingComputeKernel,
    GroupedEmbeddingConfig,
    ShardedEmbeddingTable,
)
from torchrec.distributed.types import ShardedTensorMetadata, ShardMetadata
from torchrec.modules.embedding_configs import DataType, PoolingType

from embmods.torchrec._lookup import BatchedFusedEmbeddingBag
from tests.torchrec_model import library_calls

ROWS = 10
TABLES = {"t0": (8, ["a", "b"]), "t1": (12, ["c"])}
BAGS_PER_RANK = {
    "uneven": [[3, 1, 2], [1, 1, 1], [2, 5, 4]],
    "a rank without bags": [[2, 0], [1, 0], [3, 0]],
    "a feature without bags": [[2, 1], [0, 0], [1, 4]],
    "one rank": [[4], [1], [2]],
}
SETTINGS = {
    "sum": ("SUM", False, {}),
    "mean": ("MEAN", False, {}),
    "weighted": ("SUM", True, {}),
    "adagrad": ("SUM", False, {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}),
    "float16 results": ("SUM", False, {"output_dtype": SparseType.FP16}),
    "float16 tables": ("SUM", False, {"stochastic_rounding": False}, DataType.FP16),
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    """The lookup's optimizer holds sharded tensors, which need a process group."""
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    yield
    dist.destroy_process_group()


def table(name, dim, features):
    whole = ShardMetadata([0, 0], [ROWS, dim], "rank:0/cpu")
    return ShardedEmbeddingTable(
        ROWS,
        dim,
        name,
        feature_names=features,
        embedding_names=features,
        local_rows=ROWS,
        local_cols=dim,
        compute_kernel=EmbeddingComputeKernel.FUSED,
        local_metadata=whole,
        global_metadata=ShardedTensorMetadata([whole], torch.Size([ROWS, dim])),
    )


def lookup(kind, pooling, weighted, fused_params, dtype=DataType.FP32):
    torch.manual_seed(0)
    tables = [table(name, *shape) for name, shape in TABLES.items()]
    config = GroupedEmbeddingConfig(
        dtype,
        PoolingType(pooling),
        weighted,
        False,
        EmbeddingComputeKernel.FUSED,
        tables,
        {"learning_rate": 0.5, **fused_params},
    )
    return kind(config, device=torch.device("cpu"))


def train_once(kernel, bags_per_rank, weighted):
    torch.manual_seed(1)
    lengths = torch.randint(4, (sum(map(sum, bags_per_rank)),))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    weights = torch.rand(len(ids), requires_grad=True) if weighted else None
    pooled = kernel(
        KeyedJaggedTensor(list("abc"), ids, weights, lengths, stride_per_key_per_rank=bags_per_rank)
    )
    pooled.backward(torch.randn_like(pooled))
    return pooled, kernel.split_embedding_weights(), weights.grad if weighted else None


@pytest.mark.parametrize("bags", BAGS_PER_RANK)
@pytest.mark.parametrize("settings", SETTINGS)
def test_results_and_updates_are_fbgemms_bit_for_bit(settings, bags):
    expected, found = (
        train_once(lookup(kind, *SETTINGS[settings]), BAGS_PER_RANK[bags], SETTINGS[settings][1])
        for kind in (stock.BatchedFusedEmbeddingBag, BatchedFusedEmbeddingBag)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_fbgemm_sees_an_ordinary_batch():
    for kind in stock.BatchedFusedEmbeddingBag, BatchedFusedEmbeddingBag:
        kernel = lookup(kind, *SETTINGS["sum"])
        calls = library_calls(lambda: train_once(kernel, BAGS_PER_RANK["uneven"], False))  # noqa: B023
        assert ("fbgemm::generate_vbe_metadata" in calls) == (kind is not BatchedFusedEmbeddingBag)
