"""Seeded random functions. With a GPU they run through the kernels, and else the evaluator."""

import pytest

from fuzz.cases import run_function


@pytest.mark.parametrize("seed", range(60))
def test_a_random_function_agrees_with_pytorch(seed, graphs):
    assert run_function(seed, graphs, most=2**10 if graphs == "cpu" else 2**16)
