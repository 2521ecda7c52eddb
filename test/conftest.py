import textwrap

import pytest
import torch

import torch_tileops as tileops
from support import KERNEL_DEVICE, stand_in, start_python
from support.fused import evaluating
from torch_tileops.runtime import build

NO_GPU = "kernels need an NVIDIA GPU"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    """The device that runs kernels, in force mode, so that a fallback fails the test."""
    if KERNEL_DEVICE is None:
        pytest.skip(NO_GPU)
    with tileops.mode("force"):
        yield KERNEL_DEVICE
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()  # Other workers share the card.


@pytest.fixture
def device(request):
    """`gpu` where there is one. Otherwise the CPU, where the ops run eager."""
    return request.getfixturevalue("gpu") if KERNEL_DEVICE else "cpu"


@pytest.fixture
def graphs(request):
    """The GPU in force mode. Without one, the CPU, where the evaluator runs the derived graphs."""
    if KERNEL_DEVICE:
        yield request.getfixturevalue("gpu")
    else:
        with evaluating():
            yield "cpu"


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """`recorded(code)` starts a process that has `torch`, `tileops` and a recording `driver`."""
    library = stand_in.build_driver(tmp_path_factory.mktemp("driver"))
    build.launcher_library()

    def start(code, arch=90, **env):
        prelude = f"""
            import torch
            torch.version.cuda = None  # Keeps a real driver out.
            import torch_tileops as tileops, support.stand_in
            driver = support.stand_in.connect("{library}", {arch})
        """
        code = textwrap.dedent(prelude) + textwrap.dedent(code)
        return start_python(code, CUDA_VISIBLE_DEVICES="", **env)

    return start


def pytest_terminal_summary(terminalreporter):
    shares = {}
    for report in terminalreporter.stats.get("passed", []):
        for key, (op, served, total) in report.user_properties:
            if key == "opinfo":
                before = shares.get(op, (0, 0))
                shares[op] = before[0] + served, before[1] + total
    if shares:
        terminalreporter.section("non-empty OpInfo samples that reached a kernel")
        terminalreporter.line(", ".join(f"{op} {a}/{b}" for op, (a, b) in sorted(shares.items())))
