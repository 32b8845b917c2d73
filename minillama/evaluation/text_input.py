"""Read the file of `eval --text` with the readers, cleaning and source settings of a run."""

import codecs
import os
import shutil
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import mkdtemp

from minillama.config import SourceConfig
from minillama.console import log_message
from minillama.data.cleaning import SEPARATOR, clean_chunk
from minillama.data.discovery import find_files
from minillama.data.file_types import FORMAT_BY_SUFFIX, UnsupportedFileError, get_suffix
from minillama.data.input_file import InputFile
from minillama.data.readers import read_chunks
from minillama.data.readers.source_file import ProgressCallback, SourceFile
from minillama.data.readers.text import TextChunk
from minillama.data.saved_run import SavedRun
from minillama.data.splitting import RecordStatus
from minillama.data.text_edits import HELD_OUT_SPLITS, list_text_files
from minillama.errors import UserError
from minillama.evaluation.short_records import find_short_records
from minillama.formats.run_paths import HELD_OUT_DIRECTORY
from minillama.messages import split_messages
from minillama.text_files import check_encodable, iterate_lines

_NOTED_SETTINGS = {"format", "encoding", "document", "drop_blank_lines", "unescape_html", "columns"}


class _ExactFile(SourceFile):
    def read_blocks(self, on_progress: ProgressCallback, newline: str | None = "") -> Iterator[str]:
        """Omit the final newline that the base class adds: it would be scored."""
        previous = ""
        for block in super().read_blocks(on_progress, newline):
            if block != "\n" or previous.endswith("\n"):
                yield (previous := block)


class TextFile:
    """A file, or stdin for "-", that is validated now and can be read once for each model."""

    def __init__(
        self, path: str | os.PathLike[str], run: SavedRun | None = None, per_record: bool = False
    ) -> None:
        self.name, self._path = "stdin" if path == "-" else str(path), Path(path).expanduser()
        self._character_map: Mapping[str, str] = run.config.data.character_map if run else {}
        data = run.config.data if run else None
        # Whether training lets a document attend to the one before it.
        self.is_stream = not data or (data.packing == "stream" and data.cross_document_attention)
        if path != "-" and self._path.is_dir():
            raise UserError(f"--text takes one file, and {self.name} is a directory")
        if path == "-" or not self._path.is_file():
            self._copy_pipe(path == "-")
        errors = []
        for name, settings in self._list_sources(run):
            try:
                self._files = self._find_files(name, settings, run, per_record)
                self.size = self._measure_size(per_record)  # in records or in characters
            except UnsupportedFileError as error:  # its advice to set format does not apply
                raise UnsupportedFileError(self.name, error.file_type) from None
            except UserError as error:
                errors.append(error)
                continue
            values = self._files[0].settings.model_dump(
                include=_NOTED_SETTINGS, exclude_defaults=True
            )
            if self._files[0].settings.has_responses and not per_record:
                log_message(
                    f"note: {self.name} is scored as plain text, prompts too, with no template. To "
                    f"score only the responses, train with sources.{name}.test_files."
                )
            elif values and not per_record:
                description = ", ".join(f"{key}={value!r}" for key, value in values.items())
                log_message(f"note: {self.name} is read like sources.{name}: {description}")
            return
        hint = "\neval takes these settings from the model's run, so convert the file instead."
        raise UserError(f"{errors[0]}{hint if 'sources.' in str(errors[0]) else ''}")

    def read_documents(self) -> Iterator[tuple[bool, list[str]]]:
        """Yield batches of whole documents, or (True, [the next part of the last document])."""
        for file in self._files:
            exact_file = _ExactFile(file.input, file.source_name, file.settings)
            is_text = file.input.format == "text"
            for chunk in read_chunks([exact_file if is_text else file], lambda _: None, False):
                index = chunk.batch_index if isinstance(chunk, TextChunk) else None
                cleaned = clean_chunk(file, RecordStatus.TEST, index, self._character_map, chunk)
                sides = [text.decode().split(SEPARATOR) for text in cleaned.texts]
                if file.settings.conversations:  # each message is a document, as a pair's side is
                    sides = [[m.content for text in sides[1] for m in split_messages(text)]]
                texts = list(filter(None, chain(*zip(*sides, strict=True))))
                yield bool(index), texts if index is None else ["".join(texts)]

    def read_records(self) -> Iterator[tuple[int, str]]:
        """Yield (line or record number, text), without cleaning: each line of plain text, or each
        selected field of a record.
        """
        for file in self._files:
            lines = enumerate(iterate_lines(file.read_line_blocks(lambda _: None)), 1)
            if file.input.format == "text":
                yield from lines
                continue
            is_json_lines = file.input.format == "jsonl"
            numbers = (n for n, line in lines if line.strip()) if is_json_lines else count(1)
            chunks = read_chunks([file], lambda _: None, False)
            records = (texts for chunk in chunks for texts in zip(*chunk().texts, strict=True))
            for texts, number in zip(records, numbers, strict=False):
                for text in texts:
                    check_encodable(text, str(file.build_error("the text", number)))
                    yield number, text

    def _copy_pipe(self, is_stdin: bool) -> None:
        """A pipe can be read only once."""
        directory = Path(mkdtemp())
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        with nullcontext(sys.stdin.buffer) if is_stdin else self._path.open("rb") as stream:
            self._path = directory / self._path.name
            with self._path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)

    def _list_sources(self, run: SavedRun | None) -> list[tuple[str, SourceConfig]]:
        """Return the settings to try: of the source with the most similar files, then defaults."""
        candidates = []
        for name, settings in run.config.sources.items() if run else ():
            paths = list(map(Path, run.record["file_digests"].get(name, ()) if run else ()))
            has_name = any(path.name == self._path.name for path in paths)
            has_suffix = any(path.suffix.lower() == self._path.suffix.lower() for path in paths)
            # Without thresholds, the file needs no score fields.
            update: dict[str, object] = {"min_scores": {}, "max_scores": {}}
            update["format"] = settings.format if has_suffix else "auto"
            if settings.format != "aligned":
                rank = (has_name, has_suffix, settings.document == "file")
                candidates.append((rank, name, settings.model_copy(update=update)))
        best = [max(candidates, key=lambda candidate: candidate[0])[1:]] if candidates else []
        return [*best, ("NAME", SourceConfig(files=[self.name]))]

    def _find_files(
        self, name: str, settings: SourceConfig, run: SavedRun | None, per_record: bool
    ) -> list[SourceFile]:
        inputs = find_files([str(self._path)], "--text", self._path.parent, settings.format)
        update: dict[str, object] = {"skip_broken_rows": False} if per_record else {}
        if inputs[0].format == "text":
            update |= {"columns": [], "languages": [], "conversations": False}
            if run and settings.document == "file" and _has_line_records(run, name):
                update["document"] = "line"
        elif per_record and settings.conversations:
            raise UserError(f"--per-record cannot score the conversations in {self.name}")
        # An 8-bit encoding accepts UTF-8 and garbles it. Conversely, ISO 2022 is valid as UTF-8.
        is_ambiguous = not codecs.lookup(settings.encoding).name.startswith(("utf-8", "iso2022"))
        if is_ambiguous and _is_utf8(inputs[0]):
            update["encoding"] = "utf-8"
        settings = settings.model_copy(update=update)
        return [SourceFile(file._replace(name=self.name), name, settings) for file in inputs]

    def _measure_size(self, per_record: bool) -> int:
        size, has_text = 0, False
        if per_record:
            batches = ([text] for _, text in self.read_records())
        else:
            batches = (texts for _, texts in self.read_documents())
        for texts in batches:
            size += 1 if per_record else sum(map(len, texts))
            has_text = has_text or any(map(str.strip, texts))
        if not has_text:
            raise UserError(f"{self.name} contains no text")
        return size


def _is_utf8(file: InputFile) -> bool:
    with suppress(UserError):
        blocks = SourceFile(file, "", SourceConfig(files=[file.name])).read_blocks(lambda _: None)
        return sum(map(len, blocks)) > 0
    return False


def _has_line_records(run: SavedRun, source_name: str) -> bool:
    """Return whether the run pretrained on short one-line records, of a structured format."""
    names = run.record["file_digests"].get(source_name, ())
    formats = {FORMAT_BY_SUFFIX.get(get_suffix(name)) for name in names}
    if not formats or "text" in formats or run.config.train.task != "pretrain":
        return False
    records = find_short_records(list_text_files(run.path / HELD_OUT_DIRECTORY, HELD_OUT_SPLITS))
    return bool(records and not records.are_lines and "\n" not in "".join(records.texts))
