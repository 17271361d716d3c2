"""What the tests of embmods.fuse share."""

import copy
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import nn

import embmods
from embmods.fusion import plain

OPERATORS = (
    "grouped_index_select",
    "grouped_index_select_cat",
    "slice_scatter",
    "slice_reshape_scatter",
)


def model(forward, **attributes):
    """A module with this forward and these attributes."""
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def numbers(*shape, dtype=torch.float64, device="cpu"):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-9, 10, shape).to(device, dtype)


def calls(fused):
    """The names of all functions and methods that a graph calls, in order."""
    nodes = [node for node in fused.graph.nodes if node.op in ("call_function", "call_method")]
    return [getattr(node.target, "__name__", node.target) for node in nodes]


def operators(fused):
    return [name for name in calls(fused) if name in OPERATORS]


def reasons(fused):
    return "\n".join(entry.detail for entry in fused.fusion_report.left)


@contextmanager
def native_only():
    """Fail on a fallback to plain PyTorch, which would hide a wrong call of an operator."""
    with ExitStack() as stack:
        for name in OPERATORS:
            stack.enter_context(mock.patch.object(plain, name, side_effect=AssertionError(name)))
        yield


def observe(module, inputs):
    """All that a call and its backward show: results, edited inputs, state and gradients."""
    torch.manual_seed(1)
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    arguments = [x.clone() for x in leaves]
    outputs = module(*arguments)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    sources = [x for x in (*leaves, *module.parameters()) if x.requires_grad]
    terms = [(y * numbers(*y.shape, device=y.device)).sum() for y in outputs if y.requires_grad]
    gradients = torch.autograd.grad(sum(terms), sources, materialize_grads=True) if terms else None
    return {
        "outputs": outputs,
        "need gradients": [y.requires_grad for y in outputs],
        "arguments": arguments,
        "state": dict(module.state_dict()),
        "gradients": gradients,
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check(module, *inputs, fallback=False):
    """Fuse a copy, compare it with the module over two calls, and return it."""
    fused = embmods.fuse(copy.deepcopy(module))
    for _ in range(2):
        expected = observe(module, inputs)
        with ExitStack() if fallback else native_only():
            assert_same(observe(fused, inputs), expected)
    return fused
