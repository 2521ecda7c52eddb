"""The cache folder. Every entry is written atomically and ends in a digest that reads check."""

import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

from torch._appdirs import user_cache_dir

DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("TILEOPS_CACHE_DIR") or user_cache_dir("torch_tileops"))


def fingerprint(parts: Iterable[bytes]) -> str:
    """A short name for the things that an entry was made from."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def read(path: Path) -> bytes | None:
    """The entry's contents, or None if it is missing, cut short, altered or misnamed."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    payload = sealed[:-DIGEST_BYTES]
    return payload if sealed[-DIGEST_BYTES:] == _digest(path.name, payload) else None


def write(name: str, payload: bytes) -> Path:
    """Store an entry. If the cache folder cannot take it, it lasts as long as this process."""
    try:
        return _write_into(folder(), name, payload)
    except OSError as error:
        return _write_into(Path(_stand_in(folder(), error.strerror).name), name, payload)


@functools.cache
def _stand_in(unusable: Path, cause: str | None) -> tempfile.TemporaryDirectory[str]:
    warnings.warn(
        f"tileops cannot write to {unusable} ({cause}), so every process compiles anew. "
        "Set TILEOPS_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )
    return tempfile.TemporaryDirectory(prefix="tileops-")


def _write_into(parent: Path, name: str, payload: bytes) -> Path:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # The entries get executed.
    with tempfile.TemporaryDirectory(dir=parent, prefix="partial-") as staging:
        staged = Path(staging, name)
        staged.write_bytes(payload + _digest(name, payload))
        return staged.replace(parent / name)


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
