"""Finding the places in a TorchRec model that embmods can take over."""

import logging
import warnings
from collections.abc import Iterator
from typing import TypeVar

from torch import nn
from torchrec.distributed import DistributedModelParallel

from embmods.torchrec._lookup import VariableLookup
from embmods.torchrec._place import Place
from embmods.torchrec._regroup import Regroup
from embmods.torchrec._sharded import PermuteCallbacks, PermuteOp, ShardedVariableBatch
from embmods.torchrec._unsharded import VariableBatch

Model = TypeVar("Model", bound=nn.Module)

_PLACES = (
    Regroup(),
    VariableBatch(),
    ShardedVariableBatch(),
    VariableLookup(),
    PermuteOp(),
    PermuteCallbacks(),
)
_log = logging.getLogger("embmods.torchrec")


def accelerate(model: Model) -> Model:
    """Make a TorchRec model regroup, permute and handle variable batches with embmods.

    Only this model's instances change. Its parameters, ``state_dict`` keys and optimizer state
    stay as they are, and a second call is harmless. A place that cannot be replaced safely is left
    alone with a warning; :func:`replaced` lists the others.

    Args:
        model: any module. Sharding builds new modules, so pass the sharded model.

    Returns:
        The same model.

    Example:
        >>> from torchrec.modules.regroup import KTRegroupAsDict
        >>> model = torch.nn.ModuleDict({"regroup": KTRegroupAsDict([["a"]], ["user"])})
        >>> accelerate(model) is model
        True
    """
    for path, module, place in _places(model):
        if place.is_replaced(module):
            continue
        where = f"the {place.name} of {path or 'the model'} ({type(module).__name__})"
        obstacle = place.obstacle(module)
        if obstacle is None:
            place.replace(module)
            _log.info("replaced %s", where)
        else:
            warnings.warn(f"embmods left {where} as it was: {obstacle}", stacklevel=2)
    return model


def replaced(model: nn.Module) -> dict[str, list[str]]:
    """Return, for the path of each accelerated module, what embmods does there.

    Args:
        model: any module.

    Example:
        >>> from torchrec.modules.regroup import KTRegroupAsDict
        >>> model = torch.nn.ModuleDict({"towers": KTRegroupAsDict([["a"]], ["user"])})
        >>> replaced(accelerate(model))
        {'towers': ['regroup']}
    """
    names: dict[str, list[str]] = {}
    for path, module, place in _places(model):
        if place.is_replaced(module):
            names.setdefault(path, []).append(place.name)
    return names


def _places(model: nn.Module) -> list[tuple[str, nn.Module, Place]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {model!r}, expected a torch.nn.Module")
    return [
        (path, module, place)
        for path, module in _walk(model, "", set())
        for place in _PLACES
        if place.is_in(module)
    ]


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, which sharded modules override to hide their children."""
    if isinstance(module, DistributedModelParallel):
        module = module.module
    if id(module) in seen:
        return
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        yield from _walk(child, f"{path}.{name}" if path else name, seen)
