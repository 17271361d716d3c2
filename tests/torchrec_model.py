"""A small TorchRec model and its batches, for the tests of `accelerate`."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules.regroup import KTRegroupAsDict

FEATURES = ["d", "b", "a", "c"]  # not in the tables' order
GROUPS = [["c", "a@t0", "d"], ["b", "a@t2", "c"]]  # every key once, and "c" twice
ROWS = 20


def tables(pooling="SUM", is_weighted=False, scale=1):
    """Two features share table t0, and two tables share feature "a"."""
    specs = [(8, ["a", "b"]), (16, ["c"]), (8, ["a"]), (24, ["d"])]
    configs = [
        EmbeddingBagConfig(
            name=f"t{t}",
            num_embeddings=ROWS,
            embedding_dim=dim * scale,
            feature_names=features,
            pooling=PoolingType(pooling),
        )
        for t, (dim, features) in enumerate(specs)
    ]
    return EmbeddingBagCollection(configs, is_weighted=is_weighted)


class Model(nn.Module):
    def __init__(self, groups=GROUPS, pooling="SUM", is_weighted=False, scale=1):
        super().__init__()
        self.sparse = tables(pooling, is_weighted, scale)
        self.regroup = KTRegroupAsDict(groups, ["user", "item"])
        width = {"a@t0": 8, "b": 8, "c": 16, "a@t2": 8, "d": 24}
        self.user, self.item = (nn.Linear(scale * sum(width[key] for key in g), 3) for g in groups)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        groups = self.regroup([self.sparse(features)])
        return self.user(groups["user"]) * self.item(groups["item"])


def batch(seed, variable=True, size=6, is_weighted=False):
    """`variable` is a flag, or each feature's number of distinct bags."""
    generator = torch.Generator().manual_seed(seed)

    def draw(high, count):
        return torch.randint(high, (count,), generator=generator)

    strides = (draw(size, len(FEATURES)) + 1).tolist() if variable else [size] * len(FEATURES)
    if isinstance(variable, list):
        strides = variable
    lengths = draw(3, sum(strides)) + 1
    values = draw(ROWS, int(lengths.sum()))
    weights = torch.rand(len(values), generator=generator) if is_weighted else None
    if not variable:
        return KeyedJaggedTensor(FEATURES, values, weights, lengths)
    return KeyedJaggedTensor(
        FEATURES,
        values,
        weights,
        lengths,
        stride_per_key_per_rank=[[stride] for stride in strides],
        inverse_indices=(FEATURES, torch.stack([draw(stride, size) for stride in strides])),
    )


def library_calls(step):
    """The operators of FBGEMM and of embmods that `step` runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return {e.name for e in profile.events() if e.name.startswith(("fbgemm::", "embmods::"))}


def fbgemm_copies(calls):
    """Those of FBGEMM's that embmods is meant to replace."""
    kinds = ("index_select_dim0", "permute_pooled", "permute_multi", "generate_vbe_metadata")
    return {name for name in calls if name.startswith("fbgemm") and any(k in name for k in kinds)}
