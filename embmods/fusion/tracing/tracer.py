"""One round of tracing, which notes the modules that it cannot do justice to."""

import gc
import inspect
import numbers
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import Node, Proxy
from torch.fx.immutable_collections import immutable_dict
from torch.utils.weak import WeakIdKeyDictionary

from embmods.fusion import runtime
from embmods.fusion.nodes import call_leaf, substitute
from embmods.fusion.tracing.leaves import Obstacle, is_stock_layer, overrides_call
from embmods.fusion.tracing.proxy import RecordEveryCall, Value, as_pieces
from embmods.fusion.tracing.state import Attribute, Outside, is_stream
from embmods.fusion.tracing.watcher import Watcher


class FaithfulTracer(torch.fx.Tracer):
    """Traces a model once. The graph may be used only if ``obstacles`` is empty afterwards.

    Args:
        untraced: the submodules to call as they are.
        changing: the attributes whose present values say nothing about later calls.
    """

    def __init__(
        self, untraced: Mapping[nn.Module, Obstacle], changing: Container[Attribute]
    ) -> None:
        super().__init__()
        self.obstacles: dict[nn.Module, Obstacle] = {}
        self.constants: dict[str, Tensor] = {}
        self._untraced = untraced
        self._changing = changing
        self._running: list[nn.Module] = []
        self._watcher = Watcher(self._object_to, self._failed, self._entering)
        self._outside = Outside()
        self._tensor_paths: dict[int, str] = {}
        self._state_nodes: dict[str, Node] = {}
        self._constant_nodes = WeakIdKeyDictionary()

    def run(self, root: nn.Module) -> None:
        for path, module in reversed(list(root.named_modules())):
            for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
                if isinstance(value, Tensor):
                    self._tensor_paths[id(value)] = f"{path}.{name}".lstrip(".")
        self._tensor_paths |= {id(value): path for path, value in root.named_parameters()}

        def get_attribute(module: nn.Module, name: str) -> Any:
            if name == "training":
                self._object_to("reads self.training")
            elif (module, name) in self._changing:
                self._object_to(f"reads {type(module).__name__}.{name}, which calls may change")
            value = object.__getattribute__(module, name)
            if is_stream(value):  # raised, so that tracing draws nothing from it
                raise TypeError(f"{name} gives other values on each call")
            return value

        self._running = [root]
        with mock.patch.object(nn.Module, "__getattribute__", get_attribute):
            try:
                with RecordEveryCall(self), self._watcher.watching():
                    self.trace(root)
            except Exception as error:
                self._failed(error)
        for module, name in self._outside.restore():
            self.obstacles.setdefault(module, Obstacle(f"stores a result in {name}"))
        if not self.obstacles:
            self._finish()

    def _entering(self, frames: list[FrameType]) -> None:
        self._outside.note(frames, self._running[-1])

    def _object_to(self, reason: str) -> None:
        self.obstacles.setdefault(self._running[-1], Obstacle(reason, self._watcher.location))

    def _failed(self, error: Exception) -> None:
        summary = str(error).partition("\n")[0]
        reason = f"cannot be traced ({type(error).__name__}: {summary})"
        obstacle = Obstacle(reason, self._watcher.location_of_error, error)
        self.obstacles.setdefault(self._running[-1], obstacle)

    def _finish(self) -> None:
        for node in reversed(self.graph.nodes):
            node.meta.pop("tensor", None)
            if node.meta.get("drop_if_unused") and not node.users:
                self.graph.erase_node(node)
        # A tensor that is gone by now was made in forward, so each call gets a new one.
        if self.constants:
            gc.collect()
        lasting = {node.target: tensor for tensor, node in self._constant_nodes.items()}
        clones = {}
        for node in self.graph.find_nodes(op="get_attr"):
            if node.target in self.constants and node.target not in lasting:
                with self.graph.inserting_before(node):
                    clones[node] = self.graph.call_method("clone", (self.graph.node_copy(node),))
        substitute(self.graph, clones)
        self.constants |= lasting

    def proxy(self, node: Node) -> Proxy:
        return Value(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(*args, **kwargs)
        node.meta["location"] = self._watcher.location
        if isinstance(node.type, str):  # a postponed annotation, which TorchScript could not read
            text, node.type = node.type, None
            with suppress(NameError, AttributeError):
                node.type = eval(text, inspect.unwrap(type(self.root).forward).__globals__)
        return node

    def create_proxy(self, *args: Any, **kwargs: Any) -> Any:
        return as_pieces(super().create_proxy(*args, **kwargs))

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        # For `isinstance(self.bias, Tensor)` and the like, only the real tensor answers right.
        if isinstance(attr_val, Tensor) and not self._watcher.line_is_checked:
            return self.proxy(self._read_tensor(attr_val))
        return attr_val

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Proxy):
            return a.node
        if isinstance(a, Node):
            return a
        if isinstance(a, Tensor):
            return self._read_tensor(a)
        if type(a).__module__ == "numpy" and isinstance(a, numbers.Number):
            return a.item()  # type: ignore[attr-defined]
        if type(a) is OrderedDict:  # the stock tracer makes a plain dict of any subclass
            return self.create_node("call_function", OrderedDict, (self.create_arg(dict(a)),), {})
        if isinstance(a, dict) and type(a) not in (dict, immutable_dict):
            raise TypeError(f"a graph cannot make a {type(a).__name__}")
        return super().create_arg(a)

    def _read_tensor(self, tensor: Tensor) -> Node:
        if path := self._tensor_paths.get(id(tensor)):
            if path not in self._state_nodes:
                self._state_nodes[path] = self.create_node("get_attr", path, (), {})
                self._state_nodes[path].meta.update(tensor=tensor, drop_if_unused=True)
            return self._state_nodes[path]
        if tensor not in self._constant_nodes:
            name = f"_constant{len(self.constants)}"
            while name in vars(self.root) or name in self.constants:
                name += "_"
            with torch._C.DisableTorchFunction():
                self.constants[name] = tensor.detach()
            self._constant_nodes[tensor] = self.create_node("get_attr", name, (), {})
        return self._constant_nodes[tensor]

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        path = self.path_of_module(m)
        if m not in self._untraced and not is_stock_layer(m):
            self._running.append(m)
            try:
                return m.forward(*args, **kwargs)
            except Exception as error:
                self._failed(error)  # and go on, to find the other obstacles in this round
            finally:
                self._running.pop()
        if overrides_call(m):  # its __call__ is being traced right now, and would run again
            self._object_to(f"calls {path}, which overrides __call__() and cannot be traced")
        if m in self._untraced:
            self._state_nodes.clear()  # it may put other tensors in their places
        return self._call_untraced(path, is_stock_layer(m), args, kwargs)

    def _call_untraced(self, path: str, is_stock: bool, args: Any, kwargs: dict[str, Any]) -> Proxy:
        watched = []

        def watch(arg: Any) -> Any:
            kind = type(arg)
            if is_dataclass(kind) and not arg.__dataclass_params__.frozen and not is_stock:
                self._object_to(f"gives a {kind.__name__} to {path}, which may change it unseen")
            if is_stock or kind not in (tuple, list, dict, OrderedDict):
                return arg
            if kind is tuple:
                return tuple(map(watch, arg))
            items = [*map(watch, arg)] if kind is list else {k: watch(v) for k, v in arg.items()}
            given = self.create_node("call_function", kind, (self.create_arg(items),), {})
            watched.append((self.create_node("call_function", kind, (given,), {}), given))
            return given

        args, kwargs = tuple(map(watch, args)), {key: watch(arg) for key, arg in kwargs.items()}
        result = self.create_proxy("call_module", path, args, kwargs)
        result.node.meta["is_stock_layer"] = is_stock
        for before, after in watched:
            call_leaf(self.graph, runtime.check_unchanged, before, after, path)
        return result
