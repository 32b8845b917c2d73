"""The paths and URLs in a run's settings: resolved after a move, and removed for publishing."""

import glob
import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

HELD_OUT_DIRECTORY = ".held-out"  # hidden, so that a glob such as **/*.txt does not train on it
REMOVED_LOCATION = "(not stored in checkpoints)"
_FILE_LIST_KEYS = ("files", "validation_files", "test_files")
_LOCATION_KEYS = [
    ("model", "init"),
    ("train", "teacher"),
    ("tokenizer", "path"),
    ("data", "cache_dir"),
    ("run", "resume_from"),
]


def find_working_directory(run: Path, record: Mapping[str, Any]) -> Path:
    """Return the directory that the record's relative paths start from."""
    candidates = [run.resolve() / record["started_in"], Path.cwd()]  # if the project has moved
    candidates.append(Path(record.get("working_directory") or "."))  # if only the run has
    names = [name for digests in record["file_digests"].values() for name in islice(digests, 10)]

    def count_files(directory: Path) -> int:
        return sum(os.path.exists(directory / name) for name in names)  # noqa: PTH110 (never raises)

    return max(filter(Path.is_dir, candidates), key=count_files).resolve()


def rebase_locations(settings: dict[str, Any], origin: Path) -> dict[str, Any]:
    """Return `settings` with their paths relative to the working directory, and not to `origin`."""
    if origin == Path.cwd().resolve():
        return settings

    def rebase(location: str) -> str:
        is_relative = not location.startswith(("~", "{stdlib}")) and not Path(location).anchor
        if not is_relative or "://" in location:
            return location
        if os.path.lexists(origin / location):
            return str(origin / location)
        is_pattern = glob.escape(location) != location
        return str(Path(glob.escape(str(origin)), location)) if is_pattern else location

    return _map_locations(settings, rebase)


def remove_locations(record: dict[str, Any]) -> dict[str, Any]:
    """Return a run record with no path, URL or file name, and so with no credential."""
    config = _map_locations(record["config"], lambda _: REMOVED_LOCATION)
    config["run"] |= {"dir": REMOVED_LOCATION, "resume_from": None}
    config["data"]["cache_dir"] = None
    for source in config["sources"].values():
        source |= {key: source[key][:2] for key in _FILE_LIST_KEYS}  # aligned files are two
    removed: dict[str, Any] = {"file_digests": {}, "started_in": ".", "working_directory": None}
    return record | removed | {"config": config}


def _map_locations(settings: dict[str, Any], function: Callable[[str], str]) -> dict[str, Any]:
    """Values of the wrong type are left for the config's validation to report."""
    settings = deepcopy(settings)
    sources = settings.get("sources")
    entries: list[tuple[Any, str]] = [(settings.get(table), key) for table, key in _LOCATION_KEYS]
    entries += [
        (source, key)
        for source in (sources.values() if isinstance(sources, dict) else ())
        for key in (*_FILE_LIST_KEYS, "dataset")
    ]
    for table, key in entries:
        match table.get(key) if isinstance(table, dict) else None:
            case str(location):
                table[key] = function(location)
            case list(locations):
                table[key] = [function(x) if isinstance(x, str) else x for x in locations]
    return settings
