"""Each module, inside a caller that every way of deploying can take."""

import torch
from torch import Tensor, nn

import embmods


class Select(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = embmods.GroupedIndexSelect()

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        return self.module([x["table"], x["wide"], x["logits"]], [x["rows"], x["ids"], x["ids"]])


class SelectCat(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = embmods.GroupedIndexSelectCat()

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        return [self.module([x["wide"], x["narrow"]], [x["ids"], x["ids"]])]


class Permute(nn.Module):
    def __init__(self, permute=(2, 0, 2)):
        super().__init__()
        self.module = embmods.PermutePooledEmbeddings([1, 2, 3], permute)

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        return [self.module(x["wide"])]


class Regroup(nn.Module):
    def __init__(self, out_dtype=None):
        super().__init__()
        keys, lengths, groups = [["a", "b"], ["c"]], [[2, 4], [3]], [["c", "a"], ["a"]]
        self.module = embmods.RegroupPooledEmbeddings(keys, lengths, groups, out_dtype)

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        return self.module([x["wide"], x["narrow"]])


class Slice(nn.Module):
    def __init__(self, starts=((None, -2), (), (0, 1)), ends=((None, 99), (), (None, 2))):
        super().__init__()
        self.module = embmods.SliceScatter(starts, ends, -1)

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        return [self.module([x["wide"], x["narrow"], x["wide"]])]


class SliceIntoWindow(Slice):
    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        wide, narrow = x["wide"].detach(), x["narrow"].detach()
        buffer = torch.cat([narrow, wide], dim=1)
        self.module([wide, narrow, wide], out=buffer[:, 2:8])
        return [buffer]


class CombineLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = embmods.TBEInputCombiner("lengths", "offsets")

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        ids, offsets, _ = self.module([x["ids"], x["ids"].long()], [x["lengths"], x["lengths"]])
        return [ids, offsets]


@torch.fx.wrap
def present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor


class CombineWeighted(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.module = embmods.TBEInputCombiner(include_last_offsets=[True, False], **settings)

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        given: list[Tensor | None] = [None, x["weights"]]
        ids, offsets, weights = self.module([x["ids"], x["ids"]], [x["offsets"]] * 2, given)
        return [ids, offsets, present(weights)]


class Calibrate(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.module = embmods.HistogramBinningCalibration(20, positive_weight=0.5, **settings)
        if not self.module.bin_num_examples.is_meta:
            logits = torch.linspace(-3, 3, 600)
            labels = torch.arange(600) * 0.618 % 1 < (logits / 2 + 1).sigmoid()
            segments = torch.arange(600) % 3 if "num_segments" in settings else None
            self.module.update(logits, labels, segments, downsampled=False)

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        return [self.module(x["wide"]), self.module.bin_ids(x["wide"])]


class CalibrateSegments(Calibrate):
    def __init__(self, **settings):
        super().__init__(num_segments=2, **settings)

    def forward(self, x: dict[str, Tensor]) -> list[Tensor]:
        lengths = torch.ones_like(x["segments"])
        jagged = self.module(x["logits"], x["segments"], lengths)
        return [jagged, self.module(x["logits"], x["segments"])]


FBGEMM_RULE = {"bin_ctr_in_use_after": 5, "bin_ctr_weight_value": 0.9}

MODULES = {
    "select": Select,
    "select_cat": SelectCat,
    "permute": Permute,
    "permute_nothing": lambda: Permute([]),
    "regroup": Regroup,
    "regroup_cast": lambda: Regroup(torch.float64),
    "slice": Slice,
    "slice_whole": lambda: Slice([[]] * 3, [[]] * 3),
    "slice_out": SliceIntoWindow,
    "combine_lengths": CombineLengths,
    "combine_weighted": CombineWeighted,
    "combine_filled": lambda: CombineWeighted(batch_size=64, index_dtype=torch.int64),
    "calibrate": Calibrate,
    "calibrate_segments": CalibrateSegments,
    "calibrate_fbgemm": lambda: Calibrate(**FBGEMM_RULE),
    "calibrate_boundaries": lambda: CalibrateSegments(bin_boundaries=[0.2, 0.5], **FBGEMM_RULE),
}
