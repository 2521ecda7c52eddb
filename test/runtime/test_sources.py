"""A cached kernel depends on all the code that made it, and on no other kernel."""

import sys
from pathlib import Path

import pytest
import torch

from support import run_python
from torch_tileops.cli.precompile import FAMILIES, kernels_of
from torch_tileops.runtime import kernels, sources
from torch_tileops.runtime.geometry import TYPICAL_GPUS


def files_of(spec):
    return sources.files_behind([spec.module, *sources.modules_in(spec.config)])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_file_that_runs_in_a_compile_is_in_the_kernels_key(family):
    specs = {spec.module: spec for spec in kernels_of(family, TYPICAL_GPUS[90], [torch.bfloat16])}
    spec, ran = specs[max(specs)], set()
    assert set(specs) <= set(sources.kernel_modules())
    __import__(spec.module), __import__("torch_tileops.runtime.compiler")
    sys.settrace(lambda frame, *_: ran.add(frame.f_code.co_filename))
    try:
        kernels.compile_spec(spec, 90, "test")
    finally:
        sys.settrace(None)
    ours = {Path(name) for name in ran if Path(name).is_relative_to(sources.ROOT)}
    assert len(ours) > 4 and ours - files_of(spec) == {Path(kernels.__file__)}


def test_a_kernel_does_not_depend_on_another_familys():
    files = sources.files_behind(["torch_tileops.gemm.kernel_wgmma"])
    names = {str(path.relative_to(sources.ROOT)) for path in files}
    assert {"gemm/epilogue_wgmma.py", "primitives/pipeline.py", "runtime/compiler.py"} <= names
    assert [name for name in names if "/kernel_" in name] == ["gemm/kernel_wgmma.py"]


def test_an_edit_to_a_users_own_kernel_is_noticed(tmp_path):
    code = "from torch_tileops.runtime import sources; print(sources.of_modules('own_kernel'))"
    keys = []
    for text in ("THREADS = 128", "THREADS = 256", "THREADS = 128"):
        (tmp_path / "own_kernel.py").write_text(text)
        keys.append(run_python(f"import sys; sys.path.append('{tmp_path}'); {code}"))
    assert keys[0] == keys[2] != keys[1]


def test_a_long_wait_for_the_compiler_is_explained_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "_seconds", [kernels.QUIET_SECONDS - 1e-6])
    for spec in kernels_of("lists", TYPICAL_GPUS[90], [torch.bfloat16])[:2]:
        kernels.binary(spec, 90, "test")
    assert capsys.readouterr().err == f"tileops: compiling kernels, once, into {tmp_path}\n"
