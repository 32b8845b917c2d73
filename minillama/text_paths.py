"""The settings of a run that is given only its text, as in `minillama train PATH...`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from minillama.data.file_types import get_compression
from minillama.errors import UserError

DEFAULT_MINUTES = 3.0


class TextSettings(dict[str, Any]):
    """Settings that began as paths. A new run of them lasts DEFAULT_MINUTES, and not 1000 steps."""


def build_text_settings(paths: Sequence[str | os.PathLike[str]]) -> TextSettings:
    if not paths:
        raise UserError("no text to train on: give at least one file, directory or glob")
    entries = list(map(str, paths))
    for entry in entries:
        if entry.lower().endswith(".toml"):
            raise UserError(f"{entry} is a config, and not text. Pass it as --config.")
    run = {"dir": f"runs/{_derive_run_name(entries[0])}"}
    return TextSettings(run=run, sources={"text": {"files": entries}})


def _derive_run_name(entry: str) -> str:
    """Return the name of a file without its suffixes, of a directory, or of a glob's directory."""
    is_url = "://" in entry
    path = Path(urlsplit(entry).path if is_url else entry).expanduser()
    while not path.exists() and re.search(r"[*?[]", str(path)):
        path = path.parent
    name = Path(os.path.normpath(path.absolute())).name
    if is_url or not path.is_dir():
        name = Path(Path(name).stem if get_compression(name) else name).stem
    return (
        name.lstrip(".").replace("{stdlib}", "stdlib") or "text"
    )  # a hidden directory is not found as the newest run
