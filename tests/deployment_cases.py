"""The table of cases that test_deployment*.py take through every way of deploying."""

import torch
from deployment_inputs import SIZES, assert_same, dynamic_shapes, gradients, make_inputs
from deployment_modules import MODULES
from deployment_operators import OPERATORS
from torch import nn

CASES = MODULES | OPERATORS
# Neither torch.jit.trace nor torch.export.save can hold a nested list of strings.
STORABLE = [name for name in CASES if name != "regroup_keyed_tensor"]
# FBGEMM's schemas hide these operators' output size in the values of a tensor.
SIZED_BY_VALUES = {
    "permute_duplicate_pooled_embs",
    "permute_duplicate_pooled_embs_auto_grad",
    "tbe_input_combine",
}
# These fill each feature up to 64 bags and refuse more, which export wants to be told.
FILLED = {"combine_filled", "padding_fused_tbe_input_combine_with_length"}


class Together(nn.Module):
    """Many cases in one graph, which compiles much faster than a graph for each."""

    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleDict({name: make() for name, make in cases.items()})

    def forward(self, x):
        return {name: case(x) for name, case in self.cases.items()}


def export(model, names):
    shapes = dynamic_shapes(max_batch=63 if FILLED.intersection(names) else None)
    return torch.export.export(model, (make_inputs(),), dynamic_shapes=shapes)


def assert_acts_like(deployed, eager):
    """The same results and gradients, bit for bit, at each size."""
    for size in SIZES:
        x = make_inputs(size, requires_grad=True)
        actual, expected = deployed(x), eager(x)
        assert_same(list(actual), list(expected))
        assert_same(gradients(actual, x), gradients(expected, x))
