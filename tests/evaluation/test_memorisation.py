import itertools
import random
import textwrap
from difflib import SequenceMatcher

import numpy as np
import pytest
from support import SHARED_DATA_DIRECTORY, generate_story, needs_real_text, prepare_sources

import minillama
from minillama.evaluation import memorisation, short_records
from minillama.evaluation.results import format_results


@pytest.mark.parametrize("seed", range(8))
def test_find_copies_matches_brute_force_search(seed, monkeypatch):
    monkeypatch.setattr(memorisation, "_SCAN_CHUNK_SIZE", 97)  # so that matches cross chunks
    rng = random.Random(seed)
    vocab = [0, 1, 55_296, 70_000][: 2 + seed % 3]
    streams = [rng.choices(vocab, k=size) for size in (400, 3, 250)]
    sequences = [
        rng.choices(vocab, k=5) + streams[0][start : start + rng.randint(0, 40)]
        for start in rng.sample(range(360), 6)
    ]
    copied, longest = memorisation.find_copies(sequences, [np.array(s, "<u4") for s in streams])
    ngrams = {tuple(s[i : i + 16]) for s in streams for i in range(len(s) - 15)}
    assert copied == sum(
        len({i + k for i in range(len(ids)) if tuple(ids[i : i + 16]) in ngrams for k in range(16)})
        for ids in sequences
    )
    matchers = [SequenceMatcher(None, ids, s, autojunk=False) for ids in sequences for s in streams]
    assert len(longest) == max(matcher.find_longest_match().size for matcher in matchers)


UNREGULARISED = {"first_weights": "random", "weight_decay": 0.1, "token_noise": 0.0}


@pytest.fixture
def overfitting_config(config, text_file):
    """Training data small enough to memorise, and validation data from the same distribution."""
    rng = random.Random(0)
    for path in (text_file, text_file.with_name("other.txt")):
        path.write_text("".join(rng.choices("abcdefgh", k=500)))
    config["sources"]["story"]["validation_files"] = str(text_file.with_name("other.txt"))
    config["tokenizer"]["vocab_size"], config["model"]["hidden_dim"] = 258, 64
    config["train"] |= {"steps": 200, "batch_size": 16, "lr": 1e-2, "eval_every": 10}
    config["train"] |= {"optimizer": "muon", **UNREGULARISED}
    config["model"]["dropout"] = 0.0
    return config


def test_memorisation_distinguishes_overfitted_checkpoint_from_best_model(
    overfitting_config, capsys, run_eval
):
    run = minillama.train(overfitting_config).run_dir
    assert capsys.readouterr().err.count("validation loss has been rising") >= 1
    best, overfitted = (
        scores["memorisation"]
        for scores in run_eval("--model", run, run / "checkpoints" / "step-200")
    )
    assert best["copied"] < 0.05 < 0.8 < overfitted["copied"]
    assert best["longest_span"] < 16 < 64 < overfitted["longest_span"]


def test_early_stopping_resumes_with_higher_patience(overfitting_config, capsys):
    result = minillama.train(overfitting_config, ["train.patience=3"])
    assert result.steps == result.best["step"] + 30 < 200
    assert minillama.train(overfitting_config, ["train.patience=3"]) == result
    assert "already stopped early" in capsys.readouterr().err
    assert minillama.train(overfitting_config, ["train.patience=4"]).steps == result.steps + 10


@pytest.mark.parametrize("document", ["line", "file"])
def test_short_records_report_novel_and_unique_shares(config, text_file, run_eval, document):
    """Half of the 32 possible names are in the file, and a tiny model learns only their form."""
    names = random.Random(0).sample(
        list(map("".join, itertools.product("ab", "cd", "efghijkl"))), 16
    )
    text_file.write_text("".join(f"{name}\n" for name in names))
    config["sources"]["story"]["document"] = document
    config["tokenizer"]["vocab_size"], config["data"]["validation"] = 258, 0
    config["train"] |= {"optimizer": "muon", "log_every": 100, **UNREGULARISED}
    config["model"] |= {"dropout": 0.0, "max_seq_len": 8, "num_layers": 1}
    run = minillama.train(config, ["train.steps=60", "train.lr=2e-2", "train.schedule=wsd"]).run_dir
    result = run_eval("--model", run)

    prompt = "\n" if document == "file" else ""
    options = {"temperature": 1, "top_k": 0, "seed": 5000, "max_new_tokens": 7}
    texts = minillama.load(run).generate([prompt] * 1000, **options)
    samples = [sample for text in texts if (sample := text.partition("\n")[0])]
    expected_novel = sum(sample not in names for sample in samples) / len(samples)
    assert 0.2 < expected_novel < 0.8
    assert result["memorisation"] == {
        "samples": pytest.approx(len(samples), abs=100),
        "unfinished": pytest.approx(0, abs=100),
        "novel": pytest.approx(expected_novel, abs=0.1),
        "unique": pytest.approx(len(set(samples)) / len(samples), abs=0.1),
    }
    assert f"{result['memorisation']['novel']:.1%}" in format_results([result])


@pytest.mark.parametrize("document", ["line", "file"])
def test_memorisation_has_no_score_without_samples(trained_run, text_file, tmp_path, document):
    model = minillama.load(trained_run)
    model.tokenizer.stop_ids = range(model.tokenizer.vocab_size)
    corpus = prepare_sources(tmp_path, {"story": {"files": str(text_file), "document": document}})
    metrics = memorisation.measure_memorisation(model, corpus.parts["train"])
    assert metrics in (
        {"samples": 0, "unfinished": 0, "novel": None, "unique": None},
        {"tokens": 0, "copied": None, "longest_span": None, "longest_text": ""},
    )
    assert "%" not in format_results([{"model": "m", "step": 1, "memorisation": metrics}])


def generate_molecules(rng, count):
    fragments = ["c1ccccc1", "C(=O)N", "CC(C)", "S(=O)(=O)", "N1CCOCC1", "[C@@H](O)"]
    return ["".join(rng.choices(fragments, k=rng.randint(5, 12))) for _ in range(count)]


MOLECULES = generate_molecules(random.Random(0), 3000)


@pytest.mark.parametrize(
    ("text", "expected_are_lines"),
    [
        pytest.param("\0".join(MOLECULES), False, id="documents"),
        pytest.param("\n".join(MOLECULES), True, id="lines"),
        pytest.param("an old pond\na frog\0" * 30, False, id="multiline documents"),
        pytest.param("Ada Lovelace\nAlan Turing\n\0Kim\nMin\n", True, id="small file"),
        pytest.param(generate_story(0, 300), None, id="paragraphs"),
        pytest.param(textwrap.fill(generate_story(0, 300)), None, id="wrapped prose"),
        pytest.param("def f():\n    pass\n" * 30, None, id="code"),
        pytest.param("\0".join(["long document " * 30] * 30), None, id="long documents"),
    ],
)
def test_find_short_records_distinguishes_running_text(tmp_path, text, expected_are_lines):
    (tmp_path / "text").write_bytes(f"\0{text}".encode())
    records = short_records.find_short_records([tmp_path / "text"])
    assert (records and records.are_lines) is expected_are_lines


@needs_real_text
def test_books_without_blank_lines_are_running_text(tmp_path):
    for book in sorted(SHARED_DATA_DIRECTORY.glob("gutenberg/*.txt")):
        lines = filter(bytes.strip, book.read_bytes().splitlines())
        (tmp_path / "text").write_bytes(b"\n".join(lines))
        assert short_records.find_short_records([tmp_path / "text"]) is None, book


@pytest.mark.parametrize("seed", range(6))
def test_count_known_samples_matches_brute_force_search(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(short_records, "_SCAN_BLOCK_CHARS", 7)  # so that records cross blocks
    rng, are_lines = random.Random(seed), bool(seed % 2)
    words = ["".join(rng.choices("aé가", k=rng.randint(1, 5))) for _ in range(300)]
    records, samples = words[:100], words[99:]
    separators = ["\0", "\n", " \n"] if are_lines else ["\0"]
    text = "".join(rng.choice(separators) + record for record in records)
    (tmp_path / "text").write_bytes(text.encode())
    count = short_records.count_known_samples(samples, [tmp_path / "text"], are_lines)
    assert count == sum(sample in records for sample in samples)
