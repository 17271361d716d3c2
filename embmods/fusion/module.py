"""The module that ``fuse`` returns: the rewritten graph over the original's state."""

import copy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import _get_qualified_name, map_aggregate

from embmods.fusion.report import Report
from embmods.fusion.tracing.leaves import is_stock_layer, why_untraced
from embmods.fusion.tracing.state import MODULE_FIELDS

_SHARED_FIELDS = ("_parameters", "_buffers", "_non_persistent_buffers_set")


class FusedModule(GraphModule):
    """A ``GraphModule`` with a ``fusion_report``, whose copies keep the graph and state exactly.

    The base class traces its code again when it is unpickled, which loses in-place edits, and its
    copies put every tensor that the graph reads into ``state_dict``.
    """

    __jit_ignored_attributes__ = ("fusion_report",)

    def __init__(self, root: nn.Module, graph: Graph, class_name: str = "FusedModule") -> None:
        super().__init__(root, graph, class_name)
        self.fusion_report = Report()

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: value for name, value in vars(self).items() if name != "_graph"}
        nodes = [_save_node(node) for node in self.graph.nodes]
        return _blank, (type(self).__name__,), (fields, nodes)

    def __setstate__(self, state: Any) -> None:
        fields, nodes = state
        vars(self).update(fields)
        self.graph = _load_graph(nodes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedModule":
        create, args, (fields, nodes) = self.__reduce__()
        result = memo[id(self)] = create(*args)
        result.__setstate__((copy.deepcopy(fields, memo), nodes))
        return result

    def __copy__(self) -> "FusedModule":
        create, args, (fields, nodes) = self.__reduce__()
        result = create(*args)
        result.__setstate__((fields | {k: copy.copy(fields[k]) for k in MODULE_FIELDS}, nodes))
        return result


def _blank(class_name: str) -> FusedModule:
    return FusedModule(nn.Module(), Graph(), class_name)


@dataclass
class _NodeName:
    name: str


def _refer_to(node: Node) -> Any:
    return _NodeName(node.name)


def _save_node(node: Node) -> tuple[Any, ...]:
    target = node.target
    if callable(target) and target.__module__.partition(".")[0] == "torch":
        target = _get_qualified_name(target)  # pickle refuses torch.ops and some functions
    args, kwargs = map_arg((node.args, node.kwargs), _refer_to)
    return node.op, target, args, kwargs, node.name, node.type, node.meta.get("is_wrapped", False)


def _load_graph(saved_nodes: list[tuple[Any, ...]]) -> Graph:
    graph = Graph()
    nodes: dict[str, Node] = {}
    for op, target, args, kwargs, name, annotation, is_wrapped in saved_nodes:
        if op == "call_function" and isinstance(target, str):
            target = attrgetter(target.removeprefix("torch."))(torch)
        args, kwargs = map_aggregate(
            (args, kwargs), lambda arg: nodes[arg.name] if isinstance(arg, _NodeName) else arg
        )
        nodes[name] = graph.create_node(op, target, args, kwargs, name, annotation)
        nodes[name].meta["is_wrapped"] = is_wrapped
    return graph


def assemble(
    root: nn.Module, graph: Graph, constants: dict[str, Tensor], report: Report
) -> FusedModule:
    """Give the graph all of the root's state, under the same names."""
    fused = _blank(type(root).__name__)
    read = {str(node.target) for node in graph.find_nodes(op="get_attr")} - constants.keys()
    called = {str(node.target) for node in graph.find_nodes(op="call_module")}
    names = [*root._modules, *root._parameters, *root._buffers, *read]
    if taken := [name for name in names if hasattr(fused, name)]:
        raise ValueError(
            f"cannot fuse {type(root).__name__}: a GraphModule needs the name {taken[0]!r} for "
            "itself; rename that attribute"
        )

    used = (attrgetter(path)(root) for path in read | called)
    _share_state(root, fused, {part: part for part in used if isinstance(part, nn.Module)})
    for path in read:  # plain tensor attributes stay plain: outside state_dict, unmoved by .to()
        owner, _, name = path.rpartition(".")
        if name in (attributes := vars(root.get_submodule(owner))):
            vars(fused.get_submodule(owner))[name] = attributes[name]
    vars(fused).update(constants, fusion_report=report)
    graph._co_fields = {}  # else TorchScript finds no source for a forward that was a lambda
    fused.graph = graph
    return fused


def _share_state(source: nn.Module, target: nn.Module, stand_ins: dict[nn.Module, Any]) -> None:
    for name in MODULE_FIELDS:
        value = vars(source)[name]
        vars(target)[name] = value if name in _SHARED_FIELDS else copy.copy(value)
    for name, child in source._modules.items():
        if child is None or is_stock_layer(child) or why_untraced(child):
            continue
        if child not in stand_ins:
            # Its code is in the graph now. Keeping the class would make TorchScript compile it.
            stand_ins[child] = nn.Module()
            _share_state(child, stand_ins[child], stand_ins)
        target._modules[name] = stand_ins[child]
