"""A torch.fx pass that finds this library's work in a model.

``tracing/`` turns a module into a faithful graph. ``fbgemm``, ``cats`` and ``selects`` each rewrite
one kind of pattern in it, where ``effects`` shows that to be safe, into calls of ``runtime``.
"""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from embmods.fusion.module import FusedModule


def fuse(module: nn.Module) -> "FusedModule":
    """Return an equivalent module in which slices, selects and concatenations are single operators.

    The result is a ``torch.fx.GraphModule`` that shares the parameters and buffers of ``module``
    under the same ``state_dict`` keys. Its ``fusion_report`` lists what was fused, what was left
    and why.

    Args:
        module: the model, which is left as it is.

    Raises:
        ValueError: if a graph cannot stand for the ``forward`` of ``module`` itself. Submodules of
            that kind are called as they are.

    Example:
        >>> class Swap(torch.nn.Module):
        ...     def forward(self, x):
        ...         return torch.cat([x[:, 2:], x[:, :2]], dim=1)
        >>> fused = fuse(Swap())
        >>> fused(torch.tensor([[0, 1, 2]]))
        tensor([[2, 0, 1]])
        >>> [entry.detail for entry in fused.fusion_report.fused]
        ['slice_scatter of 2 inputs']
    """
    # Imported here, so that `import embmods` does not pay for the pass.
    from embmods.fusion.cats import fuse_cats
    from embmods.fusion.fbgemm import replace_fbgemm_calls
    from embmods.fusion.module import assemble
    from embmods.fusion.report import Report
    from embmods.fusion.selects import fuse_selects
    from embmods.fusion.tracing import trace
    from embmods.fusion.tracing.codegen import keep_python_semantics

    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}, expected a torch.nn.Module")
    report = Report()
    graph, constants = trace(module, report)
    replace_fbgemm_calls(graph, report)
    fuse_cats(graph, module, report)
    fuse_selects(graph, module, report)
    keep_python_semantics(graph)
    return assemble(module, graph, constants, report)
