"""Modules that select rows from many tensors at once."""

from torch import Tensor, nn

from embmods.functional import grouped_index_select, grouped_index_select_cat


class GroupedIndexSelect(nn.Module):
    """``[x.index_select(0, i) for x, i in zip(inputs, indices)]`` in one call.

    See :func:`embmods.functional.grouped_index_select` for the arguments.

    Example:
        >>> GroupedIndexSelect()([torch.tensor([10, 20, 30])], [torch.tensor([2, 0])])
        [tensor([30, 10])]
    """

    def forward(self, inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
        return grouped_index_select(inputs, indices)


class GroupedIndexSelectCat(nn.Module):
    """:class:`GroupedIndexSelect` followed by ``torch.cat(..., dim=1)``, in one pass.

    See :func:`embmods.functional.grouped_index_select_cat` for the arguments.

    Example:
        >>> table, row = torch.tensor([[1, 2], [3, 4]]), torch.tensor([1])
        >>> GroupedIndexSelectCat()([table, table], [row, row - 1])
        tensor([[3, 4, 1, 2]])
    """

    def forward(self, inputs: list[Tensor], indices: list[Tensor]) -> Tensor:
        return grouped_index_select_cat(inputs, indices)
