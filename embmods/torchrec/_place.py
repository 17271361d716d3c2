"""What `accelerate` needs to know about each kind of place that it replaces."""

from abc import ABC, abstractmethod
from typing import Any

import torchrec

# Releases whose source was compared with the methods that we override, and whose tests pass.
TESTED_RELEASES = ("1.8", "1.9")


class Place(ABC):
    """One kind of work that a TorchRec module does and embmods can do instead."""

    name: str

    @abstractmethod
    def is_in(self, module: Any) -> bool:
        """Whether the module does this work, replaced or not."""

    @abstractmethod
    def is_replaced(self, module: Any) -> bool:
        """Whether embmods does it already."""

    @abstractmethod
    def obstacle(self, module: Any) -> str | None:
        """Why it cannot be replaced safely, if so."""

    @abstractmethod
    def replace(self, module: Any) -> None:
        """Change this one instance."""


def override_obstacle(module: Any, is_stock: bool, attributes: list[str]) -> str | None:
    """Why our method cannot stand in for TorchRec's, given the private attributes that it reads."""
    version = getattr(torchrec, "__version__", "of unknown version")
    if ".".join(version.split(".")[:2]) not in TESTED_RELEASES:
        return f"torchrec {version} is untested; {' and '.join(TESTED_RELEASES)} are supported"
    if not is_stock:
        return "its class or its forward is not TorchRec's own"
    missing = [name for name in attributes if not hasattr(module, name)]
    return f"it has no attribute {missing[0]}" if missing else None
