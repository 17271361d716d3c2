"""Looking up a variable batch in a fused table on the CPU.

FBGEMM's CPU lookup fills every feature up to the largest batch, pools, and cuts the results out
again. It also plans for its CUDA kernels, with several operator calls for each bag, which takes far
longer than the pooling. Here embmods fills and cuts, and the lookup sees an ordinary batch.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed import batched_embedding_kernel as stock
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from embmods.functional import grouped_index_select
from embmods.torchrec._place import Place, override_obstacle


def _fill_up(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Give each feature as many bags as the largest has, by repeating the offset of its end."""
    batch = max(features.stride_per_key())
    counts = torch.tensor(features.stride_per_key(), device="cpu")[:, None]
    bags = counts.cumsum(0) - counts + torch.arange(batch, device="cpu").minimum(counts)
    offsets = features.offsets()
    return KeyedJaggedTensor(
        features.keys(),
        features.values(),
        features.weights_or_none(),
        offsets=torch.cat([offsets.index_select(0, bags.view(-1)), offsets[-1:]]),
        stride=batch,
    )


def _cut_out(pooled: Tensor, dims: list[int], bags_per_rank: list[list[int]]) -> Tensor:
    """The flat layout of a variable batch: for each rank, each feature's rows."""
    unit = gcd(*dims)
    units = pooled.reshape(-1, unit)
    numbers = torch.arange(len(units), device="cpu").view(len(pooled), -1)
    features = numbers.split([dim // unit for dim in dims], dim=1)
    blocks = [f[: sum(bags)].split(bags) for f, bags in zip(features, bags_per_rank, strict=True)]
    order = torch.cat([block.flatten() for rank in zip(*blocks, strict=True) for block in rank])
    return grouped_index_select([units], [order])[0].view(-1)


class BatchedFusedEmbeddingBag(stock.BatchedFusedEmbeddingBag):
    def forward(
        self,
        features: KeyedJaggedTensor,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        # Several lookups that share `vbe_output` write into it in FBGEMM's own way.
        if (
            vbe_output is not None
            or torch.compiler.is_compiling()
            or not features.variable_stride_per_key()
            or not any(features.stride_per_key())
        ):
            return super().forward(features, vbe_output, vbe_output_offsets)
        pooled = super().forward(_fill_up(features))
        dims = self.emb_module.feature_dims.tolist()
        return _cut_out(pooled, dims, features.stride_per_key_per_rank())


class VariableLookup(Place):
    name = "variable lookup"

    def _kernels(self, module: Any) -> list[Any]:
        return [
            kernel
            for lookup in getattr(module, "_lookups", [])
            for kernel in lookup.modules()
            if isinstance(kernel, stock.BatchedFusedEmbeddingBag)
            and kernel.emb_module.current_device.type == "cpu"
        ]

    def is_in(self, module: Any) -> bool:
        return isinstance(module, ShardedEmbeddingBagCollection) and bool(self._kernels(module))

    def is_replaced(self, module: Any) -> bool:
        return all(isinstance(k, BatchedFusedEmbeddingBag) for k in self._kernels(module))

    def obstacle(self, module: Any) -> str | None:
        known = stock.BatchedFusedEmbeddingBag, BatchedFusedEmbeddingBag
        obstacles = (
            override_obstacle(k.emb_module, type(k) in known, ["feature_dims"])
            for k in self._kernels(module)
        )
        return next(filter(None, obstacles), None)

    def replace(self, module: Any) -> None:
        for kernel in self._kernels(module):
            kernel.__class__ = BatchedFusedEmbeddingBag
