"""Choose the files to read from a directory or a glob, and record why each other one is skipped."""

import glob
import math
import os
import re
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from xopen import xopen

from minillama.config import SourceConfig
from minillama.console import log_message, suppress_messages
from minillama.data.directories import HIDDEN, DirectoryWalker, has_wildcard
from minillama.data.downloads import redact_url
from minillama.data.file_types import (
    CODE_SUFFIXES,
    FORMAT_BY_SUFFIX,
    PROSE_SUFFIXES,
    UnsupportedFileError,
    find_unsupported_type,
    get_compression,
    get_suffix,
)
from minillama.data.huggingface import is_saved_dataset, replace_saved_datasets
from minillama.data.input_file import InputFile
from minillama.data.readers import read_chunks
from minillama.data.readers.source_file import UTF16_MARKS, SourceFile
from minillama.errors import UserError
from minillama.formats.run_files import METRICS_FILE, RECORD_FILE, SAMPLES_FILE, SCORES_FILE
from minillama.text_files import EncodingError

EMPTY, _OUTPUT, _GENERATED = "empty", "minillama's output", "generated or configuration"
_UNKNOWN = "unknown suffix"
_RUN_FILES = (RECORD_FILE, METRICS_FILE, SAMPLES_FILE, SCORES_FILE, "config.toml")
_CACHE_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock|\.manifest)?")
_DEPENDENCY_NAME = re.compile(
    r"node_modules|bower_components|site-packages|__pycache__|__MACOSX|.*\.(egg|dist)-info"
)
_DEPENDENCY_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_GENERATED_NAME = re.compile(
    r".*(\.lock|-lock\.(json|yaml)|[.-]min\.\w*(js|css)|\.(js|css)\.map|_pb2\.pyi?|\.pb\.\w+)|go\.sum"
    r"|(package|composer|manifest|npm-shrinkwrap|tokenizer|(ts|js|.*[._-])?config(\.\w+)?)\.json"
)
_GENERATED_START = re.compile(r"version https://git-lfs|.{0,99}<!-- minillama report", re.DOTALL)
_GENERATED_COMMENT = re.compile(
    r"^\W+(.*@generated|.*DO NOT EDIT|(this (file|code) (is|was) )?auto\w*[- ]?generated)",
    re.IGNORECASE | re.MULTILINE,
)
_PRIVATE_KEY = re.compile(r"\s*-----BEGIN [A-Z ]*PRIVATE KEY")
_README_NAME = re.compile(r"(readme|licen[cs]e|copying)\b", re.IGNORECASE)
_SPLIT_NAMES = {"validation_files": {"validation", "valid", "val", "dev"}, "test_files": {"test"}}
_JSON_OBJECT_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{ ?"')
_MAX_JSON_LINES_CHECKS = 100  # for each entry: to open every small file again would be slow
_MAX_MEAN_LINE_CHARS = 300  # of code that is not minified
_INSPECTED_BLOCKS = 4
_MIN_SHARD_BYTES = 64_000
_INSPECTED_BYTES_PER_TOKEN = 32  # far more than max_tokens needs, to allow for filters


class FileSelector:
    def __init__(self, name: str, settings: SourceConfig, recorded: Collection[str] = ()) -> None:
        self.name, self.settings, self._recorded = name, settings, set(recorded)
        self.needs_columns = bool(settings.sides > 1 or settings.columns or settings.score_fields)
        self.skipped: dict[Path, str] = {}  # the reason for each
        self._recorded_parents = {
            p for d in {Path(n).parent for n in recorded} for p in (d, *d.parents)
        }
        self._errors: dict[Path, UserError] = {}
        self._shard_groups: set[tuple[Path, str]] = set()

    def create_input(self, name: str, path: Path) -> InputFile:
        if self.settings.format != "auto":
            return InputFile(name, path, self.settings.format)
        suffix = get_suffix(name)
        is_json_lines = not suffix and name == str(path) and _starts_with_json_object(path)
        file_format = "jsonl" if is_json_lines else FORMAT_BY_SUFFIX.get(suffix, "text")
        return InputFile(name, path, file_format, is_inferred=name not in self._recorded)

    def select_files(self, entry: str, key: str, max_tokens: int | None) -> list[InputFile]:
        """Return the files of a path, a directory or a glob. `key` is the config key."""
        pattern = os.path.expanduser(entry)  # noqa: PTH111 (Path would turn "" into ".")
        path, walker = Path(pattern), DirectoryWalker(self._find_directory_exclusion)
        if os.path.lexists(pattern):  # an existing path is not a glob: "notes [draft].txt"
            if not path.is_dir() and not is_saved_dataset(path.parent):
                self._report_json_lines(files := [self.create_input(str(path), path)], key)
                return files
            matches, is_named = [path], True
        else:
            pattern = pattern.replace("{stdlib}", glob.escape(sysconfig.get_path("stdlib")))
            matches = walker.expand_glob(pattern)
            # The files of *.txt count as named, whereas * is like a directory.
            is_named = not has_wildcard(get_suffix(pattern) or path.name)
        if not (matches or walker.skipped):
            name = redact_url(entry) if "://" in entry else entry
            raise UserError(
                f"{key}: nothing matches {name!r} (the working directory is {Path.cwd()})"
            )
        matched = {path for path in matches if not os.path.isdir(path)}  # noqa: PTH112
        paths = [p for m in matches for p in ([m] if m in matched else walker.list_files(m))]
        paths = sorted(set(paths), key=str) if matched else paths
        if self.settings.format in ("auto", "arrow"):
            paths = replace_saved_datasets(paths, key)

        self._errors = {}
        files, reasons = self._check_files(paths, matched, is_named, max_tokens)
        skipped = {path: reason for path, reason in reasons.items() if reason} | walker.skipped
        self._report_skipped(entry, key, [path for path in paths if not reasons[path]], skipped)
        self._report_json_lines(files, key)
        if key.endswith(".files") and files[1:]:
            self._report_split_files([file.name for file in files], key)
        self.skipped |= skipped
        return files

    def _check_files(
        self, paths: list[Path], matched: set[Path], is_named: bool, max_tokens: int | None
    ) -> tuple[list[InputFile], dict[Path, str | None]]:
        """Return the inputs, and the reason to skip each path. `matched` are a glob's own files."""
        files, reasons = [], {}
        formats = {FORMAT_BY_SUFFIX.get(get_suffix(path.name)) for path in paths}
        remaining_bytes = max_tokens * _INSPECTED_BYTES_PER_TOKEN if max_tokens else math.inf
        for path in paths:
            file, reason = self.create_input(str(path), path), None
            is_dataset_shard = file.format == "arrow" and is_saved_dataset(path.parent)
            if file.name in self._recorded or is_dataset_shard:
                pass
            elif _is_output_file(path):
                reason = _OUTPUT
            elif not (path in matched and is_named):
                reason = self._check_name(file, path in matched, formats)
                if not reason and remaining_bytes > 0:
                    reason = self._check_content(file)
                    remaining_bytes -= 0 if reason else path.stat().st_size
            reasons[path] = reason
            # An empty text file stays an input, since the number of inputs affects the passages.
            if not reason or (reason == EMPTY and file.format == "text"):
                files.append(file)
        return files, reasons

    def _report_skipped(
        self, entry: str, key: str, read: list[Path], skipped: dict[Path, str]
    ) -> None:
        """Raise a skipped file's error instead, if such files appear to be the corpus."""
        failed = sorted(self._errors, key=os.path.getsize, reverse=True)
        undecodable = [path for path in failed if isinstance(self._errors[path], EncodingError)]
        if len(undecodable) >= len(read) and _sum_sizes(undecodable) > _sum_sizes(read):
            hint = " Files in different encodings need a source each." if read else ""
            raise UserError(f"{self._errors[undecodable[0]]}{hint}")
        if failed and all(_README_NAME.match(path.name) for path in read):
            raise self._errors[failed[0]]
        # Only the summary lists hidden files, since nobody expects them to be read.
        skipped = {path: reason for path, reason in skipped.items() if reason != HIDDEN}
        examples = ", ".join(f"{path.name} ({why})" for path, why in islice(skipped.items(), 3))
        examples += ", ..." * (len(skipped) > 3)
        if not read:
            types = [find_unsupported_type(get_suffix(path.name)) for path in skipped]
            hints = [f"Skipped: {examples}"] * bool(skipped)
            hints += sorted({f"For {kind.name}: {kind.advice}" for kind in types if kind})
            if _UNKNOWN in skipped.values() or any(kind and kind.is_text for kind in types):
                setting = f'sources.{self.name}.format="text"'
                hints.append(f"To read markup or an unknown suffix as plain text, set {setting}")
            raise UserError(". ".join([f"{key}: no text files in {entry}", *hints]) + ".")
        if skipped:
            log_message(f"note: skipping {len(skipped):,} files in {entry}: {examples}")
        for path in (undecodable or failed)[:1]:
            log_message(f"warning: skipping {self._errors[path]}")

    def _report_json_lines(self, files: list[InputFile], key: str) -> None:
        texts = (file for file in files if file.is_inferred and file.format == "text")
        for file in islice(texts, _MAX_JSON_LINES_CHECKS):
            if _starts_with_json_object(file.path):
                setting = f', or set sources.{self.name}.format="jsonl"'
                log_message(
                    f"note: {file.name} starts like JSON Lines, but is read as plain text. To read "
                    f"its records, give it the suffix .jsonl{setting * key.startswith('sources.')}."
                )
                return

    def _report_split_files(self, names: list[str], key: str) -> None:
        """Log a note if a dataset's validation or test files are among the training files."""
        prefix = os.path.commonpath(names) + os.sep
        names = [n.removeprefix(prefix) for n in names if get_suffix(n) not in CODE_SUFFIXES]
        name_by_word = {word: name for name in names for word in re.findall("[a-z]+", name.lower())}
        held_out = [
            name_by_word[word]
            for setting, words in _SPLIT_NAMES.items()
            for word in sorted(words & name_by_word.keys())
            if not getattr(self.settings, setting)
        ]
        if held_out and "train" in name_by_word:
            log_message(
                f"note: {key} includes {' and '.join(held_out)} as training text. To hold out a "
                f"dataset's own splits, list them in sources.{self.name}.validation_files and "
                "test_files, and only the training split in files."
            )

    def _find_directory_exclusion(self, directory: Path) -> str | None:
        def contains(*names: str) -> bool:
            return all(os.path.lexists(f"{directory}/{name}") for name in names)

        if directory in self._recorded_parents:
            return None
        if contains(RECORD_FILE, "config.toml") or _is_output_file(directory):
            return _OUTPUT
        if contains("config.json", "model.safetensors"):
            return "a model"
        if _DEPENDENCY_NAME.fullmatch(directory.name) or any(map(contains, _DEPENDENCY_MARKERS)):
            return "dependencies or a cache"
        return None

    def _check_name(
        self, file: InputFile, is_matched: bool, formats: set[str | None]
    ) -> str | None:
        """Return the reason to skip `file`, or None. `formats` are those of its directory tree."""
        suffix, setting = get_suffix(file.path.name), self.settings.format
        own_format, file_type = FORMAT_BY_SUFFIX.get(suffix), find_unsupported_type(suffix)
        if not os.path.isfile(file.path):  # noqa: PTH113 (never raises)
            return "not a regular file"
        if _GENERATED_NAME.fullmatch(file.path.name):
            return _GENERATED
        if file_type and not (file_type.is_text and setting != "auto"):
            return file_type.name
        if file.format == "text" and self.needs_columns:
            return "plain text, which has no columns"
        if is_matched:
            return None
        if setting == "auto":
            if own_format == "arrow" and formats - {"arrow", None}:
                return "an Arrow file beside other text"  # usually a cache of that text
            is_known = own_format or suffix in PROSE_SUFFIXES or suffix in CODE_SUFFIXES
            return None if is_known else _UNKNOWN
        expected = {"text": ("text", None), "aligned": ("text",)}.get(setting, (setting,))
        is_expected = own_format in expected or (setting == "jsonl" and not suffix)
        return None if is_expected else f"not {setting}, by its suffix"

    def _check_content(self, file: InputFile) -> str | None:
        if file.format == "aligned":  # to skip a file on one side would misalign the rest
            return None
        source_file, size = SourceFile(file, self.name, self.settings), file.path.stat().st_size
        is_shard = size > _MIN_SHARD_BYTES and (file.format != "text" or get_compression(file.name))
        if not size:
            return EMPTY
        if is_shard and (file.path.parent, file.format) in self._shard_groups:
            return None  # the first one was readable, and to parse each twice would be slow
        try:
            with suppress_messages():
                is_text = file.format == "text"
                reason = _check_text(source_file, size) if is_text else _check_records(source_file)
        except OSError:
            return "unreadable"
        except UnsupportedFileError as error:
            self._errors[file.path] = error
            return error.file_type.name
        except UserError as error:
            if isinstance(error, EncodingError) and _is_binary(file):
                return "binary data"
            self._errors[file.path] = error
            if isinstance(error, EncodingError):
                return f"not {self.settings.encoding} text"
            return "corrupt" if file.format == "text" else "no readable records"
        if is_shard and not reason:
            self._shard_groups.add((file.path.parent, file.format))
        return reason


def _sum_sizes(paths: list[Path]) -> int:
    return sum(map(os.path.getsize, paths))


def _is_output_file(path: Path) -> bool:
    """Return whether `path` is a cache entry or one of a run's own files."""
    if _CACHE_ENTRY.fullmatch(path.name):
        return any(path.with_suffix(suffix).exists() for suffix in (".lock", ".manifest"))
    if path.name in _RUN_FILES:
        return all(path.with_name(name).exists() for name in (RECORD_FILE, "config.toml"))
    return path.name == "data-summary.json"


def _starts_with_json_object(path: Path) -> bool:
    """The JSON Lines files of wikiextractor, Spark and `split` have no suffix."""
    with suppress(Exception):  # of any decompressor; the reader reports it
        if path.is_file():
            with xopen(path, "rb", threads=0) as stream:
                return bool(_JSON_OBJECT_START.match(stream.read(64)))
    return False


def _is_binary(file: InputFile) -> bool:
    with file.path.open("rb") as stream:
        head = stream.read(8192)
    return b"\0" in head and not head.startswith(UTF16_MARKS) and not get_compression(file.name)


def _read_first_block(file: SourceFile, size: int) -> str:
    """Also decode the next few blocks, which is all of a book."""
    if size < _MIN_SHARD_BYTES:  # a stream costs more to open than a small file to read
        data = file.input.path.read_bytes()
        if not (
            b"\0" in data or get_compression(file.input.name) or find_unsupported_type("", data)
        ):
            with suppress(UnicodeError):
                return data.decode(file.settings.encoding).replace("\r", "\n")
    return "".join([*islice(file.read_blocks(lambda _: None, None), _INSPECTED_BLOCKS)][:1])


def _check_text(file: SourceFile, size: int) -> str | None:
    text = _read_first_block(file, size)
    suffix = get_suffix(file.input.name)
    if "\0" in text and suffix not in FORMAT_BY_SUFFIX:
        return "binary data"
    if _PRIVATE_KEY.match(text):
        return "a private key"
    is_minified = len(text) > _MAX_MEAN_LINE_CHARS * (text.count("\n") + 1)
    is_generated_code = suffix in CODE_SUFFIXES and (
        is_minified or _GENERATED_COMMENT.search(text, 0, 500)
    )
    return _GENERATED if is_generated_code or _GENERATED_START.match(text) else None


def _check_records(file: SourceFile) -> str | None:
    """A file with any record is read, so that its malformed ones are reported as usual."""
    for skips_broken_rows in (True, False):  # the second pass raises the error
        settings = file.settings.model_copy(update={"skip_broken_rows": skips_broken_rows})
        chunks = read_chunks([replace(file, settings=settings)], lambda _: None, False)
        if any(chunk().texts[0] for chunk in islice(chunks, _INSPECTED_BLOCKS)):
            return None
    return EMPTY
