"""Python state that running a module changes, which a graph would freeze."""

import dis
import inspect
import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from embmods.fusion.tracing.leaves import CALL_HOOKS, is_from_torch

MODULE_FIELDS = frozenset(vars(nn.Module()))
Attribute = tuple[nn.Module, str]
_MUTABLE = dict | list | set | deque
_CONTAINER_EDITS = {"STORE_SUBSCR", "add", "append", "extend", "insert", "setdefault", "update"}


def is_stream(value: Any) -> bool:
    """Whether the value is an iterator, or a random generator of Python's or NumPy's."""
    kind = type(value)
    return issubclass(kind, Iterator | random.Random) or kind.__module__.startswith("numpy.random")


def _is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _contents(container: Any) -> list[Any]:
    if _is_array(container):
        return []
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names


def _containers_in(value: Any, seen: set[int], enter_objects: bool = True) -> Iterator[Any]:
    """The containers in a value. Objects held by objects are left out: they may lead anywhere."""
    if isinstance(value, _MUTABLE | tuple):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            for item in _contents(value):
                yield from _containers_in(item, seen, enter_objects)
    elif _is_array(value):
        yield value
    elif enter_objects and _is_plain_object(value):
        yield from _containers_in(vars(value), seen, enter_objects=False)


class _Saved:
    """A container with a copy of what it held."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._contents = _contents(container)
        self._array = container.copy() if _is_array(container) else None

    def restore(self) -> bool:
        """Put back the contents, and say whether that was needed."""
        container, old, new = self._container, self._contents, _contents(self._container)
        if self._array is not None and self._array.tobytes() != container.tobytes():
            container[...] = self._array
            return True
        if len(old) == len(new) and all(map(operator.is_, old, new)):
            return False
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(old)
        return True


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), module._parameters, module._buffers, module._modules]


def _class_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    bases = [base for base in reversed(type(module).__mro__) if not is_from_torch(base)]
    return [item for base in bases for item in vars(base).items() if not item[0].startswith("__")]


def _attributes(module: nn.Module) -> dict[str, Any]:
    tables = [dict(_class_attributes(module)), *_tables(module)]
    return {name: value for table in tables for name, value in table.items()}


class Snapshot:
    """The attributes of all modules of a model, with the lists and dicts inside them."""

    def __init__(self, root: nn.Module) -> None:
        modules = [module for module in root.modules() if isinstance(module._modules, dict)]
        self._attributes = {module: _attributes(module) for module in modules}
        self._tables = [_Saved(table) for module in modules for table in _tables(module)]
        self._inside: dict[int, list[_Saved]] = {}  # by the value's id: modules may share one
        for attributes in self._attributes.values():
            for name, value in attributes.items():
                if name not in MODULE_FIELDS and id(value) not in self._inside:
                    self._inside[id(value)] = [_Saved(c) for c in _containers_in(value, set())]

    def restore(self) -> list[Attribute]:
        """Undo all changes, and return the attributes that had any."""
        edited = {key for key, inside in self._inside.items() if sum(s.restore() for s in inside)}
        changed = []
        for module, old in self._attributes.items():
            new = _attributes(module)
            for name in old | new:
                rebound = name not in old or name not in new or old[name] is not new[name]
                if rebound or id(old[name]) in edited:
                    changed.append((module, name))
        for table in self._tables:
            table.restore()
        return changed


class Outside:
    """The global containers and caches that a model's code names. No proxy may stay in them."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Attribute, Any, list[_Saved]]] = {}
        self._cached_functions: list[Any] = []

    def note(self, frames: list[FrameType], user: nn.Module) -> None:
        """Save what the innermost frame can reach, before it runs."""
        frame, code = frames[-1], frames[-1].f_code
        inside = {name for outer in frames for name in outer.f_code.co_cellvars}
        values = {name: frame.f_globals.get(name) for name in code.co_names}
        values |= {name: frame.f_locals.get(name) for name in {*code.co_freevars} - inside}
        for name, value in values.items():
            if isinstance(value, _MUTABLE) and id(value) not in self._saved:
                saved = [_Saved(c) for c in _containers_in(value, set())]
                self._saved[id(value)] = (user, name), value, saved
        as_method = getattr(type(frame.f_locals.get("self")), code.co_name, None)
        spellings = frame.f_globals.get(code.co_name), as_method
        self._cached_functions += [f for f in spellings if hasattr(type(f), "cache_clear")]

    def restore(self) -> list[Attribute]:
        """Take the proxies out, and return who had put some in, with the name of the place."""
        for function in self._cached_functions:
            function.cache_clear()
        changed = []
        for place, value, saved in self._saved.values():
            items = (item for c in _containers_in(value, set()) for item in _contents(c))
            if any(isinstance(item, Proxy) for item in items) and sum(s.restore() for s in saved):
                changed.append(place)
        return changed


def _names_changed(module: nn.Module) -> set[str]:
    own = {name: value for name, value in vars(module).items() if name not in MODULE_FIELDS}
    names = set()
    for _, method in _class_attributes(module):
        if inspect.isfunction(method):
            code = inspect.unwrap(method).__code__
            steps = list(dis.get_instructions(code))
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
            used = {*code.co_names, *(step.opname for step in steps)}
            if "setattr" in used:
                names |= own.keys()
            if used & _CONTAINER_EDITS:
                names |= {name for name in used if isinstance(own.get(name), _MUTABLE)}
    return names


def attributes_set_by(untraced: Iterable[nn.Module], root: nn.Module) -> set[Attribute]:
    """The attributes that untraced modules and hooks may change, going by their code."""
    hidden = {module for outer in untraced for module in outer.modules()}
    found = {(module, name) for module in hidden for name in _names_changed(module)}

    hooks = [h for m in root.modules() for kind in CALL_HOOKS for h in getattr(m, kind).values()]
    functions = [getattr(hook, "func", hook) for hook in hooks]  # sees through functools.partial
    named = {name for f in functions if hasattr(f, "__code__") for name in f.__code__.co_names}
    named -= MODULE_FIELDS
    return found | {(module, name) for module in root.modules() for name in named & {*vars(module)}}
