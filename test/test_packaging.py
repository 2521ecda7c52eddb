"""A wheel, built from an sdist, works outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

from support import ROOT
from torch_tileops.runtime import store

SHIPPED = ("pyproject.toml", "setup.py", "README.md", "csrc", "torch_tileops")
SHIPPED += ("MANIFEST.in", "test", "benchmarks", "docs", "examples")


def test_an_installed_wheel_runs_the_demo_and_builds_its_launcher(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = [sys.executable, "-m", "build", "--no-isolation", source]
    warm = os.environ | {"TILEOPS_CACHE_DIR": str(store.folder())}  # It may hold the launcher.
    subprocess.run(build, check=True, capture_output=True, env=warm)
    (sdist,) = source.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = [
        path for name in SHIPPED[-4:] for path in (source / name).rglob("*") if path.is_file()
    ]
    assert {str(x.relative_to(source)) for x in needed if x.suffix != ".pyc"} <= packed
    (wheel,) = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site)

    def output_of(*arguments):
        path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"PYTHONPATH": path, "TILEOPS_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, *arguments], cwd=site, env=env, text=True)

    where = "from torch_tileops.runtime import build; print(build._sources())"
    assert output_of("-c", where).strip() == str(site / "torch_tileops" / "csrc")
    assert "correct" in output_of("-m", "torch_tileops", "demo")
    (shipped,) = site.glob("torch_tileops/launcher-*.so")
    assert f"launcher  {shipped}" in output_of("-m", "torch_tileops", "doctor")
    shipped.unlink()  # As after an isolated build, or an upgrade of PyTorch.
    assert f"launcher  {tmp_path}/cache/launcher-" in output_of("-m", "torch_tileops", "doctor")
    (entry_points,) = site.glob("*.dist-info/entry_points.txt")
    assert "tileops = torch_tileops:backend" in entry_points.read_text()
