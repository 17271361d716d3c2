"""What only a GPU shows: streams, graph capture, waiting, other devices and assertions."""

import subprocess
import sys

import pytest
import torch
from deployment_cases import CASES, SIZED_BY_VALUES
from deployment_inputs import SIZES, gradients, make_inputs

import embmods
from embmods._native.build import find_nvcc

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# FBGEMM's operators that must read an output's size from the device may wait for it.
NEVER_WAIT = [name for name in CASES if name not in SIZED_BY_VALUES]
LARGE = (60, 3, 3000)


def test_the_library_has_cuda_kernels_where_nvcc_is():
    assert torch.ops.embmods.kernel_paths()[1].startswith("CUDA") or find_nvcc() is None


def test_every_operator_serves_cuda():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("embmods::")]
    assert names
    for name in names:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        assert has_kernel(name, "CUDA") or has_kernel(name, "CompositeImplicitAutograd"), name


def on(device, inputs):
    return {
        name: x if name == "include_last" else x.detach().to(device).requires_grad_(x.requires_grad)
        for name, x in inputs.items()
    }


def step(case, inputs):
    outputs = case(inputs)
    return [y.detach() for y in outputs], gradients(outputs, inputs)


def assert_as_on_the_cpu(results, name, inputs):
    # The loss's own cosines, and the order of sums, differ between the devices.
    expected = step(CASES[name](), inputs)
    torch.testing.assert_close(results, expected, check_device=False, rtol=1e-4, atol=1e-4)


def keep_the_stream_busy():
    torch.cuda._sleep(20_000_000)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_runs_on_the_current_stream(name):
    """On any other stream, a kernel would read the zeros from before the copy."""
    inputs = make_inputs(LARGE, requires_grad=True)
    case, ready, late = CASES[name]().cuda(), on("cuda", inputs), on("cuda", inputs)
    step(case, on("cuda", inputs))  # Loading a kernel for the first time waits for the device.
    data = [key for key, x in late.items() if x.requires_grad or key == "ids"]
    for key in data:
        late[key].detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_the_stream_busy()
        for key in data:
            late[key].detach().copy_(ready[key].detach())
        results = step(case, late)
    torch.cuda.synchronize()
    assert_as_on_the_cpu(results, name, inputs)


def captured(function):
    """Capturing fails on any call that waits for the device."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


@needs_gpu
@pytest.mark.parametrize("name", NEVER_WAIT)
def test_a_graph_replays_after_later_calls(name):
    inputs = make_inputs(LARGE, requires_grad=True)
    case, static = CASES[name]().cuda(), on("cuda", inputs)
    graph, results = captured(lambda: step(case, static))
    for size in SIZES:
        step(case, on("cuda", make_inputs(size, requires_grad=True)))
    for key, x in inputs.items():
        if x.requires_grad:
            static[key].detach().copy_(x.detach().mul_(0.5))
    graph.replay()
    assert_as_on_the_cpu(results, name, inputs)


@needs_gpu
def test_a_graph_replays_split_launches_and_a_sorted_backward():
    table = torch.ones(8, 4, device="cuda", requires_grad=True)
    indices = [torch.zeros(300, dtype=torch.int64, device="cuda")] * 1000

    def select():
        rows = embmods.GroupedIndexSelectCat()([table] * 1000, indices)
        return torch.autograd.grad(rows.sum(), table)[0]

    graph, gradient = captured(select)
    indices[0].fill_(5)
    graph.replay()
    assert gradient[:, 0].tolist() == [0, 0, 0, 0, 0, 300_000, 0, 0]


@needs_gpu
def test_a_graph_replays_counting():
    module = embmods.HistogramBinningCalibration(num_segments=2, device="cuda")
    logits, ones = torch.randn(500, device="cuda"), torch.ones(500, device="cuda").long()
    graph, _ = captured(lambda: module.update(logits, ones, ones, ones, refit=False))
    graph.replay()
    graph.replay()
    assert module.bin_num_positives.view(3, -1).sum(1).tolist() == [0, 0, 1500]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", CASES)
def test_runs_on_the_device_of_its_inputs(name):
    inputs = make_inputs(LARGE, requires_grad=True)
    results = step(CASES[name]().to("cuda:1"), on("cuda:1", inputs))
    assert {y.device.index for y in results[0]} == {1}
    assert torch.cuda.current_device() == 0
    assert_as_on_the_cpu(results, name, inputs)


@needs_gpu
def test_an_index_out_of_range_is_a_device_side_assertion():
    program = (
        "import embmods, torch; x = torch.ones(3, device='cuda');"
        "embmods.GroupedIndexSelect()([x], [3 * x.long()]); torch.cuda.synchronize()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "an index is out of range" in result.stderr
    assert "device-side assert" in result.stderr
