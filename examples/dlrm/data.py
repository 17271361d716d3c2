"""Turning tables of clicks, users and items into batches of sparse features."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_matrix
from sklearn.preprocessing import MultiLabelBinarizer
from torch import Tensor


class DataError(Exception):
    """The data cannot be used; the message says where and why."""


class Tables(NamedTuple):
    """A data set. A feature is a column of numbers, or of tokens with spaces between them."""

    events: pd.DataFrame  # user_id, item_id and click, in order of time
    users: pd.DataFrame  # features, indexed by user_id
    items: pd.DataFrame  # features, indexed by item_id
    source: str


class Batch(NamedTuple):
    """The model's arguments. Each user and item has one bag, however many examples name it."""

    ids: list[Tensor]  # for each feature, the users' first: rows of the embedding table
    offsets: list[Tensor]  # for each feature: where each bag starts, and where the last one ends
    user_bags: Tensor  # for each example: which bag is its user's
    item_bags: Tensor


class Side:
    """The users or the items: which one each example names, and their features, the id first."""

    def __init__(self, ids: pd.Series, table: pd.DataFrame) -> None:
        self.rows, distinct = pd.factorize(ids)
        columns = [pd.Series(range(len(distinct))).astype(str)]
        columns += [column for _, column in table.reindex(distinct).items()]
        self.features = [_multi_hot(column) for column in columns]


def _multi_hot(column: pd.Series) -> csr_matrix:
    if pd.api.types.is_numeric_dtype(column):
        deciles = column.rank(pct=True).mul(10).apply(np.ceil)
        column = deciles.astype("string")
    return MultiLabelBinarizer(sparse_output=True).fit_transform(column.fillna("").str.split())


class ClickData:
    """Examples in order of time, split 80/10/10. A set of examples is a tensor of their numbers."""

    def __init__(self, tables: Tables, device: torch.device) -> None:
        self.device = device
        self.users = Side(tables.events["user_id"], tables.users)
        self.items = Side(tables.events["item_id"], tables.items)
        self.num_tokens = sum(f.shape[1] for f in self.users.features + self.items.features)
        self.clicks = torch.tensor(tables.events["click"].to_numpy())
        count = len(self.clicks)
        splits = torch.arange(count).tensor_split([count * 8 // 10, count * 9 // 10])
        self.train, self.validation, self.test = splits
        for name, split in zip(("training", "validation", "test"), splits, strict=True):
            clicks = int(self.clicks[split].sum())
            if min(clicks, len(split) - clicks) < 5:
                raise DataError(
                    f"{tables.source}: {clicks} of the {len(split)} {name} examples are clicks, "
                    "expected at least 5 clicks and 5 others"
                )

    def batch(self, examples: Tensor) -> Batch:
        ids, offsets, bags = [], [], []
        first_token = 0  # all features share one embedding table
        for side in (self.users, self.items):
            distinct, bag_numbers = np.unique(side.rows[examples.numpy()], return_inverse=True)
            bags.append(torch.tensor(bag_numbers, device=self.device))
            for feature in side.features:
                tokens = feature[distinct].sorted_indices()
                ids.append(torch.tensor(tokens.indices + first_token, device=self.device))
                offsets.append(torch.tensor(tokens.indptr, device=self.device))
                first_token += feature.shape[1]
        return Batch(ids, offsets, *bags)

    def labels(self, examples: Tensor) -> Tensor:
        return self.clicks[examples].to(self.device, torch.float32)
