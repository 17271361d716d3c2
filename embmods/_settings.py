"""Checks that constructors share."""

import operator
from collections.abc import Iterable
from typing import Any


def as_int(name: str, value: Any) -> int:
    """Accept any integer, such as NumPy's, and return the plain one that TorchScript needs."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an integer") from None


def as_size(name: str, value: Any) -> int:
    size = as_int(name, value)
    if size < 0:
        raise ValueError(f"{name} is {size}, expected 0 or more")
    return size


def as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}, expected a list")
    return list(values)


def as_sizes(name: str, values: Any) -> list[int]:
    return [as_size(f"{name}[{i}]", value) for i, value in enumerate(as_list(name, values))]
