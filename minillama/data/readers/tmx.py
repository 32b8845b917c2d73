"""Translation Memory eXchange: a record for each translation unit, with a field per language."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn
from xml.parsers import expat

from minillama.data.readers.base import Chunk, MalformedRecordError, parse_in_chunks
from minillama.data.readers.fields import FieldSelector
from minillama.data.readers.source_file import (
    MAX_RECORD_BYTES,
    UTF16_MARKS,
    ProgressCallback,
    SourceFile,
)

_NATIVE_CODE_ELEMENTS = {"bpt", "ept", "it", "ph", "ut"}  # the original document's markup
_MAX_DEPTH = 100
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]* encoding=["']([\w-]+)""")


def read_tmx(file: SourceFile, on_progress: ProgressCallback) -> Iterator[Chunk]:
    settings = file.settings
    languages = list(map(str, settings.columns or filter(None, settings.side_names)))
    selected = settings.model_copy(update={"columns": [], "languages": languages})
    selector = FieldSelector(replace(file, settings=selected))

    def iterate_records() -> Iterator[tuple[int, list[Any] | None]]:
        available, is_found = dict[str, str](), False
        for line_number, unit in _UnitParser(file).iterate_units(on_progress):
            try:
                values = selector.select_fields(dict.fromkeys(settings.score_fields) | unit)
                is_found = True
            except MalformedRecordError:  # an untranslated unit is counted as empty
                values = [None] * len(selector.fields)
                available = unit if len(unit) > len(available) else available
            yield line_number, values
        if available and not is_found:
            raise file.build_error(
                f"no translation unit has exactly one text in each of {languages}. Set "
                f"{file.format_key('languages')} to two of {', '.join(available):.300}."
            )

    return parse_in_chunks(file, iterate_records(), list)


def _apply_declared_encoding(file: SourceFile) -> SourceFile:
    """An XML file states its encoding, by a byte-order mark or in its declaration."""
    if (encoding := file.settings.encoding) != "utf-8":
        return file
    with file.input.open_stream(file.format_key("files")) as stream:
        head = stream.read(200)
    if head.startswith(UTF16_MARKS):
        encoding = "utf-16"
    elif match := _DECLARED_ENCODING.match(head):
        with suppress(LookupError, UnicodeError):  # an editor may save UTF-8 that declares UTF-16
            encoding = match[1].decode() if "<".encode(match[1].decode()) == b"<" else encoding
    return replace(file, settings=file.settings.model_copy(update={"encoding": encoding}))


class _UnitParser:
    """Expat reads no external DTD or entity without a handler, and no entity may be declared."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.parser = _apply_declared_encoding(file), expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler = self._start_element
        self.parser.EndElementHandler = self._end_element
        self.parser.CharacterDataHandler = self._add_text
        self.parser.EntityDeclHandler = self.parser.SkippedEntityHandler = self._reject_entity
        self.units: list[tuple[int, dict[str, str]]] = []  # with their line numbers
        self.unit: dict[str, str] = {}  # texts by language, and scores by property type
        self.parts: list[str] = []
        self.language, self.property_type, self.line_number = "", "", 1
        self.depth = self.code_depth = 0

    def iterate_units(self, on_progress: ProgressCallback) -> Iterator[tuple[int, dict[str, str]]]:
        char_count = 0  # since the last block in which a unit ended
        try:
            for index, block in enumerate(self.file.read_blocks(on_progress)):
                self.parser.Parse(block if index else block.lstrip())
                char_count = 0 if self.units else char_count + len(block)
                if char_count > MAX_RECORD_BYTES:
                    raise self.file.build_size_error(self.line_number)
                yield from self.units
                self.units = []
            self.parser.Parse("", True)
        except expat.ExpatError as error:
            message = f"invalid XML ({expat.ErrorString(error.code)})"
            raise self.file.build_error(message, error.lineno) from None
        yield from self.units

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            raise self.file.build_error("the XML is nested too deeply", self.line_number)
        if name == "tu":
            self.unit, self.line_number = {}, self.parser.CurrentLineNumber
        elif name == "tuv":
            self.language = attributes.get("xml:lang") or attributes.get("lang", "")
        elif name in ("seg", "prop"):
            self.parts, self.property_type = [], attributes.get("type", "")
        elif name in _NATIVE_CODE_ELEMENTS:
            self.code_depth += 1

    def _end_element(self, name: str) -> None:
        self.depth -= 1
        if name == "tu":
            self.units.append((self.line_number, self.unit))
            self.parts = []
        elif name == "seg":
            self.unit.setdefault(self.language, "".join(self.parts))
        elif name == "prop" and self.property_type in self.file.settings.score_fields:
            self.unit[self.property_type] = "".join(self.parts)
        elif name in _NATIVE_CODE_ELEMENTS:
            self.code_depth -= 1

    def _add_text(self, text: str) -> None:
        if not self.code_depth:
            self.parts.append(text)

    def _reject_entity(self, name: str, *_: object) -> NoReturn:
        message = f"TMX allows only XML's predefined entities, not {name!r:.60}"
        raise self.file.build_error(message, self.parser.CurrentLineNumber)
