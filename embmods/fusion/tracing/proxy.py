"""Recording what the stock proxy misses: in-place edits, and calls that involve no proxy."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property

from embmods.fusion.nodes import fixed_split_sizes, name_of

IN_PLACE_OPERATORS = (
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv),
    *(operator.imod, operator.ipow, operator.imatmul, operator.ilshift, operator.irshift),
    *(operator.iand, operator.ior, operator.ixor),
)


class Value(Proxy):
    """A value of the traced program."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Read at once, not at first use: by then `x.shape` may be another.
        read = self.tracer.create_node("call_function", getattr, (self.node, name), {})
        return _Attribute(read, self.tracer)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            raise TypeError(f"a graph cannot assign to .{name}")
        super().__setattr__(name, value)

    # `x.dtype in {...}` and `"cuda" in str(x.device)` would silently be false.
    def __hash__(self) -> int:
        raise TypeError("a key of a dict or set is known only at run time")

    def __str__(self) -> str:
        raise TypeError("a value to put in a string is known only at run time")

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        count = _unpack_counts(caller.f_code).get(caller.f_lasti)
        if count is None:
            raise TypeError("the number of items to loop over is known only at run time")
        self.node.meta["unpacked_into"] = count
        return iter([self[i] for i in range(count)])  # type: ignore[index]


class _Attribute(Value):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, name = self.node.args
        self.node.meta["drop_if_unused"] = True
        return self.tracer.create_proxy("call_method", str(name), (owner, *args), kwargs)


def _recorder(function: Callable[..., Any]) -> Callable[[Value, Any], Any]:
    def record(self: Value, other: Any) -> Any:
        result = self.tracer.create_proxy("call_function", function, (self, other), {})
        # `self.steps += 1` assigns the result, which must be the tensor that is already there.
        return self.node.meta.get("tensor", result)

    return record


for _function in IN_PLACE_OPERATORS:
    setattr(Value, f"__{_function.__name__}__", _recorder(_function))


@lru_cache(maxsize=64)
def _unpack_counts(code: CodeType) -> dict[int, int]:
    return {i.offset: i.argval for i in dis.get_instructions(code) if i.opname == "UNPACK_SEQUENCE"}


def as_pieces(value: Any) -> Any:
    """Turn a split with listed sizes into a real tuple, which Python can loop over."""
    sizes = fixed_split_sizes(value.node)
    if sizes is None or min(sizes, default=-1) < 0:
        return value
    pieces = tuple(value[i] for i in range(len(sizes)))
    for piece in pieces:
        piece.node.meta["drop_if_unused"] = True
    return pieces


def may_be_none(value: Proxy) -> bool:
    node = value.node
    if node.op == "placeholder":
        return node.type is not Tensor or node.args == (None,)
    if node.target is operator.getitem:
        key = node.args[1]
        return not isinstance(key, slice | tuple) and name_of(node.args[0]) != "split"
    if node.op == "call_module":
        return not node.meta["is_stock_layer"]
    return node.op != "get_attr" and name_of(node) in ("", "getattr")


class RecordEveryCall(TorchFunctionMode):
    """Records calls on real tensors, and those that make tensors, instead of running them.

    Run during tracing, ``torch.rand(3)`` or ``self.buffer * 2`` would become a constant, and
    ``self.buffer.add_(1)`` would change the model and be missing from the graph.
    """

    def __init__(self, tracer: torch.fx.Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in ("device", "_set_grad_enabled") or name.startswith("_record_function"):
            return func(*args, **kwargs)
        if name == "__set__":
            raise TypeError(f"a graph cannot assign to .{func.__self__.__name__}")
        if name != "__get__" and not is_tensor_method_or_property(func):
            return self._tracer.create_proxy("call_function", func, args, kwargs)
        owner = self._tracer.proxy(self._tracer.create_arg(args[0]))  # type: ignore[arg-type]
        if name == "__get__":
            return getattr(owner, func.__self__.__name__)
        result = getattr(owner, "__rtruediv__" if name == "__rdiv__" else name)(*args[1:], **kwargs)
        in_place = name.endswith("_") and not name.endswith("__")
        return args[0] if in_place else result
