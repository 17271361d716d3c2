"""Gives ``torch.ops.embmods`` a shorter way into C++, for every caller in Python.

torch's own way boxes each argument, which takes longer than a small call itself. The binding
(``csrc/python``) reads plain arguments in place, and hands any other call back to torch.
"""

import ctypes
import importlib.util
from pathlib import Path

import torch
from torch.jit._builtins import _register_builtin

from embmods._native.build import binding_beside


def attach(library: str) -> None:
    file = binding_beside(Path(library))
    if not file.exists():
        return
    spec = importlib.util.spec_from_file_location("embmods._native.binding", file)
    assert spec is not None and spec.loader is not None
    binding = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(binding)
    find_calls = ctypes.CDLL(library).embmods_direct_calls
    find_calls.restype = ctypes.c_void_p
    calls = find_calls()
    for name in binding.names(calls):
        packet = getattr(torch.ops.embmods, name)
        if packet._op.__doc__ == binding.DOC:  # Imported again. Operators hash by their function.
            continue
        parameters = packet.default._schema.arguments
        defaults = tuple(p.default_value for p in parameters if p.has_default_value())
        for op in packet, packet.default:
            op._op = binding.bind(calls, name, op._op, len(parameters), defaults)
        _register_builtin(packet._op, f"embmods::{name}")
