"""The cache of downloads, clean text, tokenizers, token files, packings and compiled kernels.

An entry is a file or a flat directory, named by a digest. Beside it are NAME.lock, which is held
while the entry is built or deleted, and NAME.manifest, which has the size and the checksum of each
of its files. The manifest's modification time is the entry's last use, and a process that uses the
entry holds a shared lock on the manifest.
"""

import json
import os
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from filelock import FileLock

from minillama import atomic
from minillama.console import log_message

DEFAULT_DIRECTORY_NAME = ".minillama-cache"
ENTRY_KINDS = ("text", "tokenizers", "tokens", "packings", "downloads")  # a subdirectory each

_CACHE_VERSION = 2  # increment it whenever the same text and settings would give different files
_CACHE_FILE_NAME = re.compile(r"([0-9a-f]{32})(\.lock|\.manifest)?|\.([0-9a-f]{32})\.partial")
_ALWAYS_CHECKSUM_BYTES = 64_000_000  # a larger file is read only if its timestamps have changed
_EVICTION_FACTOR, _EVICTION_MIN_BYTES = 4, 500_000_000

type EntryWriter = Callable[[Path], None]


class _FileRecord(NamedTuple):
    size: int
    checksum: int  # CRC-32
    timestamps: list[int]  # st_mtime_ns and st_ctime_ns


class _Lease:
    """A shared lock on a manifest, which lasts until this object is freed or the process ends."""

    def __init__(self, entry: Path) -> None:
        file = _get_manifest_path(entry).open("rb")
        weakref.finalize(self, file.close)
        _lock_file(file, exclusive=False)


class _LeasedPath(Path):
    """An entry's path. The entry is in use while this path, or one derived from it, exists."""

    lease: _Lease | None = None

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        path = type(self)(*segments)
        path.lease = self.lease
        return path


def ensure_cached(directory: Path, key: Any, write: EntryWriter) -> Path:
    """Return the path of the entry for `key`, calling `write` if it is missing or damaged.

    The entry is not evicted while the result, or a path derived from it, is referenced.
    """
    return _ensure_entry(_get_entry_path(directory, key), write)


def has_intact_entry(directory: Path, key: Any) -> bool:
    return _lease_if_intact(_get_entry_path(directory, key)) is not None


def _get_entry_path(directory: Path, key: Any) -> Path:
    return directory / atomic.compute_digest([_CACHE_VERSION, key])


def ensure_downloaded(entry: Path, download: EntryWriter) -> Path:
    """Like `ensure_cached`, for a file that may be the only copy, and so is never evicted."""
    if not _read_manifest(entry) and entry.is_file() and entry.stat().st_size:
        _restrict_access(entry.parent)
        with suppress(OSError):  # releases before 0.5.0 wrote no manifest
            _write_manifest(entry, _describe_files(entry, {}))
        return entry
    _ensure_entry(entry, download, is_download=True)
    return entry  # not leased: a file descriptor for each of many URLs would exceed the limit


def get_kernel_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minillama"


def _ensure_entry(entry: Path, write: EntryWriter, is_download: bool = False) -> Path:
    _restrict_access(entry.parent)
    if path := _lease_if_intact(entry):  # needs no write access, and no rank waits for another
        return path
    with atomic.explain_write_errors(lock_path := _get_lock_path(entry)):
        entry.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        entry.parent.mkdir(0o700, exist_ok=True)
        acquired_lock = FileLock(lock_path, mode=0o600).acquire()
    with acquired_lock:
        if path := _lease_if_intact(entry):
            return path
        if os.path.lexists(entry):
            log_message(f"note: the cache entry {entry} is damaged; rebuilding it")
        if not is_download:
            atomic.delete_path(entry)
        with atomic.atomic_write(entry, private=True) as temporary_path:
            write(temporary_path)
        _write_manifest(entry, _describe_files(entry, {}))
        path = _lease_entry(entry)
    if not is_download:
        _evict_entries(entry.parent)
    return path


def _lease_entry(entry: Path) -> Path:
    path = _LeasedPath(entry)
    path.lease = _Lease(entry)
    return path


def _lease_if_intact(entry: Path) -> Path | None:
    try:
        path, expected = _lease_entry(entry), _read_manifest(entry)
        actual = _describe_files(entry, expected) if expected else {}
    except OSError:
        return None
    if not expected or any(actual.get(name, ())[:2] != expected[name][:2] for name in expected):
        return None
    with suppress(OSError):  # the cache may be read-only
        if (records := {name: actual[name] for name in expected}) != expected:
            _write_manifest(entry, records)  # new timestamps, as after a copy
        os.utime(_get_manifest_path(entry))
    return path


def _describe_files(entry: Path, known: dict[str, _FileRecord]) -> dict[str, _FileRecord]:
    """Return a record for each file. A large, unmodified file keeps its record in `known`."""
    records = {}
    for file in (
        map(entry.joinpath, known) if known and entry.is_dir() else atomic.list_files(entry)
    ):
        status, record = file.stat(), known.get(file.name)
        size, timestamps = status.st_size, [status.st_mtime_ns, status.st_ctime_ns]
        is_unmodified = record and (record.size, record.timestamps) == (size, timestamps)
        if not (record and is_unmodified and size > _ALWAYS_CHECKSUM_BYTES):
            record = _FileRecord(size, atomic.checksum_file(file), timestamps)
        records[file.name] = record
    return records


def _read_manifest(entry: Path) -> dict[str, _FileRecord]:
    """Return the records by file name, or none if the manifest is missing or damaged."""
    try:
        manifest = json.loads(_get_manifest_path(entry).read_bytes())
        return {name: _FileRecord(*fields) for name, fields in manifest.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _write_manifest(entry: Path, records: dict[str, _FileRecord]) -> None:
    # In place, because a lease locks the inode.
    with atomic.explain_write_errors(path := _get_manifest_path(entry)):
        path.touch(0o600)
        with path.open("rb+") as file:
            file.write(json.dumps(records).encode())
            file.truncate()


def _get_manifest_path(entry: Path) -> Path:
    return entry.with_suffix(".manifest")


def _get_lock_path(entry: Path) -> Path:
    return entry.with_suffix(".lock")


def _lock_file(file: IO[bytes], exclusive: bool) -> None:
    """Wait for a shared lock, or take an exclusive one or else raise BlockingIOError."""
    if sys.platform != "win32":  # there, an open file cannot be deleted, which has the same effect
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network file systems have no flock


def list_entries(directory: Path) -> list[Path]:
    """Return the entries, complete or not, that have a lock file or a manifest in `directory`."""
    matches = (_CACHE_FILE_NAME.fullmatch(path.name) for path in directory.glob("*"))
    return sorted({directory / match[1] for match in matches if match and match[2]})


def _list_entry_paths(entry: Path) -> list[Path]:
    """Return each existing file and directory that belongs to `entry`, without symlinks."""
    paths = [_get_lock_path(entry), _get_manifest_path(entry)]
    for root in (entry, atomic.get_temporary_path(entry)):
        paths += [] if root.is_symlink() else [root, *root.rglob("*")]
    return [path for path in paths if path.exists() and not path.is_symlink()]


def measure_entry(entry: Path) -> int:
    """Return the entry's size in bytes."""
    with suppress(FileNotFoundError):  # another process is building or deleting it
        return sum(path.stat().st_size for path in _list_entry_paths(entry) if path.is_file())
    return 0


def delete_entry(entry: Path) -> bool:
    """Delete `entry` and return True, or return False if a process is building or using it."""
    manifest_path = _get_manifest_path(entry)
    try:
        with FileLock(_get_lock_path(entry), mode=0o600, blocking=False):
            with suppress(FileNotFoundError):
                _invalidate_manifest(manifest_path)
            for path in (manifest_path, entry, atomic.get_temporary_path(entry)):
                atomic.delete_path(path)
            with suppress(PermissionError):  # Windows cannot delete a held lock
                _get_lock_path(entry).unlink()
    except (TimeoutError, BlockingIOError):
        return False
    return True


def _invalidate_manifest(path: Path) -> None:
    """Raise BlockingIOError if a process has leased the entry. Otherwise none can from now on."""
    if sys.platform == "win32":
        try:
            path.unlink()
        except PermissionError:  # a lease holds it open
            raise BlockingIOError from None
    else:
        with path.open("rb+") as manifest:
            _lock_file(manifest, exclusive=True)
            manifest.truncate()


def _evict_entries(directory: Path) -> None:
    """Delete each entry after which max(4 times its size, 500 MB) of others have been used.

    The threshold scales with the entry, so a few small corpora do not evict a large one.
    """
    last_use_times = {}
    for entry in list_entries(directory):
        last_use_times[entry] = 0
        for path in (entry, _get_manifest_path(entry)):  # earlier releases wrote no manifest
            with suppress(OSError):
                last_use_times[entry] = path.stat().st_mtime_ns
    newer_bytes = 0
    for entry in sorted(last_use_times, key=last_use_times.__getitem__, reverse=True):
        with suppress(OSError):
            size = measure_entry(entry)
            is_stale = newer_bytes >= max(_EVICTION_FACTOR * size, _EVICTION_MIN_BYTES)
            if not ((is_stale or not entry.exists()) and delete_entry(entry)):
                newer_bytes += size


def _restrict_access(directory: Path) -> None:
    """Remove the access of group and others to a cache that an earlier release wrote.

    data.cache_dir may name a directory of the user's, which keeps its mode.
    """
    root = directory.parent
    is_default_root = root.name == DEFAULT_DIRECTORY_NAME
    if is_default_root and not root.is_symlink():
        _make_private(root)
    for subdirectory in map(
        root.joinpath, ENTRY_KINDS if directory.name in ENTRY_KINDS else [directory.name]
    ):
        with suppress(OSError):
            if not subdirectory.stat().st_mode & 0o077:
                continue
            paths = [path for e in list_entries(subdirectory) for path in _list_entry_paths(e)]
            has_old_entries = any(list(map(_make_private, paths)))
            if is_default_root or (has_old_entries and set(subdirectory.iterdir()) <= set(paths)):
                _make_private(subdirectory)


def _make_private(path: Path) -> bool:
    """Return whether the mode of `path` was changed."""
    with suppress(OSError):  # it may be missing, read-only or another user's
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)
            return True
    return False
