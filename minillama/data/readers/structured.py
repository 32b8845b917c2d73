"""JSON Lines, and JSON: an array, a sequence of values, or an object that contains the records."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from minillama.data.readers.base import (
    JSON_DECODER,
    Chunk,
    MalformedRecordError,
    convert_to_text,
    format_values,
    normalise_field_name,
    parse_in_chunks,
    parse_lines,
)
from minillama.data.readers.conversations import is_message
from minillama.data.readers.fields import TOO_DEEP, FieldSelector, iterate_paths
from minillama.data.readers.source_file import MAX_RECORD_BYTES, ProgressCallback, SourceFile
from minillama.errors import UserError

MAX_JSON_VALUE_BYTES = 100_000_000
_NONSPACE = re.compile(r"[^ \t\r\n]|\Z")
_MAX_LITERAL_CHARS = 16  # an error this near the buffer's end may be a truncated literal or escape
_MAX_KEY_DEPTH, _SAMPLE_RECORDS = 4, 100


def read_json_lines(file: SourceFile, on_progress: ProgressCallback) -> Iterator[Chunk]:
    selector = None
    for line_number, lines in file.read_line_blocks(on_progress):
        selector = selector or FieldSelector(file, head=_decode_first_arrays(lines))
        yield partial(parse_lines, file, selector.parse_json_line, line_number, lines)


def _decode_first_arrays(lines: str) -> list[Any]:
    with suppress(ValueError, RecursionError):  # the parser reports a malformed line
        if lines.lstrip().startswith("["):
            return list(map(JSON_DECODER.decode, islice(filter(str.strip, lines.split("\n")), 2)))
    return []


def read_json(file: SourceFile, on_progress: ProgressCallback) -> Iterator[Chunk]:
    if _is_json_lines(file):
        return read_json_lines(
            replace(file, input=file.input._replace(format="jsonl")), on_progress
        )
    stream, path = _JsonStream(file, on_progress), ""
    if stream.peek_character() == "[":
        records = stream.iterate_array()
    elif len(values := list(islice(stream.iterate_values(), 2))) == 1:
        path, records = _find_records(file, values[0])
    else:
        records = chain(values, stream.iterate_values())
    selector = FieldSelector(file, path, head := list(islice(records, 2)))
    if file.settings.conversations and head and is_message(head[0]):  # the file is one conversation
        head = [[*head, *records]]
    return parse_in_chunks(file, enumerate(chain(head, records), 1), selector.select_fields)


def _is_json_lines(file: SourceFile) -> bool:
    """Return whether the first line is a complete value, and another line follows."""
    head = ""
    for block in file.read_blocks(lambda _: None):
        head = (head + block).lstrip()
        first_line, newline, _ = head.rstrip().partition("\n")
        if newline:
            with suppress(ValueError, RecursionError):
                JSON_DECODER.decode(first_line)
                return True
        if newline or len(head) > MAX_RECORD_BYTES:
            break
    return False


class _JsonStream:
    """Decodes one value at a time from a buffer that slides over the file."""

    def __init__(self, file: SourceFile, on_progress: ProgressCallback) -> None:
        self.file, self.blocks = file, file.read_blocks(on_progress)
        self.text, self.offset, self.first_line_number, self.is_exhausted = "", 0, 1, False

    def iterate_values(self) -> Iterator[Any]:
        while self.peek_character():
            yield self._decode_value()

    def iterate_array(self) -> Iterator[Any]:
        self.offset += 1
        while self.peek_character() != "]":
            yield self._decode_value()
            if (delimiter := self.peek_character()) not in (",", "]"):
                raise self._build_error("invalid JSON (expected ',' or ']')", self.offset)
            self.offset += delimiter == ","
        self.offset += 1
        if self.peek_character():
            raise self._build_error("invalid JSON (text follows the array)", self.offset)

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while True:
            match = _NONSPACE.search(self.text, self.offset)
            assert match is not None
            self.offset = match.start()
            if match[0] or self.is_exhausted:
                return match[0]
            self._fill_buffer(1)

    def _decode_value(self) -> Any:
        # Each attempt starts again, so there are few; the last has the whole rest of the file.
        for byte_count in (1, MAX_RECORD_BYTES, MAX_JSON_VALUE_BYTES):
            with suppress(EOFError):
                return self._decode_buffered_value()
            self._fill_buffer(byte_count)
        if not self.is_exhausted:
            raise self._build_error(
                "a JSON value other than an array of records is loaded into memory, so the limit "
                f"is {MAX_JSON_VALUE_BYTES // 10**6} MB. Save it as JSON Lines, or as an array.",
                self.offset,
            )
        return self._decode_buffered_value()

    def _decode_buffered_value(self) -> Any:
        """Raise EOFError if the value may continue past the buffer."""
        safe_end = len(self.text) - (0 if self.is_exhausted else _MAX_LITERAL_CHARS)
        try:
            value, end = JSON_DECODER.raw_decode(self.text, self.offset)
        except RecursionError:
            raise self._build_error(TOO_DEEP, self.offset) from None
        except json.JSONDecodeError as error:
            if not self.is_exhausted and (error.pos > safe_end or "Unterminated" in error.msg):
                raise EOFError from None
            raise self._build_error(f"invalid JSON ({error.msg})", error.pos) from None
        if end > safe_end:
            raise EOFError
        self.offset = end
        return value

    def _fill_buffer(self, byte_count: int) -> None:
        """Discard the decoded text, and read until `byte_count` bytes follow it, or one block."""
        self.first_line_number += self.text.count("\n", 0, self.offset)
        blocks = [self.text[self.offset :]]
        byte_count -= len(blocks[0].encode())
        for block in self.blocks:
            blocks.append(block)
            if (byte_count := byte_count - len(block.encode())) < 0:
                break
        else:
            self.is_exhausted = True
        self.text, self.offset = "".join(blocks), 0

    def _build_error(self, message: str, offset: int) -> UserError:
        line_number = self.first_line_number + self.text.count("\n", 0, offset)
        return UserError(f"{self.file.input.name}, line {line_number}: {message}")


def _find_records(file: SourceFile, document: Any) -> tuple[str, Iterator[Any]]:
    """Return the path to the records of a file that is one value, and the records."""
    selector, candidates = FieldSelector(file), []
    if not isinstance(document, dict):
        return "", iter([document])
    lists, columns = dict(_iterate_lists(document)), file.settings.columns
    paths = [normalise_field_name(column) for column in columns]
    for path, records in lists.items():
        is_named = bool(paths) and all(f"{column}.".startswith(f"{path}.") for column in paths)
        nested = FieldSelector(file, path, records[:2])
        # A list of strings beside other keys is more often metadata than text.
        may_be_records = is_named or isinstance(records[0], dict) or len(document) == 1
        if (may_be_records or nested.header) and _has_fields(nested, records[:_SAMPLE_RECORDS]):
            if is_named:
                return path, iter(records)
            candidates.append(path)
    if _has_texts(selector, document):
        return "", iter([document])
    if len(candidates) == 1:
        return candidates[0], iter(lists[candidates[0]])
    if candidates:
        example = json.dumps([f"{candidates[0]}.{field}" for field in file.settings.text_fields])
        raise file.build_error(
            f"there are records under each of {format_values(candidates)}. Choose with "
            f"a path, as in {file.format_key('columns')}={example:.300}."
        )
    for records in _iterate_frames(document):
        if records and _has_texts(selector, records[0]):
            return "", iter(records)
    first_paths = (
        f"{path}.{field}".removesuffix(".")
        for path, records in lists.items()
        for field in iterate_paths(records[0])
    )
    available = format_values(first_paths if lists else iterate_paths(document))
    raise file.build_error(
        f"no records have text in the fields {selector.fields}. The paths are {available}. "
        f"Set {file.format_key('columns')}."
    )


def _iterate_lists(table: dict[str, Any], depth: int = 1) -> Iterator[tuple[str, list[Any]]]:
    for key, value in table.items():
        if isinstance(value, list) and value:
            yield normalise_field_name(key), value
        elif isinstance(value, dict) and depth < _MAX_KEY_DEPTH:
            for path, records in _iterate_lists(value, depth + 1):
                yield f"{normalise_field_name(key)}.{path}", records


def _iterate_frames(document: dict[str, Any]) -> Iterator[list[dict[Any, Any]]]:
    """Yield the records in each layout of a data frame that `document` may have."""
    values = list(document.values())
    match document:
        case {"columns": [str(), *_] as names, "data": [list(), *_] as rows}:
            with suppress(TypeError, ValueError):
                yield [dict(zip(names, row, strict=True)) for row in rows]
    if values and all(isinstance(value, dict) for value in values):
        yield values  # by row
        if all(value.keys() == values[0].keys() for value in values):  # by column
            yield [{name: column[key] for name, column in document.items()} for key in values[0]]
    elif all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        yield [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]


def _has_fields(selector: FieldSelector, records: list[Any]) -> bool:
    for record in records:
        with suppress(MalformedRecordError):
            if selector.select_fields(record):
                return True
    return False


def _has_texts(selector: FieldSelector, record: Any) -> bool:
    try:
        list(map(convert_to_text, selector.select_fields(record) or ()))
    except MalformedRecordError:
        return False
    return True
