"""Two gloo ranks must end with the tables of one process that saw all their data."""

import math
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from calibration_reference import FBGEMM_RULE, fitted
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from embmods import HistogramBinningCalibration


class Model(nn.Module):
    def __init__(self, calibration):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))
        self.calibration = calibration

    def forward(self, logits, values):
        return self.calibration(logits + self.bias, values)


def train(rank, calibration, single, under_ddp=True, sync_after=(0, 3, 4, 8)):
    """Give ``calibration`` this rank's uneven share of each batch, and ``single`` all of it."""
    model = DistributedDataParallel(Model(calibration)) if under_ddp else Model(calibration)
    share = slice(70) if rank == 0 else slice(70, None)
    for step in range(9):
        logits, values = torch.randn(200), torch.randint(3, (200,))
        labels, weights = (logits - 1).sigmoid().bernoulli(), torch.rand(200)
        model(logits[share], values[share]).sum().backward()
        logits[-1] = math.nan
        calibration.update(logits[share], labels[share], values[share], weights=weights[share])
        single.update(logits, labels, values, weights=weights)
        if step in sync_after:
            for _ in range(2):
                calibration.sync()
                # `single` never syncs, so it keeps the signature of the rank that it lives on.
                expected = single.state_dict() | {"counted_by": torch.tensor(0)}
                assert_close(calibration.state_dict(), expected)


def check_uneven_inputs(rank):
    def count_under_join(broadcast_buffers):
        calibration = HistogramBinningCalibration()
        model = DistributedDataParallel(Model(calibration), broadcast_buffers=broadcast_buffers)
        with model.join():
            for _ in range(2 + rank):
                model(torch.zeros(4), None).sum().backward()
                calibration.update(torch.zeros(4), torch.ones(4), refit=False)
        calibration.sync()
        return calibration.bin_num_examples.sum()

    assert count_under_join(broadcast_buffers=False) == 20
    with pytest.raises(RuntimeError, match="broadcast_buffers=False"):
        count_under_join(broadcast_buffers=True)


def run_rank(rank, rendezvous, pickled_by_parent):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    early = HistogramBinningCalibration()
    early.update(torch.zeros(1 + rank), torch.zeros(1 + rank))
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    early.sync()
    assert early.bin_num_examples.sum() == 3

    for settings in [{}, {"decay": 0.8}, FBGEMM_RULE]:
        calibration, single = (
            HistogramBinningCalibration(200, num_segments=2, **settings) for _ in range(2)
        )
        train(rank, calibration, single)
        train(rank, calibration, single, under_ddp=False)

        # A checkpoint replaces unshared counts, and its own count once.
        calibration.update(torch.zeros(5), torch.ones(5))
        calibration.load_state_dict(single.state_dict())
        train(rank, calibration, single, sync_after=[8])

        # So do tables that are copied in after a reset.
        calibration.update(torch.zeros(5), torch.ones(5))
        for module in (calibration, single):
            module.reset()
            module.bin_num_examples.fill_(3)
        train(rank, calibration, single, sync_after=[8])

    train(rank, pickle.loads(pickled_by_parent), pickle.loads(pickled_by_parent))

    check_uneven_inputs(rank)

    groups, alone = [dist.new_group([0]), dist.new_group([1])], HistogramBinningCalibration()
    alone.update(torch.zeros(1 + rank), torch.zeros(1 + rank))
    alone.sync(groups[rank])
    assert alone.bin_num_examples.sum() == 1 + rank
    with pytest.raises(ValueError, match=r"group has the ranks \[0, 1\]"):
        alone.sync()
    dist.destroy_process_group()


def test_two_ranks_hold_the_tables_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    arguments = ((tmp_path / "rendezvous").as_uri(), pickle.dumps(fitted({"num_segments": 2})))
    torch.multiprocessing.spawn(run_rank, arguments, nprocs=2)
