"""The cache folder."""

import os

import pytest

from torch_tileops.runtime import store


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def name_of(number, suffix="kernel"):
    return f"entry-{number:024x}.{suffix}"


def test_by_default_it_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEOPS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "torch_tileops"


def test_it_is_private_to_its_user(folder):
    previous = os.umask(0)
    try:
        path = store.write(name_of(1), b"code")
    finally:
        os.umask(previous)
    assert folder.stat().st_mode & 0o077 == 0 and path.stat().st_mode & 0o022 == 0


def test_an_entry_under_another_name_is_not_used(folder):
    path = store.write(name_of(1), b"code")
    assert store.read(path) == b"code"
    assert store.read(path.rename(folder / name_of(2))) is None


def test_the_oldest_kernels_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3500)
    names = [name_of(0, "so"), *map(name_of, range(1, 6))]
    for age, name in enumerate(names):
        os.utime(store.write(name, bytes(1000)), (age, age))
        (folder / "notes.kernel").write_bytes(bytes(9000))
    assert {path.name for path in folder.iterdir()} == {names[0], *names[-2:], "notes.kernel"}


def test_the_folder_is_not_listed_for_every_entry(folder, monkeypatch):
    listings = []
    monkeypatch.setattr(store, "entries", lambda parent: listings.append(parent) or {})
    for number in range(100):
        store.write(name_of(number), bytes(1000))
    assert listings == [folder]
