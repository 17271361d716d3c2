"""Concatenations of slices, of other concatenations and of selected rows become one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Graph, Node

from embmods.fusion import runtime
from embmods.fusion.effects import Effects, describe_edit
from embmods.fusion.nodes import are_ints, arguments, call_leaf, name_of, substitute
from embmods.fusion.report import Report, entry_for
from embmods.fusion.reshapes import KEEP, Reshape, read_reshape
from embmods.fusion.selects import select_operands
from embmods.fusion.slices import END, Slice, Slices

_CAT = ("cat", "concat", "concatenate")


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class _Part(NamedTuple):
    """One input of a concatenation: ``reshape(cat(slices, dim))``."""

    slices: list[Slice]
    dim: int
    reshape: Reshape


def fuse_cats(graph: Graph, root: nn.Module, report: Report) -> None:
    planner = _Planner(graph, root)
    plans, fused, left = {}, [], []
    for node in reversed(graph.nodes):  # outer concatenations first: they take in inner ones
        if name_of(node) not in _CAT or node in planner.absorbed:
            continue
        calls, obstacles = planner.plan(node)
        left += [entry_for(node, "part of cat" if calls else "cat", why) for why in obstacles]
        if calls:
            plans[node] = calls
            function, args = calls[-1]
            fused.append(entry_for(node, "cat", f"{function.__name__} of {len(args[0])} inputs"))
    report.fused += reversed(fused)
    report.left += reversed(left)

    new = {}
    for node, calls in plans.items():
        with graph.inserting_before(node):
            for function, args in calls:
                new[node] = call_leaf(graph, function, *args)
    substitute(graph, new, {*planner.absorbed, *planner.slices.found, *planner.slices.splits})


def _read_cat(node: Node) -> tuple[list[Node], int] | str:
    tensors, dim = arguments(node, "tensors", dim=0)
    if node.kwargs.get("out") is not None:
        return "it writes to out="
    if not isinstance(tensors, list | tuple) or not tensors:
        return "the number of its inputs is known only at run time"
    return (list(tensors), dim) if are_ints(dim) else "its dim is known only at run time"


class _Planner:
    """Decides what each concatenation becomes, without changing the graph."""

    def __init__(self, graph: Graph, root: nn.Module) -> None:
        self._root = root
        self._effects = Effects(graph, root)
        self._obstacles: list[str] = []
        self.slices = Slices(graph, self._effects)
        self.absorbed: set[Node] = set()

    def plan(self, cat: Node) -> tuple[list[_Call], list[str]]:
        """The calls that replace ``cat``, if any, and the reasons for what stays."""
        if isinstance(read := _read_cat(cat), str):
            return [], [read]
        self._obstacles = []
        tensors, dim = read
        if selects := self._selects(cat, tensors, dim):
            self.absorbed.update(tensors)
            return [_Call(runtime.grouped_index_select_cat, (*selects, dim))], []

        part_of = {tensor: self._part(tensor, cat, dim) for tensor in dict.fromkeys(tensors)}
        parts = [part_of[tensor] for tensor in tensors]
        slices = [piece for part in parts for piece in part.slices]
        obstacles = list(dict.fromkeys(self._obstacles))
        if any(len(part.slices) > 1 or part.reshape.kind != KEEP for part in parts):
            args = (*_flat_bounds(slices), *_flat_parts(parts), dim)
            return [*_checks(slices), _Call(runtime.slice_reshape_scatter, args)], obstacles
        if any(piece.bounds for piece in slices):
            call = _Call(runtime.slice_scatter, (*_flat_bounds(slices), dim))
            return [*_checks(slices), call], obstacles
        return [], obstacles or ["it joins whole tensors only"]

    def _unchanged(self, value: Node, since: Node, until: Node) -> bool:
        position = self._effects.position
        edit = self._effects.first_edit(value, position[since], position[until])
        if edit is not None:
            self._obstacles.append(f"{describe_edit(edit)} before the cat")
        return edit is None

    def _selects(self, cat: Node, tensors: list[Node], dim: int) -> list[list[Node]] | None:
        """The tables and the indices, if the cat sets nothing but selected rows side by side."""
        if len(tensors) < 2 or dim not in (1, -1):
            return None
        pairs = []
        for tensor in tensors:
            pair = select_operands(tensor)
            if not pair or len(tensor.users) > 1:
                return None
            if not all(self._unchanged(operand, tensor, cat) for operand in pair):
                return None
            pairs.append(pair)
        return [list(column) for column in zip(*pairs, strict=True)]

    def _slice(self, tensor: Node, reader: Node) -> Slice:
        """``tensor`` as a slice that ``reader`` can take itself, or else as a whole tensor."""
        piece = self.slices.found.get(tensor)
        if piece and self._unchanged(piece.source, piece.taken_at, reader):
            return piece
        if tensor in self.slices.obstacles:
            self._obstacles.append(self.slices.obstacles[tensor])
        return Slice(tensor, reader)

    def _part(self, tensor: Node, cat: Node, dim: int) -> _Part:
        reshape = read_reshape(tensor, self._root, self._effects)
        part = self._inner_part(reshape, cat)
        if part is None:
            return _Part([self._slice(tensor, cat)], dim, Reshape(tensor))
        self.absorbed.update((reshape.source, *reshape.nodes))
        return part

    def _inner_part(self, reshape: Reshape, cat: Node) -> _Part | None:
        """An inner concatenation, or a reshaped slice, that can go straight into ``cat``."""
        inner = reshape.source
        if name_of(inner) in _CAT:
            read = _read_cat(inner)
            if isinstance(read, str) or len(read[0]) < 2 or self._selects(inner, *read):
                return None
        elif inner in self.slices.found and reshape.kind != KEEP:
            read = [inner], 0
        else:
            return None
        # The outer cat may use the finished part; nothing may need the steps towards it.
        last = reshape.nodes[0] if reshape.nodes else inner
        steps = {inner, *reshape.nodes}
        if any(user not in ({cat} if n is last else steps) for n in steps for user in n.users):
            self._obstacles.append("an inner result is also used elsewhere")
            return None
        slices = [self._slice(tensor, inner) for tensor in read[0]]
        sizes = [size for size in reshape.args if isinstance(size, Node)]
        values = [piece.source for piece in slices] + sizes
        if not all(self._unchanged(value, inner, cat) for value in values):
            return None
        return _Part(slices, read[1], reshape)


def _flat_bounds(slices: list[Slice]) -> tuple[list[Any], ...]:
    bounds = [bound for s in slices for bound in (s.bounds[::-1] if s.from_last else s.bounds)]
    counts = [-len(s.bounds) if s.from_last else len(s.bounds) for s in slices]
    starts, ends = [start for start, _ in bounds], [end for _, end in bounds]
    return [s.source for s in slices], starts, ends, counts


def _flat_parts(parts: list[_Part]) -> tuple[list[Any], ...]:
    return (
        [len(part.slices) for part in parts],
        [part.dim for part in parts],
        [part.reshape.kind for part in parts],
        [arg for part in parts for arg in part.reshape.args],
        [len(part.reshape.args) for part in parts],
    )


def _checks(slices: list[Slice]) -> list[_Call]:
    """A call that raises where one of the narrows or splits would have, if there are any."""
    limits: dict[tuple[Node, int], tuple[int, int]] = {}
    for piece in slices:
        if piece.needs:
            dim, least, most = piece.needs
            low, high = limits.get((piece.source, dim), (0, END))
            limits[piece.source, dim] = max(low, least), min(high, most)
    rows = [(*key, low, -1 if high == END else high) for key, (low, high) in limits.items()]
    columns = tuple(list(column) for column in zip(*rows, strict=True))
    return [_Call(runtime.check_sizes, columns)] if rows else []
