"""The operators that take no tensors. They return a number here, to compare like any result."""

import torch

from embmods._ops import operator
from properties.subject import Subject

set_cache_limit, cached_bytes = operator("set_cache_limit"), operator("cached_bytes")


def limit_read_back(limit):
    before = set_cache_limit(limit)
    try:
        assert cached_bytes() <= limit
    finally:
        limit = set_cache_limit(before)
    return torch.tensor(limit)


def limit_as_given(limit):
    assert limit >= 0
    return torch.tensor(limit)


SUBJECTS = {
    "set_cache_limit": Subject(lambda d: [d.number(0, 2**24)], limit_as_given, limit_read_back)
}
# With no arguments there is nothing to vary.
WITHOUT_ARGUMENTS = {"cached_bytes", "empty_cache", "kernel_paths"}
