"""Which calls may change which tensors: what decides whether a read can be moved.

Values that may share memory are put in one set. Everything that code outside the graph can reach
(arguments, state, whatever an unknown call was given or returned) is one such set, and any unknown
call may change it.
"""

import operator
from bisect import bisect_left
from collections import defaultdict
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

from embmods.fusion import runtime
from embmods.fusion.nodes import name_of, operator_of
from embmods.fusion.tracing.leaves import has_hooks
from embmods.fusion.tracing.proxy import IN_PLACE_OPERATORS


class Effect(Enum):
    FRESH = auto()  # changes nothing, and the result shares no memory
    VIEW = auto()  # changes nothing, and the result may share memory with any argument
    EDIT = auto()  # may change its arguments
    UNKNOWN = auto()  # may change and keep its arguments, and change all that is reachable outside


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operations missing from these lists are taken to return views, which is always safe.
_NEW_TENSOR = _names(
    "abs add arange bmm cat clamp clone concat concatenate cumsum div embedding exp full gather "
    "gelu index_select layer_norm linear log matmul mean mul neg new_ones new_zeros ones ones_like "
    "relu remainder sigmoid silu softmax stack sub sum tanh tensor where zeros zeros_like"
)
_ARITHMETIC = _names("add floordiv matmul mod mul neg pow sub truediv")
_SIZES = _names("dim numel size")
_VIEWS = _names(
    "contiguous detach flatten float getattr getitem int long narrow permute reshape select split "
    "squeeze t to transpose unbind unsqueeze view"
)
_NEW_TENSOR_MODULES = (
    *(nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.BatchNorm1d),
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh),
)
# These change something, although their names do not end in an underscore.
_HIDDEN_EFFECTS = _names(
    "backward batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts "
    "batch_norm_update_stats cudnn_batch_norm fused_moving_avg_obs_fake_quant instance_norm "
    "miopen_batch_norm module_load native_batch_norm register_hook "
    "register_post_accumulate_grad_hook retain_grad"
)


class Effects:
    """The positions and effects of a graph's nodes, as the graph was when this was made."""

    def __init__(self, graph: Graph, root: nn.Module) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self._root = root
        self._state_read = {node.target for node in graph.find_nodes(op="get_attr")}
        self._tensors: set[Node] = set()
        self._effect: dict[Node, Effect] = {}
        self._parent: dict[Node | None, Node | None] = {}  # None stands for the outside
        for node in graph.nodes:
            self._effect[node] = self._classify(node)
            if self._is_tensor(node):
                self._tensors.add(node)
            for other in self._shares_memory_with(node):
                self._parent[self._set_of(node)] = self._set_of(other)
        self._edits: dict[Node | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if not self.is_pure(node):
                self._edits[self._set_of(node)].append(node)

    def is_pure(self, node: Node) -> bool:
        return self._effect[node] in (Effect.FRESH, Effect.VIEW)

    def is_movable(self, node: Node) -> bool:
        """Whether the node is pure and draws no random numbers."""
        name = name_of(node)
        listed = any(name in names for names in (_NEW_TENSOR, _ARITHMETIC, _SIZES, _VIEWS))
        return node.op == "get_attr" or (listed and self.is_pure(node))

    def first_edit(self, value: Node, start: int, end: int) -> Node | None:
        """The first node at a position in ``range(start, end)`` that may change ``value``."""
        edits = self._edits[self._set_of(value)]
        i = bisect_left(edits, start, key=self.position.__getitem__)
        return edits[i] if i < len(edits) and self.position[edits[i]] < end else None

    def _set_of(self, node: Node | None) -> Node | None:
        while (parent := self._parent.get(node, node)) is not node:
            self._parent[node] = self._parent.get(parent, parent)
            node = self._parent[node]
        return node

    def _shares_memory_with(self, node: Node) -> list[Node | None]:
        effect, inputs = self._effect[node], node.all_input_nodes
        if node.op in ("placeholder", "get_attr") or effect is Effect.UNKNOWN:
            return [None, *inputs]
        if effect is Effect.FRESH or node.op == "output":
            return []
        # A tensor does not keep what is added to it or written into it; a list does.
        edits_tensor = effect is Effect.EDIT and node.args and inputs[0] in self._tensors
        if edits_tensor and inputs[0] is node.args[0] and not node.kwargs:
            return [*inputs] if name_of(node) == "set_" else [inputs[0]]
        return [*inputs]

    def _is_tensor(self, node: Node) -> bool:
        if node.op == "get_attr" or node.type is Tensor or _is_subscript_of_tensor(node):
            return True
        if any(user.args[:1] == (node,) and _takes_tensor(user) for user in node.users):
            return True
        if node.op == "call_function" and node.target.__module__ == "_operator":
            on_tensor = any(source in self._tensors for source in node.all_input_nodes)
            return on_tensor and name_of(node).removeprefix("i") in _ARITHMETIC
        if node.op == "call_module":
            return self._effect[node] is Effect.FRESH
        return name_of(node) in _NEW_TENSOR or node.target in runtime.JOINS

    def _classify(self, node: Node) -> Effect:
        if node.op in ("placeholder", "get_attr", "output"):
            return Effect.VIEW
        if node.op == "call_module":
            return self._classify_module(str(node.target))
        if node.target in (*runtime.JOINS, runtime.check_sizes):
            return Effect.FRESH
        if operator_of(node).startswith("embmods::"):
            packet: Any = getattr(node.target, "overloadpacket", node.target)
            mutable = any(schema.is_mutable for schema in packet._schemas.values())
            return Effect.UNKNOWN if mutable else Effect.FRESH
        return self._classify_call(node, name_of(node))

    def _classify_call(self, node: Node, name: str) -> Effect:
        renormalises = node.kwargs.get("max_norm") is not None
        if not name or name.startswith("_") or name in _HIDDEN_EFFECTS or renormalises:
            return Effect.UNKNOWN
        in_place = name.endswith("_") and name not in ("and_", "or_")
        if in_place or node.target in (*IN_PLACE_OPERATORS, operator.setitem):
            return Effect.EDIT if node.all_input_nodes else Effect.UNKNOWN
        if node.kwargs.get("out") is not None or node.kwargs.get("inplace"):
            return Effect.EDIT
        if node.target in (operator.add, operator.mul):  # on lists, these keep the elements
            scalars = float if node.target is operator.mul else int | float
            numeric = self._is_tensor(node) or any(isinstance(arg, scalars) for arg in node.args)
            return Effect.FRESH if numeric else Effect.VIEW
        is_shape = name == "getattr" and node.args[1] == "shape"
        fresh = is_shape or any(name in names for names in (_NEW_TENSOR, _ARITHMETIC, _SIZES))
        return Effect.FRESH if fresh else Effect.VIEW

    def _classify_module(self, path: str) -> Effect:
        module = self._root.get_submodule(path)
        is_stock = type(module).__module__.startswith("torch.nn.modules.")
        if (
            not is_stock
            or "forward" in vars(module)
            or has_hooks(module)
            or list(module.children())
        ):
            return Effect.UNKNOWN
        updates_what_is_read = any(
            f"{path}.{name}" in self._state_read for name, _ in module.named_buffers()
        )
        if updates_what_is_read or getattr(module, "max_norm", None) is not None:
            return Effect.UNKNOWN
        if getattr(module, "inplace", False):
            return Effect.EDIT
        return Effect.FRESH if isinstance(module, _NEW_TENSOR_MODULES) else Effect.VIEW


def _is_subscript_of_tensor(node: Node) -> bool:
    key = node.args[1] if node.target is operator.getitem else None
    return isinstance(key, tuple) and any(isinstance(item, slice) for item in key)


def _takes_tensor(node: Node) -> bool:
    """Whether the first argument cannot be a list or a dict."""
    return _is_subscript_of_tensor(node) or name_of(node) in ("index_select", "narrow", "size")


def describe_edit(edit: Node) -> str:
    name = edit.target if isinstance(edit.target, str) else edit.target.__name__
    return f"{name} ({edit.meta.get('location')}) may change a tensor in place"
