"""Find caches, and measure or clear them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from minillama import cache
from minillama.config_loading import load_config
from minillama.data.python_records import RECORDS_FILE
from minillama.data.saved_run import SavedRun
from minillama.formats.run_files import RECORD_FILE


class DirectoryUsage(NamedTuple):
    directory: Path
    entry_count: int
    byte_count: int


def find_caches(name: str | None) -> list[Path]:
    """Return the cache of a run, a config or a directory; for None, the two default caches."""
    if name is None:
        return [Path("runs", cache.DEFAULT_DIRECTORY_NAME), cache.get_kernel_directory()]
    path = Path(name).expanduser()
    run = path.parent if path.name == "config.toml" else path
    if (run / RECORD_FILE).is_file():
        return [SavedRun(run).located_config.cache_dir]
    if not path.is_dir():
        return [load_config(name).cache_dir]
    nested = path / cache.DEFAULT_DIRECTORY_NAME
    return [nested if nested.is_dir() else path]


def measure_cache(root: Path) -> Iterator[DirectoryUsage]:
    for directory in _list_directories(root):
        if entries := cache.list_entries(directory):
            yield DirectoryUsage(directory, len(entries), sum(map(cache.measure_entry, entries)))


def count_python_records(root: Path) -> int:
    """Return the number of cached copies of Python objects."""
    return len(list((root / "downloads").glob(f"*/*{RECORDS_FILE}")))


def clear_cache(root: Path, keep_downloads: bool) -> int:
    """Delete the entries that no process uses, and return the number that are in use."""
    in_use_count = 0
    for directory in _list_directories(root):
        entries = cache.list_entries(directory)
        # Downloads are not leased, so a process that uses any other entry may need them.
        if not entries or (directory.name == "downloads" and (keep_downloads or in_use_count)):
            continue
        in_use_count += sum(not cache.delete_entry(entry) for entry in entries)
    return in_use_count


def _list_directories(root: Path) -> list[Path]:
    return [root, *map(root.joinpath, cache.ENTRY_KINDS)]  # compiled kernels lie in the root itself
