"""Calls of FBGEMM's operators become calls of ours, where those have the same schemas."""

from typing import Any

import torch
from torch.fx import Graph

from embmods.fusion.nodes import operator_of, substitute
from embmods.fusion.report import Report, entry_for


def _signature(operator: Any) -> str:
    return str(operator.default._schema).partition("::")[2]


def replace_fbgemm_calls(graph: Graph, report: Report) -> None:
    new = {}
    for node in graph.nodes:
        namespace, _, name = operator_of(node).partition("::")
        if namespace != "fbgemm":
            continue
        subject = f"fbgemm.{name}"
        theirs, ours = getattr(torch.ops.fbgemm, name), getattr(torch.ops.embmods, name, None)
        if ours is None:
            report.left.append(entry_for(node, subject, "embmods has no such operator"))
        elif _signature(ours) != _signature(theirs):
            report.left.append(entry_for(node, subject, "it differs in this version of FBGEMM"))
        else:
            with graph.inserting_before(node):
                new[node] = graph.call_function(ours, node.args, node.kwargs)
            new[node].meta.update(node.meta)
            report.fused.append(entry_for(node, subject, f"embmods.{name}"))
    substitute(graph, new)
