"""When a run validates, which weights it keeps, and when it gives up."""

import json
import random
from pathlib import Path

import pytest
from support import generate_random_text, generate_story, read_log, snapshot_files

import minillama
from minillama import UserError
from minillama.training.plan import choose_eval_steps


@pytest.fixture
def run(config):
    return Path(config["run"]["dir"])


@pytest.fixture
def noise_file(tmp_path):
    rng, path = random.Random(0), tmp_path / "noise.txt"
    path.write_bytes("".join(generate_random_text(rng) for _ in range(300)).encode())
    return path


def test_default_validation_finds_the_best_weights_of_an_overfitting_run(config, run, text_file):
    text_file.write_bytes(generate_story(0, 60).encode())
    config["train"] |= {"steps": 150, "lr": 0.01, "batch_size": 8}
    best = minillama.train(config).best
    exhaustive = minillama.train(config, {"train.eval_every": 2, "run.dir": f"{run}-all"}).best
    assert best["val_loss"] < 1.1 * exhaustive["val_loss"]
    assert read_log(run, required_key="val_loss")[-1]["val_loss"] > 1.2 * best["val_loss"]


def test_eval_steps_are_increasing_and_affordable():
    rng = random.Random(0)
    for _ in range(500):
        steps, epoch_steps, cost = (10 ** rng.uniform(0, power) for power in (6, 6, 2))
        eval_steps = choose_eval_steps(round(steps), epoch_steps, cost)
        assert eval_steps == sorted(set(eval_steps)) and len(eval_steps) < 120
        assert eval_steps[0] > 0 and eval_steps[-1] == round(steps)
        assert len(eval_steps) <= 5 or len(eval_steps) * cost <= 0.051 * steps


def test_default_warmup_scales_with_the_run(config, run):
    del config["train"]["warmup_steps"]
    minillama.train(config, {"train.steps": 60})
    rates = [entry["lr"] for entry in read_log(run, required_key="lr")]
    assert rates.index(max(rates)) == 6


def test_model_is_never_worse_than_the_starting_weights(config, run, trained_run, capsys):
    config["model"] = {"init": str(trained_run)}
    result = minillama.train(config, {"train.lr": 0.1, "train.end_factor": 1})
    assert "gained nothing" in capsys.readouterr().err
    assert result.best["step"] == read_log(run)[0]["step"] == 0
    weights = [path / "model" / "model.safetensors" for path in (run, trained_run)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize("steps", [12, 1000])
def test_ruinous_run_fails_early_and_can_be_replaced(config, run, steps):
    with pytest.raises(UserError, match=r"has diverged.* uniform guess.* lower train\.lr than 6 "):
        minillama.train(config, {"train.lr": 6.0, "train.steps": steps})
    assert read_log(run)[-1]["step"] < 50
    assert minillama.train(config, {"train.steps": 1}).steps == 1  # a short run is not ruinous


def test_sources_select_the_best_weights_in_their_training_proportions(config, run, noise_file):
    other_file = noise_file.with_name("other.txt")
    other_file.write_bytes(generate_story(1).upper().encode())
    config["sources"]["monitor"] = {"validation_files": str(noise_file)}
    config["sources"]["other"] = {"files": str(other_file), "weight": 1e-3}
    config["train"] |= {"steps": 40, "lr": 0.01, "eval_every": 5}
    assert minillama.train(config).best["step"] == 40
    entries = read_log(run, required_key="val_loss")
    assert min(entries, key=lambda entry: entry["val_loss_by_source"]["monitor"])["step"] < 40
    for entry in entries:
        assert entry["val_loss"] == pytest.approx(entry["val_loss_by_source"]["story"], abs=0.05)


def test_monitoring_set_alone_selects_nothing(config, run, noise_file):
    config["sources"]["monitor"] = {"validation_files": str(noise_file)}
    result = minillama.train(config, {"data.validation": 0, "train.eval_every": 4})
    assert result.best == {"step": 12, "steps": 12, "tokens": 12 * 4 * 32}
    assert len(read_log(run, required_key="val_loss_by_source")) == 3


def test_validation_digest_depends_on_the_text_and_not_on_the_tokenizer(config, run):
    digests = []
    for index, overrides in enumerate(
        [{}, {"tokenizer.vocab_size": 270}, {"data.validation": 0.3}]
    ):
        result = minillama.train(config, overrides | {"run.dir": f"{run}{index}", "train.steps": 1})
        record = json.loads(snapshot_files(result.run_dir)[result.run_dir / "run.json"])
        digests.append(record["validation_digest"])
    assert digests[0] == digests[1] != digests[2]
