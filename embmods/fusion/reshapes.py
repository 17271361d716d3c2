"""Reading ``view``, ``reshape`` and ``flatten`` as ``slice_reshape_scatter`` takes them."""

from typing import Any, NamedTuple

from torch import nn
from torch.fx import Node

from embmods.fusion.effects import Effects
from embmods.fusion.nodes import are_ints, arguments, name_of

KEEP, RESHAPE, FLATTEN = range(3)


class Reshape(NamedTuple):
    source: Node
    kind: int = KEEP
    args: tuple[Any, ...] = ()
    nodes: tuple[Node, ...] = ()  # the call, and those that read the source's sizes for it


def read_reshape(node: Node, root: nn.Module, effects: Effects) -> Reshape:
    """What ``node`` reshapes and how; the node itself, kept as it is, if it is no reshape."""
    name = name_of(node)
    source, first, last = arguments(node, "input", start_dim=0, end_dim=-1)
    if node.op == "call_module" and effects.is_pure(node):
        module = root.get_submodule(str(node.target))
        if type(module) is nn.Flatten:
            return Reshape(source, FLATTEN, (module.start_dim, module.end_dim), (node,))
    if name == "flatten" and are_ints(first, last):
        return Reshape(source, FLATTEN, (first, last), (node,))
    if name not in ("view", "reshape"):
        return Reshape(node)

    shape: Any = node.args[1:] or (node.kwargs.get("shape", node.kwargs.get("size")),)
    if len(shape) == 1 and not are_ints(*shape):
        shape = shape[0]
    if not isinstance(shape, list | tuple):  # a dtype, or a whole shape known only at run time
        return Reshape(node)
    if not all(isinstance(size, Node) or (are_ints(size) and size >= -1) for size in shape):
        return Reshape(node)
    args, nodes = [], [node]
    for size in shape:
        dim, readers = _size_read(size, source)
        args.append(-2 - dim if readers else size)
        nodes += readers
    return Reshape(source, RESHAPE, tuple(args), tuple(nodes))


def _size_read(size: Any, tensor: Node) -> tuple[int, list[Node]]:
    """The ``k`` and the nodes of ``tensor.size(k)`` or ``tensor.shape[k]``; else no nodes."""
    owner, dim, nodes = None, None, []
    if name_of(size) == "size":
        (owner, dim), nodes = arguments(size, "input", "dim"), [size]
    elif name_of(size) == "getitem":
        shape, dim = size.args
        if (name_of(shape), *getattr(shape, "args", ())[1:]) in (("size",), ("getattr", "shape")):
            owner, nodes = shape.args[0], [size, shape]
    return (dim, nodes) if owner is tensor and isinstance(dim, int) and dim >= 0 else (0, [])
