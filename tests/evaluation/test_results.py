import json
import shutil

from minillama.evaluation.results import format_results, sample_evenly, save_scores


def test_save_scores_keys_by_evaluation_and_updates_model_card(translator_runs, tmp_path, run_eval):
    run = shutil.copytree(translator_runs[1], tmp_path / "run", ignore=lambda *_: ["scores.json"])
    for options in (["--limit", 2], ["--split", "validation"], []):
        run_eval("--model", run, "--from", "EN", *options)
    saved = json.loads((run / "scores.json").read_text())
    assert (len(saved["loss"]), len(saved["translation"])) == (10, 3)
    for options in (["--split", "validation"], []):
        row = run_eval("--model", run, *options)["translation"][0]
    card = (run / "model" / "README.md").read_text()
    assert card.count("| en-ko |") == 1
    assert f"| {row['direction']} | {row['lines']} | 1 |" in card
    for subset_options in (["--limit", 2], ["--from", "ko", "--to", "en"]):
        run_eval("--model", run, *subset_options)
        assert (run / "model" / "README.md").read_text() == card


def test_sample_evenly_returns_distinct_evenly_spaced_indices():
    assert sample_evenly(10, 4) == [0, 2, 5, 7]
    assert sample_evenly(3, 5) == [0, 1, 2]
    assert sample_evenly(3, 0) == sample_evenly(0, 3) == []


def test_save_scores_replaces_row_saved_under_older_key(tmp_path):
    (tmp_path / "run.json").touch()
    old_row = {"step": 60, "written": 0, "copied": "0.0%", "longest_span": "under 8"}
    old_scores = {"60 None None None None None None": old_row, "5 None": old_row | {"step": 5}}
    (tmp_path / "scores.json").write_text(json.dumps({"memorisation": old_scores}))
    metrics = {"samples": 4, "unfinished": 0, "novel": 0.5, "unique": 1.0}
    save_scores({"model": "m", "step": 60, "memorisation": metrics}, tmp_path / "model", False)
    assert json.loads((tmp_path / "scores.json").read_text())["memorisation"] == {
        "step=60": {"step": 60, "sampler": "temperature 1"}
        | metrics
        | {"novel": "50.0%", "unique": "100.0%"},
        "step=5": old_row | {"step": 5},
    }


def test_format_results_prints_note_of_model_without_loss():
    metrics = {"loss": 2.5, "perplexity": 12.2, "bits_per_byte": 1.5, "tokens": 9, "bytes": 20}
    example = {"source": "a", "reference": "b", "output": "c"}
    translation = [{"direction": "ko-en", "examples": [example]}]
    base = {"model": "base", "step": 1, "note": "It trained on all of this text."}
    clean = {"model": "clean", "step": 1, "data": "d", "translation": translation} | metrics
    assert format_results([base]) == "base: It trained on all of this text."
    assert all(text in format_results([base, clean]) for text in (base["note"], "12.2", "ko-en"))
