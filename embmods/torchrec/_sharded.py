"""The permutes and the variable batch of sharded embeddings."""

from typing import Any

import torch
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings as FbgemmPermute
from fbgemm_gpu.permute_pooled_embedding_modules_split import PermutePooledEmbeddingsSplit
from torchrec.distributed import embeddingbag as stock
from torchrec.distributed.embedding_types import ShardedEmbeddingModule
from torchrec.distributed.types import EmbeddingEvent
from torchrec.distributed.utils import maybe_annotate_embedding_event
from torchrec.sparse.jagged_tensor import KeyedTensor

from embmods.permute import PermutePooledEmbeddings
from embmods.torchrec._lookup import VariableLookup
from embmods.torchrec._place import Place, override_obstacle


def _permute_obstacle(permute: Any) -> str | None:
    known = type(permute) in (FbgemmPermute, PermutePooledEmbeddingsSplit)
    if not (known and hasattr(permute, "_offset_dim_list") and hasattr(permute, "_permute")):
        return f"its permute is a {type(permute).__name__} that embmods does not know"
    return "its permutation is on the meta device" if permute._permute.is_meta else None


def _convert(permute: Any) -> PermutePooledEmbeddings:
    dims = permute._offset_dim_list.diff().tolist()
    return PermutePooledEmbeddings(dims, permute._permute.tolist())


class PermuteOp(Place):
    """The permute that puts the column shards of a variable batch in order."""

    name = "permute"

    def is_in(self, module: Any) -> bool:
        return isinstance(module, stock.ShardedEmbeddingBagCollection)

    def is_replaced(self, module: Any) -> bool:
        return isinstance(getattr(module, "_permute_op", None), PermutePooledEmbeddings)

    def obstacle(self, module: Any) -> str | None:
        if not hasattr(module, "_permute_op"):
            return "it has no attribute _permute_op"
        return _permute_obstacle(module._permute_op)

    def replace(self, module: Any) -> None:
        # Not registered as a child: resharding assigns a plain object to this attribute.
        vars(module)["_permute_op"] = _convert(module._permute_op)


class PermuteCallbacks(Place):
    """The permutes that follow the all-to-all of column-wise and grid sharding."""

    name = "permute callbacks"

    def _lists(self, module: Any) -> list[list[Any]]:
        dists = [*getattr(module, "_output_dists", []), getattr(module, "_output_dist", None)]
        return [callbacks for dist in dists if (callbacks := getattr(dist, "_callbacks", None))]

    def _foreign(self, module: Any) -> list[Any]:
        callbacks = [callback for callbacks in self._lists(module) for callback in callbacks]
        return [c for c in callbacks if not isinstance(c, PermutePooledEmbeddings)]

    def is_in(self, module: Any) -> bool:
        return isinstance(module, ShardedEmbeddingModule) and bool(self._lists(module))

    def is_replaced(self, module: Any) -> bool:
        return not self._foreign(module)

    def obstacle(self, module: Any) -> str | None:
        return next(filter(None, map(_permute_obstacle, self._foreign(module))), None)

    def replace(self, module: Any) -> None:
        # In place, because an all-to-all that has already run holds the same list.
        for callbacks in self._lists(module):
            callbacks[:] = [
                c if isinstance(c, PermutePooledEmbeddings) else _convert(c) for c in callbacks
            ]


class VariableBatchAwaitable(stock.VariableBatchEmbeddingBagCollectionAwaitable):
    """Takes over TorchRec's awaitable before anything has waited for it."""

    def __init__(self, other: Any) -> None:
        super().__init__(
            awaitables=other._awaitables,
            inverse_indices=other._inverse_indices,
            inverse_indices_permute_indices=other._inverse_indices_permute_indices,
            batch_size_per_feature_pre_a2a=other._batch_size_per_feature_pre_a2a,
            uncombined_embedding_dims=other._uncombined_embedding_dims,
            embedding_names=other._embedding_names,
            embedding_dims=other._embedding_dims,
            permute_op=other._permute_op,
            module_fqn=other._module_fqn,
            sharding_types=other._sharding_types,
            resize_awaitables=other._resize_awaitables,
        )
        self.callbacks.extend(other.callbacks)

    def _receive(self, i: int) -> torch.Tensor:
        sharding = self._sharding_types[i] if self._sharding_types else None
        event = EmbeddingEvent.OUTPUT_DIST_WAIT
        with maybe_annotate_embedding_event(event, self._module_fqn, sharding):
            return self._awaitables[i].wait()

    def _wait_impl(self) -> KeyedTensor:
        parts = [self._receive(i) for i in range(len(self._awaitables))]
        names, indices = self._inverse_indices
        batch = indices.numel() // len(names)
        if self._inverse_indices_permute_indices is not None:
            indices = indices.index_select(0, self._inverse_indices_permute_indices)
        dims = self._uncombined_embedding_dims
        values = torch.ops.embmods.batch_index_select_dim0(
            parts[0] if len(parts) == 1 else torch.cat(parts),
            indices.reshape(-1),
            [batch] * len(dims),
            self._batch_size_per_feature_pre_a2a,
            dims,
            True,
        ).view(batch, sum(dims))
        for resize in self._resize_awaitables or []:
            resize.wait()
        # Only column shards arrive out of order; other plans need no second copy.
        if getattr(self._permute_op, "permute", None) != list(range(len(dims))):
            values = self._permute_op(values)
        return KeyedTensor(self._embedding_names, self._embedding_dims, values)


def _take_over(awaitable: Any) -> Any:
    if isinstance(awaitable, stock.VariableBatchEmbeddingBagCollectionAwaitable):
        return VariableBatchAwaitable(awaitable)
    return awaitable


class ShardedEmbeddingBagCollection(stock.ShardedEmbeddingBagCollection):
    """It keeps TorchRec's name, by which tracers find leaf modules."""

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return _take_over(super().output_dist(ctx, output))

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return _take_over(super().compute_and_output_dist(ctx, input))

    def _update_output_dist(self) -> None:
        """Resharding builds the lookups and FBGEMM's permutes again."""
        super()._update_output_dist()
        for place in VariableLookup(), PermuteOp(), PermuteCallbacks():
            if place.obstacle(self) is None:
                place.replace(self)


class ShardedVariableBatch(Place):
    name = "variable batch"

    def is_in(self, module: Any) -> bool:
        return isinstance(module, stock.ShardedEmbeddingBagCollection)

    def is_replaced(self, module: Any) -> bool:
        return isinstance(module, ShardedEmbeddingBagCollection)

    def obstacle(self, module: Any) -> str | None:
        return override_obstacle(module, type(module) is stock.ShardedEmbeddingBagCollection, [])

    def replace(self, module: Any) -> None:
        module.__class__ = ShardedEmbeddingBagCollection
