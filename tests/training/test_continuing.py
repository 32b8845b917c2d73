"""Raising a run's length continues it in its own directory."""

import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from support import (
    assert_identical,
    dry_run,
    find_last_checkpoint,
    load_final_weights,
    read_log,
    snapshot_files,
    train_until,
)

import minillama
from minillama import UserError
from minillama.training.optimizers import Schedule


@pytest.fixture
def run(config):
    config["model"]["dropout"] = 0.1
    return Path(config["run"]["dir"])


def test_finished_run_continues_with_its_optimizer_and_history(config, run, capsys):
    first = minillama.train(config)
    history = read_log(run)
    assert "continuing from step 12 to step 24" in dry_run(config, {"train.steps": 24})
    second = minillama.train(config, {"train.steps": 24})
    assert "continuing from step 12 to step 24" in capsys.readouterr().err
    assert (second.run_dir, second.steps, second.best["step"]) == (run, 24, 24)
    assert second.best["val_loss"] < first.best["val_loss"]
    log = read_log(run)
    assert log[: len(history)] == history
    assert [entry["step"] for entry in log if "loss" in entry] == list(range(1, 25))
    for key in ("elapsed_seconds", "tokens"):
        assert all(a[key] <= b[key] for a, b in pairwise(log))
    optimizer = load_file(find_last_checkpoint(run) / "optimizer.safetensors")
    assert optimizer["model.norm.weight/step"] == 24
    assert minillama.train(run / "config.toml") == second


@pytest.mark.parametrize("lost_checkpoints", [[], [17], [17, 12]])
def test_continuation_resumes_bit_identically(config, run, lost_checkpoints):
    config["train"] |= {"checkpoint_every": 10, "optimizer": "muon"}
    minillama.train(config)
    reference = shutil.copytree(run, run.with_name("reference"))
    minillama.train(reference / "config.toml", {"train.steps": 24})
    train_until(17, config, "train.steps=24")
    for step in lost_checkpoints:
        shutil.rmtree(run / "checkpoints" / f"step-{step}")
    del config["train"]["steps"]  # the new total is inherited
    assert minillama.train(config).steps == 24
    assert_identical(load_final_weights(run), load_final_weights(reference))


def test_run_raised_before_its_decay_equals_one_planned_at_that_length(config, run):
    config["train"] |= {"schedule": "wsd", "decay_fraction": 0.3}
    train_until(5, config)
    minillama.train(config, {"train.steps": 20})
    planned = minillama.train(config, {"train.steps": 20, "run.dir": f"{run}-planned"})
    assert_identical(load_final_weights(run), load_final_weights(planned.run_dir))


def test_mistyped_total_can_be_lowered_again(config):
    minillama.train(config)
    train_until(14, config, "train.steps=24000")
    for steps in (12, 14):
        with pytest.raises(UserError, match="more than 14 steps"):
            minillama.train(config, {"train.steps": steps})
    assert minillama.train(config, {"train.steps": 24}).steps == 24


def test_early_stopping_counts_from_the_start_of_a_continuation(config, trained_run):
    config["model"] = {"init": str(trained_run)}  # which this learning rate only makes worse
    config["train"] |= {"schedule": "wsd", "lr": 0.03, "patience": 2, "eval_every": 1}
    assert (steps := minillama.train(config, {"train.steps": 100}).steps) < 10
    assert minillama.train(config, {"train.steps": 200}).steps >= steps + 3


def test_epochs_and_minutes_are_totals(config, run):
    steps = minillama.train(config, {"train.epochs": 0.05}).steps
    assert minillama.train(config, {"train.epochs": 0.1}).steps in (2 * steps - 1, 2 * steps)
    before = snapshot_files(run)
    for key, value in [("epochs", 0.05), ("steps", steps), ("minutes", 1e-6)]:
        with pytest.raises(UserError, match=f"train.{key} .* must come to more"):
            minillama.train(config, {f"train.{key}": value})
    assert snapshot_files(run) == before

    config["run"]["dir"] = f"{run}-timed"
    steps = minillama.train(config, {"train.minutes": 0.002}).steps
    longer = minillama.train(config, {"train.minutes": 0.004})
    assert longer.steps > steps
    assert minillama.train(config, {"train.minutes": 0.004}) == longer


@pytest.mark.parametrize("validation", [0, 0.1])
def test_earlier_model_stays_until_a_better_one_exists(config, run, validation):
    config["data"]["validation"] = validation
    config["train"] |= {"steps": 30, "lr": 0.05, "eval_every": 0, "warmup_steps": 1}
    first = minillama.train(config)
    before = snapshot_files(run / "model")
    train_until(33, config, "train.steps=60", "train.eval_every=33")
    assert snapshot_files(run / "model") == before
    result = minillama.train(config, {"train.steps": 60})
    assert result.best["step"] > first.best["step"]


def test_continued_schedule_is_continuous_and_ends_as_planned():
    rng = random.Random(0)
    for _ in range(15):
        steps = rng.randint(200, 2000)
        old = Schedule(1.0, steps, rng.randint(10, 20), 0.01, 0.0, rng.choice([None, 0.2, 0.7]))
        first_step, total = rng.choice([steps, rng.randint(1, steps)]), rng.randint(2, 9) * steps
        new = old.continue_from(old, first_step, total)
        rates = np.array([new.get_learning_rate(step) for step in range(total + 1)])
        assert rates[:first_step].tolist() == list(map(old.get_learning_rate, range(first_step)))
        assert np.abs(np.diff(rates)).max() < 0.11
        assert rates.min() >= 0 and rates.max() <= 1 + 1e-9 and rates[-1] < 1e-9


def test_snapshots_are_loadable_and_survive_pruning_and_continuing(config, run):
    config["train"] |= {"snapshot_steps": [0, 3, 15], "checkpoint_every": 1, "keep_checkpoints": 1}
    train_until(3, config)
    expected = load_final_weights(run)
    minillama.train(config, {"train.steps": 16})
    assert {path.name for path in (run / "snapshots").iterdir()} == {"step-0", "step-3", "step-15"}
    assert_identical(minillama.load(run / "snapshots" / "step-3").model.state_dict(), expected)
    untrained = minillama.evaluate(run / "snapshots" / "step-0", memorisation=False)
    assert untrained["step"] == 0
    assert untrained["loss"] == pytest.approx(np.log(320), rel=0.05)


def test_overrides_may_be_a_dict(config, run, text_file):
    overrides = {
        "train.steps": np.int64(2),
        "train": {"lr": np.float32(0.5) ** 8, "betas": (0.8, 0.9)},
        "sources": {"story": {"files": [text_file]}},
        "data.character_map": {".": "!"},
    }
    minillama.train(config, overrides)
    recorded = json.loads((run / "run.json").read_text())["config"]
    expected = {"steps": 2, "lr": 0.5**8, "betas": [0.8, 0.9], "batch_size": 4}
    assert expected.items() <= recorded["train"].items()
    assert recorded["data"]["character_map"] == {".": "!"}
    with pytest.raises(UserError, match=r"did you mean train\.lr"):
        minillama.train(config, {"train.lrr": 1})
