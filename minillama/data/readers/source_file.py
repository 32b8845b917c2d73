"""An input file as text: its digest, decompression, decoding and error messages."""

import codecs
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from xopen import xopen

from minillama.config import SourceConfig
from minillama.data.file_types import (
    UnsupportedFileError,
    find_unsupported_type,
    get_compression,
    get_suffix,
)
from minillama.data.input_file import InputFile
from minillama.errors import UserError
from minillama.text_files import convert_cr_line_ends, decode_blocks, split_line_blocks

MAX_RECORD_BYTES = 16_000_000
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SUBSTITUTE = "\x1a"  # JSON allows no control character, so a line with this one is malformed
_FALSE_BZIP2 = re.compile(rb"BZh(?![1-9](?:1AY&SY|\x17rE8P))")  # xopen compares only "BZh"

type ProgressCallback = Callable[[int], object]  # receives the bytes read since its last call


class _HashingReader(io.RawIOBase):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name.lower()  # xopen reads its suffix
        self.file, self.digest, self.byte_count = file, hashlib.sha256(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self.file.read(len(buffer))
        except OSError as error:  # without a file name, it would be reported as a failed write
            raise OSError(error.errno, error.strerror, str(self.file.name)) from None
        buffer[: len(block)] = block
        self.digest.update(block)
        self.byte_count += len(block)
        return len(block)


@dataclass(frozen=True)
class SourceFile:
    """An input file with the name and settings of its source."""

    input: InputFile
    source_name: str
    settings: SourceConfig
    digest: str | None = None  # the SHA-256 under which the records will be cached
    defers_errors: bool = False  # return a malformed record's error: it may be past max_tokens

    def format_key(self, key: str) -> str:
        return f"sources.{self.source_name}.{key}"

    def build_error(self, message: str, number: int | None = None) -> UserError:
        unit = "record" if self.input.format in ("json", "parquet", "arrow", "dataset") else "line"
        location = "" if number is None else f", {unit} {number}"
        return UserError(f"{self.input.name}{location}: {message}")

    def build_size_error(self, number: int) -> UserError:
        return self.build_error(
            f"the record exceeds the limit of {MAX_RECORD_BYTES // 10**6} MB. Split it, or save "
            "it as plain text, which has no limit.",
            number,
        )

    def check_digest(self, actual_digest: str | None) -> None:
        if self.digest not in (None, actual_digest):
            raise self.build_error(
                "the file changed while it was being read. When nothing is writing to it, "
                "run the same command."
            )

    def check_size(self, text: str, number: int) -> None:
        if len(text.encode(errors="replace")) > MAX_RECORD_BYTES:
            raise self.build_size_error(number)

    def read_blocks(self, on_progress: ProgressCallback, newline: str | None = "") -> Iterator[str]:
        """Yield the decoded file, adding a final newline if it has none."""
        block, line_number, offset = "\n", 1, 0
        with self.input.open_stream(self.format_key("files")) as raw:
            reader = _HashingReader(raw, self.input.name)
            try:
                stream: Any = io.BufferedReader(reader)
                if get_compression(self.input.name) or not _FALSE_BZIP2.match(stream.peek()):
                    stream = xopen(stream, "rb", threads=0)
                for block in convert_cr_line_ends(self._decode_stream(stream, newline)):
                    on_progress(reader.byte_count - offset)
                    line_number, offset = line_number + block.count("\n"), reader.byte_count
                    yield block
            except Exception as error:  # each decompressor has its own exceptions
                if isinstance(error, UserError | MemoryError) or getattr(error, "errno", None):
                    raise
                compression = get_compression(self.input.name) or "compressed"
                message = f"the {compression} file is corrupt or truncated: {error}"
                raise self.build_error(message, line_number) from None
            while reader.readinto(bytearray(io.DEFAULT_BUFFER_SIZE)):
                pass  # the digest includes any padding after the compressed data
        self.check_digest(reader.digest.hexdigest())
        if not block.endswith("\n"):
            yield "\n"

    def _decode_stream(self, stream: Any, newline: str | None) -> Iterator[str]:
        head, key = stream.peek(512)[:512], self.format_key("encoding")
        self._check_type(head)
        value = '"utf-16"' if head.startswith(UTF16_MARKS) else "the encoding that it was saved in"
        hint, replacement = f", or set {key} to {value}", None
        if self.input.format in ("json", "jsonl"):
            if self.settings.skip_broken_rows:
                replacement = _SUBSTITUTE
            else:
                key = self.format_key("skip_broken_rows")
                hint += f". If only this record is damaged or truncated, set {key}=true"
        encoding = self.settings.encoding
        return decode_blocks(stream, self.input.name, encoding, newline, hint, replacement)

    def _check_type(self, head: bytes) -> None:
        is_inferred = self.input.is_inferred and self.input.format == "text"
        file_type = find_unsupported_type(get_suffix(self.input.name) if is_inferred else "", head)
        if file_type and (is_inferred or not file_type.is_text):
            hint = f', or set {self.format_key("format")}="text" to train on it as it is'
            raise UnsupportedFileError(self.input.name, file_type, hint * file_type.is_text)

    def read_line_blocks(self, on_progress: ProgressCallback) -> Iterator[tuple[int, str]]:
        return split_line_blocks(self.read_blocks(on_progress), self.input.name, self.check_size)
