"""Every format and file variant gives the same records, or an error that names the cause."""

import gzip
import json
import random
import unicodedata

import pytest
from data.helpers import (
    FILES,
    TEXTS,
    format_csv,
)
from support import generate_random_text

from minillama import UserError, text_files


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "transform",
    [
        lambda name, text: (name, text),
        lambda name, text: (name, f"\ufeff{text}"),
        lambda name, text: (name, text.replace("\n", "\r\n")),
        lambda name, text: (name, "\n" + text.replace("\n", "\n \n")),
        lambda name, text: (name, text.rstrip()),
        lambda name, text: (name.upper(), text),
        lambda name, text: (name, text.replace("text", " Text ").replace("score", "SCORE")),
        lambda name, text: (name, unicodedata.normalize("NFD", text)),
        lambda name, text: (f"{name}.GZ", gzip.compress(text.encode())),
    ],
    ids=["clean", "bom", "crlf", "blank", "no-end", "upper", "header", "nfd", "gzip"],
)
def test_file_variants_give_identical_records(read_records, name, transform):
    assert read_records(*transform(name, FILES[name]), min_scores={"score": 7}) == TEXTS
    assert (read_records.counts["read"], read_records.counts["removed"]["score"]) == (6, 1)


def test_columns_selected_by_index_and_language(read_records):
    pairs, languages = [("하나", "One"), ("둘", "Two")], ["ko", "en"]
    assert read_records("a.tsv", "하나\tOne\n둘\tTwo\n", languages=languages) == pairs
    assert read_records("a.tsv", "EN\tKO\nOne\t하나\nTwo\t둘\n", languages=languages) == pairs
    assert (
        read_records(
            "a.txt",
            "Title\nOne\t하나\tx\nTwo\t둘\ty\n",
            languages=languages,
            format="tsv",
            columns=[1, 0],
            skip_lines=1,
        )
        == pairs
    )
    assert (
        read_records("a.jsonl", '{"en": "One", "ko": "하나"}\n["둘", "Two"]\n', languages=languages)
        == pairs
    )
    assert read_records("a.json", '["One", "Two"]') == ["One", "Two"]


def test_random_text_round_trips_through_csv_and_jsonl(read_records, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_CHARS", 97)
    rng = random.Random(0)
    texts = [f'{n}",{generate_random_text(rng)};"'.replace("\ufffd", "") for n in range(300)]
    records = [{"id": 0, "text": text, "score": 1} for text in texts]
    assert read_records("a.csv", format_csv(records).replace("\n", "\r\n")) == texts
    assert read_records("a.jsonl", "\n".join(map(json.dumps, records))) == texts


PAIR_SETTINGS = {"languages": ["ko", "en"]}
SCORE_SETTINGS = {"min_scores": {"score": 1}}


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', {}, "line 3: .*skip_broken_rows"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', {}, "line 2: .*'body'.*columns"),
        ("a.jsonl", '{"text": ["a"]}\n', {}, "line 1: expected text"),
        ("a.jsonl", '{"text": "a"}\n', SCORE_SETTINGS, r"no column 'score'.*min_scores=\{\}"),
        ("a.jsonl", FILES["a.json"], {}, 'line 1: .*format="json"'),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', {}, "line 3: invalid JSON"),
        ("a.csv", "id,body\n1,a\n", {}, "no column 'text' among 'id', 'body'"),
        ("a.csv", "text,Text\na,b\n", {}, "two columns are named 'text'"),
        ("a.csv", "text,score\na,1\nb,7,5\n", SCORE_SETTINGS, "line 3: the record has 3 cells"),
        ("a.csv", "text;score\na;1,234\n", SCORE_SETTINGS, "line 2: .*decimal"),
        ("a.csv", "text,score\na,high\n", SCORE_SETTINGS, "line 2: .*not a number"),
        (
            "a.csv",
            'id,text\n1,a\n2,"open\n3,c\n',
            {"skip_broken_rows": True},
            "line 3: unclosed quote",
        ),
        ("a.csv", "하나;One, two\n둘;Two, three\n", PAIR_SETTINGS, "';' may be the separator"),
        ("a.csv", "text\ncafé\n".encode("latin-1"), {}, "line 2: .*sources.s.encoding"),
        ("a.tsv", "하나\tOne\n".encode("utf-16"), PAIR_SETTINGS, "line 1: .*sources.s.encoding"),
        ("a.tsv", "My pairs\n하나\tOne\n", PAIR_SETTINGS, "line 1: .*skip_lines"),
        ("a.tsv", "하나\tOne\n둘\tTwo\ttoo\n", PAIR_SETTINGS, "line 2: the record has 3 cells"),
        ("a.txt", "하나\tOne\n", PAIR_SETTINGS, "plain text.*format"),
        ("a.txt.gz", gzip.compress(b"text " * 99)[:-9], {}, "gzip file is corrupt"),
        ("a.parquet", "not parquet", {}, "as Parquet"),
    ],
)
def test_parse_error_reports_file_location_and_setting(
    read_records, name, content, settings, message
):
    with pytest.raises(UserError, match=f"(?s){name}.*{message}"):
        read_records(name, content, **settings)


def test_suggested_settings_resolve_parse_errors(read_records):
    assert read_records(
        "a.jsonl", '{"text": "a"}\n{"text": \n{"text": [5]}\n', skip_broken_rows=True
    ) == ["a"]
    assert (read_records.counts["read"], read_records.counts["removed"]["broken"]) == (3, 2)
    scores = "text;score\na;1,234\nb;0,5\n"
    assert read_records(
        "a.csv", scores, decimal=",", min_scores={"score": 1}, max_scores={"score": 2}
    ) == ["a"]
    assert read_records("a.csv", "하나;One, two\n", separator=";", **PAIR_SETTINGS) == [
        ("하나", "One, two")
    ]
    assert read_records("a.csv", "text\ncafé\n".encode("latin-1"), encoding="latin-1") == ["café"]


@pytest.mark.parametrize(
    ("name", "prefix", "unit"),
    [("a.jsonl.gz", b'{"text": "', b"a"), ("a.csv.gz", b'id,text\n1,"', b"a" * 999 + b"\n")],
)
def test_oversized_record_rejected_before_end_of_file(read_records, name, prefix, unit):
    # A reader that reached the end would report the corrupt trailer instead.
    content = gzip.compress(prefix + unit * (25_000_000 // len(unit)), 1) + b"corrupt"
    with pytest.raises(UserError, match=r"line [12]: the record exceeds the limit of 16 MB"):
        read_records(name, content)
