"""Mending the places where a graph's generated code differs from the code that was traced."""

import operator

from torch.fx import Graph

from embmods.fusion import runtime
from embmods.fusion.nodes import call_leaf
from embmods.fusion.tracing.proxy import IN_PLACE_OPERATORS


def keep_python_semantics(graph: Graph) -> None:
    """Add the nodes that this takes. It comes last, since they would hide patterns."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    last_use = {source: i for node, i in position.items() for source in node.all_input_nodes}
    for node in position:
        if "unpacked_into" in node.meta:
            after = node.next
            while after.op == "placeholder":
                after = after.next
            with graph.inserting_before(after):
                length = call_leaf(graph, len, node)
                call_leaf(graph, runtime.check_length, length, node.meta["unpacked_into"])
        # The code for `b = a; b += 1` is `a += 1`, which is wrong if `a` turns out to be an int,
        # and that for `(-2) ** x` is `-2 ** x`. Writing `[a][0]` for the operand mends both.
        rebinds = node.target in IN_PLACE_OPERATORS and last_use[node.args[0]] > position[node]
        if rebinds or (node.target is operator.pow and isinstance(node.args[0], int | float)):
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(operator.getitem, ([node.args[0]], 0)))
