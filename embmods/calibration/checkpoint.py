"""Refusing checkpoints whose tables would mean something else in the module that loads them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """With the boundaries, what gives the tables their meaning. Checkpoints hold it as a tensor."""

    num_bins: int
    num_segments: int
    positive_weight: float
    has_boundaries: bool
    follows_fbgemm_rule: bool


class CheckpointError(ValueError, RuntimeError):
    """A checkpoint that does not fit. Callers of ``load_state_dict`` expect a RuntimeError."""


def check_checkpoint(
    saved: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    layout: Layout,
    boundaries: list[float] | None,
) -> None:
    for name, buffer in saved.items():
        _expect(f"the dtype of {name}", buffer.dtype, own[name].dtype)
    for name, found, value in zip(Layout._fields, _values(saved, "layout"), layout, strict=False):
        _expect(name, type(value)(found), value)
    for name, buffer in saved.items():
        _expect(f"the shape of {name}", list(buffer.shape), list(own[name].shape))
    for i, pair in enumerate(zip(_values(saved, "bin_boundaries"), boundaries or [], strict=False)):
        _expect(f"bin_boundaries[{i}]", *pair)

    is_foreign = "bin_num_examples" in saved and "layout" not in saved
    if is_foreign and not (layout.has_boundaries or layout.follows_fbgemm_rule):
        raise CheckpointError(
            "the checkpoint has tables but no layout, and this module's bins are even in the "
            "logit: for FBGEMM's tables, construct it with FBGEMM's rule or with bin_boundaries"
        )


def _values(saved: Mapping[str, Tensor], name: str) -> list[float]:
    return saved[name].tolist() if name in saved and not saved[name].is_meta else []


def _expect(name: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise CheckpointError(
            f"{name} is {found} in the checkpoint, expected {expected} as in this module"
        )
