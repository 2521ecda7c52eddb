import pytest

from support import KERNEL_DEVICE
from support.fused import evaluating


@pytest.fixture
def graphs(request):
    """The GPU in force mode. Without one, the CPU, where the evaluator runs the derived graphs."""
    if KERNEL_DEVICE:
        yield request.getfixturevalue("gpu")
    else:
        with evaluating():
            yield "cpu"
