"""Sharded models on two gloo ranks. Most tests share one launch of torchrec_ranks.py."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.torchrec_model import fbgemm_copies
from tests.torchrec_ranks import CASES

ROOT = Path(__file__).parents[1]
ON_LOOPBACK = {
    "cwd": ROOT,
    "env": os.environ
    | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "LOCAL_WORLD_SIZE": "1",  # each rank is a host of the grid
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    },
}
SELECT, PERMUTE = "embmods::batch_index_select_dim0", "embmods::permute_pooled_embeddings"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.torchrec_ranks", str(folder)]
    ranks = [subprocess.Popen([*command, str(rank)], **ON_LOOPBACK) for rank in range(2)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture(scope="module", params=[0, 1], ids=["rank 0", "rank 1"])
def records(folder, request):
    return torch.load(folder / f"{request.param}.pt")


def same(a, b):
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0)
    except AssertionError:
        return False
    return True


def assert_trains_like(fast, plain):
    assert same(fast["outputs"][0], plain["outputs"][0])
    torch.testing.assert_close(fast["outputs"], plain["outputs"])
    torch.testing.assert_close(fast["weights"], plain["weights"])
    assert list(fast["weights"]) == list(plain["weights"])
    assert fast["optimizer"] == plain["optimizer"]
    assert fbgemm_copies(plain["calls"])
    assert not fbgemm_copies(fast["calls"])


@pytest.mark.parametrize("when", ["at once", "mid-run"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_trained_weights_equal_the_plain_models(records, case, when):
    fast = records[case][when]
    assert_trains_like(fast, records[case]["never"])
    for key, initial in fast["initial"].items():
        assert len(initial) == 0 or not same(fast["weights"][key], initial), key


@pytest.mark.parametrize("case", CASES)
def test_each_place_is_replaced_and_runs_only_where_needed(records, case):
    plan, variable = CASES[case]
    fast = records[case]["at once"]
    callbacks = [] if plan == "table-wise" else ["permute callbacks"]
    places = {
        "sparse": ["variable batch", "variable lookup", "permute", *callbacks],
        "regroup": ["regroup"],
    }
    assert fast["replaced"] == places
    assert (SELECT in fast["calls"]) == bool(variable)
    assert (PERMUTE in fast["calls"]) == (plan != "table-wise")


@pytest.mark.parametrize("direction", [0, 1], ids=["plain to accelerated", "and back"])
@pytest.mark.parametrize("plan", ["table-wise", "column-wise"])
def test_checkpoints_load_in_both_directions(records, plan, direction):
    record = records["checkpoint", plan][direction]
    assert not same(record["before"], record["weights"][0])
    assert same(*record["weights"])
    torch.testing.assert_close(*record["outputs"])


def test_accelerating_before_sharding_does_not_prevent_it(records):
    assert_trains_like(records["before sharding"], records["column-wise, variable"]["never"])


def test_permutes_that_resharding_rebuilds_are_replaced_again(records):
    assert_trains_like(records["rebuilt"], records["column-wise"]["never"])


def test_a_table_in_no_group_does_not_move(records):
    before, after = records["unused key"]
    unused, used = "sparse.embedding_bags.t3.weight", "sparse.embedding_bags.t1.weight"
    assert len(before[unused]) > 0
    assert same(before[unused], after[unused])
    assert not same(before[used], after[used])


def test_stages_called_by_hand(records):
    plain, fast = records["stages"]
    assert same(fast["values"], plain["values"])
    assert SELECT in fast["calls"]


def test_torchrecs_train_pipeline(records):
    plain, fast = records["pipeline"]
    assert fast["pipelined"] == plain["pipelined"] == 1
    torch.testing.assert_close(fast["outputs"], plain["outputs"])
    assert SELECT in fast["calls"]


def test_an_unknown_callback_is_left_with_a_warning(records):
    (warning,), replaced = records["foreign"]
    assert "left the permute callbacks of sparse" in warning
    assert replaced["sparse"] == ["variable batch", "variable lookup", "permute"]


def test_a_deep_copy_stays_accelerated(records):
    replaced, outputs = records["copy"]
    assert replaced == {"": ["variable batch", "variable lookup", "permute", "permute callbacks"]}
    assert same(*outputs)


def test_the_example_resumes_as_if_it_had_not_stopped(records):
    first_half, resumed, straight = records["example"]
    assert not same(first_half, straight)
    torch.testing.assert_close(resumed, straight)


def test_the_examples_ranks_share_one_calibration(folder):
    calibrated = [torch.load(folder / f"{rank}.pt")["example"][-1][1] for rank in range(2)]
    assert same(*calibrated)


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, **ON_LOOPBACK)


def test_the_example_learns_and_calibrates_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        *("examples/train_torchrec.py", f"--checkpoints={tmp_path}", "--epochs=2", "--steps=60"),
    )
    assert "permute callbacks" in output
    figures = re.findall(r"\d\.\d{4}", output.split("epoch 2:")[1])
    clicks, raw, calibrated, raw_loss, loss = map(float, figures)
    assert raw > 1.5 * clicks
    assert calibrated == pytest.approx(clicks, rel=0.1)
    constant = torch.distributions.Bernoulli(clicks).entropy()
    assert loss < min(raw_loss, 0.9 * constant)


@pytest.mark.slow
def test_the_benchmark_runs():
    sizes = ["--features=4", "--rows=10", "--batches=8", "--rounds=1"]
    assert run_python("-m", "benchmarks.torchrec_models", *sizes).count("x |") == 24
