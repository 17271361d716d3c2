"""Finding the lines of a function whose outcome a graph may not be able to repeat."""

import dis
import random
from collections import defaultdict
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.fx import Proxy

from embmods.fusion.tracing.proxy import may_be_none

_RUN_TIME_FUNCTIONS = (
    *(print, torch.is_grad_enabled, torch.is_inference_mode_enabled),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype),
)
_RUN_TIME_MODULES = ("random", "numpy.random", "time")
_TYPE_TESTS = (isinstance, type, callable, hasattr, torch.is_tensor, torch.jit.isinstance)

# Given a frame's local variables, the reason why its current line cannot be traced, if any.
Check = Callable[[dict[str, Any]], str | None]


def find_checks(frames: list[FrameType]) -> dict[int, list[Check]]:
    """For each suspect line of the model's innermost frame, what to check when it runs."""
    frame = frames[-1]
    checks: dict[int, list[Check]] = defaultdict(list)
    steps = list(dis.get_instructions(frame.f_code))
    line_starts = dict(dis.findlinestarts(frame.f_code))
    line = frame.f_code.co_firstlineno
    named: Any = None  # what the global or dotted name just loaded stands for
    loaded: list[str] = []  # the local variables of the condition so far
    in_type_test = False
    for i, step in enumerate(steps):
        if start := line_starts.get(step.offset):
            line = start
            if steps[i - 1].opname.startswith(("STORE_", "POP_", "RETURN_")):  # a new statement
                loaded = []
        named = _resolve(step, named, frame)
        if _assigns_outside(step, frames) or _differs_between_calls(named):
            checks[line].append(_always(f"uses {step.argval}, which a graph would not repeat"))
        if step.opname in ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"):
            checks[line].append(_always("matches on a type"))

        names = _locals_loaded(step)
        if in_type_test and names:
            checks[line].append(_any_proxy_in(names, "the type of"))
        in_type_test = in_type_test and not step.opname.startswith("CALL")
        in_type_test = in_type_test or any(named is test for test in _TYPE_TESTS)

        loaded = loaded + names
        if step.opname.endswith("_NONE") or step.opname == "IS_OP":
            before = [s for s in steps[max(i - 4, 0) : i] if s.opname != "EXTENDED_ARG"]
            checks[line].append(_identity_check(step, before, loaded))
        if "JUMP" in step.opname:
            loaded = []
    return dict(checks)


def _resolve(step: dis.Instruction, previous: Any, frame: FrameType) -> Any:
    if step.opname == "LOAD_GLOBAL":
        return frame.f_globals.get(step.argval, frame.f_builtins.get(step.argval))
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(previous, ModuleType):
        return getattr(previous, step.argval, None)
    return None


def _locals_loaded(step: dis.Instruction) -> list[str]:
    if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
        return []
    return list(step.argval) if isinstance(step.argval, tuple) else [step.argval]


def _assigns_outside(step: dis.Instruction, frames: list[FrameType]) -> bool:
    """Whether the step sets a variable that outlives the call of the model."""
    if step.opname == "STORE_DEREF":
        return all(step.argval not in frame.f_code.co_cellvars for frame in frames)
    return step.opname == "STORE_GLOBAL"


def _differs_between_calls(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _RUN_TIME_MODULES
    is_draw = callable(value) and isinstance(getattr(value, "__self__", None), random.Random)
    return is_draw or any(value is function for function in _RUN_TIME_FUNCTIONS)


def _identity_check(
    test: dis.Instruction, before: list[dis.Instruction], loaded: list[str]
) -> Check:
    loads_none = before[-1].opname == "LOAD_CONST" and before[-1].argval is None
    names = _locals_loaded(before[-2] if loads_none else before[-1])
    if not names or (test.opname == "IS_OP" and not loads_none):
        return _any_proxy_in(loaded, "with `is` on")  # batch.weights, masks[i], flag is True

    def check(variables: dict[str, Any]) -> str | None:
        value = variables.get(names[-1])
        is_unknown = isinstance(value, Proxy) and may_be_none(value)
        return _unknown("with `is` on", names[-1]) if is_unknown else None

    return check


def _any_proxy_in(names: list[str], test: str) -> Check:
    def check(variables: dict[str, Any]) -> str | None:
        for name in names:
            value = variables.get(name)
            value = list(value.values()) if isinstance(value, dict) else value
            items = value if isinstance(value, list | tuple) else ()
            if isinstance(value, Proxy) or any(
                isinstance(x, Proxy) and may_be_none(x) for x in items
            ):
                return _unknown(test, name)
        return None

    return check


def _unknown(test: str, name: str) -> str:
    return f"tests {test} `{name}`, which is known only at run time"


def _always(reason: str) -> Check:
    return lambda variables: reason
