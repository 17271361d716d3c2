"""Reordering the features of one tensor of pooled embeddings."""

from torch import Tensor

from embmods._ops import operator

_permute = operator("permute_pooled_embeddings")


def permute_pooled_embeddings(
    pooled_embs: Tensor, embs_dims: list[int], permute: list[int]
) -> Tensor:
    """Split the columns into features and join the features that ``permute`` lists.

    Args:
        pooled_embs: ``[batch, sum(embs_dims)]``.
        embs_dims: the width of each feature.
        permute: the features of the result, in order. It may repeat and omit features.

    Example:
        >>> permute_pooled_embeddings(torch.tensor([[1, 2, 3]]), [2, 1], [1, 0, 1])
        tensor([[3, 1, 2, 3]])
    """
    return _permute(pooled_embs, embs_dims, permute)
