"""embmods beside fbgemm_gpu: the same schemas, in one process."""

import subprocess
import sys

import fbgemm_gpu  # noqa: F401
import pytest
import torch

import embmods  # noqa: F401
from tests.fbgemm_inputs import INPUTS, as_permute_multi, regroup


def test_the_schemas_are_fbgemms():
    assert len(INPUTS) == 15
    for name in INPUTS:
        ours, theirs = (getattr(ops, name).default for ops in (torch.ops.embmods, torch.ops.fbgemm))
        assert str(ours._schema) == str(theirs._schema).replace("fbgemm::", "embmods::")


@pytest.mark.parametrize("order", ["embmods, fbgemm_gpu", "fbgemm_gpu, embmods"])
def test_the_libraries_load_in_either_order(order):
    program = (
        f"import torch, {order}\n"
        "for ops in torch.ops.embmods, torch.ops.fbgemm:\n"
        "    print(ops.group_index_select_dim0([torch.tensor([5, 6])], [torch.tensor([1])]))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-2:] == ["[tensor([6])]"] * 2


def test_the_tests_plan_a_regroup_as_fbgemm_does():
    for _ in range(50):
        values, *settings = regroup(torch.float32)
        expected = torch.ops.fbgemm.kt_regroup_arguments(values[0], *settings)
        torch.testing.assert_close(as_permute_multi(values, *settings)[1:], expected)
