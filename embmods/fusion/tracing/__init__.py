"""A tracer whose graph does what the module does, or that says why it cannot.

The stock tracer silently drops or freezes much of what ``forward`` may do. Here, what a graph can
hold is recorded (``proxy``). What it cannot hold is noticed (``leaves``, ``state``, ``watcher``),
and the submodule at fault is then called as it is instead of being traced.
"""

from typing import NoReturn

from torch import Tensor, nn
from torch.fx import Graph

from embmods.fusion.report import Entry, Report
from embmods.fusion.tracing.leaves import (
    Obstacle,
    is_stock_layer,
    why_root_is_refused,
    why_untraced,
)
from embmods.fusion.tracing.state import Snapshot, attributes_set_by
from embmods.fusion.tracing.tracer import FaithfulTracer


def trace(root: nn.Module, report: Report) -> tuple[Graph, dict[str, Tensor]]:
    """Return the graph, and by name the tensors it reads that are no attribute of a module."""
    if reason := why_root_is_refused(root):
        _refuse(root, Obstacle(reason))
    paths = {module: path for path, module in root.named_modules()}
    untraced = {m: Obstacle(reason) for m in paths if m is not root and (reason := why_untraced(m))}
    snapshot = Snapshot(root)
    changing: set[tuple[nn.Module, str]] = set()
    while True:  # each round finds all the obstacles it can, so there are few rounds
        tracer = FaithfulTracer(untraced, changing | attributes_set_by(untraced, root))
        try:
            tracer.run(root)
        finally:
            changed = snapshot.restore()
        obstacles = tracer.obstacles
        for owner, name in changed:
            changing.add((owner, name))
            culprit = owner
            while culprit in untraced:  # it did not run, so the change came from further out
                culprit = root.get_submodule(paths[culprit].rpartition(".")[0])
            attribute = f"{type(owner).__name__}.{name}"
            obstacles.setdefault(culprit, Obstacle(f"changes the attribute {attribute}"))
        if obstacles.keys() <= {root}:
            break
        untraced |= {module: why for module, why in obstacles.items() if module is not root}
    if obstacles:
        _refuse(root, obstacles[root])

    for path in dict.fromkeys(str(n.target) for n in tracer.graph.find_nodes(op="call_module")):
        module = root.get_submodule(path)
        if module in untraced and not is_stock_layer(module):
            reason, location, _ = untraced[module]
            report.left.append(Entry(f"submodule {path}", location, f"it {reason}"))
    return tracer.graph, tracer.constants


def _refuse(root: nn.Module, obstacle: Obstacle) -> NoReturn:
    place = f" at {obstacle.location}" if obstacle.location else ""
    raise ValueError(
        f"cannot fuse {type(root).__name__}{place}: it {obstacle.reason}. Move that code into a "
        "submodule, which will be left as it is, or fuse the submodules one by one."
    ) from obstacle.error
