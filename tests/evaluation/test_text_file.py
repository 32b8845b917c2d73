import gzip
import io
import json
import os
import random
import shutil
import tracemalloc
import unicodedata
from itertools import chain

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import generate_random_text, generate_story, run_command, write_llama2_style_tokenizer

import minillama
from minillama import UserError
from minillama.cli import main
from minillama.evaluation.perplexity import build_text_split, score_model
from minillama.evaluation.text_file import score_records, score_text_file
from minillama.evaluation.text_input import TextFile
from minillama.formats.run_files import RECORD_FILE
from minillama.formats.run_paths import HELD_OUT_DIRECTORY
from minillama.inference.scoring import Scorer
from minillama.tokenizer import Tokenizer

LINES = ["The fox sees the owl.", "", " 고양이\u2028sees ", "The owl paints the river. " * 9]


@pytest.fixture(scope="module")
def lm(trained_run):
    return minillama.load(trained_run, device="cpu")


@pytest.fixture
def run_per_record(trained_run, capsys):
    args = ["eval", "--per-record", "--model", trained_run]
    return lambda *rest, status=0: run_command(capsys, *args, *rest, status=status)


@pytest.mark.parametrize("has_bos", [False, True])
@pytest.mark.parametrize("block_chars", [1001, 1 << 20])
def test_streamed_score_matches_whole_text(lm, tmp_path, monkeypatch, block_chars, has_bos):
    rng = random.Random(block_chars)
    text = "".join(generate_random_text(rng) for _ in range(100)) + generate_story(1, 300)
    text = unicodedata.normalize("NFD", text) + "\n"
    (tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode())
    monkeypatch.setattr("minillama.text_files.BLOCK_CHARS", block_chars)
    monkeypatch.setattr("minillama.data.readers.text.BLOCK_CHARS", block_chars)
    monkeypatch.setattr("minillama.data.readers.gutenberg._WINDOW_CHARS", 100)
    monkeypatch.setattr("minillama.evaluation.text_file._TOKENS_PER_UPDATE", 1000)
    if has_bos:  # and a prefix space, which only the first fragment gets
        path = write_llama2_style_tokenizer(tmp_path / "tokenizer.json", "The fox")
        monkeypatch.setattr(lm, "tokenizer", Tokenizer(path.read_text(), "</s>"))
    expected = score_model(lm.model, build_text_split(text, lm.tokenizer, 32), lm.device, 64)
    actual = score_text_file(lm, tmp_path / "text.txt")
    assert actual[1:] == expected[1:]
    assert actual.nats == pytest.approx(expected.nats, rel=1e-6)


def test_memory_does_not_grow_with_file_size(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("minillama.text_files.BLOCK_CHARS", 10_000)
    monkeypatch.setattr("minillama.data.readers.text.BLOCK_CHARS", 10_000)
    monkeypatch.setattr("minillama.data.readers.gutenberg._WINDOW_CHARS", 1000)
    monkeypatch.setattr("minillama.evaluation.text_file._TOKENS_PER_UPDATE", 1000)
    monkeypatch.setattr(
        Scorer, "compute_log_probs", lambda _, ids, stride: [np.ones(len(*ids) - 1)]
    )
    peaks = []
    for repeat_count in (5000, 25_000):
        (tmp_path / "text.txt").write_text("The fox sees the owl. " * repeat_count)
        tracemalloc.start()
        score_text_file(lm, tmp_path / "text.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "contains no text"),
        (b" \n\n", "contains no text"),
        (b"a\n" * 600_000 + b"\xe9", "line 600001: not utf-8"),
        ("The fox\n".encode("utf-16-le"), "line 1: not utf-8"),
    ],
    ids=["empty", "blank", "latin-1", "utf-16"],
)
def test_invalid_file_is_rejected_before_scoring(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.txt.*{message}"):
        TextFile(tmp_path / "a.txt")


@pytest.fixture
def copy_run(trained_run, tmp_path):
    """Return a copy of the trained run whose record has other settings."""

    def copy_run(filename="story.txt", data=None, **settings):
        run = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        shutil.copytree(trained_run / "model", run / "model")
        record = json.loads((trained_run / RECORD_FILE).read_bytes())
        record["config"]["sources"]["story"] |= settings
        record["config"]["data"] |= data or {}
        record["file_digests"]["story"] = {filename: "0"}
        (run / RECORD_FILE).write_text(json.dumps(record))
        return run

    return copy_run


def evaluate_content(model, path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    result = minillama.evaluate(model, text=str(path), device="cpu")
    return {key: result[key] for key in ("loss", "tokens", "bytes")}


def test_score_is_independent_of_the_form_of_one_document(copy_run, tmp_path):
    text, run = "The café.\n" + generate_story(3, 20), copy_run(data={"character_map": {"ş": "s"}})
    marker = "*** {} OF THE PROJECT GUTENBERG EBOOK 1 ***\n"
    expected = evaluate_content(run, tmp_path / "a.txt", text)
    assert expected["bytes"] == len(text.encode())
    for name, content in [
        ("a.txt", unicodedata.normalize("NFD", text).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", text.replace("s", "ş").replace(".", ".\0", 1)),
        ("a.txt", f"{marker.format('START')}\n{text}\n{marker.format('END')}"),
        ("a.txt.gz", gzip.compress(text.encode())),
    ]:
        assert evaluate_content(run, tmp_path / name, content) == expected


@pytest.mark.parametrize("packing", ["stream", "documents"])
@torch.no_grad()
def test_documents_are_scored_as_in_training(lm, copy_run, tmp_path, monkeypatch, packing):
    monkeypatch.setattr("minillama.evaluation.text_file._TOKENS_PER_UPDATE", 100)
    texts = [" ".join(generate_story(n, n % 9 + 1).split()) for n in range(20)] * 2
    sequences = [[lm.tokenizer.eos_id, *lm.tokenizer.encode(text)] for text in texts]
    losses = []
    for sequence in [list(chain(*sequences))] if packing == "stream" else sequences:
        ids = torch.tensor(sequence)
        for inputs, targets in zip(ids[:-1].split(32), ids[1:].split(32), strict=True):
            loss = F.cross_entropy(lm.model(inputs[None])[0], targets, reduction="none")
            losses += loss[targets != lm.tokenizer.eos_id].tolist()
    expected = {
        "loss": np.mean(losses),
        "tokens": len(losses),
        "bytes": len("".join(texts).encode()),
    }

    json_lines = "\n".join(json.dumps({"id": 1, "story": text}) for text in texts)
    for name, content, settings in [
        ("a.txt", "\r\n".join(texts), {"document": "line", "min_chars": 1000}),
        ("a.txt", "\n<|endoftext|>\n".join(texts), {}),
        ("a.jsonl", json_lines, {"columns": ["story"], "min_scores": {"fluency": 7}}),
        ("a.jsonl", json_lines.replace("story", "text"), {"columns": ["story"]}),
        ("a.dat", "\n".join(["text", *texts]), {"format": "tsv", "encoding": "utf-16"}),
    ]:
        run = copy_run(name, {"packing": packing}, **settings)
        content = content.encode(settings.get("encoding", "utf-8"))
        assert evaluate_content(run, tmp_path / name, content) == pytest.approx(expected)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "iso2022_jp_2"])
def test_utf8_file_scores_like_one_in_the_runs_encoding(copy_run, tmp_path, encoding):
    run, text = copy_run(encoding=encoding), "The café.\n"
    expected = evaluate_content(run, tmp_path / "a.txt", text.encode(encoding))
    assert expected["bytes"] == len(text.encode())
    assert evaluate_content(run, tmp_path / "a.txt", text) == expected


def test_lines_score_like_the_runs_short_records(copy_run, tmp_path, capsys):
    run, words = copy_run("names.jsonl"), ["fox", "owl", "river"] * 10
    (run / HELD_OUT_DIRECTORY).mkdir()
    (held_out := run / HELD_OUT_DIRECTORY / "story-validation.txt").write_text("\0".join(words))
    json_lines = "\n".join(json.dumps({"text": word}) for word in words)
    expected = evaluate_content(run, tmp_path / "a.jsonl", json_lines)
    assert evaluate_content(run, tmp_path / "a.txt", "\n".join(words)) == expected
    assert "document='line'" in capsys.readouterr().err
    held_out.write_text("\0".join([generate_story(0, 30)] * 30))
    assert evaluate_content(run, tmp_path / "a.txt", "\n".join(words))["bytes"] > expected["bytes"]


def test_unsupported_input_advises_no_setting(tmp_path):
    with pytest.raises(UserError, match=r"--text takes one file, and .* is a directory"):
        TextFile(tmp_path)
    (tmp_path / "a.html").write_text("<p>The fox</p>")
    with pytest.raises(UserError, match=r"a\.html is markup.*Convert it to plain text\.$"):
        TextFile(tmp_path / "a.html")


def test_several_models_are_scored_on_the_same_text(copy_run, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"The fox\nThe owl\n")
    run = copy_run(document="line")
    standalone = shutil.copytree(run / "model", tmp_path / "standalone")
    results = minillama.evaluate([run, standalone], text=str(path))
    assert [result["bytes"] for result in results] == [14, 14]
    assert minillama.evaluate(standalone, text=str(path))["bytes"] == 16


def test_per_record_reads_the_runs_columns(copy_run, tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b'id,story\n7,"A, b"\n8,C\n'))
    records = minillama.evaluate(copy_run(columns=["story"]), text=str(path), per_record=True)
    assert [(record["line"], record["text"]) for record in records] == [(1, "A, b"), (2, "C")]


def test_per_record_prints_one_json_line_for_each_line(lm, run_per_record, trained_run, tmp_path):
    (tmp_path / "a.txt").write_bytes(("\ufeff" + "\r\n".join(LINES)).encode())
    records = map(json.loads, run_per_record("--text", tmp_path / "a.txt").out.splitlines())
    assert list(records) == [
        {"model": str(trained_run), "line": line_number, "text": text}
        | {name: getattr(score, name) for name in ("log_likelihood", "tokens", "log_probs")}
        for line_number, (text, score) in enumerate(zip(LINES, lm.score(LINES), strict=True), 1)
    ]


def test_json_lines_records_keep_their_line_numbers(lm, trained_run, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "text": "The\\nfox"}\n\n{"text": ""}\n')
    records = list(score_records([trained_run], tmp_path / "a.jsonl", device="cpu"))
    assert [(record["line"], record["text"]) for record in records] == [(1, "The\nfox"), (3, "")]
    assert records[0]["log_likelihood"] == lm.score("The\nfox").log_likelihood


def test_several_models_score_stdin(run_per_record, trained_run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"The fox\nThe owl\n")))
    checkpoint = trained_run / "checkpoints" / "step-200"
    records = map(json.loads, run_per_record(checkpoint, "--text", "-").out.splitlines())
    assert [(record["model"], record["text"]) for record in records] == [
        (str(model), text) for model in (trained_run, checkpoint) for text in ("The fox", "The owl")
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "the line is not one JSON value"),
        ("[" * 100_000, "the JSON is nested too deeply"),
        ('{"sentence": "a"}', "no column 'text'"),
        ('{"text": {}}', "expected text"),
        ('{"text": "\\ud800"}', "the text is not UTF-8"),
    ],
    ids=range(5),
)
def test_invalid_record_is_reported_before_any_output(run_per_record, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    captured = run_per_record("--text", tmp_path / "a.jsonl", status=2)
    assert f"a.jsonl, line 2: {message}" in captured.err
    assert not captured.out


def test_per_record_rejects_other_options(run_per_record, text_file):
    assert "needs --text" in run_per_record(status=2).err
    assert "--from cannot" in run_per_record("--text", text_file, "--from", "en", status=2).err


def test_output_file_needs_overwrite_and_differs_from_input(run_per_record, tmp_path):
    (source := tmp_path / "a.txt").write_text("The fox\n")
    (output := tmp_path / "scores.jsonl").write_text("existing content")
    args = ["--text", source, "--output"]
    assert "--overwrite" in run_per_record(*args, output, status=2).err
    assert "also an input" in run_per_record(*args, source, "--overwrite", status=2).err
    assert (source.read_text(), output.read_text()) == ("The fox\n", "existing content")
    assert not run_per_record(*args, output, "--overwrite").out
    assert output.read_text() == run_per_record("--text", source).out


def test_summary_is_written_to_output_file(trained_run, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("The fox\n")
    args = ["eval", "--json", "--model", trained_run, "--text", tmp_path / "a.txt", "--dtype=bf16"]
    assert not run_command(capsys, *args, "--output", tmp_path / "scores.json").out
    assert (tmp_path / "scores.json").read_text() == run_command(capsys, *args).out


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_stdout_that_appends_to_input_is_refused(trained_run, capfd):
    os.write(1, b"The fox\n")
    assert main(["eval", "--per-record", "--model", str(trained_run), "--text", "/dev/fd/1"]) == 2
    assert "also an input" in capfd.readouterr().err
