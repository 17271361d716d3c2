"""Selecting rows from many tensors at once."""

from torch import Tensor

from embmods._ops import operator

_select = operator("grouped_index_select")
_select_cat = operator("grouped_index_select_cat")


def grouped_index_select(inputs: list[Tensor], indices: list[Tensor]) -> list[Tensor]:
    """Return ``[x.index_select(0, i) for x, i in zip(inputs, indices)]`` from one call.

    Args:
        inputs: tensors of rank 1 or more, each with its own shape and dtype.
        indices: for each input, a 1-D int32 or int64 tensor of row numbers.

    Example:
        >>> grouped_index_select([torch.tensor([10, 20, 30])], [torch.tensor([2, 2, 0])])
        [tensor([30, 30, 10])]
    """
    return _select(inputs, indices)


def grouped_index_select_cat(inputs: list[Tensor], indices: list[Tensor]) -> Tensor:
    """Select rows from each input and join them side by side, with no intermediate tensors.

    Args:
        inputs: one or more 2-D tensors. Their dtypes promote as in ``torch.cat``.
        indices: for each input, a 1-D int32 or int64 tensor of row numbers; all of one length.

    Example:
        >>> users, items = torch.tensor([[1, 2], [3, 4]]), torch.tensor([[5], [6]])
        >>> grouped_index_select_cat([users, items], [torch.tensor([1]), torch.tensor([0])])
        tensor([[3, 4, 5]])
    """
    return _select_cat(inputs, indices)
