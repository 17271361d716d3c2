"""The native operators, as functions that also work in TorchScript and torch.fx."""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin

from embmods import _native, _shapes

_native.load()
_shapes.register()


def operator(name: str) -> Callable[..., Any]:
    """Wrap ``torch.ops.embmods.<name>`` so that an argument of the wrong type is a TypeError."""
    packet = getattr(torch.ops.embmods, name)

    def call(*args: Any) -> Any:
        try:
            return packet(*args)
        except RuntimeError as error:
            # PyTorch's schema parser names the argument and its value, but as a RuntimeError.
            if "Expected a value of type" in str(error):
                raise TypeError(str(error)) from None
            raise

    _register_builtin(call, f"embmods::{name}")
    return call
