"""Python state that running a module changes, which a graph would freeze."""

import dis
import inspect
import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from embmods.fusion.tracing.leaves import CALL_HOOKS, is_from_torch

MODULE_FIELDS = frozenset(vars(nn.Module()))
Attribute = tuple[nn.Module, str]


def is_stream(value: Any) -> bool:
    """Whether the value is an iterator, or a random generator of Python's or NumPy's."""
    kind = type(value)
    return issubclass(kind, Iterator | random.Random) or kind.__module__.startswith("numpy.random")


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names


def _containers_in(value: Any, seen: set[int], enter_objects: bool = True) -> Iterator[Any]:
    """The containers in a value. Objects held by objects are left out: they may lead anywhere."""
    if isinstance(value, dict | list | set | deque | tuple):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            for item in _contents(value):
                yield from _containers_in(item, seen, enter_objects)
    elif enter_objects and _is_plain_object(value):
        yield from _containers_in(vars(value), seen, enter_objects=False)


class _Saved:
    """A container with a copy of what it held."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._contents = _contents(container)

    def restore(self) -> bool:
        """Put back the contents, and say whether that was needed."""
        container, old, new = self._container, self._contents, _contents(self._container)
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


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for table in _tables(module) for name, value in table.items()}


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


def _names_assigned(module_class: type) -> set[str]:
    return {
        instruction.argval
        for base in module_class.__mro__
        if not is_from_torch(base)
        for name, method in vars(base).items()
        if inspect.isfunction(method) and not name.startswith("__")
        for instruction in dis.get_instructions(inspect.unwrap(method))
        if instruction.opname == "STORE_ATTR"
    }


def attributes_set_by(untraced: Iterable[nn.Module], root: nn.Module) -> set[Attribute]:
    """The attributes that untraced modules and hooks may change, going by their code."""
    hidden = {module for outer in untraced for module in outer.modules()}
    assigned = {cls: _names_assigned(cls) for cls in {type(module) for module in hidden}}
    found = {(module, name) for module in hidden for name in assigned[type(module)]}

    hooks = [h for m in root.modules() for kind in CALL_HOOKS for h in getattr(m, kind).values()]
    functions = [getattr(hook, "func", hook) for hook in hooks]  # sees through functools.partial
    named = {name for f in functions if hasattr(f, "__code__") for name in f.__code__.co_names}
    named -= MODULE_FIELDS
    return found | {(module, name) for module in root.modules() for name in named & {*vars(module)}}
