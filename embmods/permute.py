"""The module that reorders the features of pooled embeddings."""

import torch
from torch import Tensor, nn

from embmods._settings import as_int, as_list, as_sizes
from embmods.functional import permute_pooled_embeddings


class PermutePooledEmbeddings(nn.Module):
    """Reorder, repeat and drop the features of a ``[batch, sum(embs_dims)]`` tensor.

    Args:
        embs_dims: the width of each feature.
        permute: the features of the result, in order.
        device: accepted as in FBGEMM's module. This one holds no tensors and runs on any device.

    Example:
        >>> PermutePooledEmbeddings([2, 1], [1, 0, 1])(torch.tensor([[1, 2, 3]]))
        tensor([[3, 1, 2, 3]])
    """

    embs_dims: list[int]
    permute: list[int]

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | str | None = None
    ) -> None:
        super().__init__()
        self.embs_dims = as_sizes("embs_dims", embs_dims)
        self.permute = [
            as_int(f"permute[{i}]", p) for i, p in enumerate(as_list("permute", permute))
        ]
        for i, feature in enumerate(self.permute):
            if feature not in range(len(self.embs_dims)):
                raise IndexError(
                    f"permute[{i}] is {feature}, expected a feature in [0, {len(self.embs_dims)})"
                )

    def forward(self, pooled_embs: Tensor) -> Tensor:
        return permute_pooled_embeddings(pooled_embs, self.embs_dims, self.permute)

    def extra_repr(self) -> str:
        return f"embs_dims={self.embs_dims}, permute={self.permute}"
