"""What all readers share: chunks, error messages and the validation of parsed records."""

import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from minillama.data.readers.source_file import MAX_RECORD_BYTES, SourceFile
from minillama.errors import UserError

_CHUNK_CHARS, _CHUNK_RECORDS = 1 << 20, 8192
_MAX_VALUE_CHARS, _MAX_LISTED_VALUES = 60, 20
_AMBIGUOUS_COMMA = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")


class Records(NamedTuple):
    texts: list[Sequence[str]]  # one column per side
    scores: list[Sequence[float]] = []  # noqa: RUF012 (never mutated); NaN for a missing score
    malformed_indices: Sequence[int] = ()  # for each skipped record, the index of the next one
    error: UserError | None = None  # see SourceFile.defers_errors


type Chunk = Callable[[], Records]  # deferred parsing; must be picklable
type Parser = Callable[[Any], list[Any] | None]  # a record's texts, then its scores; None if blank


class MalformedRecordError(Exception):
    """One record cannot be parsed. `skip_broken_rows` skips it."""


class JsonNumber(str):
    """A number as it was written: 1.50 is not 1.5 in a response."""

    __slots__ = ()
    __repr__ = str.__str__


_parse_number = lru_cache(4096)(JsonNumber)  # repeated numbers share their memory
JSON_DECODER = json.JSONDecoder(parse_int=_parse_number, parse_float=_parse_number)


def convert_to_text(value: object) -> str:
    if value is None or value != value:  # a data frame's missing value is NaN
        return ""
    if isinstance(value, str | Decimal):
        return str(value)
    if isinstance(value, int | float):
        return json.dumps(value)
    is_nested = isinstance(value, dict | list)
    hint = ". Select a part with a path in columns, such as messages.0.content." * is_nested
    raise MalformedRecordError(f"expected text, got {format_value(value)}{hint}")


def parse_lines(file: SourceFile, parse: Parser, first_line_number: int, lines: str) -> Records:
    return _parse_records(file, enumerate(lines.split("\n"), first_line_number), parse)


def parse_in_chunks(
    file: SourceFile, numbered_records: Iterator[tuple[int, Any]], parse: Parser
) -> Iterator[Chunk]:
    """Parse a format that can only be read sequentially, in chunks of about _CHUNK_CHARS."""
    count = 8  # start small, in case the records are large
    while batch := list(islice(numbered_records, count)):
        records = _parse_records(file, batch, parse)
        yield partial(Records, *records)
        char_count = sum(sum(map(len, column)) for column in records.texts)
        count = max(1, min(2 * count, _CHUNK_RECORDS, count * _CHUNK_CHARS // (char_count + 1)))


def normalise_field_name(name: object) -> str:
    """Return `name` without differences of case, whitespace or Unicode normalisation form."""
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().split())


def format_value(value: object) -> str:
    """Return a short repr. Unlike `repr`, it does not recurse into a deeply nested value."""
    text = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}..."


def format_values(values: Iterable[object]) -> str:
    """Return a list of the first `values`, with an ellipsis if there are more."""
    texts = list(map(format_value, islice(values, _MAX_LISTED_VALUES + 1)))
    return ", ".join(texts[:_MAX_LISTED_VALUES] + ["..."] * (len(texts) > _MAX_LISTED_VALUES))


def _parse_records(
    file: SourceFile, numbered_records: Iterable[tuple[int, Any]], parse: Parser
) -> Records:
    settings, parsed, malformed_indices, deferred_error = file.settings, [], [], None
    side_count = settings.sides
    score_indices = range(side_count, side_count + len(settings.score_fields))
    for number, record in numbered_records:
        try:
            if (values := parse(record)) is None:
                continue
            for side in range(side_count):
                if type(text := values[side]) is not str:
                    values[side] = convert_to_text(text)
                elif len(text) > MAX_RECORD_BYTES // 4:  # UTF-8 has at most 4 bytes per character
                    file.check_size(text, number)
            for index in score_indices:
                values[index] = _parse_score(values[index], file, number)
            parsed.append(values)
        except MalformedRecordError as error:
            if not settings.skip_broken_rows:
                hint = f"To skip malformed records, set {file.format_key('skip_broken_rows')}=true."
                deferred_error = file.build_error(f"{error}\n{hint}", number)
                if file.defers_errors:
                    break
                raise deferred_error from None
            malformed_indices.append(len(parsed))
    columns: list[Any] = list(zip(*parsed, strict=True)) or [()] * score_indices.stop
    return Records(columns[:side_count], columns[side_count:], malformed_indices, deferred_error)


def _parse_score(value: Any, file: SourceFile, number: int) -> float:
    if value is None or (isinstance(value, str) and not value.strip()):
        return math.nan
    digits, decimal = value, file.settings.decimal
    if type(value) is str:  # `decimal` does not apply to a JsonNumber
        if decimal is None and _AMBIGUOUS_COMMA.fullmatch(value):
            raise file.build_error(
                f"the comma in {value!r} may be a decimal or a thousands separator. "
                f'Set {file.format_key("decimal")} to "," or "."',
                number,
            )
        thousands = {".": ",", ",": ".", None: ""}[decimal]
        digits = value.replace(thousands, "").replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(digits)
    except (TypeError, ValueError, OverflowError):
        raise MalformedRecordError(f"the score {format_value(value)} is not a number") from None
