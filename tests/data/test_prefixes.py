"""sources.NAME.max_tokens."""

import gzip
import json
import random
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import build_sources_config, decode_documents, generate_random_text, generate_story

import minillama
from minillama import UserError
from minillama.data import prefixes
from minillama.data.clean_text import prepare_recorded_text, prepare_text
from minillama.data.corpus import encode_corpus
from minillama.data.discovery import InputFile
from minillama.data.splitting import SPLITS
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import prepare_run

LINES = [f"The fox sees record {number}." for number in range(1000)]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([generate_story(0, 100)], 300)


@pytest.fixture
def prepare(tmp_path, tokenizer):
    def prepare(files, max_tokens, *overrides, **settings):
        source = {"files": files, "max_tokens": max_tokens, **settings}
        prepare.config = build_sources_config(tmp_path, {"s": source}, *overrides)
        return encode_corpus(prepare.config, prepare_text(prepare.config, tokenizer), tokenizer)

    return prepare


def count_tokens(tokenizer, texts):
    return sum(len(tokenizer.encode(text)) + 1 for text in texts)


def test_limited_source_equals_a_file_that_ends_there(prepare, write_records, tokenizer):
    options = {"document": "line"}
    limit = count_tokens(tokenizer, LINES[:301]) - 1
    limited = prepare(write_records("a.txt", LINES), limit, "data.validation=0.1", **options)
    short = prepare(write_records("b.txt", LINES[:300]), None, "data.validation=0.1", **options)
    assert limited.compute_digest("s") == short.compute_digest("s")
    assert limited.counts == short.counts


def test_limit_beyond_the_end_changes_no_token(prepare, write_records):
    files = [write_records(f"{n}.txt", [generate_story(n % 2, 300)]) for n in range(3)]
    limited, whole = (prepare(files, limit, "data.validation=0.2") for limit in (10**6, None))
    assert limited.compute_digest("s") == whole.compute_digest("s")
    assert limited.counts == whole.counts


def test_rest_is_not_parsed_or_hashed(prepare, write_records, tokenizer, monkeypatch):
    monkeypatch.delattr(InputFile, "compute_digest")
    lines = [*map(json.dumps, LINES[:10]), "{broken", json.dumps("last")]
    files = [write_records("a.jsonl", lines), write_records("b.jsonl.gz", ["not gzip"])]
    corpus = prepare(files, count_tokens(tokenizer, LINES[:9]))
    assert decode_documents(corpus) == LINES[:9]
    assert list(corpus.text.file_digests["s"]) == files[:1]
    with pytest.raises(UserError, match=r"a\.jsonl, line 11"):
        prepare(files, 10_000)
    for record_count, broken_count in [(9, 0), (10, 1)]:
        corpus = prepare(
            files, count_tokens(tokenizer, LINES[:record_count]), skip_broken_rows=True
        )
        assert corpus.counts[0]["removed"]["broken"] == broken_count


def test_only_an_edit_within_the_limit_changes_the_text(prepare, write_records):
    keys = [
        prepare(write_records("a.txt", lines), 500, document="line").text.key
        for lines in (LINES, [*LINES[:100], "edited"], ["edited", *LINES])
    ]
    assert keys[0] == keys[1] != keys[2]


def test_filtered_records_and_held_out_files_do_not_count(prepare, write_records, tokenizer):
    path = write_records("a.txt", ["short"] * 500 + LINES[:100])
    settings = {"min_chars": 10, "validation_files": write_records("v.txt", LINES[100:200])}
    corpus = prepare(path, count_tokens(tokenizer, LINES[:20]), document="line", **settings)
    assert decode_documents(corpus) == LINES[:20]
    assert decode_documents(corpus, split="validation") == LINES[100:200]


@pytest.mark.parametrize("task", ["pretrain", "translate"])
def test_pairs_stay_whole_and_count_both_sides(prepare, write_records, tokenizer, task):
    files = [write_records("a.en", LINES), write_records("a.ro", map(str.upper, LINES))]
    limit = count_tokens(tokenizer, [*LINES[:11], *map(str.upper, LINES[:10])])
    corpus = prepare(files, limit, f"train.task={task}", format="aligned", languages=["en", "ro"])
    assert [side["train"] for side in corpus.counts] == [10, 10]


def test_long_documents_are_cut_and_can_be_rebuilt_without_the_tokenizer(prepare, write_records):
    rng = random.Random(0)
    for trial in range(8):
        texts = ["".join(generate_random_text(rng) for _ in range(200)) for _ in range(2)]
        texts = [text.replace("\ufffd", "").strip() for text in texts]
        suffix, encode = rng.choice([("txt", str), ("jsonl", json.dumps)])
        files = [write_records(f"{n}.{suffix}", [encode(text)]) for n, text in enumerate(texts)]
        limit = rng.randint(5000, 20_000)
        corpus = prepare(files, limit, f"data.validation={0.2 * (trial % 2) * (suffix == 'txt')}")
        assert 0.98 * limit - 12 <= sum(map(corpus.count_tokens, SPLITS)) <= limit
        if not corpus.parts["validation"]:
            assert "".join(texts).startswith("".join(map(str.strip, decode_documents(corpus))))

        directory, key, digests, _ = corpus.text
        expected = {path.name: path.read_bytes() for path in directory.iterdir()}
        shutil.rmtree(prepare.config.cache_dir)
        rebuilt = prepare_recorded_text(prepare.config, key, digests).directory
        assert {path.name: path.read_bytes() for path in rebuilt.iterdir()} == expected


def test_long_records_are_split_as_without_a_limit(prepare, write_records):
    lines = [json.dumps(generate_story(n, count)) for n, count in enumerate([2, 600, 3, 600, 600])]
    path = write_records("a.jsonl", [*lines[:2], "{", *lines[2:4], "{", lines[4]])
    whole, unreached, limited = (
        prepare(path, limit, "data.validation=0.3", skip_broken_rows=True)
        for limit in (None, 10**6, 11_000)
    )
    assert (unreached.compute_digest("s"), unreached.counts) == (
        whole.compute_digest("s"),
        whole.counts,
    )
    held_out = decode_documents(limited, split="validation")
    assert len(held_out) > 2
    assert held_out[:-1] == decode_documents(whole, split="validation")[: len(held_out) - 1]
    assert [corpus.counts[0]["removed"]["broken"] for corpus in (whole, limited)] == [2, 1]


def test_edits_are_counted_under_a_limit(prepare, write_records, capsys):
    path = write_records("a.txt", [f"{line}\0 &amp;" for line in LINES[:20]])
    assert prepare(path, 10**6).counts[0]["changes"] == {"NULs_removed": 20}
    assert "sources.s.unescape_html" in capsys.readouterr().err


def test_large_limit_is_estimated_from_a_sample(prepare, write_records, monkeypatch):
    monkeypatch.setattr(prefixes, "_MAX_EXACT_TOKENS", 100)
    corpus = prepare(write_records("a.txt", LINES), 5000, document="line")
    assert corpus.count_tokens("train") == pytest.approx(5000, rel=0.02)


def test_limit_below_the_first_record_is_refused(prepare, write_records):
    with pytest.raises(UserError, match=r"sources\.s\.max_tokens: no record fits in 2 tokens"):
        prepare(write_records("a.txt", LINES), 2, document="line")


def test_url_is_downloaded_only_as_far_as_it_is_read(prepare):
    block, requests = gzip.compress("".join(f"{x}\n" for x in LINES).encode(), 0), []

    class EndlessHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                while True:
                    self.wfile.write(block)

    with HTTPServer(("127.0.0.1", 0), EndlessHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://user:secret@127.0.0.1:{server.server_port}/{n}.txt.gz" for n in "ab"]
        corpora = [prepare(urls, 500, document="line") for _ in range(2)]
        server.shutdown()
    assert requests == ["/a.txt.gz"]
    assert decode_documents(corpora[1])[:10] == LINES[:10]
    assert "secret" not in json.dumps(corpora[1].text.file_digests)


def test_run_counts_with_its_new_tokenizer_and_resumes(config, text_file, tmp_path):
    config["sources"]["story"]["max_tokens"] = 5000
    assert 4950 < sum(map(prepare_run(config).corpus.count_tokens, SPLITS)) <= 5000
    minillama.train(config, {"train.steps": 1})
    shutil.rmtree(tmp_path / ".minillama-cache")
    text_file.write_bytes(text_file.read_bytes() + b"Text past the limit.")
    assert minillama.train(config, {"train.steps": 2}).steps == 2
    with pytest.raises(UserError, match="max_tokens was 5000, and is now 6000"):
        minillama.train(config, {"sources.story.max_tokens": 6000, "train.steps": 3})
