import html
import json
import random
import unicodedata

import pytest
from data.helpers import get_removal_counts
from support import (
    SHARED_DATA_DIRECTORY,
    build_sources_config,
    decode_documents,
    generate_story,
    needs_real_text,
    prepare_sources,
)

from minillama import UserError, text_files
from minillama.data import cleaning
from minillama.data.discovery import Source
from minillama.data.readers.text import PASSAGE_CHARS


def test_worker_processes_preserve_records_and_propagate_errors(
    read_records, monkeypatch, tmp_path
):
    monkeypatch.setattr(cleaning, "_BYTES_PER_PROCESS", 10)
    monkeypatch.setattr(text_files, "BLOCK_CHARS", 1000)
    lines = [json.dumps({"text": f"record {n}"}) for n in range(2000)]
    with pytest.raises(UserError, match=r"a\.jsonl, line 1501"):
        read_records("a.jsonl", "\n".join([*lines[:1500], "{", *lines[1500:]]))
    assert [path.suffix for path in tmp_path.glob("cache/*/*")] == [".lock"]
    assert read_records("a.jsonl", "\n".join(lines)) == [f"record {n}" for n in range(2000)]


def test_each_filter_removes_and_counts_records(write_records, tmp_path):
    kept = [("네.", "Yes, that's right."), ("눈이 와요.", "It is snowing outside.")]
    records = [
        *kept,
        (unicodedata.normalize("NFD", "네."), " Yes, that's right. "),
        ("", "Nothing"),
        ("깨진 \ufffd", "Broken"),
        ("널 \0", "Null"),
        ("아", "Ah"),
        ("길다" * 60, "long" * 60),
        ("OK!", "OK!"),
        ("짧다.", "This is far too long to be a translation of that one word."),
    ]
    source = {
        "files": write_records("a.tsv", records),
        "languages": ["ko", "en"],
        "min_chars": 2,
        "max_chars": 200,
    }
    corpus = prepare_sources(tmp_path, {"s": source})
    assert (
        list(zip(decode_documents(corpus, "s/ko"), decode_documents(corpus, "s/en"), strict=True))
        == kept
    )
    for counts in corpus.counts:
        assert get_removal_counts(counts) == {
            "duplicate": 1,
            "empty": 1,
            "invalid": 2,
            "too_short": 1,
            "too_long": 1,
            "identical_sides": 1,
            "length_ratio": 1,
        }


def test_score_thresholds_filter_on_five_fields(write_records, tmp_path):
    rng, fields = random.Random(0), ["a", "b", "c", "d", "e"]
    records = [
        {"text": f"fable {n}", **{f: rng.choice([None, 6.9, 7, "8", 9, 10, 10]) for f in fields}}
        for n in range(500)
    ]
    source = {
        "files": write_records("a.jsonl", map(json.dumps, records)),
        "min_scores": dict.fromkeys(fields, 7),
        "max_scores": {"a": 9},
    }
    expected = [
        record["text"]
        for record in records
        if all(float(record[f] or 0) >= 7 for f in fields) and record["a"] != 10
    ]
    assert decode_documents(prepare_sources(tmp_path, {"s": source}), "s") == expected


def test_character_map_applies_to_corpus_and_prompts_only_if_set(write_records, tmp_path):
    sources = {"s": {"files": write_records("a.txt", ["şi ţara", "și țara"]), "document": "line"}}
    assert decode_documents(prepare_sources(tmp_path, sources), "s") == ["şi ţara", "și țara"]
    for kind in ("bpe", "sentencepiece"):
        corpus = prepare_sources(
            tmp_path,
            sources,
            'data.character_map={"ş"="ș", "ţ"="ț"}',
            f"tokenizer.kind={kind}",
            "tokenizer.vocab_size=300",
        )
        assert decode_documents(corpus, "s") == ["și țara"]
        assert corpus.tokenizer.decode(corpus.tokenizer.encode("s\u0327i ţara")) == "și țara"


def format_json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def test_long_records_are_held_out_in_passages_as_files_are(write_records, tmp_path):
    books = [generate_story(seed).strip() for seed in range(3)]
    files = [write_records(f"{n}.txt", [book]) for n, book in enumerate(books)]
    records = write_records("a.jsonl", map(json.dumps, books))
    expected, actual, whole = (
        prepare_sources(tmp_path, {"s": {"files": paths}}, "data.validation=0.1", *overrides)
        for paths, overrides in [
            (files, []),
            (records, []),
            (records, ["data.strict_splits=false"]),
        ]
    )
    for split in ("train", "validation"):
        texts = [decode_documents(corpus, split=split) for corpus in (expected, actual)]
        assert list(map(str.strip, texts[0])) == list(map(str.strip, texts[1]))
    assert max(map(len, decode_documents(actual, split="validation"))) <= 3 * PASSAGE_CHARS
    assert set(decode_documents(whole, split="validation")) <= set(books)


def test_filters_apply_to_a_long_record_as_a_whole(read_records):
    texts = [generate_story(seed, 700).strip() for seed in range(3)]
    records = [
        (texts[0], 9),
        ("Short.", 9),
        (texts[0], 9),
        (texts[1], 1),
        (texts[2] * 2, 9),
        (texts[2], 9),
    ]
    content = "\n".join(json.dumps({"text": text, "score": score}) for text, score in records)
    kept = read_records("a.jsonl", content, min_scores={"score": 5}, max_chars=30_000)
    assert kept == [texts[0], "Short.", texts[2]]


@pytest.mark.parametrize(
    ("character", "expected"),
    [("\ufffd", "\ufffd"), ("\x07", "\x07"), ("\ud800", "\ufffd"), ("\0", "")],
)
def test_stray_character_does_not_remove_a_record(read_records, character, expected):
    texts = ["One{} fine line.", generate_story(0, 700) + "{}The end."]
    content = format_json_lines(text.format(character) for text in texts)
    assert read_records("a.jsonl", content) == [text.format(expected) for text in texts]
    assert read_records.counts["changes"] == ({} if expected else {"NULs_removed": 2})


def test_record_that_is_mostly_garbage_is_invalid(read_records):
    garbage = [
        "UTF-16 text".encode("utf-16-le").decode(),
        "한국어 문장".encode("cp949").decode(errors="replace"),
    ]
    assert read_records("a.jsonl", format_json_lines([*garbage, "Padded" + "\0" * 40])) == [
        "Padded"
    ]
    assert get_removal_counts(read_records.counts) == {"invalid": 2}


def test_nuls_are_removed_without_moving_passage_boundaries(write_records, tmp_path):
    story, passages = generate_story(0), []
    for character in "\0#":
        path = write_records("a.txt", [story.replace("fox", f"f{character}ox")])
        [chunk] = cleaning.clean_sources(*build_sources(tmp_path, path))
        passages.append(chunk.texts[0].replace(b"#", b"").split(b"\0"))
        assert not chunk.assignment.statuses.any()
    assert passages[0] == passages[1]
    assert b"".join(passages[0]).decode() == story + "\n"


def build_sources(directory, path, **settings):
    task = "sft" if len(settings.get("columns", ())) == 2 else "pretrain"
    config = build_sources_config(
        directory, {"s": {"files": path, **settings}}, f"train.task={task}"
    )
    return [Source("s", config)], config.data


def test_html_escapes_are_noted_or_replaced(read_records, capsys):
    texts = [f'"Cat {n}" isn\'t <b> & ?a=1&copy=2 &notit;' for n in range(5)]
    content = "\n".join(
        html.escape(text).replace("&amp;copy", "&copy").replace("&amp;not", "&not")
        for text in texts
    )
    assert read_records("a.txt", content, document="line") == content.split("\n")
    assert "sources.s.unescape_html=true" in capsys.readouterr().err
    assert read_records("a.txt", content, document="line", unescape_html=True) == texts
    assert read_records.counts["changes"] == {"escapes_replaced": 30}
    read_records("a.txt", generate_story(0) + "Write &amp; for an ampersand.")
    assert "unescape_html" not in capsys.readouterr().err


def test_separator_at_the_edge_of_a_record_is_removed(read_records):
    texts = ["One.<|endoftext|>\n", "<|endoftext|> Two.", "One.", "GPT-2 has <|endoftext|> too."]
    assert read_records("a.jsonl", format_json_lines(texts)) == ["One.", "Two.", texts[3]]


@pytest.mark.parametrize(
    ("text", "response", "document"),
    [
        ("    y = x\n    return y\n", "    y = x\n    return y", "    y = x\n    return y"),
        ("\r\n\tif x:\r\n\t\ty()", "\tif x:\n\t\ty()", "\tif x:\n\t\ty()"),
        ("    return x", "    return x", "return x"),
        ("  Prose is\nindented once.", "  Prose is\nindented once.", "Prose is\nindented once."),
        (" Yes.\n No.", "Yes.\n No.", "Yes.\n No."),
    ],
)
def test_indentation_is_kept_and_does_not_affect_hashes(
    write_records, tmp_path, text, response, document
):
    for columns, expected in [(["prompt", "text"], response), (["text"], document)]:
        chunks = []
        for value in (text, text.strip()):
            path = write_records("a.jsonl", [json.dumps({"prompt": "def f(x):", "text": value})])
            chunks += cleaning.clean_sources(*build_sources(tmp_path, path, columns=columns))
        assert chunks[0].texts[-1].decode() == expected
        assert (chunks[0].assignment.hashes == chunks[1].assignment.hashes).all()


@needs_real_text
def test_default_filters_keep_real_korean_pairs(tmp_path):
    source = {
        "files": str(SHARED_DATA_DIRECTORY / "parallel/tatoeba/kor.txt"),
        "format": "tsv",
        "languages": ["en", "ko"],
    }
    for counts in prepare_sources(tmp_path, {"s": source}).counts:
        assert counts["read"] == 5749
        assert sum(counts["removed"].values()) - counts["removed"]["duplicate"] < 10
