"""Each operator under FBGEMM's name, inside a caller that every way of deploying can take."""

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
OPERATORS = {}


class Caller(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x: Inputs) -> list[Tensor]:
        return self.function(x)


def case(function):
    OPERATORS[function.__name__] = lambda: Caller(function)
    return function


@case
def group_index_select_dim0(x: Inputs) -> list[Tensor]:
    tables, indices = [x["table"], x["wide"]], [x["rows"], x["ids"]]
    return torch.ops.embmods.group_index_select_dim0(tables, indices)


@case
@torch.jit.script_if_tracing  # the tracer cannot pass sizes to any custom operator as a list
def batch_index_select_dim0(x: Inputs) -> list[Tensor]:
    tables = torch.cat([x["table"].flatten(), x["wide"].flatten()])
    indices = torch.cat([x["rows"], x["ids"]])
    counts, rows = [x["rows"].size(0), x["ids"].size(0)], [x["table"].size(0), x["wide"].size(0)]
    return [torch.ops.embmods.batch_index_select_dim0(tables, indices, counts, rows, [4, 6])]


def permutation(x: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return x["wide"], x["dims"], x["order"], x["inverse_dims"], x["inverse_order"]


def repetition(x: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return x["wide"], x["dims"], x["repeats"], x["repeats_dims"], x["repeats_inverse"]


@case
def permute_pooled_embs(x: Inputs) -> list[Tensor]:
    return [torch.ops.embmods.permute_pooled_embs(*permutation(x))]


@case
def permute_pooled_embs_auto_grad(x: Inputs) -> list[Tensor]:
    return [torch.ops.embmods.permute_pooled_embs_auto_grad(*permutation(x))]


@case
def permute_duplicate_pooled_embs(x: Inputs) -> list[Tensor]:
    return [torch.ops.embmods.permute_duplicate_pooled_embs(*repetition(x))]


@case
def permute_duplicate_pooled_embs_auto_grad(x: Inputs) -> list[Tensor]:
    return [torch.ops.embmods.permute_duplicate_pooled_embs_auto_grad(*repetition(x))]


@case
def regroup_keyed_tensor(x: Inputs) -> list[Tensor]:
    keys, lengths, groups = [["a", "b"], ["c"]], [[2, 4], [3]], [["c", "a"], ["b"]]
    return torch.ops.embmods.regroup_keyed_tensor([x["wide"], x["narrow"]], keys, lengths, groups)


@case
def permute_multi_embedding(x: Inputs) -> list[Tensor]:
    plan = x["permutes"], x["in_shapes"], x["out_shapes"], [5, 4]
    return torch.ops.embmods.permute_multi_embedding([x["wide"], x["narrow"]], *plan)


@case
def histogram_binning_calibration(x: Inputs) -> list[Tensor]:
    p, bins = torch.ops.embmods.histogram_binning_calibration(
        x["logits"], x["examples"], x["positives"], 0.5, 0.0, 1.0, 2, 0.9
    )
    return [p, bins]


def segmented(x: Inputs) -> tuple[Tensor, Tensor, Tensor, int, Tensor, Tensor]:
    return x["logits"], x["segments"], x["segment_lengths"], 2, x["examples"], x["positives"]


@case
def histogram_binning_calibration_by_feature(x: Inputs) -> list[Tensor]:
    p, bins = torch.ops.embmods.histogram_binning_calibration_by_feature(
        *segmented(x), 4, 0.5, 0.0, 1.0, 2, 0.9
    )
    return [p, bins]


@case
def generic_histogram_binning_calibration_by_feature(x: Inputs) -> list[Tensor]:
    p, bins = torch.ops.embmods.generic_histogram_binning_calibration_by_feature(
        *segmented(x), x["boundaries"], 0.5, 2, 0.9
    )
    return [p, bins]


def features(x: Inputs, layout: str) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    return [x["ids"], x["ids"]], [x[layout], x[layout]], [x["weights"][:0], x["weights"]]


@case
def tbe_input_combine(x: Inputs) -> list[Tensor]:
    y = torch.ops.embmods.tbe_input_combine(*features(x, "offsets"), x["include_last"])
    return [y[0], y[1], y[2]]


@case
def tbe_input_combine_with_length(x: Inputs) -> list[Tensor]:
    y = torch.ops.embmods.tbe_input_combine_with_length(*features(x, "lengths"))
    return [y[0], y[1], y[2]]


@case
def padding_fused_tbe_input_combine(x: Inputs) -> list[Tensor]:
    flags = x["include_last"]
    y = torch.ops.embmods.padding_fused_tbe_input_combine(*features(x, "offsets"), flags, 64)
    return [y[0], y[1], y[2]]


@case
def padding_fused_tbe_input_combine_with_length(x: Inputs) -> list[Tensor]:
    y = torch.ops.embmods.padding_fused_tbe_input_combine_with_length(*features(x, "lengths"), 64)
    return [y[0], y[1], y[2]]
