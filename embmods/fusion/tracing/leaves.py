"""What can be told of a module without running it."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.jit import ScriptModule

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# A traced module is stood in for by a plain nn.Module, which would lose its own version of these.
_LIFE_CYCLE = (
    *("train", "eval", "to", "_apply"),
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
    *("load_state_dict", "_load_from_state_dict", "set_extra_state"),
)


class Obstacle(NamedTuple):
    """Why a module is not traced. The reason continues the sentence "It ..."."""

    reason: str
    location: str = ""
    error: Exception | None = None


def is_from_torch(definition: Any) -> bool:
    return (getattr(definition, "__module__", None) or "").partition(".")[0] == "torch"


def is_stock_layer(module: nn.Module) -> bool:
    """Whether the module runs PyTorch's own code, in which there is nothing to fuse."""
    if isinstance(module, nn.Sequential | GraphModule | ScriptModule):
        return False
    forward = type(module).forward
    return forward is not nn.Module.forward and is_from_torch(forward)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in CALL_HOOKS)


def overrides_call(module: nn.Module) -> bool:
    return not is_from_torch(type(module).__call__)


def _why_class_is_needed(module: nn.Module) -> str | None:
    if isinstance(module, ScriptModule) or module._compiled_call_impl is not None:
        return "is already scripted or compiled"
    for name in _LIFE_CYCLE:
        if getattr(type(module), name) is not getattr(nn.Module, name):
            return f"overrides {name}()"
    return None


def why_untraced(submodule: nn.Module) -> str | None:
    return "has hooks" if has_hooks(submodule) else _why_class_is_needed(submodule)


def why_root_is_refused(root: nn.Module) -> str | None:
    if reason := _why_class_is_needed(root):
        return reason
    if "forward" in vars(root) or overrides_call(root):
        return "is called through something other than its class's forward()"
    # A graph's forward takes all named arguments by position, and spells out their defaults.
    spec = inspect.getfullargspec(inspect.unwrap(type(root).forward))
    keyword_defaults = spec.kwonlydefaults or {}
    defaults = [*(spec.defaults or ()), *keyword_defaults.values()]
    if spec.kwonlyargs and spec.varargs:
        return f"has keyword-only arguments after *{spec.varargs}"
    if defaults and any(name not in keyword_defaults for name in spec.kwonlyargs):
        return "has a required keyword-only argument beside optional ones"
    if any(isinstance(value, Tensor) for value in defaults):
        return "has a tensor as a default argument"
    return None
