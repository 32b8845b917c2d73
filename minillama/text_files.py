"""Decode text files and split them into lines, for the data readers and the commands alike."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from minillama.errors import UserError

BLOCK_CHARS = 1 << 20
_UNDECODABLE = re.compile("[\udc80-\udcff]")  # surrogateescape maps invalid bytes to this range
# json.dumps does not escape these, and some JSON Lines readers treat them as line breaks.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class EncodingError(UserError):
    def __init__(self, name: str, line_number: int, encoding: str, hint: str = "") -> None:
        super().__init__(
            f"{name}, line {line_number}: not {encoding} text. Save it as UTF-8{hint}."
        )


def decode_blocks(
    stream: Any,
    name: str,
    encoding: str = "UTF-8",
    newline: str | None = "",
    hint: str = "",
    replacement: str | None = None,
) -> Iterator[str]:
    """Yield a binary `stream` as text, without its byte-order mark. `hint` extends the error.

    `replacement` replaces the undecodable bytes of isolated lines, such as a truncated record.
    """
    line_number = 1
    with io.TextIOWrapper(stream, encoding, "surrogateescape", newline) as text:
        try:
            for index, block in enumerate(iter(partial(text.read, BLOCK_CHARS), "")):
                if index == 0 and block.count("\0") > len(block) / 5:  # UTF-16 can be valid UTF-8
                    raise UnicodeError
                if not block.isascii() and (invalid := _UNDECODABLE.search(block)):
                    if replacement is None or _is_mostly_undecodable(block):
                        line_number += _count_line_ends(block[: invalid.start()])
                        raise UnicodeError
                    block = _UNDECODABLE.sub(replacement, block)
                line_number += _count_line_ends(block)
                yield block if index else block.removeprefix("\ufeff")
        except UnicodeError:
            raise EncodingError(name, line_number, encoding, hint) from None


def _count_line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _is_mostly_undecodable(block: str) -> bool:
    lines = [line for line in block.splitlines() if not line.isascii()]
    return sum(bool(_UNDECODABLE.search(line)) for line in lines) > max(1, len(lines) / 2)


def convert_cr_line_ends(blocks: Iterable[str]) -> Iterator[str]:
    """Convert a file whose lines end in CR alone to LF. In any other file, a lone CR is text."""
    blocks = iter(blocks)
    if (first := next(blocks, None)) is None:
        return
    # Such a file may still have some LF: inside quoted cells, or added at its end by an editor.
    has_cr_line_ends = "\r" in first.partition("\n")[0][:-1] and (
        first.count("\r") - first.count("\r\n") > max(1, 2 * first.count("\n"))
    )
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    for block in chain([first], blocks):
        yield decoder.decode(block) if has_cr_line_ends else block
    if last := decoder.decode("", final=True):
        yield last


def split_line_blocks(
    blocks: Iterable[str], name: str, check_size: Callable[[str, int], None] | None = None
) -> Iterator[tuple[int, str]]:
    """Yield (first line number, complete lines joined by LF).

    `check_size` receives each line that may span blocks, and its number, before it grows further.
    """
    line_number = 1
    pending: list[str] = []  # the incomplete line, in parts: concatenating each would be quadratic
    for block in convert_cr_line_ends(blocks):
        if check_size:
            check_size("".join(pending) + block.partition("\n")[0], line_number)
        lines, newline, remainder = block.rpartition("\n")
        if newline:
            lines, pending = "".join([*pending, lines]), []
            yield line_number, lines.replace("\r\n", "\n").removesuffix("\r")
            line_number += lines.count("\n") + 1
        pending.append(remainder)
    if last_line := "".join(pending):
        yield line_number, last_line


def iterate_lines(line_blocks: Iterable[tuple[int, str]]) -> Iterator[str]:
    return (line for _, lines in line_blocks for line in lines.split("\n"))


def zip_aligned_lines(files: Iterable[Iterable[str]], names: Sequence[str]) -> Iterator[list[str]]:
    """Yield line pairs of two `files`, whose lengths may differ only by trailing blank lines."""
    line_counts, is_misaligned = [0, 0], False
    for line_number, pair in enumerate(zip_longest(*files), 1):
        if None not in pair:
            line_counts = [line_number, line_number]
            yield list(pair)
        else:
            longer = 1 - pair.index(None)
            line_counts[longer] = line_number
            is_misaligned |= bool(pair[longer].strip())
    if is_misaligned:
        raise UserError(
            f"{names[0]} has {line_counts[0]:,} lines and {names[1]} has {line_counts[1]:,}, "
            "so the files are not aligned."
        )


def read_text_blocks(stream: Any, name: str) -> Iterator[str]:
    """Yield a binary `stream` of UTF-8 text, unchanged except for its byte-order mark."""
    line_number = 1
    for block in decode_blocks(stream, name):
        if "\0" in block:
            line_number += block.count("\n", 0, block.index("\0"))
            raise EncodingError(name, line_number, "UTF-8")
        line_number += block.count("\n")
        yield block


def read_text(path: str | Path) -> str:
    """Return a UTF-8 file, or stdin for "-", unchanged except for its byte-order mark."""
    name = "stdin" if path == "-" else str(path)
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    return "".join(read_text_blocks(io.BytesIO(data), name))


def read_lines(path: str | Path) -> list[str]:
    return list(stream_lines(path))


def stream_lines(path: str | Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, or of stdin for "-"."""
    name = "stdin" if path == "-" else str(path)
    with sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb") as stream:
        yield from iterate_lines(split_line_blocks(read_text_blocks(stream, name), name))


def format_json_line(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def batch_by_characters(texts: Iterable[str], max_chars: int) -> Iterator[list[str]]:
    """Yield consecutive texts of at most `max_chars` in all, or one longer text alone."""
    batch: list[str] = []
    char_count = 0
    for text in texts:
        char_count += len(text) + 1  # so that empty texts also fill a batch
        if batch and char_count > max_chars:
            yield batch
            batch, char_count = [], len(text) + 1
        batch.append(text)
    if batch:
        yield batch


def check_encodable(text: str, name: str) -> None:
    """Reject a lone surrogate, for which the tokenizer's own error names no cause."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not UTF-8 text, at character {error.start}") from None
