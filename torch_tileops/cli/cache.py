"""Show where the kernel cache is and how large, or clear it."""

from tqdm import tqdm

from ..runtime import store


def run(clear: bool) -> int:
    if clear:
        for path in store.entries(store.folder()):
            path.unlink(missing_ok=True)
    print(summary())
    return 0


def summary() -> str:
    found = store.entries(store.folder())
    size = tqdm.format_sizeof(sum(status.st_size for status in found.values()), "B")
    return f"{store.folder()}: {len(found)} entries, {size}"
