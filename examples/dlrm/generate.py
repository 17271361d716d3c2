"""A made-up data set, so that the example runs without a download."""

import numpy as np
import pandas as pd

from .data import Tables


def generate_tables(num_events: int = 60_000, num_users: int = 500, num_items: int = 800) -> Tables:
    """A click depends on the user, the item, and how the user's group likes the item's genres."""
    rng = np.random.default_rng(0)
    num_groups, num_genres = 8, 12
    group = rng.integers(num_groups, size=num_users)
    has_genre = rng.random((num_items, num_genres)) < 0.2
    taste = rng.normal(0, 0.6, (num_groups, num_genres))
    eagerness, quality = rng.normal(0, 0.7, num_users), rng.normal(0, 0.7, num_items)

    user, item = rng.integers(num_users, size=num_events), rng.integers(num_items, size=num_events)
    logit = eagerness[user] + quality[item] + (taste[group[user]] * has_genre[item]).sum(1) - 1.5
    click = logit + rng.logistic(size=num_events) > 0
    return Tables(
        events=pd.DataFrame({"user_id": user, "item_id": item, "click": click}),
        users=pd.DataFrame({"group": group.astype(str)}),
        items=pd.DataFrame({"genres": [" ".join(map(str, np.flatnonzero(g))) for g in has_genre]}),
        source="generated data",
    )
