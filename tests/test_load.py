"""Threads, processes and the end of the interpreter."""

import multiprocessing
import os
import queue
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import references
import torch
from checker import as_leaves, assert_same_bits, data, listed, row_ids, using_threads
from torch.utils.data import DataLoader

import embmods

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")

MIB = 1 << 20
PATIENCE = 120  # Seconds after which a deadlock fails a test.
DIMS, ORDER = [40, 3, 21], [2, 0, 2]
permute = embmods.PermutePooledEmbeddings(DIMS, ORDER)


def calibration(**settings):
    return embmods.HistogramBinningCalibration(
        bin_ctr_in_use_after=0, bin_ctr_weight_value=1.0, **settings
    )


def calls(batch):
    """For each module, a call on a `[batch, 64]` tensor."""
    rows, offsets = [row_ids(batch, batch, "cpu")], [torch.tensor([0, 1, batch * 64])]
    ids = [row_ids(100, batch * 64, "cpu")]
    select, select_cat = embmods.GroupedIndexSelect(), embmods.GroupedIndexSelectCat()
    regroup = embmods.RegroupPooledEmbeddings([["a", "b", "c"]], [DIMS], [["c", "a", "c"]])
    slices = embmods.SliceScatter([[None, 3], [None, 9]], [[None, 50], [None, None]], 1)
    combine, calibrate = embmods.TBEInputCombiner(), calibration()
    return {
        "select": lambda x: select([x], rows),
        "select_cat": lambda x: select_cat([x, x], rows * 2),
        "permute": permute,
        "regroup": lambda x: regroup([x]),
        "slice": lambda x: slices([x, x]),
        "combine": lambda x: combine(ids, offsets, [x.view(-1)]),
        "calibrate": calibrate,
    }


NAMES = list(calls(1))


@contextmanager
def meanwhile(*actions):
    """Repeats each action on a thread of its own, and raises what they raise."""
    stop = threading.Event()

    def repeat(action):
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        futures = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def run_in_fork(function):
    def child():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        function()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(PATIENCE)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == 0


def check_permute():
    # Not random: a fork can inherit the lock of torch's generator from another thread.
    x = torch.arange(300 * 64).view(300, 64)
    assert_same_bits(permute(x), references.permute(x, DIMS, ORDER))


@pytest.mark.parametrize("name", NAMES)
def test_eight_threads_share_one_module(name):
    call = calls(700)[name]

    def step(x):
        (x,) = as_leaves([x])
        results = listed(call(x))
        return [*results, *torch.autograd.grad(results[-1], x, results[-1].detach())]

    inputs = [data((700, 64), "cpu") for _ in range(8)]
    expected = list(map(step, inputs))

    def work(thread):
        for _ in range(5):
            assert_same_bits(step(inputs[thread]), expected[thread])

    with using_threads(2), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("name", NAMES)
def test_other_python_threads_run_during_a_call(name):
    x, call = data((20_000, 64), "cpu"), calls(20_000)[name]
    in_operator, seen = False, threading.Event()

    def follow(frame, event, function):
        nonlocal in_operator
        in_operator = event == "c_call" and function.__module__ == "torch._ops.embmods"

    def watch():
        time.sleep(1e-4)
        if in_operator:
            seen.set()

    # With no forced switches, the watcher runs only while this thread has let go of the GIL.
    interval, deadline = sys.getswitchinterval(), time.monotonic() + PATIENCE
    sys.setswitchinterval(1000)
    try:
        with meanwhile(watch):
            sys.setprofile(follow)
            while not seen.is_set() and time.monotonic() < deadline:
                call(x)
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
    assert seen.is_set()


def test_outputs_freed_on_another_thread_while_the_cache_is_emptied():
    outputs = queue.Queue(4)

    def consume():
        while (entry := outputs.get()) is not None:
            assert (entry[1] == entry[0]).all()

    with (
        meanwhile(lambda: (embmods.empty_cache(), time.sleep(0.01))),
        ThreadPoolExecutor(1) as pool,
    ):
        consumer = pool.submit(consume)
        for i in range(300):
            outputs.put((i, permute(torch.full((1 + i * 7 % 900, 64), i))), timeout=PATIENCE)
        outputs.put(None)
        consumer.result()


def test_updates_from_many_threads_lose_no_count():
    module, logits = calibration(num_bins=4), torch.randn(5000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: module.update(logits, torch.ones(5000)), range(80)))
    expected = 80.0 * module.bin_ids(logits).bincount(minlength=4).double()
    assert_same_bits([module.bin_num_examples, module.bin_num_positives], [expected] * 2)


def test_forward_never_sees_half_an_update():
    module, logits = calibration(num_bins=50_000, decay=0.5), torch.randn(20_000)
    labels = torch.full_like(logits, 0.25)
    module.update(logits, labels)
    with meanwhile(lambda: module.update(logits, labels)):
        for _ in range(500):
            assert module(logits).eq(0.25).all()


def test_forward_stays_near_the_rate_while_the_default_rule_is_refitted():
    module, logits = embmods.HistogramBinningCalibration(), torch.randn(20_000)
    labels = torch.sigmoid(logits - 1)
    module.update(logits, labels)

    def check():
        torch.testing.assert_close(module(logits), labels, rtol=0, atol=0.02)

    with meanwhile(check):
        for _ in range(3):
            module.update(logits, labels)


def test_fork_while_other_threads_hold_the_locks():
    module, logits = calibration(), torch.zeros(50_000)
    kept = permute(torch.ones(1000, 64))

    def child():
        module.reset()
        module.update(logits, logits)
        assert module.bin_num_examples.sum() == len(logits)
        kept.zero_()
        check_permute()

    with meanwhile(check_permute, embmods.empty_cache, lambda: module.update(logits, logits)):
        for _ in range(5):
            run_in_fork(child)
    assert kept.eq(1).all()


def test_outputs_come_back_from_dataloader_workers():
    batches = [data((batch, 64), "cpu") for batch in (0, 1, 7, 900, 3000, 900, 2)]
    with using_threads(2):
        expected = list(map(permute, batches))
    loader = DataLoader(
        batches,
        batch_size=None,
        collate_fn=permute,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=PATIENCE,
    )
    assert_same_bits(list(loader), expected)


EXIT_SCRIPT = """
import atexit, torch

atexit.register(lambda: print(permute(x).sum().item()))  # Runs after any handler of the library's.
import embmods

assert embmods.set_cache_limit(1 << 24) == 12345
permute, x = embmods.PermutePooledEmbeddings([1, 1], [1]), torch.ones(65536, 2, requires_grad=True)
cycle = [permute(x), permute(x[:1])]
cycle.append(cycle)
torch.kept_until_torch_goes = permute(x)
torch._C._stash_obj_in_tls("kept_by_cpp", permute(x))
"""


def test_outputs_that_outlive_the_script():
    environment = os.environ | {"EMBMODS_CACHE_BYTES": "12345"}
    command = [sys.executable, "-c", EXIT_SCRIPT]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert (run.returncode, run.stdout) == (0, "65536.0\n"), run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("cache_limit", [0, 1024 * MIB])
def test_under_a_memory_cap(cache_limit):
    def output(mib):
        return embmods.functional.slice_scatter([torch.ones(1).expand(mib * MIB // 4)], [[]], [[]])

    def child():
        embmods.empty_cache()
        embmods.set_cache_limit(cache_limit)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 100 * MIB, resource.RLIM_INFINITY))
        output(48)
        assert embmods.cached_bytes() >= min(48 * MIB, cache_limit)
        assert output(80)[-1] == 1  # Fits only once the cached buffer is given back.
        with pytest.raises(torch.OutOfMemoryError, match=f"could not allocate {200 * MIB} bytes"):
            output(200)
        assert embmods.cached_bytes() == 0
        check_permute()

    run_in_fork(child)
