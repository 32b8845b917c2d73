"""Decompression, decoding and line endings, and the types of file that are refused by name."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile

import pytest
from data.helpers import FILES, TEXTS
from xopen import xopen

from minillama import UserError
from minillama.config import SourceConfig
from minillama.data.discovery import find_files
from minillama.data.readers import read_chunks
from minillama.data.readers.source_file import SourceFile

KOREAN = [f"고양이가 {number}번 잔다." for number in range(30)]
JSON_LINES = [json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in KOREAN]


def compress_zstandard(data):
    with xopen(buffer := io.BytesIO(), "wb", format="zst", threads=0) as file:
        file.write(data)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": compress_zstandard,
}


@pytest.fixture
def open_file(tmp_path):
    def open_file(name, content, **settings):
        (path := tmp_path / name).write_bytes(content)
        source = SourceConfig(files=[str(path)], **settings)
        (file,) = find_files(source.files, "sources.s.files", tmp_path, source.format)
        return SourceFile(file, "s", source, file.compute_digest())

    return open_file


def parse_file(file):
    """Return the texts and the number of malformed records."""
    chunks = [chunk() for chunk in read_chunks([file], lambda _: None, False)]
    texts = [text for records in chunks for text in records.texts[0]]
    return texts, sum(len(records.malformed_indices) for records in chunks)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_gives_the_records_of_the_plain_one(open_file, suffix):
    compress = COMPRESSORS[suffix]
    streams = compress(b"".join(JSON_LINES[:9])) + compress(b"".join(JSON_LINES[9:]))
    for name in (f"a.jsonl.{suffix}", f"A.JSONL.{suffix.upper()}", "a.jsonl"):
        assert parse_file(open_file(name, streams)) == (KOREAN, 0)
    for damaged in (streams[:-9], b"not compressed"):
        with pytest.raises(UserError, match=rf"a\.jsonl\.{suffix}, line 1: .*corrupt or truncated"):
            parse_file(open_file(f"a.jsonl.{suffix}", damaged))


@pytest.mark.parametrize("text", ["BZh is a signature.\n", "BZh9\n"])
def test_text_that_starts_like_bzip2_is_text(open_file, text):
    assert parse_file(open_file("a.txt", text.encode(), document="line")) == ([text.strip()], 0)


def test_padding_after_compressed_data_is_not_reported_as_an_edit(open_file):
    content = bz2.compress(b"".join(JSON_LINES)) + bytes(1_000_000)
    assert parse_file(open_file("a.jsonl.bz2", content)) == (KOREAN, 0)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_decompression_is_streamed(open_file, suffix):
    file = open_file(f"a.txt.{suffix}", COMPRESSORS[suffix](b"a line\n" * 20_000) * 2000)
    tracemalloc.start()
    try:
        assert next(file.read_blocks(lambda _: None)).startswith("a line\n")
        assert tracemalloc.get_traced_memory()[1] < 20_000_000  # of 280 MB
    finally:
        tracemalloc.stop()


def build_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = 50_000
        archive.addfile(member, io.BytesIO(b"text\n" * 10_000))
    return buffer.getvalue()


def build_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    return buffer.getvalue()


@pytest.mark.parametrize("settings", [{}, {"format": "text"}, {"format": "jsonl"}])
def test_archive_is_refused_as_an_archive(open_file, settings):
    tar = gzip.compress(build_tar())
    for name, content in [("a.tar.gz", tar), ("a.tgz", tar), ("a.gz", tar), ("a", build_zip())]:
        with pytest.raises(UserError, match=f"{name} is an archive.*Extract it"):
            parse_file(open_file(name, content, **settings))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ipynb", '{"nbformat": 4, "cells": []}', "a notebook"),
        ("a.SRT", "1\n00:00:01,000 --> 00:00:02,000\nHello\n", "subtitles"),
        ("a.txt", "\ufeff1\r\n00:00:01,000 --> 00:00:02,000\r\nHello\r\n", "subtitles"),
        ("a.html", "<p>Hello</p>", "markup"),
        ("page", "\n<!DOCTYPE html><p>Hello</p>", "markup"),
        ("wiki_00", '<doc id="1" title="A">\nHello\n</doc>\n', "wikiextractor.*--json"),
    ],
)
def test_markup_is_refused_unless_format_is_text(open_file, name, content, message):
    for file_name, data in [
        (name, content.encode()),
        (f"{name}.bz2", bz2.compress(content.encode())),
    ]:
        with pytest.raises(
            UserError, match=rf'{file_name} is {message}.*sources\.s\.format="text"'
        ):
            parse_file(open_file(file_name, data))
        (text,), _ = parse_file(open_file(file_name, data, format="text"))
        assert text.split() == content.removeprefix("\ufeff").split()


def test_binary_document_is_not_told_to_set_encoding(open_file):
    for name, content in [("a.docx", build_zip()), ("paper", b"%PDF-1.7\n\xe2\xe3")]:
        with pytest.raises(UserError, match=r"is a binary document.*plain text or CSV\.$"):
            parse_file(open_file(name, content))


@pytest.mark.parametrize(("index", "end"), [(29, b""), (0, b"\n"), (12, b'"}\n')])
def test_cut_character_is_one_broken_row(open_file, index, end):
    lines = [*JSON_LINES[:index], JSON_LINES[index][:14] + end, *JSON_LINES[index + 1 :]]
    file = open_file("a.jsonl", b"".join(lines), skip_broken_rows=True)
    assert parse_file(file) == (KOREAN[:index] + KOREAN[index + 1 :], 1)
    with pytest.raises(UserError, match=rf"line {index + 1}: .*sources\.s\.skip_broken_rows"):
        parse_file(open_file("a.jsonl", b"".join(lines)))


@pytest.mark.parametrize("encoding", ["gb18030", "cp949", "utf-16"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_wrong_encoding_is_an_error_that_advises_no_8_bit_encoding(open_file, name, encoding):
    content = b"".join(JSON_LINES).decode().encode(encoding)
    with pytest.raises(UserError, match=rf"{name}, line 1: .*sources\.s\.encoding") as error:
        parse_file(open_file(name, content, skip_broken_rows=True))
    assert "latin" not in str(error.value).lower() and "cp1252" not in str(error.value)
    assert ('"utf-16"' in str(error.value)) == (encoding == "utf-16")
    expected = parse_file(open_file(name, b"".join(JSON_LINES)))
    assert parse_file(open_file(name, content, encoding=encoding)) == expected


@pytest.mark.parametrize("name", FILES)
def test_lines_that_end_in_cr_are_read(open_file, name):
    content = FILES[name].replace("\n", "\r").encode()
    for variant in (content, content.rstrip(), content + b"\n"):
        assert parse_file(open_file(name, variant)) == ([*TEXTS, "Poor."], 0)


def test_cr_line_ends_in_plain_text_and_beside_a_quoted_newline(open_file):
    file = open_file("a.txt", b"a\rb\rc\r", document="line", strip_gutenberg=False)
    assert parse_file(file) == (["a", "b", "c"], 0)
    assert parse_file(open_file("a.csv", b'id,text\r1,"a\nb"\r2,c\r')) == (["a\nb", "c"], 0)
