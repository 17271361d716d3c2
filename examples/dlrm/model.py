"""A small DLRM-style click model."""

import torch
from torch import Tensor, nn

from embmods import (
    GroupedIndexSelect,
    HistogramBinningCalibration,
    PermutePooledEmbeddings,
    TBEInputCombiner,
)


class ClickModel(nn.Module):
    """Predicts the probability of a click. Its arguments are the fields of a ``Batch``."""

    def __init__(
        self,
        num_tokens: int,
        num_user_features: int,
        num_item_features: int,
        negatives_kept: float,
        dim: int = 16,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.num_user_features = num_user_features
        self.num_item_features = num_item_features
        self.combine = TBEInputCombiner()
        self.embeddings = nn.EmbeddingBag(num_tokens, dim, mode="mean", include_last_offset=True)
        nn.init.normal_(self.embeddings.weight, std=0.05)
        self.spread = GroupedIndexSelect()
        # Two groups of features meet in dot products: the user's and the item's. The item's id
        # is in both, so that it also meets the item's other features.
        num_features, item_id = num_user_features + num_item_features, num_user_features
        order = [item_id, *range(num_features)]
        self.permute = PermutePooledEmbeddings([dim] * num_features, order)
        num_dots = (1 + num_user_features) * num_item_features
        self.top = nn.Sequential(
            nn.Linear(len(order) * dim + num_dots, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        self.calibration = HistogramBinningCalibration(positive_weight=negatives_kept)

    def forward(
        self, ids: list[Tensor], offsets: list[Tensor], user_bags: Tensor, item_bags: Tensor
    ) -> Tensor:
        return self.calibration(self.logits(ids, offsets, user_bags, item_bags))

    def logits(
        self, ids: list[Tensor], offsets: list[Tensor], user_bags: Tensor, item_bags: Tensor
    ) -> Tensor:
        # One lookup for all features, in which each user and each item is pooled once.
        all_ids, all_offsets, _ = self.combine(ids, offsets)
        pooled = self.embeddings(all_ids, all_offsets).split([o.numel() - 1 for o in offsets])
        # From one row for each user or item to one for each example.
        bags = [user_bags] * self.num_user_features + [item_bags] * self.num_item_features
        features = self.permute(torch.cat(self.spread(pooled, bags), dim=1))
        groups = features.unflatten(1, (-1, self.dim))
        left, right = groups.split([1 + self.num_user_features, self.num_item_features], dim=1)
        dots = (left @ right.mT).flatten(1)
        return self.top(torch.cat([features, dots], dim=1)).squeeze(1)
