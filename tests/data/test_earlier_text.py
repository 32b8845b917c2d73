"""A run of 0.3.0 whose files are now read otherwise: it lost a passage to a NUL, and its glob
skipped a directory. The archive has its cache, its step 6 of 10, and 0.3.0's final weights.
Two runs on pairs, whose headers it misread, have no cache.
"""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, decode_documents, load_final_weights, read_log, train_until

import minillama
from minillama import UserError
from minillama.training.preparation import prepare_run

CACHE = Path("runs/.minillama-cache")


@pytest.fixture(autouse=True)
def held_out_words(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/cases/read-by-0.3.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return next(CACHE.glob("text/*/0-0-validation.txt")).read_text().replace("\0", " ").split()


def test_run_resumes_exactly_while_its_text_is_cached(capsys):
    train_until(8, "run.toml")
    minillama.train("run.toml")
    expected = load_file("final.safetensors")
    torch.testing.assert_close(load_final_weights("runs/a"), expected, rtol=0, atol=1e-5)
    assert "reads the run's files otherwise" not in capsys.readouterr().err


@pytest.mark.parametrize("has_resumed", [False, True])
def test_without_its_cache_run_goes_on_with_the_same_held_out_text(
    held_out_words, has_resumed, capsys
):
    if has_resumed:
        train_until(7, "run.toml")
    shutil.rmtree(CACHE)
    Path("my/more/copy.txt").write_text(Path("my/a.txt").read_text().replace("\n", " \n"))
    train_until(8, "run.toml")
    assert "reads the run's files otherwise" in capsys.readouterr().err
    result = minillama.train("run.toml")
    assert "reads the run's files otherwise" not in capsys.readouterr().err
    assert [entry["step"] for entry in read_log("runs/a", required_key="loss")] == [*range(1, 11)]
    assert result.best["step"] == 10
    corpus = prepare_run("run.toml").corpus
    training = " ".join(" ".join(decode_documents(corpus)).split())
    pairs = map(" ".join, zip(held_out_words[::2], held_out_words[1::2], strict=False))
    assert not any(pair in training for pair in pairs)
    assert Path("my/more/b.txt").read_text().split()[0] in " ".join(
        decode_documents(corpus) + decode_documents(corpus, split="validation")
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("swapped", {}), ("header", {"sources.text.columns": ["source", "target"]})],
)
def test_misread_table_keeps_its_splits(name, overrides):
    run = Path("pairs", name)
    assert minillama.train(run, overrides).steps == 10
    corpus = prepare_run(run).corpus
    for splits in (["train"], ["validation", "test"]):
        # SPLIT.txt is 0.3.0's clean text of both sides.
        earlier = "".join((run / f"{split}.txt").read_text("utf-8") for split in splits).split("\0")
        pairs = [pair for s in splits for pair in corpus.parts[s][0].examples.pairs.read()]
        expected = set(earlier) - {"", "en", "kor", "source", "target"}
        assert {text for pair in pairs for text in pair} == expected


@pytest.mark.parametrize("name", ["my/a.txt", "my/new.txt"])
def test_edited_or_added_file_is_still_refused_but_run_is_scored(name):
    expected = read_log("runs/a", required_key="val_loss")[-1]["val_loss"]
    Path(name).write_text("Other text. " * 500)
    with pytest.raises(UserError, match=f"{Path(name).name} was"):
        minillama.train("run.toml")
    assert minillama.evaluate("runs/a", memorisation=False)["loss"] == pytest.approx(expected)
