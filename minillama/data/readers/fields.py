"""Select the configured fields of a record, by name, index or path, and assemble its prompt."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import eq
from typing import Any, NamedTuple

from minillama.data.readers.base import (
    JSON_DECODER,
    MalformedRecordError,
    convert_to_text,
    format_value,
    format_values,
    normalise_field_name,
)
from minillama.data.readers.conversations import MESSAGES_FIELDS, build_conversation, is_message
from minillama.data.readers.languages import is_column_name, match_language
from minillama.data.readers.source_file import SourceFile
from minillama.template import join_fields

# The names that a record may use instead of the default columns of fine-tuning.
_ALIASES = {
    "prompt": ["instruction", "question", "input"],
    "response": ["output", "completion", "answer"],
}
_PROMPT_FIELDS = ["prompt", *_ALIASES["prompt"]]
_INPUT_FIELDS = ["input", "context"]  # append_input adds them to any of _PROMPT_FIELDS
_LIST_INDEX = re.compile(r"-?\d{1,9}")
_MAX_PATH_DEPTH, _MAX_CACHED_SELECTIONS = 5, 256
TOO_DEEP = "the JSON is nested too deeply"

type Names = tuple[str, ...]  # a header's cells, or a record's keys


class MissingFieldError(MalformedRecordError):
    """No name matches the field that is the argument."""


class _Column(NamedTuple):
    position: int
    path: str = ""  # within the column's value


class Selection(NamedTuple):
    """The columns of the fields, in all records that have the same names."""

    prompt_fields: list[list[_Column]]  # the parts of each template field; [] if none is assembled
    columns: list[_Column]  # the other texts, then the scores
    matches_languages: bool
    conversation_fields: dict[str, list[_Column]] = {}  # noqa: RUF012 (never mutated)

    @property
    def indices(self) -> list[int]:
        groups = *self.conversation_fields.values(), *self.prompt_fields, self.columns
        return [column.position for columns in groups for column in columns]

    def select_values(self, values: Sequence[Any]) -> list[Any]:
        selected = [
            _follow_path(values[index], path, self.matches_languages) if path else values[index]
            for index, path in self.columns
        ]
        if self.conversation_fields:
            parts_by_field = {
                name: [_follow_path(values[index], path) for index, path in columns]
                for name, columns in self.conversation_fields.items()
            }
            return [*build_conversation(parts_by_field), *selected]
        if not self.prompt_fields:
            return selected
        fields = []
        for columns in self.prompt_fields:
            parts = (convert_to_text(_follow_path(values[i], path)).strip() for i, path in columns)
            fields.append("\n\n".join(filter(None, parts)))
        return [join_fields(fields), *selected]


class FieldSelector:
    """Extracts the texts and scores of a JSON value, an Arrow record or a table's row."""

    def __init__(self, file: SourceFile, prefix: str = "", head: Sequence[Any] = ()) -> None:
        """`prefix` is the path to the records, with which a field may begin.

        `head` is the first two records, of which the first may be an array of column names.
        """
        self.file, self.settings = file, file.settings
        self.fields = [
            _remove_prefix(field, prefix) if prefix and isinstance(field, str) else field
            for field in [*file.settings.text_fields, *file.settings.score_fields]
        ]
        settings, self._selections = file.settings, dict[Names, Selection]()
        self._assembles_prompt = settings.has_responses and bool(
            settings.template_fields
            or settings.conversations
            or settings.columns[2:]
            or (settings.append_input and normalise_field_name(self.fields[0]) in _PROMPT_FIELDS)
        )
        self.header = head[0] if head[1:] and self._is_header(head[0], head[1]) else None

    def _is_header(self, names: Any, record: Any) -> bool:
        if not (type(names) is type(record) is list and all(type(name) is str for name in names)):
            return False
        # In records such as ["en", "ko", "Yes", "네"], the languages are values and not names.
        if len(set(names)) < len(names) or any(map(eq, names, record)):
            return False
        with suppress(MissingFieldError):
            self.resolve_columns(tuple(names), False)
            if any(isinstance(field, str) for field in self.fields):
                return True
        languages = [] if self.settings.columns else self.settings.languages
        names_language = languages and any(is_column_name(name, languages) for name in names)
        return bool(names_language or (names[1:] and all(map(is_column_name, names))))

    def parse_json_line(self, line: str) -> list[Any] | None:
        try:
            return self.select_fields(JSON_DECODER.decode(line))
        except RecursionError:
            raise MalformedRecordError(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            if not line.strip():
                return None
            message = f"the line is not one JSON value ({error.msg})."
        except MalformedRecordError as error:
            message = str(error)
        may_begin_document = line.lstrip().startswith("[") or line.rstrip().endswith(("[", "{"))
        if may_begin_document and self.settings.format != "json":
            message += f' If the file is one value, set {self.file.format_key("format")}="json".'
        raise MalformedRecordError(message)

    def select_fields(self, record: Any) -> list[Any] | None:
        """Return None for the header."""
        if self.settings.conversations and type(record) is list and any(map(is_message, record)):
            record = {str(self.fields[0]) if len(self.fields) == 1 else "messages": record}
        if self.header and type(record) is list:
            if record == self.header:
                return None
            record = dict(zip(self.header, record, strict=False))
        try:
            if type(record) is dict and not self._assembles_prompt:
                return [record[field] for field in self.fields]
        except KeyError:
            pass
        if type(record) is str and len(self.fields) == 1 == self.settings.sides:
            return [record]
        if not isinstance(record, dict | list):
            raise MalformedRecordError(
                f"expected an object or an array, got {format_value(record)}"
            )
        is_positional = isinstance(record, list) and not self.settings.columns
        if is_positional and len(record) == len(self.fields) and type(record[0]) is not dict:
            return list(record)
        names, values = _split_items(record)
        try:
            if (selection := self._selections.get(names)) is None:
                if len(self._selections) >= _MAX_CACHED_SELECTIONS:
                    self._selections.clear()
                selection = self._selections[names] = self.resolve_columns(names)
            return selection.select_values(values)
        except MissingFieldError as error:
            message = self.format_missing(error.args[0], iterate_paths(record))
            raise MalformedRecordError(message) from None
        except MalformedRecordError as error:
            if not (selection and selection.prompt_fields and self.settings.append_input):
                raise
            hint = f"To omit input and context, set {self.file.format_key('append_input')}=false."
            raise MalformedRecordError(f"{error} {hint}") from None

    def resolve_columns(
        self, names: Names, is_nested: bool = True, is_exact: bool = False
    ) -> Selection:
        """`is_exact` excludes aliases and the other names of a language."""
        settings, text_count = self.settings, len(self.settings.text_fields)
        matches_languages = bool(settings.languages and not settings.columns and not is_exact)
        has_aliases = self.fields[:text_count] == list(_ALIASES) and not is_exact

        def find_columns(*fields: Any) -> list[_Column]:
            columns = (_find_column(names, field, is_nested, False) for field in fields)
            return [column for column in columns if column]

        def require_column(field: Any) -> _Column:
            aliases = _ALIASES.get(field, []) if has_aliases else []
            columns = find_columns(
                field, *(a for a in aliases if a not in settings.template_fields)
            )
            if not columns and matches_languages and field in settings.languages:
                columns = find_columns(f"translation.{field}")
                if column := _find_column(names, field, is_nested, True):
                    return column
            if not columns:
                raise MissingFieldError(field)
            return columns[0]

        if not settings.has_responses:
            return Selection([], list(map(require_column, self.fields)), matches_languages)

        def find_prompt_columns(others: list[_Column]) -> list[_Column]:
            parts = list(map(require_column, self.fields[: text_count - 1]))
            if (
                settings.append_input
                and not parts[1:]
                and parts[0] in find_columns(*_PROMPT_FIELDS)
            ):
                names = (name for name in _INPUT_FIELDS if name not in settings.template_fields)
                parts += [column for column in find_columns(*names) if column not in parts + others]
            return parts

        if settings.conversations:
            fields = {"system": find_columns("system", "system_prompt")}
            fields["history"] = find_columns("history")
            if self.fields[:text_count] == list(_ALIASES):  # a table may have each layout's columns
                fields["messages"] = find_columns(*MESSAGES_FIELDS)
                fields["question"] = find_columns(*_PROMPT_FIELDS)
                inputs = find_columns(*_INPUT_FIELDS) * settings.append_input
                fields |= {
                    "prompt": inputs,
                    "response": find_columns("response", *_ALIASES["response"]),
                }
                for name, key in [("response", "response"), ("prompt", "question")]:
                    if not (fields["messages"] or fields[key]):
                        raise MissingFieldError(name)
            elif text_count == 1:
                fields["messages"] = [require_column(self.fields[0])]
            else:
                fields["response"] = [require_column(self.fields[text_count - 1])]
                fields["prompt"] = find_prompt_columns(fields["response"])
            return Selection([], list(map(require_column, self.fields[text_count:])), False, fields)

        columns, prompt_fields = list(map(require_column, self.fields[text_count - 1 :])), []
        for name in settings.template_fields or ["prompt"]:
            if name == "prompt":
                prompt_fields.append(find_prompt_columns(columns))
            else:  # Alpaca's records may omit an empty input
                is_optional = name == "input" and find_columns("instruction")
                prompt_fields.append(find_columns(name) if is_optional else [require_column(name)])
        if len(prompt_fields) == len(prompt_fields[0]) == 1:
            return Selection([], prompt_fields[0] + columns, False)
        return Selection(prompt_fields, columns, False)

    def format_missing(self, field: object, available: Iterable[object]) -> str:
        settings, format_key, available = self.settings, self.file.format_key, list(available)
        if field in settings.score_fields:
            key = format_key("min_scores" if field in settings.min_scores else "max_scores")
            hint = f"Correct {key}, or remove the thresholds with '{key}={{}}'."
        elif field in settings.template_fields and field != "prompt":
            hint = "Correct train.template."
        elif settings.conversations:
            hint = f"Set {format_key('columns')} to a list of messages, or a prompt and a response."
        elif any(str(path).partition(".")[0] in MESSAGES_FIELDS for path in available):
            hint = f'For conversations, set train.task="chat". Or set {format_key("columns")}.'
        elif settings.sides > 1:
            hint = f"Set {format_key('columns')} to those of {' and '.join(settings.side_names)}."
        else:
            hint = f"Set {format_key('columns')} to the text column."
        return f"no column {field!r} among {format_values(available)}. {hint}"


def iterate_paths(value: Any, path: Names = ()) -> Iterator[str]:
    """Yield the paths to a value's leaves, through the first two elements of each list."""
    if not value or not isinstance(value, dict | list) or len(path) == _MAX_PATH_DEPTH:
        yield ".".join(path)
        return
    for name, item in zip(*_split_items(value[:2] if type(value) is list else value), strict=True):
        yield from iterate_paths(item, (*path, name))


def _split_items(value: dict[str, Any] | list[Any]) -> tuple[Names, list[Any]]:
    if isinstance(value, dict):
        return tuple(value), list(value.values())
    return tuple(map(str, range(len(value)))), value


def _remove_prefix(field: str, prefix: str) -> str | int:
    if not (path := normalise_field_name(field)).startswith(f"{prefix}."):
        return field
    path = path.removeprefix(f"{prefix}.")
    return int(path) if path.isdecimal() else path


@lru_cache(1024)
def _find_column(
    names: Names, field: str | int, is_nested: bool, is_language: bool
) -> _Column | None:
    if isinstance(field, int):
        return _Column(field) if field < len(names) else None
    if field in names:
        return _Column(names.index(field))
    path, normalised = normalise_field_name(field), list(map(normalise_field_name, names))
    if path in normalised:
        return _Column(normalised.index(path))
    for index, name in enumerate(normalised if is_nested else ()):
        if path.startswith(f"{name}."):
            return _Column(index, path.removeprefix(f"{name}."))
    matches = [i for i, name in enumerate(normalised) if is_language and match_language(name, path)]
    if len(matches) > 1:  # `id` is more often a row's number than Indonesian
        matches = [index for index in matches if normalised[index] != "id"]
    return _Column(matches[0]) if len(matches) == 1 else None


def _follow_path(value: Any, path: str, is_language: bool = False) -> Any:
    """In a list, a path continues at an index, or else in every element, each giving a line."""
    if not path or value is None:
        return value
    if isinstance(value, list):
        step, _, remainder = path.partition(".")
        if not _LIST_INDEX.fullmatch(step):
            items = (item if isinstance(item, dict | None) else {} for item in value)
            return "\n".join(convert_to_text(_follow_path(item, path)) for item in items)
        if -len(value) <= int(step) < len(value):
            return _follow_path(value[int(step)], remainder)
    elif isinstance(value, dict):
        if path in value:
            return value[path]
        if column := _find_column(tuple(value), path, True, is_language):
            return _follow_path(list(value.values())[column.position], column.path)
    raise MissingFieldError(path)
