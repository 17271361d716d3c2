"""The account of what was fused and what was left."""

from dataclasses import dataclass, field

from torch.fx import Node


@dataclass(frozen=True)
class Entry:
    """A call or a submodule, its ``file:line``, and what it became or why it stayed."""

    subject: str
    location: str
    detail: str

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return f"{self.subject}{place}: {self.detail}"


def entry_for(node: Node, subject: str, detail: str) -> Entry:
    return Entry(subject, node.meta.get("location", ""), detail)


@dataclass
class Report:
    """What :func:`embmods.fuse` did. Printing it gives one line for each distinct entry."""

    fused: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"fused {entry}" for entry in self.fused]
        lines += [f"left  {entry}" for entry in self.left]
        return "\n".join(dict.fromkeys(lines)) or "nothing to fuse was found"
