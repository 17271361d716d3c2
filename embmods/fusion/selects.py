"""Sibling ``index_select(0, ...)`` calls become one call.

A group runs as late as it can: just before the first node that uses one of its results or may
change one of its operands. A select that comes after that point joins only if it can run there,
together with the few nodes that make its operands.
"""

import operator
from dataclasses import dataclass, field

from torch import nn
from torch.fx import Graph, Node

from embmods.fusion import runtime
from embmods.fusion.effects import Effects
from embmods.fusion.nodes import are_ints, arguments, call_leaf, name_of, substitute
from embmods.fusion.report import Report, entry_for

_MOST_NODES_MOVED = 32  # for one select, which keeps the pass linear
_ALONE = "no other select can run with it: each needs the other's result or lies beyond an edit"


def select_operands(node: Node) -> tuple[Node, Node] | None:
    """The table and the indices, if the node selects along dimension 0."""
    if name_of(node) != "index_select" or node.kwargs.get("out") is not None:
        return None
    table, dim, indices = arguments(node, "input", "dim", "index")
    return (table, indices) if are_ints(dim) and dim == 0 else None


@dataclass
class _Group:
    deadline: int  # the position of the node before which it runs
    members: dict[Node, tuple[Node, Node]] = field(default_factory=dict)


class _Scheduler:
    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._end = len(effects.position) - 1
        self._group_of: dict[Node, _Group] = {}
        self._open: dict[int, _Group] = {}
        self.groups: list[_Group] = []
        self.moved: dict[Node, int] = {}  # nodes that now run before the given position

    def add(self, select: Node, operands: tuple[Node, Node], depth: int) -> None:
        """Put a select in the last group of its depth, or else start a new one."""
        position = self._effects.position
        group = self._open.get(depth)
        if group and position[select] >= group.deadline and not self._move(select, group.deadline):
            group = None
        if group is None:
            group = self._open[depth] = _Group(self._end)
            self.groups.append(group)
        edits = [self._effects.first_edit(value, position[select], self._end) for value in operands]
        stops = [position[node] for node in (*select.users, *edits) if node is not None]
        group.deadline = min([group.deadline, *stops])
        group.members[select] = operands
        self._group_of[select] = group

    def _move(self, select: Node, deadline: int) -> bool:
        """Move what the select needs before the deadline, if all of it can be moved."""
        position = self._effects.position
        needed: set[Node] = set()
        pending = [select]
        while pending:
            node = pending.pop()
            reads = [node] if node.op == "get_attr" else node.all_input_nodes
            if any(self._effects.first_edit(value, deadline, position[node]) for value in reads):
                return False
            for source in node.all_input_nodes:
                if source in needed or self._runs_before(source, deadline):
                    continue
                fixed = source in self._group_of or not self._effects.is_movable(source)
                if fixed or len(needed) == _MOST_NODES_MOVED:
                    return False
                needed.add(source)
                pending.append(source)
        self.moved.update(dict.fromkeys(needed, deadline))
        return True

    def _runs_before(self, node: Node, deadline: int) -> bool:
        if node in self._group_of:
            return self._group_of[node].deadline < deadline
        if node in self.moved:
            return self.moved[node] <= deadline
        return self._effects.position[node] < deadline


def fuse_selects(graph: Graph, root: nn.Module, report: Report) -> None:
    nodes = list(graph.nodes)
    scheduler = _Scheduler(Effects(graph, root))
    depth: dict[Node, int] = {}  # selects in a chain up to a node; those of one depth are unrelated
    for node in nodes:
        depth[node] = max((depth[source] for source in node.all_input_nodes), default=0)
        if operands := select_operands(node):
            depth[node] += 1
            scheduler.add(node, operands, depth[node])
        elif name_of(node) == "index_select":
            report.left.append(entry_for(node, "index_select", "its dim is not 0, or it has out="))

    for node in nodes:
        if node in scheduler.moved:
            nodes[scheduler.moved[node]].prepend(node)
    new = {}
    for group in scheduler.groups:
        first, count = next(iter(group.members)), len(group.members)
        if count == 1:
            report.left.append(entry_for(first, "index_select", _ALONE))
            continue
        tables, indices = (list(column) for column in zip(*group.members.values(), strict=True))
        with graph.inserting_before(nodes[group.deadline]):
            rows = call_leaf(graph, runtime.grouped_index_select, tables, indices)
            for i, member in enumerate(group.members):
                new[member] = graph.call_function(operator.getitem, (rows, i))
        detail = f"grouped_index_select of {count} inputs"
        report.fused.append(entry_for(first, "index_select", detail))
    substitute(graph, new)
