import os

import pytest
import torch

# The simulated grid runs the CUDA kernels on CPU tensors; see tests/simulator.
ON_SIMULATED_GRID = bool(os.environ.get("EMBMODS_SIMULATE_CUDA"))


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the operator tests put their tensors")
    parser.addoption(
        "--fuzz-minutes", type=float, default=0, help="run the property tests with fresh seeds"
    )


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    cases = sum(dict(report.user_properties).get("cases", 0) for report in reports)
    if cases:
        terminalreporter.write_line(f"property tests: {cases:,} cases passed")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_fault(device):
    """`pytest.raises` for a fault that only the data shows, which CUDA kernels assert on."""

    def expect(error, match=None):
        if device.type == "cuda":
            pytest.skip("a device-side assertion ends the CUDA context")
        if ON_SIMULATED_GRID:
            return pytest.raises(RuntimeError, match="device-side assertion")
        return pytest.raises(error, match=match)

    return expect
