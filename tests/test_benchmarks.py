"""The benchmark's cases at a tiny size, its result check and its verdicts."""

import json
from dataclasses import replace

import pytest
import torch
from fbgemm_inputs import INPUTS

from benchmarks import cases, report
from benchmarks.case import Contender
from benchmarks.measure import PASSES, Settings, measure
from benchmarks.results import Row, Targets
from benchmarks.timing import Timing

pytest.importorskip("fbgemm_gpu")
pytestmark = pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")

UNTIMED = Settings(
    ["eager", "scripted"], PASSES, [torch.get_num_threads()], ["plain", "fbgemm"], timed=False
)


def tiny(case):
    shape = case.shape
    sizes = {name: min(getattr(shape, name), 6) for name in ("batch", "features", "rows")}
    return replace(case, shape=replace(shape, **sizes))


@pytest.mark.parametrize(
    "case",
    cases.FIXED + cases.SCALING + cases.drawn(0, UNTIMED.threads),
    ids=lambda case: case.name,
)
def test_every_case_passes_its_check(case):
    rows = list(measure(tiny(case), UNTIMED))
    assert rows
    for row in rows:
        # Several of FBGEMM's operators have no gradient, or a wrong one.
        excused = {"fbgemm"} if row.pass_name == "backward" else set()
        assert row.left_out.keys() <= excused, row.left_out


def test_every_operator_of_fbgemms_name_has_a_case():
    assert {case.kind for case in cases.FIXED} >= {f"op.{name}" for name in INPUTS}


def test_a_seed_decides_the_cases():
    first, again, other = ([case.name for case in cases.drawn(s, [1, 2])] for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("kind", ["permute", "calibrate_bins"])
def test_wrong_values_and_gradients_are_left_out(kind):
    case = tiny(next(case for case in cases.FIXED if case.kind == kind and case.all_modes))

    def with_wrong_peers(shape):
        workload = case.builder(shape)
        plain = workload.contenders["plain"].call
        wrong = {
            "plain:values": Contender(lambda *args: plain(*args).flip(0)),
            "plain:gradients": Contender(lambda x, *rest: plain(2 * x - x.detach(), *rest)),
        }
        return replace(workload, contenders=workload.contenders | wrong)

    settings = replace(UNTIMED, modes=["eager"], peers=["plain"])
    forward, backward = measure(replace(case, builder=with_wrong_peers), settings)
    assert forward.left_out.keys() == {"plain:values"}
    assert backward.left_out.keys() == {"plain:values", "plain:gradients"}


@pytest.mark.parametrize(
    ("ours", "peer", "copy", "narrow_table", "targets", "verdict"),
    [
        (100, 201, 10, 0, Targets(), "ok"),
        (100, 199, 79, 0, Targets(), "MISS"),
        (100, 199, 81, 0, Targets(), "ok: copy"),
        (100, 199, 81, 0, Targets(cuda=True), "MISS"),
        (18, 19, 1, 0, Targets(), "ok: short"),
        (20, 19, 1, 0, Targets(), "MISS"),
        (100, 101, 10, 2**40, Targets(), "ok: narrow"),
        (100, 101, 10, 2**10, Targets(), "MISS"),
        (100, 101, 10, 0, Targets(other_allocator=True), "ok: no slower"),
        (100, 99, 100, 0, Targets(other_allocator=True), "MISS"),
    ],
)
def test_verdicts(monkeypatch, ours, peer, copy, narrow_table, targets, verdict):
    monkeypatch.setattr("benchmarks.results.largest_cache_bytes", lambda: 2**25)
    micros = {"embmods": ours, "fbgemm": 9 * peer, "plain": peer, "copy": copy}
    times = {name: Timing(1e-6 * value, 0, 9) for name, value in micros.items()}
    assert (
        targets.verdict(Row("case", "forward", "eager", 1, {}, times, 0, narrow_table)) == verdict
    )


def test_a_timed_run_counts_its_bytes_and_writes_its_report(tmp_path):
    case = tiny(next(case for case in cases.FIXED if case.name.startswith("permute b=1 ")))
    rows = list(measure(case, replace(UNTIMED, timed=True, seconds=0.001)))
    report.write(rows, Targets(), "heading", tmp_path / "run")
    forward, backward = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert forward["written"] == forward["peak_bytes"]["embmods"] == 6 * 16 * 4
    assert backward["written"] == 2 * forward["written"]
    assert (tmp_path / "run.md").read_text(encoding="utf-8").count(f"| {case.name}") == 2
