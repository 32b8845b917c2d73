"""What a file's name or first bytes say about it: its format, or why it is not training text."""

import os
import re
from typing import NamedTuple

from minillama.errors import UserError

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "Zstandard"}
FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet", "arrow", "tmx")},
}


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


PROSE_SUFFIXES = _parse_suffixes("txt text md rst markdown mdx qmd rmd adoc org tex") | {""}
CODE_SUFFIXES = _parse_suffixes(
    "py pyi pyx c h cc cpp cxx hh hpp cu cuh m mm cs fs vb java kt kts scala groovy clj go rs zig "
    "swift dart js mjs cjs jsx ts tsx vue svelte css scss php rb pl pm lua r jl hs ml ex exs erl "
    "elm lisp el scm rkt nim f f90 pas asm s v sv vhd sol lean sql proto sh bash zsh ps1 bat cmake"
)


class UnsupportedType(NamedTuple):
    name: str
    advice: str
    suffixes: frozenset[str]
    signature: re.Pattern[bytes]  # of the decompressed file's start
    is_text: bool = False  # so format = "text" can read it


def _compile_signature(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?i:" + pattern + b")")


_UNSUPPORTED_TYPES = [
    UnsupportedType(
        "an archive",
        "Extract it, and give the directory",
        _parse_suffixes("zip tar tgz tbz2 txz 7z rar"),
        re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(  )?\0", re.DOTALL),
    ),
    UnsupportedType(
        "a binary document",
        "Export it as plain text or CSV",
        _parse_suffixes("pdf doc docx odt epub mobi xls xlsx ods ppt pptx"),
        re.compile(rb"%PDF-\d|\xd0\xcf\x11\xe0"),
    ),
    UnsupportedType(
        "binary data",
        f"Give a text file, which may be compressed as {', '.join(COMPRESSION_BY_SUFFIX)}",
        _parse_suffixes(
            "png jpg jpeg gif webp bmp ico tif tiff heic mp3 wav flac ogg mp4 mov mkv ttf woff2 "
            "exe dll pyc npy npz pkl sqlite safetensors gguf lz4 lzma"
        ),
        re.compile(rb"\x89PNG|\xff\xd8\xff|\x7fELF|SQLite format 3\0"),
    ),
    UnsupportedType(
        "wikiextractor's markup",
        "Run wikiextractor with --json",
        frozenset(),
        _compile_signature(rb'<doc id="'),
        is_text=True,
    ),
    UnsupportedType(
        "a notebook",
        "Export it as Markdown or a script",
        _parse_suffixes("ipynb"),
        _compile_signature(rb'\{\s*"cells": \['),
        is_text=True,
    ),
    UnsupportedType(
        "subtitles",
        "Remove the timestamps",
        _parse_suffixes("srt vtt ass ssa sbv sub ttml lrc"),
        _compile_signature(rb"WEBVTT\s|\d+\s+\d\d:\d\d:\d\d[,.]\d+ --> "),
        is_text=True,
    ),
    UnsupportedType(
        "markup",
        "Convert it to plain text",
        _parse_suffixes(
            "html htm xhtml mhtml xml sgm sgml svg rtf fb2 xlf xliff po pot eml mbox warc wet "
            "conll conllu"
        ),
        _compile_signature(rb"<!doctype html|<html[ >]|<\?xml |\{\\rtf|WARC/1"),
        is_text=True,
    ),
]
_TYPE_BY_SUFFIX = {suffix: kind for kind in _UNSUPPORTED_TYPES for suffix in kind.suffixes}


class UnsupportedFileError(UserError):
    def __init__(self, name: str, file_type: UnsupportedType, hint: str = "") -> None:
        super().__init__(
            f"{name} is {file_type.name}, which is not read. {file_type.advice}{hint}."
        )
        self.file_type = file_type


def get_suffix(name: str) -> str:
    """Return the lower-case suffix that precedes any compression suffix."""
    stem, suffix = os.path.splitext(name.lower())  # noqa: PTH122 (faster)
    return os.path.splitext(stem)[1] if suffix in COMPRESSION_BY_SUFFIX else suffix  # noqa: PTH122


def get_compression(name: str) -> str | None:
    return COMPRESSION_BY_SUFFIX.get(os.path.splitext(name.lower())[1])  # noqa: PTH122


def find_unsupported_type(suffix: str, head: bytes = b"") -> UnsupportedType | None:
    """`head` is the start of the decompressed file."""
    if suffix in _TYPE_BY_SUFFIX or not head:
        return _TYPE_BY_SUFFIX.get(suffix)
    return next((kind for kind in _UNSUPPORTED_TYPES if kind.signature.match(head)), None)
