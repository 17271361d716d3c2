"""Every module and operator under torch.compile and AOTInductor."""

import pytest
import torch
import torch._functorch.config
from deployment_cases import CASES, STORABLE, Together, export
from deployment_inputs import SIZES, assert_same, dynamic_shapes, gradients, make_inputs

import embmods


class NestedCats(torch.nn.Module):
    def forward(self, wide, narrow):
        inner = torch.cat([wide[:, 1:3], wide[:, 4:]], dim=1)
        return [torch.cat([narrow, inner.reshape(-1, 4)], dim=1)]


class Fused(torch.nn.Module):
    """For the one operator that only `fuse` calls."""

    def __init__(self):
        super().__init__()
        self.module = embmods.fuse(NestedCats())
        assert "slice_reshape_scatter" in self.module.code

    def forward(self, x):
        return self.module(x["wide"], x["narrow"])


COMPILED = CASES | {"fused": Fused}
PACKAGED = {name: COMPILED[name] for name in [*STORABLE, "fused"]}


def compile_and_run(model, backend):
    """Return the inputs and results at each size. A second compilation is an error."""
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    runs = []
    for size in SIZES:
        x = make_inputs(size, requires_grad=True)
        for name, free in dynamic_shapes()[0].items():
            if free:
                torch._dynamo.mark_dynamic(x[name], 0)
        with torch.compiler.set_stance("fail_on_recompile" if runs else "default"):
            runs.append((x, compiled(x)))
    return runs


@pytest.fixture(
    scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def compiled_runs(request):
    # Each case differentiates its own results, so the graph must keep its saved tensors.
    with torch._functorch.config.patch(donated_buffer=False):
        yield compile_and_run(Together(COMPILED), request.param)


@pytest.mark.parametrize("name", COMPILED)
def test_compile(compiled_runs, name):
    case = COMPILED[name]()
    for x, results in compiled_runs:
        actual, expected = results[name], case(x)
        assert_same(actual, expected)
        assert_same(gradients(actual, x), gradients(expected, x))


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    program = export(Together(PACKAGED), PACKAGED)
    path = str(tmp_path_factory.mktemp("aoti") / "cases.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    return torch._inductor.aoti_load_package(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGED)
def test_aot_inductor(packaged, name):
    case = COMPILED[name]()
    for size in SIZES:
        x = make_inputs(size)
        assert_same(packaged(x)[name], case(x))
