"""The cache of freed outputs is bounded, and its buffers behave as any tensor's."""

import copy
import io
import pickle
import random

import pytest
import torch

import embmods
from embmods.functional import slice_scatter

LIMIT = 4 << 20
# From malloc, and mapped.
sizes = pytest.mark.parametrize("size", [100, 300_000])


@pytest.fixture(autouse=True)
def _small_empty_cache():
    before = embmods.set_cache_limit(LIMIT)
    embmods.empty_cache()
    yield
    embmods.set_cache_limit(before)


def output(size, value=7):
    return slice_scatter([torch.full((size,), value, dtype=torch.uint8)], [[]], [[]])


@sizes
def test_a_freed_output_is_reused_and_a_live_one_is_not(size):
    first = output(size, 1)
    address, view = first.data_ptr(), first[1:]
    del first
    second = output(size, 2)
    assert embmods.cached_bytes() == 0 and view.eq(1).all()
    del view
    assert embmods.cached_bytes() >= size
    assert output(size).data_ptr() == address
    assert second.eq(2).all()


def test_it_stays_within_its_limit_and_hands_out_no_buffer_twice():
    rng, live, peak = random.Random(0), {}, 0
    for step in range(2000):
        value = step % 251
        live[rng.randrange(8)] = output(int(2 ** rng.uniform(0, 21)), value), value
        peak = max(peak, embmods.cached_bytes())
        assert all(x[0] == x[-1] == value and x.data_ptr() % 64 == 0 for x, value in live.values())
    assert LIMIT // 2 < peak <= LIMIT


def test_changing_sizes_settle_on_one_buffer_for_each_live_output():
    live, addresses = [None] * 3, set()
    for step, size in enumerate([500_000, 385_000, 465_000, 340_000, 425_000] * 10):
        live[step % 3] = output(size)
        addresses.add(live[step % 3].data_ptr())
    assert len(addresses) == 4


def test_an_output_above_the_limit_is_not_kept_and_evicts_nothing():
    output(1000)
    before = embmods.cached_bytes()
    output(LIMIT + 1)
    assert embmods.cached_bytes() == before > 0


@sizes
def test_emptying_spares_live_outputs(size):
    live = output(size)
    output(size)
    embmods.empty_cache()
    assert embmods.cached_bytes() == 0 and live.eq(7).all()


def test_a_lower_limit_acts_at_once_and_zero_turns_reuse_off():
    live = output(1000)
    output(300_000)
    assert embmods.set_cache_limit(0) == LIMIT
    del live
    assert output(1000).eq(7).all() and embmods.cached_bytes() == 0


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="num_bytes is -1, expected 0 or more"):
        embmods.set_cache_limit(-1)


def test_other_tensors_stay_out_of_it():
    live = output(300_000)
    (live + 1).clone()
    assert embmods.cached_bytes() == 0


@sizes
def test_outputs_can_be_resized(size):
    x = output(size).resize_(3 * size)
    x[size:] = 1
    assert x[:size].eq(7).all() and x[size:].eq(1).all()
    x.untyped_storage().resize_(0)
    assert embmods.cached_bytes() >= 4 * size
    assert output(0).resize_(size).fill_(1).sum() == size


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@sizes
@pytest.mark.parametrize(
    "convey",
    [
        lambda x: pickle.loads(pickle.dumps(x)),
        saved_and_loaded,
        copy.deepcopy,
        torch.Tensor.share_memory_,
        torch._lazy_clone,
        torch.from_dlpack,
        lambda x: torch.from_numpy(x.numpy()),
    ],
    ids=["pickle", "save", "deepcopy", "share", "copy-on-write", "dlpack", "numpy"],
)
def test_outputs_are_ordinary_tensors(size, convey):
    conveyed = convey(output(size))
    output(size, 1)
    assert conveyed.untyped_storage().nbytes() == size
    assert conveyed.add_(1).eq(8).all()
