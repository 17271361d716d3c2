"""Follows the lines of ``forward`` as they run, to notice what no proxy is told about.

``mask is None``, ``isinstance(x, Tensor)``, ``with torch.no_grad()`` and the like run once during
tracing and leave nothing in the graph, so the stock tracer gets them wrong without a word.
"""

import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx.proxy import TraceError
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from embmods.fusion.tracing.bytecode import Check, find_checks

_UNRECORDED: list[tuple[Callable[..., Any], str]] = [
    (torch.no_grad.__enter__, "uses torch.no_grad"),
    (torch.enable_grad.__enter__, "uses torch.enable_grad"),
    (torch.set_grad_enabled.__init__, "uses torch.set_grad_enabled"),
    (torch.inference_mode.__enter__, "uses torch.inference_mode"),
    (torch.autocast.__enter__, "uses torch.autocast"),
    (torch.manual_seed, "seeds the random generator"),
    (torch.random.fork_rng, "forks the random generator"),
    (torch.autograd.Function.apply, "calls a torch.autograd.Function"),
    (torch.autograd.graph.saved_tensors_hooks.__enter__, "uses saved_tensors_hooks"),
    (checkpoint, "uses activation checkpointing"),
    (sdpa_kernel, "chooses an attention kernel"),
]
_UNRECORDED_CALLS = {inspect.unwrap(function).__code__: why for function, why in _UNRECORDED}


class Watcher:
    """Knows the line of the model that is running.

    Args:
        object_to: called with the reason while a line runs that a graph cannot repeat.
        failed: called with an error as it is raised.
        entering: called with the model's frames before a function first runs.
    """

    def __init__(
        self,
        object_to: Callable[[str], None],
        failed: Callable[[Exception], None],
        entering: Callable[[list[FrameType]], None],
    ) -> None:
        self._object_to = object_to
        self._failed = failed
        self._entering = entering
        self._checks: dict[CodeType, dict[int, list[Check]]] = {}
        self._frames: list[FrameType] = []
        self._error: BaseException | None = None
        self._import: ExitStack | None = None
        self.location_of_error = ""

    @property
    def location(self) -> str:
        if not self._frames:
            return ""
        frame = self._frames[-1]
        return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    @property
    def line_is_checked(self) -> bool:
        return any(f.f_lineno in self._checks[f.f_code] for f in self._frames[-1:])

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # A collection's finalizers and callbacks would pass for the model's code.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            if collecting:
                gc.enable()
            self._error = None

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        name = frame.f_globals.get("__name__", "")
        if self._import is not None:
            return None
        if frame.f_code.co_name == "_find_and_load":
            # An import inside forward is no part of the model, and must make real tensors.
            self._import = ExitStack()
            self._import.enter_context(torch._C.DisableTorchFunction())
            return self._on_import
        if _is_model_code(name):
            self._frames.append(frame)
            if frame.f_code not in self._checks:
                self._checks[frame.f_code] = find_checks(self._frames)
                self._entering(self._frames)
            return self._on_line
        if frame.f_code in _UNRECORDED_CALLS:
            self._object_to(_UNRECORDED_CALLS[frame.f_code])
        return None

    def _on_import(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return" and self._import is not None:
            self._import.close()
            self._import = None
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        for check in self._checks[frame.f_code].get(frame.f_lineno, ()):
            if reason := check(frame.f_locals):
                self._object_to(reason)
        if event == "exception" and arg[1] is not self._error:
            self._error, self.location_of_error = arg[1], self.location
            if isinstance(arg[1], TraceError | RuntimeError | TypeError):
                self._failed(arg[1])  # now, since `try` may swallow what only a proxy raises
        if event == "return":
            self._frames.pop()
        return self._on_line


def _is_model_code(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package == "torch":
        is_layer = module_name.startswith("torch.nn.modules.")
        return is_layer and not module_name.endswith((".module", ".container"))
    return package not in sys.stdlib_module_names and not module_name.startswith("embmods.fusion")
