"""Every module and operator gives the right result or a clear error, whatever it is given.

By default each test runs a few seeded cases. `--fuzz-minutes=30` draws fresh ones for that long.
"""

import re
import time

import pytest
import torch
from checker import (
    as_leaves,
    assert_same_bits,
    check_gradients,
    check_values,
    listed,
    needs_gradient,
    using_threads,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

hypothesis = pytest.importorskip("hypothesis")

from properties import calibration, columns, combine, runtime, select, slices  # noqa: E402
from properties.spoil import spoil  # noqa: E402
from properties.subject import Draw  # noqa: E402

import embmods  # noqa: E402
from embmods._ops import operator  # noqa: E402

pytestmark = [
    pytest.mark.operator,
    pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:ComplexHalf"),
]

SUBJECTS = {
    name: subject._replace(call=subject.call or operator(name))
    for family in (select, columns, slices, combine, calibration, runtime)
    for name, subject in family.SUBJECTS.items()
}
SEEDED_EXAMPLES = 15
FAULTS_IN_AN_EXAMPLE = 6
CLEAR_ERRORS = ValueError, IndexError, TypeError, torch.OutOfMemoryError
# Python's own errors, such as "'NoneType' has no len()", do not.
GIVES_A_REASON = re.compile("[Ee]xpected|cannot|[Cc]ould not|does not|support|leaves")


@pytest.fixture
def explore(request, device, record_property):
    """Runs `examine(draw)`, which returns how many cases it checked, on many draws."""
    minutes = request.config.getoption("--fuzz-minutes")
    sharing = sum(item.module is request.module for item in request.session.items)
    end = time.monotonic() + 60 * minutes / sharing

    def run(examine):
        cases = []

        @hypothesis.settings(
            max_examples=100 if minutes else SEEDED_EXAMPLES,
            derandomize=not minutes,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(hypothesis.strategies.data())
        def batch(source):
            draw = Draw(source, device)
            with using_threads(draw.pick([1, 2, 3])):
                cases.append(examine(draw))

        batch()
        while time.monotonic() < end:
            batch()
        record_property("cases", sum(cases))

    return run


def is_ordinary(x):
    return isinstance(x, torch.Tensor) and not (x.is_meta or x.is_sparse or x.is_nested)


def tensors_in(arguments):
    return list(filter(is_ordinary, tree_leaves(arguments)))


def copied(arguments):
    return tree_map_only(torch.Tensor, lambda x: x.clone() if is_ordinary(x) else x, arguments)


def over_tensors(function, arguments):
    """The function as the checker takes it: of the list of the tensors among its arguments."""
    leaves, structure = tree_flatten(arguments)

    def call(tensors):
        supply = iter(tensors)
        filled = [next(supply) if is_ordinary(leaf) else leaf for leaf in leaves]
        return function(*tree_unflatten(filled, structure))

    return call


def assert_agree(actual, expected, exact=True):
    """By value: a cast or a sum need not keep the bits of a NaN or the sign of a zero."""
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(listed(actual), listed(expected), equal_nan=True, **tolerance)


def check_logit_gradient(subject, logits, *others):
    (logits,) = as_leaves([logits])
    gradients = []
    for function in (subject.call, subject.reference):
        result = listed(function(logits, *others))[0]
        gradient = torch.autograd.grad(result.sum(), logits)[0] if needs_gradient(result) else None
        gradients.append(None if gradient is None else gradient[logits.isfinite()])
    torch.testing.assert_close(*gradients)


def check_valid(subject, arguments):
    before = copied(arguments)
    if subject.in_place or not subject.exact:
        assert_agree(subject.call(*arguments), subject.reference(*before), subject.exact)
    if subject.in_place:
        return
    if subject.exact:
        functions = [over_tensors(f, arguments) for f in (subject.call, subject.reference)]
        check_values(*functions, tensors_in(arguments))
        check_gradients(*functions, tensors_in(arguments))
    else:
        check_logit_gradient(subject, *arguments)
    assert_same_bits(tensors_in(arguments), tensors_in(before))


def check_spoilt(subject, arguments, valid):
    before = copied(arguments)
    try:
        results = listed(subject.call(*arguments))
    except CLEAR_ERRORS as error:
        assert GIVES_A_REASON.search(str(error))
        assert_agree(tensors_in(arguments), tensors_in(before))
    except RuntimeError as error:  # The simulated grid's way to report a fault in the data.
        if "device-side assertion" not in str(error):
            raise
    else:
        if any(x is not None and x.is_meta for x in results):
            assert tree_leaves(arguments)[0].is_meta
            assert [x.shape for x in results] == [
                x.shape for x in listed(subject.reference(*valid))
            ]
        else:
            assert_agree(results, subject.reference(*before), subject.exact)


def test_every_module_and_operator_is_covered():
    names = (schema.name.split("::") for schema in torch._C._jit_get_all_schemas())
    operators = {name for space, name in names if space == "embmods"}
    modules = {name for name in embmods.__all__ if isinstance(getattr(embmods, name), type)}
    assert operators | modules == set(SUBJECTS) | runtime.WITHOUT_ARGUMENTS
    for name in runtime.WITHOUT_ARGUMENTS:
        assert not getattr(torch.ops.embmods, name).default._schema.arguments


@pytest.mark.parametrize("name", SUBJECTS)
def test_valid_arguments(name, explore):
    def examine(draw):
        check_valid(SUBJECTS[name], SUBJECTS[name].arguments(draw))
        return 1

    explore(examine)


@pytest.mark.parametrize("name", SUBJECTS)
def test_one_spoilt_argument(name, explore, device):
    if device.type == "cuda":
        pytest.skip("a device-side assertion ends the CUDA context")
    subject = SUBJECTS[name]

    def examine(draw):
        valid = list(subject.arguments(draw))
        for _ in range(FAULTS_IN_AN_EXAMPLE):
            arguments = copied(valid) if subject.in_place else list(valid)
            at = draw.number(0, len(valid) - 1)
            arguments[at], fault = spoil(draw, arguments[at])
            hypothesis.note(f"argument {at}{fault}")
            check_spoilt(subject, arguments, valid)
        return FAULTS_IN_AN_EXAMPLE

    explore(examine)
