"""Train a sharded TorchRec model with embmods, calibrate it across ranks, and resume it.

    torchrun --standalone --nproc-per-node 2 examples/train_torchrec.py --checkpoints checkpoints

It uses NCCL where there are GPUs, and gloo otherwise. The clicks are synthetic. Run it again with
more --epochs and it continues from its last checkpoint.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import embmods
import embmods.torchrec

USER_FEATURES, ITEM_FEATURES = ["user", "country"], ["item", "category"]
FEATURES = USER_FEATURES + ITEM_FEATURES
ROWS, DIM, USERS_PER_BATCH, ITEMS_PER_USER = 200, 16, 64, 16
KEPT_NEGATIVES = 0.25  # the share of the examples without a click that training sees
EFFECTS = torch.randn(len(FEATURES), ROWS, generator=torch.Generator().manual_seed(0)) * 0.7


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(ROWS, DIM, name=f, feature_names=[f]) for f in FEATURES]
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.regroup = KTRegroupAsDict([USER_FEATURES, ITEM_FEATURES], ["user", "item"])
        self.user = nn.Linear(DIM * len(USER_FEATURES), DIM)
        self.item = nn.Linear(DIM * len(ITEM_FEATURES), DIM)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(DIM, 1))

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        groups = self.regroup([self.sparse(features)])
        return self.head(self.user(groups["user"]) + self.item(groups["item"])).squeeze(1)


def draw_batch(step: int, downsample: bool) -> tuple[KeyedJaggedTensor, Tensor]:
    """A variable batch: a user's features are sent once, however many items the user saw."""
    generator = torch.Generator().manual_seed(1 + step * dist.get_world_size() + dist.get_rank())
    user_of = torch.arange(USERS_PER_BATCH).repeat_interleave(ITEMS_PER_USER)
    users = torch.randint(ROWS, (len(USER_FEATURES), USERS_PER_BATCH), generator=generator)
    items = torch.randint(ROWS, (len(ITEM_FEATURES), len(user_of)), generator=generator)
    logits = EFFECTS.gather(1, torch.cat([users[:, user_of], items])).sum(dim=0) - 3
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    if downsample:
        kept = (labels == 1) | (torch.rand(len(labels), generator=generator) < KEPT_NEGATIVES)
        user_of, items, labels = user_of[kept], items[:, kept], labels[kept]
    rows = [user_of] * len(users) + [torch.arange(len(labels))] * len(items)
    ids = torch.cat([*users, *items])
    features = KeyedJaggedTensor(
        FEATURES,
        ids,
        lengths=torch.ones_like(ids),
        stride_per_key_per_rank=[[len(feature)] for feature in (*users, *items)],
        inverse_indices=(FEATURES, torch.stack(rows)),
    )
    return features, labels


def shard(model: nn.Module, device: torch.device) -> DistributedModelParallel:
    optimizer = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    sharders = [EmbeddingBagCollectionSharder(fused_params=optimizer)]
    by_columns = ParameterConstraints(["column_wise"], ["fused"], min_partition=DIM // 2)
    whole = ParameterConstraints(["table_wise"], ["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), device.type),
        constraints={f: by_columns if f in ITEM_FEATURES else whole for f in FEATURES},
    )
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


@torch.no_grad()
def evaluate(model: nn.Module, calibration: nn.Module, device: torch.device) -> str:
    """Compare predictions with fresh traffic, which is not down-sampled."""
    batches = [draw_batch(10**6 + step, downsample=False) for step in range(20)]
    logits = torch.cat([model(features.to(device)) for features, _ in batches])
    labels = torch.cat([labels for _, labels in batches]).to(device)
    rates = [logits.sigmoid(), calibration(logits)]
    losses = [nn.functional.binary_cross_entropy(rate, labels) for rate in rates]
    means = torch.stack([value.mean() for value in (labels, *rates, *losses)])
    dist.all_reduce(means)
    return (
        "click rate {:.4f}, predicted {:.4f} raw and {:.4f} calibrated; "
        "log loss {:.4f} raw and {:.4f} calibrated"
    ).format(*(means / dist.get_world_size()).tolist())


def resume(parts: dict[str, Any], folder: Path) -> int:
    """Load the newest checkpoint, if there is one, and return how many epochs it has behind it."""
    # A checkpoint's .metadata is written last, so one that was interrupted has none.
    finished = [int(file.parent.suffix[1:]) for file in folder.glob("epoch.*/.metadata")]
    if not finished:
        return 0
    checkpoint.load(parts, checkpoint_id=folder / f"epoch.{max(finished)}")
    report(f"resumed after epoch {max(finished)}")
    return max(finished)


def train(folder: Path, epochs: int, steps: int, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    model = embmods.torchrec.accelerate(shard(ClickModel(), device))
    report(f"accelerated: {embmods.torchrec.replaced(model)}")
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = CombinedOptimizer(
        [
            model.fused_optimizer,
            KeyedOptimizerWrapper(dense, lambda p: torch.optim.Adagrad(p, 0.05)),
        ]
    )
    # The decay forgets what the model predicted before it had learnt.
    calibration = embmods.HistogramBinningCalibration(
        positive_weight=KEPT_NEGATIVES, decay=0.98, device=device
    )
    parts = {"model": model, "optimizer": optimizer, "calibration": calibration}
    for epoch in range(resume(parts, folder), epochs):
        for step in range(epoch * steps, (epoch + 1) * steps):
            features, labels = (part.to(device) for part in draw_batch(step, downsample=True))
            logits = model(features)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()
            calibration.update(logits.detach(), labels, downsampled=True, refit=False)
        calibration.sync()  # afterwards every rank holds the counts of all, so one copy is saved
        checkpoint.save(parts, checkpoint_id=folder / f"epoch.{epoch + 1}")
        report(f"epoch {epoch + 1}: {evaluate(model, calibration, device)}")
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder all ranks see")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100, help="in each epoch")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun, as --help shows")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args.checkpoints, args.epochs, args.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
