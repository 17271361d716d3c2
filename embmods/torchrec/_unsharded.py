"""Expanding a variable batch in an unsharded EmbeddingBagCollection.

The instance gets its own ``forward`` instead of a subclass. TorchRec finds the modules to shard and
to quantize by their exact type, and would pass over a subclass without a word.
"""

from types import MethodType
from typing import Any

import torch
import torch.fx
from torch import Tensor
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from embmods.functional import grouped_index_select_cat
from embmods.torchrec._place import Place, override_obstacle


@torch.fx.wrap
def _expand(
    pooled: list[Tensor], features: list[str], inverse_indices: tuple[list[str], Tensor] | None
) -> Tensor:
    """Join the pooled features, giving each example its row of each."""
    if inverse_indices is None:
        return torch.cat(pooled, dim=1)
    names, indices = inverse_indices
    if indices.numel() == 0:
        return torch.cat(pooled, dim=1)
    rows = list(indices.unbind())
    if names != features:
        position = {name: i for i, name in enumerate(names)}
        rows = [rows[position[feature]] for feature in features]
    return grouped_index_select_cat(pooled, rows)


def forward(self: Any, features: KeyedJaggedTensor) -> KeyedTensor:
    features = maybe_td_to_kjt(features, None)
    jagged = features.to_dict()
    pooled: list[Tensor] = []
    for t, table in enumerate(self.embedding_bags.values()):
        for name in self._feature_names[t]:
            bags = jagged[name]
            weights = bags.weights() if self._is_weighted else None
            pooled.append(
                table(
                    input=bags.values(), offsets=bags.offsets(), per_sample_weights=weights
                ).float()
            )
    values = _expand(pooled, self._inverse_index_names, features.inverse_indices_or_none())
    return KeyedTensor(self._embedding_names, self._lengths_per_embedding, values)


def _bind(module: Any) -> None:
    vars(module).update(
        forward=MethodType(forward, module), __reduce_ex__=MethodType(_reduce, module)
    )


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Make ``copy`` and ``pickle`` bind the methods to the new instance."""
    state = module.__getstate__()
    del state["forward"], state["__reduce_ex__"]
    return _new_bound, (type(module),), state


def _new_bound(cls: Any) -> Any:
    module = cls.__new__(cls)
    _bind(module)
    return module


class VariableBatch(Place):
    name = "variable batch"

    def is_in(self, module: Any) -> bool:
        return isinstance(module, EmbeddingBagCollection)

    def is_replaced(self, module: Any) -> bool:
        return getattr(module.forward, "__func__", None) is forward

    def obstacle(self, module: Any) -> str | None:
        is_stock = getattr(module.forward, "__func__", None) is EmbeddingBagCollection.forward
        attributes = [
            "_feature_names",
            "_is_weighted",
            "_embedding_names",
            "_lengths_per_embedding",
        ]
        return override_obstacle(module, is_stock, attributes)

    def replace(self, module: Any) -> None:
        # As in TorchRec, "feature@suffix" takes the inverse indices of "feature".
        module._inverse_index_names = [
            name.split("@")[0] for names in module._feature_names for name in names
        ]
        _bind(module)
