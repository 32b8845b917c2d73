import json
import random
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from support import ROOT, read_log, run_command

import minillama
from minillama.evaluation.public_settings import redact_setting
from minillama.evaluation.run_history import read_runs


@pytest.fixture
def create_run(trained_run, tmp_path):
    """Return a function that copies `trained_run`'s record, with edits and a two-entry log."""

    def create(name, settings=(), score=2.0, **fields):
        run = tmp_path / "runs" / name
        run.mkdir(parents=True)
        shutil.copy(trained_run / "data-summary.json", run)
        record = json.loads((trained_run / "run.json").read_text())
        record |= {"validation_digest": "text"} | fields
        record["config"]["run"]["dir"] = str(run)
        for key, value in dict(settings).items():
            *tables, last = key.split(".")
            table = record if tables[0] == "plan" else record["config"]
            for table_name in tables:
                table = table[table_name]
            table[last] = value
        (run / "run.json").write_text(json.dumps(record))
        entries = [
            {"step": step, "tokens": 10 * step, "elapsed_seconds": step / 2, "loss": 1.0}
            | {"val_loss": bits, "val_bits_per_byte": bits}
            for step, bits in [(100, score), (200, score + 1)]
        ]
        (run / "metrics.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
        return run

    return create


@pytest.fixture
def compare(capsys):
    return lambda *runs: json.loads(run_command(capsys, "report", "--json", *runs).out)


def test_json_describes_trained_run_and_writes_no_file(trained_run, tmp_path, compare):
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=lambda *_: ["report.html"])
    (row,), entries = compare(run)["runs"], read_log(run)
    assert row["parameters"] == minillama.load(run).model.num_parameters
    assert (row["steps"], row["tokens"]) == (200, 200 * 4 * 32)
    assert row["best_bits_per_byte"] == min(e.get("val_bits_per_byte", 9) for e in entries)
    assert row["elapsed_seconds"] == entries[-1].get("elapsed_seconds")
    assert not (run / "report.html").exists()
    (run / "metrics.jsonl").write_text("")  # model/ outlives the log entry of its step
    assert compare(run)["runs"][0]["best_bits_per_byte"] == row["best_bits_per_byte"]


@pytest.mark.parametrize("seed", range(3))
def test_groups_match_brute_force_mean_and_spread(create_run, compare, seed):
    rng = random.Random(seed)
    grid = rng.sample([(lr, run_seed) for lr in (0.1, 0.2, 0.3) for run_seed in range(4)], 9)
    scores = {point: rng.random() for point in grid}
    runs = [
        create_run(f"{lr}-{n}", {"train.lr": lr, "run.seed": n, "train.log_every": n + 1}, score)
        for (lr, n), score in scores.items()
    ]
    comparison = compare(*runs)
    assert comparison["settings"] == ["run.seed", "train.lr"]
    assert [row["best_bits_per_byte"] for row in comparison["runs"]] == list(scores.values())
    means = []
    for group in comparison["groups"]:
        values = [score for (lr, _), score in scores.items() if lr == group["settings"]["train.lr"]]
        std = pytest.approx(np.std(values, ddof=1)) if values[1:] else None
        assert group["best_bits_per_byte"] == {"mean": pytest.approx(np.mean(values)), "std": std}
        means.append(np.mean(values))
    assert means == sorted(set(means))


def test_only_finished_runs_with_distinct_seeds_are_averaged(create_run, compare):
    runs = [
        create_run("a"),
        create_run("b", {"run.seed": 1}),
        create_run("repeated", {"run.seed": 1}),
        create_run("unfinished", {"run.seed": 2}, finished=False),
        create_run("other-text", {"run.seed": 3}, validation_digest="other"),
        create_run("edited-file", {"run.seed": 4}, file_digests={"story": {"story.txt": "0"}}),
        create_run("two-ranks", {"run.seed": 5, "plan.global_batch_size": 8}),
        create_run("longer", {"run.seed": 6, "plan.continuations": [{"previous_steps": 100}]}),
    ]
    groups = [group["runs"] for group in compare(*runs)["groups"]]
    assert sorted(groups) == sorted([["a", "b"], *([run.name] for run in runs[2:])])


def test_timed_runs_are_averaged_despite_different_step_counts(create_run, compare):
    timed = {"train.steps": None, "train.minutes": 1.0}
    runs = [create_run(str(n), timed | {"run.seed": n, "plan.steps": 200 + n}) for n in range(2)]
    assert [group["runs"] for group in compare(*runs)["groups"]] == [["0", "1"]]


def test_table_page_and_json_show_spread_and_incomparable_scores(create_run, capsys, compare):
    runs = [create_run("a", score=2.0), create_run("b", {"run.seed": 1}, 2.2)]
    assert compare(*runs)["comparable"]
    runs.append(create_run("c", {"train.weight_decay": 0.25}, 1.0, validation_digest="other"))
    comparison = compare(*runs)
    assert not comparison["comparable"]
    assert [row["held_out_text"] for row in comparison["runs"]] == ["A", "A", "B"]
    table = run_command(capsys, "report", *runs).out
    assert [line.split() for line in table.splitlines()[1:3]] == [
        "a +1 2.1000 ± 0.1414 A 0.1 0,1 - finished 200 2,000 100.0 s -".split(),  # noqa: SIM905
        "c 1.0000 B 0.25 0 - finished 200 2,000 100.0 s 100".split(),  # noqa: SIM905
    ]
    page = (runs[-1] / "report.html").read_text("utf-8")
    for expected in ["2.1000 ± 0.1414", "2.2000", "train.weight_decay", "not comparable"]:
        assert expected in table
        assert expected in page
    assert "bits per byte, by tokens" in page
    assert "bits per byte, by time (s)" in page


@pytest.mark.parametrize(
    ("settings", "fields", "is_comparable"),
    [
        ({"train.lr": 0.5}, {}, True),
        ({"train.lr": 0.5}, {"validation_digest": "text"}, True),
        ({"tokenizer.vocab_size": 300}, {"token_digests": {"story": "other"}}, True),
        ({"train.eval_tokens": 10}, {}, False),
        ({"data.validation": 0.2}, {}, False),
        ({"sources.story.document": "line"}, {}, False),
        ({}, {"file_digests": {"story": {"story.txt": "other"}}}, False),
    ],
)
def test_comparability_without_validation_digest(
    create_run, compare, settings, fields, is_comparable
):
    other = create_run("b", settings, **{"validation_digest": None} | fields)
    assert compare(create_run("a", validation_digest=None), other)["comparable"] is is_comparable


def test_runs_of_different_configs_list_one_setting_per_line(trained_run, translator_runs, capsys):
    runs = [trained_run, *translator_runs]
    output = trained_run.parent / "comparison.svg"
    lines = run_command(capsys, "report", *runs, "--output", output).out.splitlines()
    values = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert values["train.task"] == ["pretrain", "pretrain", "translate"]
    assert values["sources.en.files"] == ["-", "ko-en.tsv", "ko-en.tsv"]
    assert values["tokenizer.vocab_size"] == ["320", "400", "-"]
    assert "sources.en.encoding" not in values


def test_report_contains_no_credential_or_absolute_path(create_run, tmp_path, capsys):
    url = "https://user:secret@localhost/secret/a.txt?token=secret#secret"
    settings = {
        "sources.story.files": [url, "~/secret/b.txt"],
        "sources.story.validation_files": ["C:\\Users\\secret\\c.txt"],
        "model.init": "/home/secret/runs/base/checkpoints/step-5",
        "model.added_argument": "/secret/d.bin",
        "tokenizer.path": "/home/secret/tokenizer.json",
        "run.resume_from": "/secret",
        "data.cache_dir": "/secret",
    }
    runs = [create_run("x/run"), create_run("y/run", settings, file_digests={"story": {url: "0"}})]
    table = run_command(capsys, "report", *runs).out.removesuffix(f"{runs[-1] / 'report.html'}\n")
    as_json = run_command(capsys, "report", "--json", *runs).out
    for output in (table, as_json, (runs[-1] / "report.html").read_text("utf-8")):
        assert "secret" not in output
        assert str(tmp_path.parent) not in output
        for expected in ("a.txt", "b.txt", "c.txt", "base/checkpoints/step-5", "y/run"):
            assert expected in output


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("model.init", "owner/name", "owner/name"),
        ("model.init", "../../secret/runs/a/model", "a/model"),
        ("sources.a.files", "data/*.txt", "data/*.txt"),
        ("sources.a.files", "HTTP://user:secret@localhost?a=b@secret", "localhost"),
        ("train.template", "/ask {prompt}\n", "/ask {prompt}\n"),
        ("train.template", "http://u:secret@localhost/a?secret {prompt}", "localhost/a {prompt}"),
    ],
)
def test_redact_setting(key, value, expected):
    assert redact_setting(key, value) == expected


def test_files_are_compared_by_content(create_run, compare):
    moved = create_run("moved", {"sources.story.files": ["elsewhere/story.txt"]})
    assert compare(create_run("a"), moved)["settings"] == []
    edited = create_run("edited", file_digests={"story": {"story.txt": "0"}})
    assert [row["settings"] for row in compare(moved.with_name("a"), edited)["runs"]] == [
        {"sources.story.files": ["story.txt"]},
        {"sources.story.files": ["story.txt", "#2"]},
    ]


def test_report_skips_other_entries_of_a_glob(create_run, capsys, compare):
    run = create_run("a")
    (notes := run.with_name("notes.txt")).touch()
    assert [row["run"] for row in compare(run, notes, run / ".." / "a")["runs"]] == ["a"]
    assert "notes.txt is not a run" in run_command(capsys, "report", notes, status=2).err
    assert "typo is not a run" in run_command(capsys, "report", run, "typo", status=2).err


def test_released_runs_have_tokens_and_no_elapsed_time(tmp_path, compare):
    archives = sorted(ROOT.glob("tests/released/format-[1-4].tar.xz"))
    for path in archives:
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / path.name, filter="data")
    runs = sorted(tmp_path.glob("*/runs/*"))
    comparison = compare(*runs)
    assert comparison["comparable"]
    assert [
        (row["parameters"], row["tokens"], row["elapsed_seconds"], row["state"])
        for row in comparison["runs"]
    ] == [(6832, 768, None, "not finished")] * 8
    assert read_runs(runs)[0].get_series("val_loss", "tokens")[:, 0].tolist() == [384, 768]


@pytest.mark.slow
def test_report_does_not_import_torch(create_run):
    script = "import sys; sys.modules['torch'] = None; import minillama.cli as c; exit(c.main())"
    command = [sys.executable, "-c", script, "report", create_run("a")]
    assert b"best bits per byte" in subprocess.run(command, capture_output=True, check=True).stderr
