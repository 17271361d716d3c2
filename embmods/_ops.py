"""The native operators, as functions that also work in TorchScript and torch.fx."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin

from embmods import _binding, _native, _shapes

_native.load()
_binding.attach(_native.library_path())
_shapes.register()

# PyTorch refuses these with a good message, but as a RuntimeError: an argument that does not fit
# the schema, a nested tensor, dtypes with no common one, and a negated view to be written to.
_WRONG_TYPE = "Expected a value of type", "Could not run", "Promotion for", "mutable TensorLists"


def operator(name: str) -> Callable[..., Any]:
    """Wrap ``torch.ops.embmods.<name>`` so that an argument of the wrong type is a TypeError."""
    packet = getattr(torch.ops.embmods, name)
    direct = packet.op  # One step less, but torch.compile knows only the packet.

    def call(*args: Any) -> Any:
        try:
            return (packet if is_dynamo_compiling() else direct)(*args)
        except RuntimeError as error:
            if any(phrase in str(error) for phrase in _WRONG_TYPE):
                raise TypeError(str(error)) from None
            raise

    _register_builtin(call, f"embmods::{name}")
    return call
