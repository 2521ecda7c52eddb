"""`python -m torch_tileops`."""

import pytest
import torch

from support import KERNEL_DEVICE, output_of
from torch_tileops.cli import demo
from torch_tileops.cli.main import main
from torch_tileops.cli.precompile import FAMILIES, kernels_of
from torch_tileops.runtime import kernels
from torch_tileops.runtime.geometry import TYPICAL_GPUS


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    return stopped.value.code


@pytest.mark.parametrize("command", [(), ("demo",), ("doctor",), ("precompile",), ("cache",)])
def test_every_command_has_help(command, capsys):
    assert exit_status(*command, "--help") == 0
    assert capsys.readouterr().out.startswith("usage: python -m torch_tileops")


def test_the_demo_checks_every_example_and_shows_its_kernels(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    shown = "speed-up" if torch.cuda.is_available() else "lines of PTX"
    assert output.count("correct") == output.count(shown) == len(demo.EXAMPLES)
    assert "linear_cross_entropy: the model" in output
    assert ("no GPU" in output) != torch.cuda.is_available()


def test_doctor_fails_a_check_only_if_ops_are_left_on_eager(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    for subject in ("PyTorch", "GPU", "CuTeDSL", "compiler", "launcher", "cache"):
        assert f"\n{subject} " in output
    assert main(["doctor", "--check"]) == ("PROBLEM" in output) == (KERNEL_DEVICE != "cuda")


def test_doctor_needs_no_gpu_when_it_is_given_an_architecture(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert main(["doctor", "--check", "--arch", "sm_90"]) == 0


def test_clearing_the_cache_leaves_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    (tmp_path / f"sum_row-sm_90-{'0' * 24}.kernel").write_bytes(bytes(2000))
    (tmp_path / "mine.so").touch()
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{tmp_path}: 1 entries, 2.00kB",
        f"{tmp_path}: 0 entries, 0.00B",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.so"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_70"], "sm_90"),
        (["--arch", "sm_90", "--family", "norms"], "rowwise"),
        (["--arch", "sm_90", "--dtype", "real"], "'real'"),
        (["--arch", "sm_90", "--family", "gemm", "--dtype", "int32"], "no samples"),
        (["--arch", "sm_90", "--family", "gemm", "--jobs", "0"], "greater than 0"),
    ],
)
def test_precompile_names_a_bad_argument(arguments, message, capsys):
    assert exit_status("precompile", *arguments) == 2
    assert message in capsys.readouterr().err


def test_precompile_fails_if_its_work_would_not_last(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert exit_status("precompile", "--arch", "sm_90", "--family", "gemm") == 2
    assert "Not a directory" in capsys.readouterr().err


def test_a_precompiled_cache_serves_other_shapes_alone(recorded, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "built"))
    assert main(["precompile", "--arch", "sm_90", "--family", "copies", "--dtype", "f16"]) == 0
    code = """
        import sys
        sys.modules["cutlass"] = None
        x = torch.empty(301, 777, dtype=torch.float16)
        with tileops.mode("force"):
            tileops.clone(x), tileops.contiguous(x.t()), tileops.cast(x[:, 1:], torch.float32)
        assert len(driver.launches()) == 3
    """
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    assert output_of(recorded(code, TILEOPS_CACHE_DIR=moved, CXX="/nowhere")) == ""


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_file_compiles_for_every_architecture(family, arch):
    specs = kernels_of(family, TYPICAL_GPUS[arch], [torch.bfloat16])
    assert specs
    for spec in {spec.module: spec for spec in specs}.values():
        assert f".target sm_{arch}" in kernels.binary(spec, arch, spec.name).ptx
