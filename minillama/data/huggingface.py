"""Hugging Face datasets: the files of a `save_to_disk` directory, and `load_dataset` by name."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from minillama.config import SourceConfig
from minillama.config_sources import SPLIT_PREFIX
from minillama.console import log_message
from minillama.data.downloads import redact_url
from minillama.errors import UserError, import_extra

_DICT_FILE, _STATE_FILE, _INFO_FILE = "dataset_dict.json", "state.json", "dataset_info.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT_BY_KEY = {"validation_files": "validation", "test_files": "test"}


def choose_split(available: Collection[str], split: str | None, key: str) -> str:
    """Return `split`, or by default "train" or else the only split."""
    if split is None and len(available) == 1:
        return next(iter(available))
    if (split := split or "train") not in available:
        names = ", ".join(map(str, available))
        raise UserError(f"{key}: the dataset has no split {split!r}. Its splits are: {names:.300}")
    return split


def note_unused_splits(available: Collection[str], settings: SourceConfig, key: str) -> None:
    """Name the splits that the source ignores, unless it has chosen its `split`."""
    entries = [*settings.validation_files, *settings.test_files]
    used = {choose_split(available, settings.split, key)} | {
        e.removeprefix(SPLIT_PREFIX) for e in entries
    }
    if not settings.split and (unused := [str(split) for split in available if split not in used]):
        log_message(
            f"note: {key} has splits that are not read: {', '.join(unused):.300}. To validate on "
            f'one, set {key.removesuffix("dataset")}validation_files="{SPLIT_PREFIX}{unused[0]}".'
        )


def is_saved_dataset(directory: Path) -> bool:
    has_state = all((directory / name).is_file() for name in (_STATE_FILE, _INFO_FILE))
    return has_state or (directory / _DICT_FILE).is_file()


def list_saved_files(directory: Path, split: str | None, key: str) -> list[Path]:
    """Return the Arrow files of a saved Dataset, or of one split of a saved DatasetDict."""
    try:
        if (path := directory / _DICT_FILE).is_file():
            available = json.loads(path.read_bytes())["splits"]
            chosen = choose_split(available, split, key)
            if split is None and len(available) > 1:
                log_message(f"note: of {', '.join(available)} in {directory}, {key} reads {chosen}")
            directory, split = directory / chosen, None
        state = json.loads((path := directory / _STATE_FILE).read_bytes())
        if split not in (None, state.get("_split") or "train"):
            raise UserError(f"{key}: {directory} is one Dataset, with no split {split!r}")
        paths = [directory / entry["filename"] for entry in state["_data_files"]]
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{key}: cannot read {path} as save_to_disk wrote it: {error}") from None
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"{key}: {missing[0]} is missing, and {_STATE_FILE} lists it")
    return paths


def replace_saved_datasets(paths: list[Path], key: str) -> list[Path]:
    """Replace all the files of each saved dataset in `paths` by those that hold its records."""
    parents = {path.parent for path in paths if path.name in (_DICT_FILE, _STATE_FILE)}
    if not (directories := set(filter(is_saved_dataset, parents))):
        return paths
    # The outermost directory, since a DatasetDict contains a Dataset for each split.
    roots = [next((p for p in reversed(path.parents) if p in directories), path) for path in paths]
    files = []
    for root in dict.fromkeys(roots):
        is_dict = (root / _DICT_FILE).is_file()
        split = _SPLIT_BY_KEY.get(key.rpartition(".")[2]) if is_dict else None
        files += list_saved_files(root, split, key) if root in directories else [root]
    return files


def check_dataset_name(name: str, key: str) -> None:
    if Path(name).is_file() or "://" in name:
        raise UserError(f"{key} takes a name or a directory. For {redact_url(name)}, set files.")
    if not (Path(name).is_dir() or _HUB_NAME.fullmatch(name)):
        raise UserError(
            f"{key}: {name!r:.200} is neither a directory nor a dataset's name "
            f"(the working directory is {Path.cwd()})"
        )


def stream_dataset(settings: SourceConfig, split: str | None, key: str) -> Iterator[Any]:
    """Yield one split of `settings.dataset` as Arrow tables."""
    datasets, name = import_extra("datasets", "datasets"), str(settings.dataset)
    # Without streaming, `datasets` copies all of it to its own cache. A slice requires that.
    is_expression = re.search(r"[\[+]", split or "")
    streaming = bool(settings.max_tokens or Path(name).is_dir()) and not is_expression
    try:
        if is_expression:
            dataset = datasets.load_dataset(name, settings.subset, split=split)
        else:
            splits = datasets.load_dataset(name, settings.subset, streaming=streaming)
            if split is None:
                note_unused_splits(splits, settings, key)
            dataset = splits[choose_split(splits, split, key)]
        yield from dataset.with_format("arrow").iter(1024)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each of its loaders and file systems has its own exceptions
        cause = re.sub(r"\w+://\S+", lambda match: redact_url(match[0]), str(error))
        hint = "" if Path(name).is_dir() else ", which is not a local directory"
        raise UserError(f"{key}: cannot load {name}{hint}: {cause:.500}") from None
