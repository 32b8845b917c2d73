"""CSV and TSV. The configured columns or languages identify the header and its separator."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, dropwhile, islice, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from minillama.data.readers.base import (
    Chunk,
    MalformedRecordError,
    format_values,
    normalise_field_name,
    parse_in_chunks,
    parse_lines,
)
from minillama.data.readers.fields import FieldSelector, MissingFieldError, Selection
from minillama.data.readers.languages import is_column_name
from minillama.data.readers.source_file import MAX_RECORD_BYTES, ProgressCallback, SourceFile
from minillama.text_files import iterate_lines

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t"}  # the default first
_NO_SEPARATOR = "\x1f"  # for a single-column table, whose commas are all text
_TSV_QUOTE = re.compile(r'(?<![^\t\n])"((?:[^"\t]++|"")*+)"(?![^\t\n])|"')  # a cell, or one quote
_LETTER = re.compile(r"[^\W\d_]")
_METADATA = re.compile(r"[\W\d_]*|(?=.*(?:\d|://))[!-~]+")  # a number, an id or a URL
_IDENTIFIER = re.compile(r"(?=.*(?:_|\w[-./:]+\w|[a-z][A-Z]))[!-~]+")  # such as menu.open
_HEADER_CELL = re.compile(r"[\w:/()# -]{0,30}")
_SENTENCE_END = re.compile(r"[.!?。！？।؟]\W{0,3}$")
_HEADER_SEARCH_LINES, _MAX_SAMPLE_CHARS, _MIN_SAMPLE_ROWS = 100, 1000, 10

type _Cells = list[str] | MalformedRecordError
type _LineBlocks = Iterator[tuple[int, str]]


class _Row(NamedTuple):
    line_index: int
    separator: str
    cells: list[str]


def read_table(file: SourceFile, on_progress: ProgressCallback) -> Iterator[Chunk]:
    line_blocks = file.read_line_blocks(on_progress)
    if file.settings.quoting is None and not _uses_quoting(file):
        line_blocks = _check_quotes_are_text(file, line_blocks)
    head: list[str] = []
    search_end = 0
    for _, lines in line_blocks:
        head += lines.split("\n")
        first_nonblank = next((index for index, line in enumerate(head) if line.strip()), len(head))
        search_end = max(first_nonblank, file.settings.skip_lines) + _HEADER_SEARCH_LINES
        if len(head) >= search_end:
            break
    if (layout := _detect_layout(file, head[:search_end])) is None:
        return iter(())
    if data_lines := head[layout.data_start :]:
        line_blocks = chain([(layout.data_start + 1, "\n".join(data_lines))], line_blocks)
    if _uses_quoting(file):
        has_quoted_header = layout.data_start > 0 and '"' in head[layout.data_start - 1]
        records = layout.parse_quoted_lines(iterate_lines(line_blocks), has_quoted_header)
        return parse_in_chunks(file, records, layout.select_cells)
    return (partial(parse_lines, file, layout.parse_line, *block) for block in line_blocks)


@dataclass(frozen=True)
class _TableLayout:
    file: SourceFile
    data_start: int  # the number of lines before the first record
    separator: str
    selection: Selection
    column_count: int
    header: list[str] | None = None  # concatenated files repeat it

    @cached_property
    def column_indices(self) -> list[int]:
        return self.selection.indices

    def select_cells(self, cells: _Cells) -> list[Any] | None:
        if isinstance(cells, MalformedRecordError):
            raise cells
        if not any(map(str.strip, cells)) or cells == self.header:
            return None
        if len(cells) != self.column_count:
            # Editors and spreadsheets add and trim trailing empty cells.
            has_extra_text = any(map(str.strip, cells[self.column_count :]))
            if has_extra_text or len(cells) <= max(self.column_indices):
                raise MalformedRecordError(
                    f"the record has {len(cells)} cells, expected {self.column_count}. If it is "
                    f"misparsed, set {self.file.format_key('separator')}, quoting or skip_lines."
                )
        if self.selection.prompt_fields or self.selection.conversation_fields:
            return self.selection.select_values(cells)
        return [cells[index] for index in self.column_indices]

    def parse_line(self, line: str) -> list[Any] | None:
        return self.select_cells(line.split(self.separator))

    def parse_quoted_lines(
        self, lines: Iterable[str], has_quoted_header: bool
    ) -> Iterator[tuple[int, _Cells]]:
        """Yield (first line number, cells) for each record. A quoted cell may span lines."""
        # The csv module takes a quote that follows a space as text, and rejects a space after one.
        separator = re.escape(self.separator)
        padded_cell = re.compile(
            rf'(^|{separator}) *+("(?:[^"]++|"")*+(?:"|$)) *+(?={separator}|$)'
        )

        def remove_padding(line: str) -> str:
            if self.separator == " " or not (' "' in line or '" ' in line):
                return line
            is_in_quotes = self.data_start + reader.line_num >= line_number
            return padded_cell.sub(r"\1\2", '"' * is_in_quotes + line)[is_in_quotes:]

        hint = f"If quotes are plain text, set {self.file.format_key('quoting')}=false."
        if has_quoted_header:  # with quoting=false, its names would not match
            hint = (
                "Save it with each quote inside a cell doubled, and a header cell for every "
                "column: in R, use write.csv."
            )
        padded_lines = (f"{remove_padding(line)}\n" for line in lines)
        reader: Any = csv.reader(padded_lines, delimiter=self.separator, strict=True)
        previous_limit = csv.field_size_limit(MAX_RECORD_BYTES)
        try:
            while True:
                line_number = self.data_start + reader.line_num + 1
                try:
                    yield line_number, next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    if "field limit" in str(error):
                        raise self.file.build_size_error(line_number) from None
                    cause = "text follows a closing quote" if "after" in str(error) else error
                    message = f"invalid CSV ({cause}). {hint}"
                    if self.data_start + reader.line_num > line_number:
                        # The reader has consumed later records, so this one cannot be skipped.
                        message = f"unclosed quote: {message}"
                        raise self.file.build_error(message, line_number) from None
                    yield line_number, MalformedRecordError(message)
        finally:
            csv.field_size_limit(previous_limit)


def _uses_quoting(file: SourceFile) -> bool:
    quoting = file.settings.quoting
    return file.input.format == "csv" if quoting is None else quoting


def _detect_layout(file: SourceFile, head: Sequence[str]) -> _TableLayout | None:
    """Infer the layout from a file's first lines. Return None if they are all blank."""
    separators = file.settings.separator or _SEPARATORS[file.input.format]

    def split_line(line: str, separator: str) -> list[str]:
        if _uses_quoting(file):
            # csv.reader rejects long fields and a bare CR.
            prefix = line[:100_000].replace("\r", " ")
            cells = next(csv.reader([prefix], delimiter=separator, skipinitialspace=True))
        else:
            cells = line.split(separator)
        return [cell[:_MAX_SAMPLE_CHARS] for cell in cells]

    rows = [
        _Row(index, separator, split_line(line, separator))
        for index, line in islice(enumerate(head), file.settings.skip_lines, None)
        if line.strip(f"{separators} \t")
        for separator in separators
    ]
    if not rows:
        return None
    selector = FieldSelector(file)
    has_names = any(isinstance(f, str) for f in [*selector.fields, *file.settings.template_fields])
    return (has_names and _find_header(selector, rows)) or _detect_positional_layout(selector, rows)


def _find_header(selector: FieldSelector, rows: Sequence[_Row]) -> _TableLayout | None:
    file = selector.file
    # If the names match under several separators, prefer the one that gives the most cells.
    rows = sorted(rows, key=lambda row: (row.line_index, -len(row.cells)))
    for is_exact in (True, False):
        for line_index, separator, cells in rows:
            try:
                selection = selector.resolve_columns(tuple(cells), False, is_exact)
            except MissingFieldError:
                continue
            if not is_exact and len({*selection.indices}) < len(selection.indices):
                continue
            # In rows such as "en, ko, Yes, 네", the languages are values and not names.
            get_names = itemgetter(*selection.indices)
            others = [row.cells for row in rows if len(row.cells) == len(cells)]
            if len({tuple(row) for row in others if get_names(row) == get_names(cells)}) > 2:
                return None
            names = list(map(normalise_field_name, cells))
            for index in selection.indices:
                if names.count(names[index]) > 1 and index not in selector.fields:
                    hint = f"Give the column's index in {file.format_key('columns')}."
                    message = f"two columns are named {names[index]!r}. {hint}"
                    raise file.build_error(message, line_index + 1)
            if len(cells) == 1 and not file.settings.separator and file.input.format == "csv":
                separator = _NO_SEPARATOR
            header = cells if cells[1:] else None
            return _TableLayout(file, line_index + 1, separator, selection, len(cells), header)
    return None


def _detect_positional_layout(selector: FieldSelector, all_rows: Sequence[_Row]) -> _TableLayout:
    """No line has the configured names: the columns are indices, or one for each language."""
    file, settings = selector.file, selector.settings
    is_implicit = bool(settings.languages and not settings.columns and not settings.score_fields)
    if is_implicit:
        selector.fields = [0, 1]
    indices = [field for field in selector.fields if isinstance(field, int)]
    has_names = len(indices) < len(selector.fields)
    separator, *alternatives = _list_plausible_separators(all_rows)
    rows = [row for row in all_rows if row.separator == separator]
    # A line with only its first cell is a title, if most lines have more.
    is_wide = [any(map(str.strip, row.cells[1:])) for row in rows]
    if (has_names or any(indices)) and 2 * sum(is_wide) > len(rows):
        rows = rows[is_wide.index(True) :]
    line_index, _, cells = rows[0]
    try:
        selection = selector.resolve_columns(tuple(cells), False)
    except MissingFieldError as error:
        if isinstance(field := error.args[0], str):
            message = (
                f"{selector.format_missing(field, cells)} A zero-based index is also accepted."
            )
            raise file.build_error(message) from None
        raise file.build_error(
            f"column index {field} is out of range for {len(cells)} cells in {cells!r:.200}. Set "
            f"{file.format_key('skip_lines')} if the line is a title, or separator or columns.",
            line_index + 1,
        ) from None
    if alternatives:
        raise file.build_error(
            f"there is no header, and {alternatives[0]!r} may be the separator. "
            f"Set {file.format_key('separator')}."
        )
    if is_implicit:
        _check_first_columns(file, rows)
    names = list(filter(None, map(str.strip, cells)))
    has_header = len(names) > 1 and all(map(is_column_name, names))
    return _TableLayout(file, line_index + has_header, separator, selection, len(cells))


def _list_plausible_separators(rows: Sequence[_Row]) -> list[str]:
    """Return those that give each line after any titles the same cell count, or the default."""
    separators, title_counts = list(dict.fromkeys(row.separator for row in rows)), {}
    for separator in separators:
        counts = [len(row.cells) for row in rows if row.separator == separator]
        table = list(dropwhile(lambda count: count == 1, counts))
        if len(set(table)) == 1 and 2 * len(table) > len(counts):
            title_counts[separator] = len(counts) - len(table)
    fewest = min(title_counts.values(), default=0)
    return [key for key, count in title_counts.items() if count == fewest] or separators[:1]


def _check_first_columns(file: SourceFile, rows: Sequence[_Row]) -> None:
    """Reject a table unless its first two columns look like pairs, from its first line on."""
    (line_index, _, first), languages = rows[0], file.settings.languages
    others = [row.cells for row in rows[1:] if len(row.cells) == len(first)]
    columns = [[cells[index].strip() for cells in others] for index in (0, 1)]
    names = list(filter(None, map(str.strip, first)))
    names_language = any(is_column_name(name, languages) for name in names)
    precedes_sentences = (
        len(others) >= _MIN_SAMPLE_ROWS
        and all(map(_HEADER_CELL.fullmatch, names))
        and all(_get_fraction(_SENTENCE_END.search, column) >= 0.95 for column in columns)
    )
    if names_language or all(map(is_column_name, names)) or (names[1:] and precedes_sentences):
        problem = "may be a header, but does not name"
    elif any(map(str.strip, first[2:])) and others and any(map(_is_metadata, columns)):
        problem = "begins a table whose first two columns may not be"
    else:
        return
    raise file.build_error(
        f"{format_values(first)} {problem} {' and '.join(languages)}. Set "
        f"{file.format_key('columns')} to their names, in that order, or without a header to their "
        "zero-based indices.",
        line_index + 1,
    )


def _is_metadata(column: Sequence[str]) -> bool:
    """Return whether a column has numbers, ids, keys, URLs or a few labels."""
    has_few_values = len(set(column)) <= len(column) / _MIN_SAMPLE_ROWS
    has_keys = _get_fraction(_IDENTIFIER.fullmatch, column) > 0.5
    return has_few_values or has_keys or _get_fraction(_METADATA.fullmatch, column) > 0.9


def _get_fraction(predicate: Callable[[str], object], cells: Sequence[str]) -> float:
    return sum(bool(predicate(cell)) for cell in cells) / len(cells)


def _check_quotes_are_text(file: SourceFile, line_blocks: _LineBlocks) -> _LineBlocks:
    """Reject spreadsheet-style quoting in TSV, until a quote occurs that it cannot explain."""
    for line_number, lines in line_blocks:
        matches = list(_TSV_QUOTE.finditer(lines)) if '"' in lines else []
        quoted = list(takewhile(lambda match: match[1] is not None, matches))
        evidence = [m for m in quoted if '""' in m[1] or ("\n" in m[1] and "\t" in lines)]
        if quoted and len(quoted) == len(matches) and line_number == 1:
            rest = _TSV_QUOTE.sub("", lines)
            unquoted_count = sum(1 for cell in re.split("[\t\n]", rest) if _LETTER.search(cell))
            # R quotes every string, and Excel the cells that have a comma.
            follows_commas = quoted[2:] and "," not in rest and all("," in m[1] for m in quoted)
            evidence += quoted if follows_commas or len(quoted) > unquoted_count else []
        if evidence:
            raise file.build_error(
                f"quotes may enclose cells, as in {evidence[0][0]!r:.60}. If so, set "
                f"{file.format_key('quoting')}=true; if they are text, set it to false.",
                line_number + lines.count("\n", 0, evidence[0].start()),
            )
        yield line_number, lines
        if len(quoted) < len(matches):
            break
    yield from line_blocks
