import shutil

import pytest
from support import generate_sentences, run_command

import minillama


def test_eval_finds_held_out_split_from_any_working_directory(
    config, tmp_path, capsys, monkeypatch, run_eval
):
    monkeypatch.chdir(tmp_path)
    best = minillama.train(config, ["run.dir=runs/a", "sources.story.files=story.txt"]).best
    monkeypatch.chdir(tmp_path / "runs" / "a")
    scores = run_eval("--model", "checkpoints/step-12")
    assert scores["bits_per_byte"] == pytest.approx(best["val_bits_per_byte"], rel=1e-5)
    assert minillama.evaluate("checkpoints/step-12") == scores
    shutil.copytree("model", tmp_path / "standalone")
    assert "--text" in run_command(capsys, "eval", "--model", tmp_path / "standalone", status=2).err


def test_eval_compares_base_and_fine_tuned_models_on_same_test_split(
    translator_runs, capsys, run_eval
):
    base, tuned = run_eval("--model", *translator_runs)
    assert base["data"] == tuned["data"] == "test split of tuned"
    assert base["tokens"] == tuned["tokens"]
    assert {row["direction"] for row in tuned["translation"]} == {
        "ko-en",
        "en-ko",
        "ko-vi",
        "vi-ko",
    }
    for base_scores, tuned_scores in zip(base["translation"], tuned["translation"], strict=True):
        assert base_scores["lines"] == tuned_scores["lines"] > 20
        assert base_scores["chrf"] < 20 < 80 < tuned_scores["chrf"]
        assert tuned_scores["unfinished"] == 0

    args = ["--model", translator_runs[0], "--model", translator_runs[1], "--from", "en"]
    output = run_command(capsys, "eval", *args, "--show", 2, "--limit", 5).out
    blocks = [block.splitlines() for block in output.split("--- en-ko ---\n")[1:]]
    assert len(blocks) == 2
    assert [line.split()[0] for line in blocks[1]] == [
        "source",
        "reference",
        *map(str, translator_runs),
    ]
    assert "tok:char" in output


def test_eval_pairs_files_counts_empty_and_too_long_lines(
    translator_runs, tmp_path, capsys, run_eval
):
    records = [
        *generate_sentences(20, seed=2),
        {"en": "owl " * 70, "ko": "올빼미"},
        {"en": "", "ko": "강"},
    ]
    for code in ("en", "ko"):
        (tmp_path / code).write_bytes("".join(f"{record[code]}\r\n" for record in records).encode())
    args = [
        "--model",
        translator_runs[1],
        "--pairs",
        tmp_path / "en",
        tmp_path / "ko",
        "--from",
        "en",
    ]
    (scores,) = run_eval(*args, "--beams", 2)["translation"]
    assert (scores["lines"], scores["too_long"], scores["empty"]) == (21, 1, 1)
    assert scores["chrf"] > 80
    (tmp_path / "ko").write_text("x\n")
    assert "22 lines and" in run_command(capsys, "eval", *args, status=2).err


def test_eval_without_held_out_split_measures_memorisation(config, run_eval):
    run = minillama.train(config, "data.validation=0").run_dir
    assert run_eval("--model", run).keys() == {"model", "step", "memorisation", "diversity"}
