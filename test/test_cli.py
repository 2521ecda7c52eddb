"""`python -m torch_tileops`."""

import pytest
import torch

from support import KERNEL_DEVICE, output_of, run_python, stand_in, start_python
from torch_tileops.cli import demo
from torch_tileops.cli.main import main
from torch_tileops.cli.precompile import FAMILIES, kernels_of
from torch_tileops.runtime import build, kernels, store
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
        (["--arch", "sm_90", "--script"], "got nothing"),
        (["--arch", "sm_90", "--script", "absent.py"], "'absent.py'"),
        (["--arch", "sm_90", "--dtype", "f16", "--script", __file__], "neither --family"),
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


WORKLOAD = """
import sys
import torch
import torch_tileops as tileops

device, width = sys.argv[1], int(sys.argv[2])
x = torch.randn(64, width, dtype=torch.bfloat16, device=device, requires_grad=True)
model = torch.nn.Sequential(torch.nn.LayerNorm(width)).to(x)
tileops.patch(model)
entropy = tileops.fuse(lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1))
with tileops.enable():
    for _ in range(2):
        y = entropy(model(x))
        y.backward(torch.ones_like(y))
    x.detach().amax(0), x.detach().softmax(1)
with tileops.mode("force"):
    tileops.exp(x.detach())
"""
FROM_THE_CACHE = """
    import runpy, sys
    import torch_tileops as tileops
    from torch_tileops.runtime import geometry, kernels
    sys.modules["cutlass"], sys.argv[1:] = None, ["{device}", "1000"]
    runpy.run_path("{script}")
    print(*sorted(name for name, counts in tileops.stats().ops.items() if counts.launches))
    built = kernels.cached_for(geometry.installed_gpu(0).arch)
    assert len(built) == len(kernels._loaded), (built, [spec.name for spec, _ in kernels._loaded])
"""
SERVED = "amax exp fuse_lambda layer_norm softmax"


def precompile_script(script, *arguments, options=("--arch", "sm_90"), **env):
    """In a process of its own, since a dry run has no end."""
    command = ["precompile", *options, "--jobs", "2", "--script", str(script), *arguments]
    process = start_python(f"from torch_tileops.cli.main import main; exit(main({command}))", **env)
    return process.communicate(timeout=600)[0], process.returncode


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A place for one, and a cache that holds only the launcher."""
    library = build.launcher_library()
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    store.write(library.name, store.read(library))
    return tmp_path / "script.py"


def test_a_script_is_precompiled_exactly_without_a_gpu(script, recorded):
    script.write_text(WORKLOAD)
    output, status = precompile_script(script, "cpu", "1000", CUDA_VISIBLE_DEVICES="")
    assert status == 0 and "There is no GPU" in output, output
    served = output_of(recorded(FROM_THE_CACHE.format(device="cpu", script=script)))
    assert set(SERVED.split()) <= set(served.split())


@pytest.mark.cuda
def test_a_script_is_precompiled_exactly_on_a_gpu(script):
    script.write_text(WORKLOAD)
    output, status = precompile_script(script, "cuda", "1000", options=())
    assert status == 0 and "There is no GPU" not in output, output
    served = run_python(FROM_THE_CACHE.format(device="cuda", script=script))
    assert set(SERVED.split()) <= set(served.split())


def test_a_script_gets_true_values_and_is_built_for_each_architecture(script):
    script.write_text(
        "import sys, torch, torch_tileops as tileops\n"
        "assert __name__ == '__main__' and sys.argv[1:] == ['--jobs', 'its own']\n"
        "assert tileops.sum(torch.ones(4, 64), 1).tolist() == [64] * 4\n"
        "assert tileops.stats().compiles == 0\n"
        "sys.exit(0)\n"
    )
    options = {"options": ("--arch", "sm_80", "sm_90"), "CUDA_VISIBLE_DEVICES": ""}
    output, status = precompile_script(script, "--jobs", "its own", **options)
    assert status == 0, output
    assert len(kernels.cached_for(80)) == len(kernels.cached_for(90)) == 1


def test_a_script_is_precompiled_where_there_is_a_driver_but_no_gpu(script, tmp_path):
    script.write_text("import torch, torch_tileops as tileops; tileops.sum(torch.ones(4, 64), 1)")
    code = f"""
        import torch
        torch.version.cuda = None  # Keeps a real driver out.
        from torch_tileops.cli.main import main
        from torch_tileops.runtime import launcher, registry
        launcher.load("{stand_in.build_driver(tmp_path)}", "CUDA")
        registry.bind_all()
        exit(main(["precompile", "--arch", "sm_90", "--jobs", "1", "--script", "{script}"]))
    """
    run_python(code, CUDA_VISIBLE_DEVICES="")
    assert len(kernels.cached_for(90)) == 1


@pytest.mark.parametrize(
    ("code", "messages"),
    [
        ("raise OSError('no data')", ["Traceback", "OSError: no data", "script.py failed"]),
        ("exit('no data')", ["no data", "script.py failed"]),
        ("import torch; torch.ones(4, 64).sum(1)", ["script.py needs no kernel"]),
    ],
)
def test_precompile_says_why_a_script_gave_no_kernels(script, code, messages):
    script.write_text(code)
    output, status = precompile_script(script, CUDA_VISIBLE_DEVICES="")
    assert status == 2 and all(message in output for message in messages), output
