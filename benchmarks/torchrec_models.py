"""Whole TorchRec models on the CPU, plain and accelerated: python -m benchmarks.torchrec_models

Both models get the same weights and batches. Their outputs are compared over a few steps, then
their calls alternate. The Markdown table gives the median milliseconds, plain → accelerated.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.regroup import KTRegroupAsDict

from embmods.torchrec import accelerate

DIM, RANKS, LEARNING_RATE = 64, 2, 0.01
MODELS = {  # name: (variable batch, regroup)
    "variable batch, regroup": (True, True),
    "variable batch": (True, False),
    "regroup": (False, True),
    "neither": (False, False),
}


class Model(nn.Module):
    """Two linear towers on alternate features, or without the regroup one tower on all of them."""

    def __init__(self, features: list[str], rows: int, regroup: bool) -> None:
        super().__init__()
        self.sparse = EmbeddingBagCollection(
            [EmbeddingBagConfig(rows, DIM, name=f, feature_names=[f]) for f in features]
        )
        groups = [features[0::2], features[1::2]] if regroup else [features]
        self.regroup = KTRegroupAsDict(groups, ["user", "item"]) if regroup else None
        self.towers = nn.ModuleList(nn.Linear(DIM * len(group), 16) for group in groups)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        pooled = self.sparse(features)
        groups = self.regroup([pooled]).values() if self.regroup else [pooled.values()]
        towers = [tower(group) for tower, group in zip(self.towers, groups, strict=True)]
        return (towers[0] * towers[-1]).sum(dim=1)


def shard(model: Model, sharding: str) -> nn.Module:
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": LEARNING_RATE})
    places = {
        name: sharding_plan.table_wise(rank=t // 2 % RANKS)  # each gets user and item features
        if sharding == "table-wise"
        else sharding_plan.column_wise(ranks=list(range(RANKS)))
        for t, name in enumerate(model.sparse.embedding_bags)
    }
    tables = sharding_plan.construct_module_sharding_plan(
        model.sparse, places, sharder, local_size=RANKS, device_type="cpu"
    )
    for table in tables.values():
        table.compute_kernel = "fused"
    plan = ShardingPlan({"sparse": tables})
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=[sharder]
    )


def batches(
    features: list[str], rows: int, size: int, variable: bool
) -> Callable[[], KeyedJaggedTensor]:
    """A KeyedJaggedTensor caches what it computes, so each call must get a new one."""
    # In a variable batch, every second feature belongs to a user who has eight examples.
    strides = [max(size // 8, 1) if variable and f % 2 == 0 else size for f in range(len(features))]
    lengths = torch.randint(1, 4, (sum(strides),))
    make = partial(
        KeyedJaggedTensor, features, torch.randint(rows, (int(lengths.sum()),)), lengths=lengths
    )
    if not variable:
        return make
    inverse = torch.stack([torch.randperm(size) % stride for stride in strides])
    per_rank = [[stride] for stride in strides]
    return partial(make, stride_per_key_per_rank=per_rank, inverse_indices=(features, inverse))


def infer(model: nn.Module, features: KeyedJaggedTensor) -> Tensor:
    with torch.no_grad():
        return model(features)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, features: KeyedJaggedTensor
) -> Tensor:
    optimizer.zero_grad()
    output = model(features)
    nn.functional.binary_cross_entropy_with_logits(output, torch.ones_like(output)).backward()
    optimizer.step()
    return output.detach()


def compare(
    steps: Sequence[Callable[..., Tensor]], batch: Callable[[], KeyedJaggedTensor], rounds: int
) -> list[float]:
    """The median milliseconds of the plain and the accelerated step."""
    for _ in range(2):
        plain, fast = (step(batch()) for step in steps)
        torch.testing.assert_close(fast, plain)
    times: list[list[float]] = [[], []]
    for turn in range(rounds):
        for side in (0, 1) if turn % 2 else (1, 0):
            features = batch()
            if dist.is_initialized():
                dist.barrier()
            start = time.perf_counter()
            steps[side](features)
            times[side].append(1000 * (time.perf_counter() - start))
    return [statistics.median(side) for side in times]


def measure(sharding: str, args: argparse.Namespace, rank: int = 0) -> None:
    features = [f"f{f}" for f in range(args.features)]

    def build(regroup: bool) -> nn.Module:
        torch.manual_seed(0)
        model = Model(features, args.rows, regroup)
        return model if sharding == "unsharded" else shard(model, sharding)

    for name, (variable, regroup) in MODELS.items():
        models = [build(regroup), accelerate(build(regroup))]
        optimizers = [torch.optim.SGD(m.parameters(), LEARNING_RATE) for m in models]
        inference = [partial(infer, model) for model in models]
        training = [partial(train, *pair) for pair in zip(models, optimizers, strict=True)]
        torch.manual_seed(1 + rank)
        for size in args.batches:
            batch = batches(features, args.rows, size, variable)
            times = [compare(steps, batch, args.rounds) for steps in (inference, training)]
            cells = [f"{plain:.1f} → {fast:.1f} | {plain / fast:.2f}x" for plain, fast in times]
            if rank == 0:
                print(f"| {sharding} | {name} | {size} | {' | '.join(cells)} |", flush=True)


def measure_on_rank(rank: int, store: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(max(args.threads // RANKS, 1))
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    for sharding in "table-wise", "column-wise":
        measure(sharding, args, rank)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=100)
    parser.add_argument("--rows", type=int, default=1000, help="of each table")
    parser.add_argument("--batches", type=int, nargs="+", default=[128, 1024], help="of each rank")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2, help="of all ranks together")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, torchrec {torchrec.__version__}, {vars(args)}\n")
    print("| sharding | model | batch | inference, ms | gain | training step, ms | gain |")
    print("|---|---|---|---|---|---|---|", flush=True)
    torch.set_num_threads(args.threads)
    measure("unsharded", args)
    os.environ["LOCAL_WORLD_SIZE"] = str(RANKS)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure_on_rank, (f"{folder}/store", args), nprocs=RANKS)


if __name__ == "__main__":
    main()
