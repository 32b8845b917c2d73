"""Plain text: a document per file, separator, paragraph or line; and aligned files."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from minillama.data.readers.base import Chunk, Records, parse_in_chunks
from minillama.data.readers.gutenberg import strip_boilerplate
from minillama.data.readers.source_file import ProgressCallback, SourceFile
from minillama.text_files import BLOCK_CHARS, iterate_lines, zip_aligned_lines

PASSAGE_CHARS = 2048
_MIN_PASSAGES = 20  # for a source's only file, so that a small one still has a validation split
# Passage boundaries in order of preference: paragraph, line, word.
_BOUNDARIES = [re.compile(pattern) for pattern in (r"\n\n(?=.)", r"\n(?=.)", r"\S(?= )")]
_BLANK_LINES = re.compile(r"\n\s*\n")


@dataclass(frozen=True)
class TextChunk:
    """A chunk of plain text, with what cleaning needs to know of it besides its records."""

    parse: Chunk
    batch_index: int | None = None  # set if the records are passages: 0 starts their document
    changes: Mapping[str, int] = field(default_factory=dict)

    def __call__(self) -> Records:
        return self.parse()


class PassageSplitter:
    """Divides one document into passages: the units in which it is assigned to splits."""

    def __init__(self, drop_blank_lines: bool = False, is_only_file: bool = False) -> None:
        self.drop_blank_lines, self.size = drop_blank_lines, 0 if is_only_file else PASSAGE_CHARS
        # The first character is never returned. It lets _BLANK_LINES match a blank first line.
        self.remainder = "\n"

    def split_block(self, block: str, is_last: bool) -> list[str]:
        # Normalise first, so that NFC and NFD input give the same boundaries.
        text = unicodedata.normalize("NFC", self.remainder + block)
        if self.drop_blank_lines:
            text = _BLANK_LINES.sub("\n", text)
        self.size = self.size or min(PASSAGE_CHARS, max(16, len(text.rstrip()) // _MIN_PASSAGES))
        start, passages = 1, []
        # The lookahead avoids a short last passage, and boundaries that depend on the block size.
        while len(text) - start > 3 * self.size:
            end = _find_boundary(text, start + self.size, self.size)
            passages.append(text[start:end])
            start = end
        self.remainder = text[start - 1 :]
        return [*passages, text[start:]] if is_last and text[start:].strip() else passages


def read_plain_text(
    file: SourceFile, on_progress: ProgressCallback, is_only_file: bool = False
) -> Iterator[Chunk]:
    settings, changes = file.settings, Counter[str]()
    # A bare CR is part of a line, as in aligned files, unless strip_boilerplate needs LF endings.
    keep_bare_cr = settings.document == "line" and not settings.strip_gutenberg
    blocks = file.read_blocks(on_progress, newline="" if keep_bare_cr else None)
    if settings.strip_gutenberg:
        blocks = strip_boilerplate(blocks, changes)
    pieces = _split_at_separators(blocks, settings.document_separator, changes)
    if (unit := settings.document) == "file":
        chunks = _read_documents(pieces, settings.drop_blank_lines, is_only_file)
    else:
        texts = _align_to_documents(map("\n\n".join, pieces), unit)
        chunks = (TextChunk(partial(_parse_documents, text, unit)) for text in texts)
    for chunk in chunks:
        yield replace(chunk, changes=dict(changes))
        changes.clear()


def read_aligned(files: Sequence[SourceFile], on_progress: ProgressCallback) -> Iterator[Chunk]:
    lines = [iterate_lines(file.read_line_blocks(on_progress)) for file in files]
    pairs = enumerate(zip_aligned_lines(lines, [file.input.name for file in files]), 1)
    return parse_in_chunks(files[0], pairs, lambda p: p if any(map(str.strip, p)) else None)


def _split_at_separators(
    blocks: Iterator[str], separator: str, changes: Counter[str]
) -> Iterator[list[str]]:
    """Yield the pieces of each block. The first continues the last piece of the previous block."""
    if not separator:
        yield from ([block] for block in blocks)
        return
    # After an opening quote, the separator is a string in source code.
    pattern = re.compile(r"""{0}(?<![\s(\[{{=]["'`]{0})""".format(re.escape(separator)))
    remainder = ""  # it may be the start of a separator
    for block in blocks:
        *pieces, last = pattern.split(remainder + block)
        changes["separators_removed"] += len(pieces)
        end = max(0, len(last) - len(separator) + 1)
        yield [*pieces, last[:end]]
        remainder = last[end:]
    yield [remainder]


def _read_documents(
    pieces: Iterator[list[str]], drop_blank_lines: bool, is_only_file: bool
) -> Iterator[TextChunk]:
    """Yield the documents between separators as records, and any other text as passages.

    A document that outgrows half a block is streamed as passages too.
    """
    splitter, batch_index = PassageSplitter(drop_blank_lines, is_only_file), 0
    text, is_separated = "", False  # `text` is the unread part of the open document
    for block_pieces in chain(pieces, [None]):
        first, *rest = block_pieces or [""]
        text += first
        is_complete = block_pieces is None or bool(rest)
        is_separated |= bool(rest)
        if is_complete and is_separated and not batch_index:
            documents = [text, *rest[:-1]]
        elif is_complete or len(text) > BLOCK_CHARS // 2:
            text = text.lstrip("\n") if is_separated and not batch_index else text
            passages, documents = splitter.split_block(text, is_complete), rest[:-1]
            yield TextChunk(partial(Records, [passages]), batch_index)
            text, batch_index = "", batch_index + 1
        else:
            continue
        if is_complete and is_separated:
            yield TextChunk(partial(_select_documents, documents, drop_blank_lines))
        if rest:
            text, splitter, batch_index = rest[-1], PassageSplitter(drop_blank_lines), 0


def _select_documents(texts: list[str], drop_blank_lines: bool = False) -> Records:
    if drop_blank_lines:
        texts = [_BLANK_LINES.sub("\n", text) for text in texts]
    return Records([list(filter(str.strip, texts))])


def _align_to_documents(blocks: Iterator[str], unit: str) -> Iterator[str]:
    """Yield blocks of complete paragraphs or lines. One longer than BLOCK_CHARS is split."""
    remainder = ""
    for block in blocks:
        text = remainder + block
        if unit == "line":
            end = text.rfind("\n") + 1
        else:
            end = max((match.end() for match in _BLANK_LINES.finditer(text)), default=0)
        if not end and len(text) > BLOCK_CHARS:
            end = _find_boundary(text, len(text) - PASSAGE_CHARS, PASSAGE_CHARS)
        yield text[:end]
        remainder = text[end:]
    yield remainder


def _parse_documents(text: str, unit: str) -> Records:
    return _select_documents(text.split("\n") if unit == "line" else _BLANK_LINES.split(text))


def _find_boundary(text: str, start: int, max_distance: int) -> int:
    for pattern in _BOUNDARIES:
        if match := pattern.search(text, start, start + max_distance):
            return match.end()
    return start
