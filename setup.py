"""Ships the launcher's sources, and a built launcher too if PyTorch is importable here."""

import importlib.util
import os
import shutil
import sys
import warnings
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

HAS_TORCH = importlib.util.find_spec("torch") is not None


class BuildWithLauncher(build_py):
    def run(self) -> None:
        super().run()
        if not HAS_TORCH or self.editable_mode:
            return
        sys.path.insert(0, str(Path(__file__).parent))
        # Finding the user's cache takes a library that pip installs only after this build.
        os.environ.setdefault("TILEOPS_CACHE_DIR", str(Path(self.build_lib).with_name("cache")))
        try:
            from torch_tileops.runtime.build import launcher_library

            shutil.copy(launcher_library(), Path(self.build_lib, "torch_tileops"))
        except (ImportError, OSError, RuntimeError) as error:
            warnings.warn(f"the launcher is left to the first import: {error}", stacklevel=1)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(
    packages=[*find_packages(include=["torch_tileops*"]), "torch_tileops.csrc"],
    package_dir={"torch_tileops.csrc": "csrc"},
    package_data={"torch_tileops": ["py.typed"], "torch_tileops.csrc": ["*.cpp", "*.h"]},
    cmdclass={"build_py": BuildWithLauncher},
    distclass=MaybeBinary,
)
