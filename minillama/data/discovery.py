"""Resolve a source's `files` entries (paths, directories, globs, URLs) to local files."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from minillama.config import Config, SourceConfig
from minillama.config_sources import SPLIT_PREFIX
from minillama.data.downloads import download_cached, get_download_path, redact_url
from minillama.data.file_selection import EMPTY, FileSelector
from minillama.data.huggingface import check_dataset_name, is_saved_dataset, list_saved_files
from minillama.data.input_file import Input, InputFile
from minillama.data.python_records import check_stored_records
from minillama.data.splitting import RecordStatus
from minillama.errors import UserError

_SPLIT_BY_KEY = {
    "files": None,
    "validation_files": RecordStatus.VALIDATION,
    "test_files": RecordStatus.TEST,
}
_MAX_EXAMPLES = 5


class Source:
    """A `[sources.NAME]` table and the files that it resolves to.

    `recorded_names` are the files that a saved run has read. They are neither skipped nor refused.
    """

    def __init__(self, name: str, config: Config, recorded_names: Collection[str] = ()) -> None:
        self.name, self.settings = name, config.sources[name]
        self._selector = FileSelector(name, self.settings, recorded_names)
        self._paths_by_name: dict[str, dict[Path, int]] = {}
        # Each input has its explicit split, or None. `inputs` are hashed and read in full;
        # `streamed_inputs` are identified by the records that are read from them: see prefixes.py.
        self.inputs: list[tuple[RecordStatus | None, Input]] = []
        self.streamed_inputs: dict[RecordStatus | None, list[Input]] = {}
        for key, split in _SPLIT_BY_KEY.items():
            is_limited = bool(self.settings.max_tokens) and split is None
            for files in self._find_inputs(key, config.cache_dir, is_limited):
                files = tuple(map(self._make_name_unique, files))
                if is_limited or files[0].format == "dataset":
                    self.streamed_inputs.setdefault(split, []).append(files)
                else:
                    self.inputs.append((split, files))
        self.files = [file for _, files in self.inputs for file in files]
        self.num_bytes = sum(file.path.stat().st_size for file in self.files)

    @property
    def has_one_input(self) -> bool:
        return len(self.inputs) + sum(map(len, self.streamed_inputs.values())) == 1

    @cached_property
    def digests(self) -> dict[str, str]:
        return {file.name: file.compute_digest() for file in self.files}

    def describe_files(self) -> dict[str, Any]:
        """Return the number of files read, by format, and of those skipped, by reason."""
        streamed = [f for inputs in self.streamed_inputs.values() for fs in inputs for f in fs]
        formats = {file.path: file.format for file in [*self.files, *streamed]}
        skipped: dict[str, dict[str, Any]] = {}
        for path, reason in self._selector.skipped.items():
            if reason == EMPTY or path not in formats:  # another entry may name a skipped file
                formats.pop(path, None)
                group = skipped.setdefault(reason, {"count": 0, "examples": []})
                group["count"] += 1
                if group["count"] <= _MAX_EXAMPLES:
                    name = path.name.encode(errors="backslashreplace").decode()
                    group["examples"].append(name + "/" * path.is_dir())
        is_limited = bool(self.settings.max_tokens)
        return {
            "read": dict(Counter(formats.values())),
            "is_limited": is_limited,
            "skipped": skipped,
        }

    def build_cache_key(self) -> Any:
        contents = [
            [split, file.format, self.digests[file.name]]
            for split, files in self.inputs
            for file in files
        ]
        return [self.name, contents, self.get_cleaning_settings()]

    def get_cleaning_settings(self) -> dict[str, Any]:
        selection_keys = {*_SPLIT_BY_KEY, "dataset", "subset", "split", "max_tokens"}
        if not self.settings.conversations:  # so that the text of earlier runs keeps its key
            selection_keys.add("conversations")
        return self.settings.model_dump(exclude={*selection_keys, "weight", "share"})

    def _make_name_unique(self, file: InputFile) -> InputFile:
        """Number the URLs that differ only in a redacted part."""
        if "://" not in file.name:
            return file
        indices = self._paths_by_name.setdefault(file.name, {})
        index = indices.setdefault(file.path, len(indices))
        return file._replace(name=f"{file.name} ({index + 1})") if index else file

    def _find_inputs(self, key: str, cache_dir: Path, is_limited: bool) -> Iterator[Input]:
        settings, entries = self.settings, getattr(self.settings, key)
        if key == "files" and settings.dataset:
            yield from self._find_dataset_inputs(settings.dataset, settings.split)
            return
        key = f"sources.{self.name}.{key}"
        find = partial(
            find_files,
            key=key,
            cache_dir=cache_dir,
            defers_downloads=is_limited,
            selector=self._selector,
        )
        if entries and settings.format == "aligned":
            if len(entries) != 2:
                raise UserError(f'{key}: format "aligned" requires two entries, one per language')
            first, second = (find([entry]) for entry in entries)
            if len(first) != len(second):
                raise UserError(f"{key}: the entries match {len(first)} and {len(second)} files")
            yield from zip(first, second, strict=True)
            return
        if settings.dataset:
            splits = [e.removeprefix(SPLIT_PREFIX) for e in entries if e.startswith(SPLIT_PREFIX)]
            for split in splits:
                yield from self._find_dataset_inputs(settings.dataset, split)
            entries = [entry for entry in entries if not entry.startswith(SPLIT_PREFIX)]
        for file in find(entries):
            if file.format == "text" and self._selector.needs_columns:
                raise UserError(
                    f"{file.name} is read as plain text, which has no columns. Set sources."
                    f'{self.name}.format: "tsv", "csv", "jsonl", or "aligned" for two files.'
                )
            yield (file,)

    def _find_dataset_inputs(self, dataset: str, split: str | None) -> list[Input]:
        key, directory = f"sources.{self.name}.dataset", Path(dataset)
        check_dataset_name(dataset, key)
        if not is_saved_dataset(directory):
            name = "/".join(filter(None, [dataset, self.settings.subset, split]))
            return [(InputFile(name, directory, "dataset", split=split),)]
        if self.settings.subset:
            raise UserError(f"{key}: {dataset} is from save_to_disk, so it has no subsets")
        paths = list_saved_files(directory, split, key)
        return [(InputFile(str(path), path, "arrow"),) for path in paths]


def find_files(
    entries: Sequence[str],
    key: str,
    cache_dir: Path,
    format: str = "auto",
    defers_downloads: bool = False,
    selector: FileSelector | None = None,
) -> list[InputFile]:
    """Return each file once, in the order of `entries`. `key` is the config key, for messages."""
    selector = selector or FileSelector("NAME", SourceConfig.model_construct(format=format))
    max_tokens = selector.settings.max_tokens if defers_downloads else None
    files: dict[tuple[str, str], InputFile] = {}  # by real directory and file name
    resolve_directory = cache(os.path.realpath)
    for entry in entries:
        if entry.lower().startswith(("http://", "https://")):
            name, downloads = redact_url(entry), cache_dir / "downloads"
            if defers_downloads:
                path = get_download_path(entry, downloads)
                matches = [selector.create_input(name, path)._replace(url=entry)]
            else:
                matches = [selector.create_input(name, download_cached(entry, key, downloads))]
        else:
            check_stored_records(entry, key, max_tokens)
            matches = selector.select_files(entry, key, max_tokens)
        for file in matches:
            path = file.path.resolve() if file.path.is_symlink() else file.path
            directory, basename = os.path.split(path)
            files.setdefault((resolve_directory(directory), basename), file)
    return list(files.values())
