"""A config as flat settings that can be shared: no URL credentials and no absolute paths."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PureWindowsPath
from typing import Any

from minillama.data.python_records import get_records_label

# These affect neither the weights nor the validation scores.
_IGNORED_KEYS = (
    "run.dir",
    "run.resume_from",
    "run.tensorboard",
    "data.cache_dir",
    "train.log_every",
    "train.checkpoint_*",
    "train.keep_checkpoints",
    "train.snapshot_steps",
    "samples.*",
)
# Any other string may be a path, such as an argument that an edit has added to the model.
_TEXT_KEYS = ("train.template", "data.character_map", "sources.*.separator")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://(?:[^/?#\s]*@)?([^?#;\s]*)\S*", re.IGNORECASE)
_MODEL_SUBDIRECTORY = re.compile(r"model|checkpoints|snapshots|step-\d+|tokenizer\.(json|model)")


def flatten_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `config` that affect its results, by dotted key."""
    settings = {
        f"{table}.{key}": value
        for table, values in config.items()
        if table != "sources"
        for key, value in values.items()
    }
    for name, source in config["sources"].items():
        settings |= {f"sources.{name}.{key}": value for key, value in source.items()}
    return {key: value for key, value in settings.items() if not _matches_key(key, _IGNORED_KEYS)}


def redact_setting(key: str, value: Any) -> Any:
    """Return `value` with each URL and each path outside the working directory as a file name."""
    if isinstance(value, list):
        return [redact_setting(key, item) for item in value]
    if isinstance(value, dict):
        return {name: redact_setting(key, item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if _matches_key(key, _TEXT_KEYS):
        return _URL.sub(r"\1", value)
    if label := get_records_label(value):
        return label
    if url := _URL.match(value):
        return PureWindowsPath(url[1]).name
    path = PureWindowsPath(value)  # it parses POSIX paths too
    if not (path.anchor or value.startswith("~") or ".." in path.parts):
        return value
    parts = path.parts[1:]
    if parts[:1] in (("home",), ("Users",)):  # the next part is a user name
        parts = ("~", *parts[2:])
    start = len(parts) - 1
    while start > 0 and _MODEL_SUBDIRECTORY.fullmatch(parts[start]):  # keep the run's name
        start -= 1
    return "/".join(parts[start:])


def _matches_key(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
