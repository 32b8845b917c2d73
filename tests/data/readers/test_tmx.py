import gzip

import pytest
from data.helpers import parse_file, read_case

from minillama import UserError, text_files

EN_RO = {"languages": ["en", "ro"]}


def format_tmx(*units, prolog='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    body = "".join(
        "<tu><note>A note</note>"
        + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f"{prolog}\n<tmx><header/><body>\n{body}</body></tmx>"


@pytest.mark.parametrize("name", ["memory.tmx", "memory-utf16.tmx"])
def test_tmx_needs_only_languages(name, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_CHARS", 37)
    pairs = read_case(f"tmx-pairs/{name}", languages=["ro", "en"])
    assert pairs == read_case("json-lines-named-json/train.json", languages=["ro", "en"])
    assert len(pairs) == 30
    assert read_case(f"tmx-pairs/{name}", language="ro") == [ro for ro, _ in pairs]


def test_inline_markup_is_removed(tmp_path):
    text = (
        '<bpt i="1">&lt;b&gt;</bpt>Salt<ept i="1">&lt;/b&gt;</ept> &amp; <hi>pepper</hi>'
        "<ph>{0}<sub>A title</sub></ph><![CDATA[ <3]]>"
    )
    content = format_tmx({"RO": "Sare", "de": "Salz", "EN-us": text}, {"en": "Untranslated"})
    expected = [("Salt & pepper <3", "Sare"), ("", "")]
    assert parse_file(tmp_path / "a.tmx.gz", gzip.compress(content.encode()), **EN_RO) == expected


def test_declared_encoding_is_used(tmp_path):
    prolog = '<?xml version="1.0" encoding="ISO-8859-2"?>'
    content = format_tmx({"en": "Water", "ro": "Apă"}, prolog=prolog).encode("iso-8859-2")
    assert parse_file(tmp_path / "a.tmx", content, **EN_RO) == [("Water", "Apă")]


def test_property_is_a_score(read_records):
    content = format_tmx({"en": "One", "ro": "Unu"}, {"en": "Two", "ro": "Doi"})
    content = content.replace("<tu>", '<tu><prop type="score">0.9</prop>', 1)
    assert read_records("a.tmx", content, min_scores={"score": 0.5}, **EN_RO) == [("One", "Unu")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_tmx({"en": "a", "de": "b"}), "languages to two of en, de"),
        (format_tmx({"en-US": "a", "en-GB": "b", "ro": "c"}), "two of en-US, en-GB, ro"),
        (format_tmx({"en": "a", "ro": "b"})[:-9], "line [45]: invalid XML"),
        (format_tmx({"en": "a&nbsp;", "ro": "b"}), "line 3: .*'nbsp'"),
        (format_tmx({"en": "&a;"}, prolog='<!DOCTYPE tmx [<!ENTITY a "b">]>'), "entities"),
        (format_tmx({"en": "&a;"}, prolog='<!DOCTYPE t [<!ENTITY a SYSTEM "a.tmx">]>'), "entities"),
        (format_tmx({"en": "<hi>" * 999}), "too deeply"),
    ],
    ids=["languages", "regions", "truncated", "undefined", "internal", "external", "deep"],
)
def test_tmx_error_names_file_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"a\.tmx.*{message}"):
        parse_file(tmp_path / "a.tmx", content, **EN_RO)


def test_oversized_unit_rejected_before_end_of_file(tmp_path):
    content = gzip.compress(format_tmx({"en": "a" * 20_000_000}).encode(), 1) + b"corrupt"
    with pytest.raises(UserError, match="line 3: the record exceeds the limit of 16 MB"):
        parse_file(tmp_path / "a.tmx.gz", content, **EN_RO)
