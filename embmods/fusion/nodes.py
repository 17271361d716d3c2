"""Reading calls in a graph however they are spelled, and replacing them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

_PYTORCH_MODULES = {
    "_operator",
    "builtins",
    "math",
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._fft",
    "torch._C._linalg",
    "torch._C._nn",
    "torch._C._special",
}
_KEYWORD_SYNONYMS = {
    "axis": "dim",
    "split_size_or_sections": "split_size",
    "split_sizes": "split_size",
    "tensor": "input",
}


def name_of(node: Any) -> str:
    """The name of the PyTorch function, tensor method or Python operator called, or ``""``."""
    if not isinstance(node, Node):
        return ""
    if node.op == "call_method" and hasattr(torch.Tensor, str(node.target)):
        return str(node.target)
    if node.op == "call_function" and node.target.__module__ in _PYTORCH_MODULES:
        return getattr(node.target, "__name__", "")
    return ""


def operator_of(node: Node) -> str:
    """The ``namespace::name`` of a call through ``torch.ops``, or ``""``."""
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "_qualified_op_name", "")


def arguments(node: Node, *names: str, **defaults: Any) -> list[Any]:
    """The named arguments of a call, by position or keyword; None where one is missing."""
    order = [*names, *defaults]
    given = defaults | dict(zip(order, node.args, strict=False))
    given |= {_KEYWORD_SYNONYMS.get(name, name): value for name, value in node.kwargs.items()}
    return [given.get(name) for name in order]


def are_ints(*values: Any) -> bool:
    return all(type(value) is int for value in values)


def fixed_split_sizes(node: Node) -> list[int] | None:
    """The sizes of a split that lists them as constants."""
    if name_of(node) not in ("split", "split_with_sizes"):
        return None
    _, sizes = arguments(node, "input", "split_size")
    return list(sizes) if isinstance(sizes, list | tuple) and are_ints(*sizes) else None


def call_leaf(graph: Graph, function: Callable[..., Any], *args: Any) -> Node:
    """Add a call that stays one node if the generated code is traced again."""
    node = graph.call_function(function, args)
    node.meta["is_wrapped"] = True
    return node


def substitute(graph: Graph, new: dict[Node, Node], absorbed: Collection[Node] = ()) -> None:
    """Replace nodes, and erase the ``absorbed`` ones that this leaves without a user.

    One sweep does it all: ``replace_all_uses_with`` on each input of a call is quadratic.
    """
    for node in graph.nodes:
        if any(source in new for source in node.all_input_nodes):
            node.args = map_arg(node.args, lambda source: new.get(source, source))
            node.kwargs = map_arg(node.kwargs, lambda source: new.get(source, source))
    released: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in new or (node in released and node in absorbed and not node.users):
            released.update(node.all_input_nodes)
            graph.erase_node(node)
    for old, node in new.items():
        node.meta["location"] = old.meta.get("location", "")
