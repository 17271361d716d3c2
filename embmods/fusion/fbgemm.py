"""Calls of FBGEMM's operators become calls of ours, which have the same schemas."""

import torch
from torch.fx import Graph

from embmods.fusion.nodes import operator_of, substitute
from embmods.fusion.report import Report, entry_for

OPERATORS = {
    "batch_index_select_dim0",
    "generic_histogram_binning_calibration_by_feature",
    "group_index_select_dim0",
    "histogram_binning_calibration",
    "histogram_binning_calibration_by_feature",
    "padding_fused_tbe_input_combine",
    "padding_fused_tbe_input_combine_with_length",
    "permute_duplicate_pooled_embs",
    "permute_duplicate_pooled_embs_auto_grad",
    "permute_multi_embedding",
    "permute_pooled_embs",
    "permute_pooled_embs_auto_grad",
    "regroup_keyed_tensor",
    "tbe_input_combine",
    "tbe_input_combine_with_length",
}


def replace_fbgemm_calls(graph: Graph, report: Report) -> None:
    new = {}
    for node in graph.nodes:
        namespace, _, name = operator_of(node).partition("::")
        if namespace != "fbgemm":
            continue
        if name not in OPERATORS:
            report.left.append(entry_for(node, f"fbgemm.{name}", "embmods has no such operator"))
            continue
        with graph.inserting_before(node):
            new[node] = graph.call_function(
                getattr(torch.ops.embmods, name), node.args, node.kwargs
            )
        new[node].meta.update(node.meta)
        report.fused.append(entry_for(node, f"fbgemm.{name}", f"embmods.{name}"))
    substitute(graph, new)
