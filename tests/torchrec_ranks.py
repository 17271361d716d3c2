"""What each of two gloo ranks does for test_torchrec_sharded.py, which judges the records."""

import copy
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from embmods.torchrec import accelerate, replaced
from examples import train_torchrec
from tests.torchrec_model import GROUPS, Model, batch, library_calls

PLANS = {
    "table-wise": [plans.table_wise(rank=rank) for rank in (1, 0, 1, 0)],
    "column-wise": [plans.column_wise(ranks=ranks) for ranks in ([0, 1], [1, 0], [1], [1, 0, 1])],
    "mixed": [
        plans.table_wise(rank=1),
        plans.column_wise(ranks=[1, 0]),
        plans.row_wise(),
        plans.row_wise(),
    ],
    "replicated": [plans.data_parallel(), plans.column_wise(ranks=[1, 0])] * 2,
    "grid": [
        plans.grid_shard(host_indexes=hosts) for hosts in ([0, 1], [1, 0] * 2, [0, 1], [1, 0] * 3)
    ],
}
CASES = {plan: (plan, False) for plan in PLANS} | {
    "table-wise, variable": ("table-wise", True),
    "column-wise, variable": ("column-wise", True),
    "mixed, variable": ("mixed", [3, 1, 5, 2]),  # on gloo, row-wise needs the same on all ranks
}


def shard(plan, groups=GROUPS, prepare=lambda model: model, seed=0):
    torch.manual_seed(seed)
    # The mean of a row-wise table is taken in a callback of the awaitable.
    pooling = "MEAN" if plan == "mixed" else "SUM"
    scale = 32 if plan == "grid" else 1  # a grid's blocks are 128 columns wide
    model = prepare(Model(groups, pooling, scale=scale))
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})
    tables = plans.construct_module_sharding_plan(
        model.sparse,
        {f"t{t}": place for t, place in enumerate(PLANS[plan])},
        sharder,
        local_size=1,
        device_type="cpu",
    )
    for table in tables.values():
        if table.sharding_type != "data_parallel":
            table.compute_kernel = "fused"
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": tables}), sharders=[sharder]
    )


def my_batch(step, variable):
    return batch(2 * step + dist.get_rank(), variable)


def weights(model):
    """This rank's part of the state."""
    return {
        key: [part.tensor.clone() for part in value.local_shards()]
        if isinstance(value, ShardedTensor)
        else value.clone()
        for key, value in model.state_dict().items()
    }


def train(model, variable, steps=range(4)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    outputs = []
    for step in steps:
        optimizer.zero_grad()
        output = model(my_batch(step, variable))
        (output - 1).square().mean().backward()
        optimizer.step()
        outputs.append(output.detach())
    return outputs


def record_training(model, variable, accelerate_at=None):
    record = {"initial": weights(model), "outputs": []}
    for step in range(4):
        if step == accelerate_at:
            accelerate(accelerate(model))
        record["outputs"] += train(model, variable, [step])
    record["weights"] = weights(model)
    record["optimizer"] = list(model.fused_optimizer.state_dict()["state"])
    record["calls"] = library_calls(lambda: train(model, variable, [4]))
    record["replaced"] = replaced(model)
    return record


def record_checkpoint(folder, saver, loader):
    train(saver, True)
    checkpoint.save(saver.state_dict(), checkpoint_id=folder)
    before, state = weights(loader), loader.state_dict()
    checkpoint.load(state, checkpoint_id=folder)
    loader.load_state_dict(state)
    return {
        "before": before,
        "weights": [weights(saver), weights(loader)],
        "outputs": [train(model, True, [5, 6]) for model in (saver, loader)],
    }


def record_unused_key():
    model = accelerate(shard("column-wise", [["c", "a@t0"], ["b", "a@t2"]]))
    before = weights(model)
    train(model, True)
    return before, weights(model)


def record_stages(model):
    """Call the stages one by one, as a hand-written pipeline does."""
    sparse = model.module.sparse
    context = sparse.create_context()
    features = sparse.input_dist(context, my_batch(0, True)).wait().wait()
    results = []

    def finish():
        results.append(sparse.output_dist(context, sparse.compute(context, features)).wait())

    return {"calls": library_calls(finish), "values": results[0].values().detach()}


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features):
        output = self.model(features)
        return (output - 1).square().mean(), output.detach()


def record_pipeline(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    pipeline = TrainPipelineSparseDist(WithLoss(model.module), optimizer, torch.device("cpu"))
    batches = (my_batch(step, True) for step in range(3))
    outputs = []
    calls = library_calls(lambda: outputs.extend(pipeline.progress(batches) for _ in range(3)))
    return {"outputs": outputs, "calls": calls, "pipelined": len(pipeline._pipelined_modules)}


def record_rebuilt_permutes():
    model = accelerate(shard("column-wise"))
    model.module.sparse._update_output_dist()  # the step of resharding that makes new permutes
    return record_training(model, False)


def record_foreign_callback():
    model = shard("column-wise")
    model.module.sparse._output_dists[0]._callbacks.append(torch.neg)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerate(model)
    return [str(warning.message) for warning in caught], replaced(model)


def record_copy():
    sparse = accelerate(shard("column-wise")).module.sparse
    group = dist.group.WORLD  # which cannot be copied, with or without embmods
    twin = copy.deepcopy(sparse, {id(group): group})
    return replaced(twin), [m(my_batch(0, True)).values().detach() for m in (sparse, twin)]


def record_example(folder):
    def train_until(epochs, name):
        parts = train_torchrec.train(folder / name, epochs, 5, torch.device("cpu"))
        return weights(parts["model"]), parts["calibration"](torch.linspace(-4, 4, 9))

    first_half = train_until(1, "interrupted")
    (folder / "interrupted" / "epoch.7").mkdir(exist_ok=True)  # a save that did not finish
    return first_half, train_until(2, "interrupted"), train_until(2, "straight")


def run(folder):
    records = {}
    for case, (plan, variable) in CASES.items():
        records[case] = {
            when: record_training(shard(plan), variable, step)
            for when, step in [("never", None), ("at once", 0), ("mid-run", 2)]
        }
    for plan in "table-wise", "column-wise":
        records["checkpoint", plan] = [
            record_checkpoint(folder / f"{plan}-1", shard(plan), accelerate(shard(plan, seed=1))),
            record_checkpoint(folder / f"{plan}-2", accelerate(shard(plan)), shard(plan, seed=1)),
        ]
    records["before sharding"] = record_training(shard("column-wise", prepare=accelerate), True, 0)
    records["unused key"] = record_unused_key()
    for name, record in ("stages", record_stages), ("pipeline", record_pipeline):
        records[name] = [record(shard("column-wise")), record(accelerate(shard("column-wise")))]
    records["rebuilt"] = record_rebuilt_permutes()
    records["foreign"] = record_foreign_callback()
    records["copy"] = record_copy()
    records["example"] = record_example(folder)
    return records


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", None, timedelta(seconds=120), 2, rank, store)
    torch.save(run(folder), folder / f"{rank}.pt")
    dist.destroy_process_group()
