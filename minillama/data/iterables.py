"""Store a source's Python objects in the cache as JSON Lines, after which they are a file."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import partial
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from minillama import atomic
from minillama.cache import ensure_downloaded
from minillama.config import Config
from minillama.config_sources import SPLIT_PREFIX
from minillama.console import create_progress_bar
from minillama.data.cleaning import clean_chunk
from minillama.data.huggingface import choose_split, note_unused_splits
from minillama.data.input_file import InputFile
from minillama.data.prefixes import iterate_kept_texts
from minillama.data.python_records import RECORDS_FILE, format_records_name
from minillama.data.readers.base import Records, format_value, parse_lines
from minillama.data.readers.fields import FieldSelector
from minillama.data.readers.source_file import SourceFile
from minillama.errors import UserError

_MAX_CHARS_PER_TOKEN = 8  # the tokenizer is not known yet, and an iterator is read only once
_BATCH_RECORDS = 64


def store_dataset(dataset: Any, name: str, config: Config) -> dict[str, Any]:
    """Return the settings that replace the Python value of sources.`name`.dataset by files."""
    settings, key = config.sources[name], f"sources.{name}.dataset"
    if settings.subset or settings.format not in ("auto", "jsonl") or settings.encoding != "utf-8":
        raise UserError(f"{key}: subset, format and encoding do not apply to a Python object")
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}

    def store_split(split: str | None, max_tokens: int | None = None) -> str:
        lines = _format_records(splits[choose_split(splits, split, key)], key)
        if not max_tokens:
            return str(_store_lines(lines, config.cache_dir, key, lambda: RECORDS_FILE))
        prefix = _limit_lines(lines, max_tokens * _MAX_CHARS_PER_TOKEN, name, config)

        def get_file_name() -> str:
            return format_records_name(max_tokens if next(lines, None) else None)

        return str(_store_lines(prefix, config.cache_dir, key, get_file_name))

    note_unused_splits(splits, settings, key)
    replacements = {"dataset": None, "split": None}
    return replacements | {
        "files": [store_split(settings.split, settings.max_tokens)],
        **{
            files_key: [
                store_split(entry.removeprefix(SPLIT_PREFIX))
                if entry.startswith(SPLIT_PREFIX)
                else entry
                for entry in getattr(settings, files_key)
            ]
            for files_key in ("validation_files", "test_files")
        },
    }


def _format_records(records: Any, key: str) -> Iterator[str]:
    if isinstance(records, str | bytes | Mapping) or not isinstance(records, Iterable):
        raise UserError(f"{key}: expected an iterable of records, got {format_value(records)}")
    if hasattr(records, "itertuples"):  # iterating a DataFrame would give its column names
        columns = list(records.columns)  # type: ignore[attr-defined]
        records = (dict(zip(columns, row, strict=True)) for row in records.itertuples(index=False))
    elif isinstance(records, Set):  # its order differs between processes
        records = sorted(records, key=repr)
    encode = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=_convert_value).encode
    for number, record in enumerate(records, 1):
        if not isinstance(record, str | Mapping | tuple | list | None):
            raise UserError(
                f"{key}, record {number}: expected a string or a dict, got {format_value(record)}"
            )
        yield encode("" if record is None else record)


def _convert_value(value: Any) -> Any:
    """A value such as an image becomes its type's name, which is an error only in a used column."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else {"type": type(value).__name__}


def _limit_lines(lines: Iterator[str], max_chars: int, name: str, config: Config) -> Iterator[str]:
    """Yield lines until the records that pass the source's filters have `max_chars` characters."""
    input_file = InputFile(name, Path(), "jsonl")
    file, char_count = SourceFile(input_file, name, config.sources[name], defers_errors=True), 0
    for batch in batched(lines, _BATCH_RECORDS):
        yield from batch
        records = parse_lines(file, FieldSelector(file).parse_json_line, 1, "\n".join(batch))
        chunk = clean_chunk(file, None, None, {}, partial(Records, *records))
        char_count += sum(len(text.decode()) for text in iterate_kept_texts(chunk))
        if records.error or char_count >= max_chars:  # the reader reports the error, if it is used
            return


def _store_lines(
    lines: Iterator[str], cache_dir: Path, key: str, get_file_name: Callable[[], str]
) -> Path:
    """The entry is named by its content. It may be the only copy, so it is kept like a download."""
    if (first_line := next(lines, None)) is None:
        raise UserError(f"{key} has no records. An iterator is empty after its first use.")
    with atomic.explain_write_errors(cache_dir):
        cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        file = TemporaryFile(dir=cache_dir)  # noqa: SIM115
    digest = hashlib.sha256()
    with file, create_progress_bar(key, total=None, unit="B", unit_scale=True, leave=False) as bar:
        for batch in batched(chain([first_line], lines), _BATCH_RECORDS):
            # A lone surrogate becomes its JSON escape.
            digest.update(data := "\n".join([*batch, ""]).encode(errors="backslashreplace"))
            with atomic.explain_write_errors(cache_dir):
                bar.update(file.write(data))
        file_name = get_file_name()  # only now is it known whether the object had more records
        digest.update(file_name.encode())

        def write_entry(directory: Path) -> None:
            directory.mkdir()
            file.seek(0)
            with (directory / file_name).open("wb") as output:
                shutil.copyfileobj(file, output)

        entry = cache_dir / "downloads" / digest.hexdigest()[:32]
        return ensure_downloaded(entry, write_entry) / file_name
