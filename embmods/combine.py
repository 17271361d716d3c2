"""The module that combines features for a table-batched embedding lookup."""

import torch
from torch import Tensor, nn

from embmods._settings import as_list, as_size
from embmods.functional import combine_tbe_inputs


def _as_flag(name: str, flag: object) -> bool:
    if flag not in (False, True):
        raise TypeError(f"{name} is {flag!r}, expected True or False")
    return bool(flag)


class TBEInputCombiner(nn.Module):
    """Join the ids, bags and weights of many features into those of one lookup.

    See :func:`embmods.functional.combine_tbe_inputs` for the arguments.

    Example:
        >>> combine = TBEInputCombiner(input_layout="lengths", output_layout="offsets")
        >>> ids = [torch.tensor([7, 8, 9]), torch.tensor([5])]
        >>> combine(ids, [torch.tensor([1, 2]), torch.tensor([0, 1])])
        (tensor([7, 8, 9, 5]), tensor([0, 1, 3, 3, 4]), None)
    """

    include_last_offsets: bool | list[bool]
    batch_size: int | None
    index_dtype: torch.dtype | None

    def __init__(
        self,
        input_layout: str = "offsets",
        output_layout: str | None = None,
        include_last_offsets: bool | list[bool] = True,
        batch_size: int | None = None,
        index_dtype: torch.dtype | None = None,
        allow_padding: bool = False,
    ) -> None:
        super().__init__()
        self.input_layout = input_layout
        self.output_layout = input_layout if output_layout is None else output_layout
        if isinstance(include_last_offsets, bool):
            self.include_last_offsets = include_last_offsets
        else:
            self.include_last_offsets = [
                _as_flag(f"include_last_offsets[{f}]", flag)
                for f, flag in enumerate(as_list("include_last_offsets", include_last_offsets))
            ]
        self.batch_size = None if batch_size is None else as_size("batch_size", batch_size)
        if not isinstance(index_dtype, torch.dtype | None):
            raise TypeError(f"index_dtype is {index_dtype!r}, expected a torch.dtype or None")
        self.index_dtype = index_dtype
        self.allow_padding = _as_flag("allow_padding", allow_padding)
        # The operator owns the rules for these settings; a call without data applies them now.
        nothing = [torch.empty(0, dtype=torch.int64, device="meta")]
        combine_tbe_inputs(
            nothing,
            nothing,
            input_layout=input_layout,
            output_layout=output_layout,
            include_last_offsets=False,
            batch_size=self.batch_size,
            index_dtype=index_dtype,
            allow_padding=self.allow_padding,
        )

    def forward(
        self,
        indices: list[Tensor],
        bags: list[Tensor],
        per_sample_weights: list[Tensor | None] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return combine_tbe_inputs(
            indices,
            bags,
            per_sample_weights,
            self.input_layout,
            self.output_layout,
            self.include_last_offsets,
            self.batch_size,
            self.index_dtype,
            self.allow_padding,
        )

    def extra_repr(self) -> str:
        return (
            f"input_layout={self.input_layout!r}, output_layout={self.output_layout!r}, "
            f"include_last_offsets={self.include_last_offsets}, batch_size={self.batch_size}, "
            f"index_dtype={self.index_dtype}, allow_padding={self.allow_padding}"
        )
