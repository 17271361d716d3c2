"""Reading ``x[...]``, ``narrow`` and ``split`` as bounds on a tensor."""

from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from typing import Any

from torch.fx import Graph, Node

from embmods.fusion.effects import Effects
from embmods.fusion.nodes import are_ints, arguments, fixed_split_sizes, name_of

END = 2**63 - 1
_ALL = (0, END)
_RUN_TIME = "a slice has bounds known only at run time"


@dataclass(frozen=True)
class Slice:
    """A window of ``source``, as it was when node ``taken_at`` ran."""

    source: Node
    taken_at: Node
    bounds: tuple[tuple[int, int], ...] = ()
    from_last: bool = False  # bounds[0] is for the last dimension, bounds[1] for the one before
    # Bounds are clamped, but narrow and split raise unless (dim, least size, greatest size) holds.
    needs: tuple[int, int, int] | None = None


class Slices:
    """The nodes of a graph that are slices with fixed bounds, and why other slices are not."""

    def __init__(self, graph: Graph, effects: Effects) -> None:
        self.found: dict[Node, Slice] = {}
        self.obstacles: dict[Node, str] = {}
        self.splits: dict[Node, list[int] | None] = {}  # with the edges of their pieces, if listed
        self._effects = effects
        for node in graph.nodes:
            result = self._read(node)
            if isinstance(result, str):
                self.obstacles[node] = result
            elif result is not None and self._escapes(node):
                self.obstacles[node] = "a slice is also returned, changed or given to unknown code"
            elif result is not None:
                self.found[node] = self._through_source(result)

    def _escapes(self, node: Node) -> bool:
        # Whoever holds the slice may hook it or ask for its gradient, so it must stay on the path.
        return any(user.op == "output" or not self._effects.is_pure(user) for user in node.users)

    def _read(self, node: Node) -> Slice | str | None:
        name = name_of(node)
        if name in ("split", "split_with_sizes") and not self._escapes(node):
            sizes = fixed_split_sizes(node)
            self.splits[node] = None if sizes is None else [0, *accumulate(sizes)]
        if name == "narrow":
            return _read_narrow(node)
        if name != "getitem" or not isinstance(source := node.args[0], Node):
            return None
        if source in self.splits:
            return _read_piece(source, self.splits[source], node.args[1])
        if name_of(source) in ("chunk", "tensor_split"):
            return _RUN_TIME
        return _read_subscript(node, source, node.args[1])

    def _through_source(self, outer: Slice) -> Slice:
        """Turn a slice of a slice into one slice, where the sizes need not be known for that."""
        inner = self.found.get(outer.source)
        if inner is None or outer.needs or inner.from_last != outer.from_last:
            return outer
        start, end = (self._effects.position[part.taken_at] for part in (inner, outer))
        if self._effects.first_edit(inner.source, start, end):
            return outer
        bounds = []
        for first, second in zip_longest(inner.bounds, outer.bounds, fillvalue=_ALL):
            if _ALL in (first, second):
                bounds.append(first if second == _ALL else second)
            elif min(*first, *second) >= 0:
                bounds.append((min(first[0] + second[0], END), min(first[1], first[0] + second[1])))
            else:
                return outer
        return replace(inner, bounds=tuple(bounds))


def _read_subscript(node: Node, source: Node, key: Any) -> Slice | str | None:
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(isinstance(item, slice) for item in items):
        return None
    from_last = items[0] is Ellipsis
    if from_last:
        items.reverse()
    if items[-1] is Ellipsis:
        items.pop()
    if not all(isinstance(item, slice) for item in items):
        return "a subscript holds an index, None or an inner ellipsis"
    bounds = []
    for item in items:
        start, end = item.start or 0, END if item.stop is None else item.stop
        if not are_ints(start, end):
            return _RUN_TIME
        if item.step not in (None, 1):
            return "a slice has a step"
        bounds.append((max(-END, min(start, END)), max(-END, min(end, END))))
    return Slice(source, node, tuple(bounds), from_last)


def _along(node: Node, dim: int, bound: tuple[int, int], least: int, most: int = END) -> Slice:
    (source,) = arguments(node, "input")
    skipped = dim if dim >= 0 else -dim - 1
    return Slice(source, node, (*[_ALL] * skipped, bound), dim < 0, (dim, least, most))


def _read_narrow(node: Node) -> Slice | str | None:
    _, dim, start, length = arguments(node, "input", "dim", "start", "length")
    if not are_ints(dim, start, length):
        return _RUN_TIME
    end = start + length
    if length < 0 or start < 0 < end:
        return None  # raises on any input
    if start < 0:
        return _along(node, dim, (start, end or END), least=-start)
    return _along(node, dim, (start, end), least=end)


def _read_piece(split: Node, edges: list[int] | None, index: Any) -> Slice | str | None:
    _, size, dim = arguments(split, "input", "split_size", dim=0)
    if not are_ints(dim, index) or index < 0:
        return _RUN_TIME
    if edges is not None:
        return _along(split, dim, (edges[index], edges[index + 1]), edges[-1], edges[-1])
    if not are_ints(size) or size <= 0:
        return _RUN_TIME
    count = split.meta.get("unpacked_into")
    last = index if count is None else count - 1
    least, most = last * size + 1 if last else 0, END if count is None else count * size
    return _along(split, dim, (index * size, (index + 1) * size), least, most)
