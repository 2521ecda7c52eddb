"""The cache folder. Every entry is written atomically and ends in a digest that reads check."""

import collections
import contextlib
import functools
import hashlib
import os
import re
import tempfile
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path

DIGEST_BYTES = 32
MAX_BYTES = 2**30
"""Room for every kernel of a few architectures and releases. Beyond it, the oldest entries go."""
RESERVED_SHARE = 64
"""Making room lists the whole folder, so a process makes this share of `MAX_BYTES` more at once."""
ENTRY = re.compile(r".+-[0-9a-f]{24}\.(kernel|so)(\.\w+\.partial)?")
"""Nothing else is ever deleted, in case the folder has other uses."""

_room: collections.Counter[Path] = collections.Counter()


def folder() -> Path:
    if chosen := os.environ.get("TILEOPS_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Not at the top: `setup.py` imports this before pip installs it.

    return platformdirs.user_cache_path("torch_tileops")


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
    needed = len(payload) + DIGEST_BYTES
    if _room[parent] < needed:
        _room[parent] = needed + MAX_BYTES // RESERVED_SHARE
        _make_room(parent, _room[parent])
    _room[parent] -= needed
    staged = parent / f"{name}.{uuid.uuid4().hex}.partial"
    try:
        # The folder decides who may read an entry. Whatever the umask, only its owner may write.
        staged.touch(mode=0o644, exist_ok=False)
        staged.write_bytes(payload + _digest(name, payload))
        return staged.replace(parent / name)
    finally:
        staged.unlink(missing_ok=True)


def _make_room(parent: Path, needed: int) -> None:
    found = entries(parent)
    excess = needed + sum(status.st_size for status in found.values()) - MAX_BYTES
    # Launchers go last: few in number, they are the slowest to rebuild.
    for path in sorted(found, key=lambda path: (path.suffix == ".so", found[path].st_mtime)):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= found[path].st_size


def entries(parent: Path) -> dict[Path, os.stat_result]:
    """With those that a killed process left unfinished."""
    found = {}
    for path in parent.glob("*"):
        if ENTRY.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
                found[path] = path.stat()
    return found


def check_writable() -> None:
    """Raises OSError if new entries would not last."""
    _write_into(folder(), f"probe-{uuid.uuid4().hex[:24]}.kernel", b"").unlink()


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
