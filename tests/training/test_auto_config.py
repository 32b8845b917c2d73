import json
import random
import tomllib
from pathlib import Path

import pytest
from support import (
    assert_identical,
    assert_matches_uninterrupted_run,
    generate_story,
    load_final_weights,
    read_log,
    run_command,
    train_until,
)

import minillama
from minillama.config import Config
from minillama.config_loading import load_config, read_settings
from minillama.modeling import validate_heads
from minillama.training import auto_config
from minillama.training.preparation import prepare_run, resolve_new_start

CPU_FLOPS = 1e11


def choose_settings(overrides, text_bytes=10e6, flops=CPU_FLOPS, source=("text.txt",)):
    config = auto_config.choose_data_settings(load_config(source, overrides), int(text_bytes))
    sizes = int(text_bytes / 4), config.tokenizer.vocab_size
    return auto_config.choose_training_settings(config, *sizes, flops)


def count_block_parameters(config):
    return config.model.num_layers * config.model.hidden_dim * config.model.ffn_dim


def read_config(run):
    return tomllib.loads((Path(run) / "config.toml").read_text())


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my notes").mkdir()
    for index in range(2):
        Path("my notes", f"part{index}.txt").write_bytes(generate_story(index, 400).encode())


@pytest.mark.parametrize("seed", range(60))
def test_any_subset_of_keys_is_kept_and_gives_a_valid_config(seed):
    rng = random.Random(seed)
    values = {
        "model.hidden_dim": rng.choice([24, 120, 360, 1536]),
        "model.num_heads": rng.choice([2, 6, 12]),
        "model.num_kv_heads": rng.choice([1, 2]),
        "model.num_layers": rng.randint(1, 40),
        "model.ffn_dim": rng.randint(1, 5000),
        "model.max_seq_len": rng.randint(1, 9000),
        "model.dropout": 0.0,
        "tokenizer.vocab_size": rng.randint(258, 100_000),
        "data.validation": 0.0,
        "train.batch_size": rng.randint(1, 300),
        "train.accumulation": rng.randint(1, 9),
        "train.optimizer": rng.choice(["adamw", "muon"]),
        "train.lr": 3e-4,
        "train.weight_decay": 0.0,
        "train.softmax_samples": 0,
    }
    given = dict(rng.sample(sorted(values.items()), rng.randint(0, 6)))
    length = rng.choice(["steps", "epochs", "minutes"])
    given[f"train.{length}"] = (
        int(10 ** rng.uniform(0, 5)) if length == "steps" else 10 ** rng.uniform(-2, 3)
    )
    config = choose_settings(given, 10 ** rng.uniform(2, 10), 10 ** rng.uniform(9, 15))
    settings = Config.model_validate(config.model_dump()).model_dump()
    assert {key: settings[key.split(".")[0]][key.split(".")[1]] for key in given} == given
    validate_heads(config.model.hidden_dim, config.model.num_heads, config.model.num_kv_heads)


def test_model_grows_with_time_and_speed_and_shrinks_for_a_given_depth():
    sizes = [choose_settings({"train.minutes": minutes}, 1e9) for minutes in (1, 30, 1000)]
    assert sorted(set(map(count_block_parameters, sizes))) == list(
        map(count_block_parameters, sizes)
    )
    assert choose_settings({"train.minutes": 1}, 1e9, 30 * CPU_FLOPS).model == sizes[1].model
    deep = choose_settings({"train.minutes": 30, "model.num_layers": 16}, 1e9)
    assert deep.model.hidden_dim < sizes[1].model.hidden_dim
    assert sizes[2].train.lr < sizes[0].train.lr


def test_repeated_text_gets_regularisation_and_larger_held_out_share():
    small, large = (choose_settings({"train.minutes": 5}, size) for size in (30e3, 100e6))
    assert (large.model.dropout, large.train.token_noise, large.train.token_split) == (0, 0, 0)
    assert min(small.model.dropout, small.train.token_noise, small.train.token_split) > 0
    assert small.train.weight_decay > large.train.weight_decay
    assert small.tokenizer.vocab_size < large.tokenizer.vocab_size
    assert (small.data.validation, large.data.validation) == (0.05, 0.01)


@pytest.mark.parametrize("length", [{"train.steps": 5000}, {"train.epochs": 2}])
def test_steps_and_epochs_depend_on_neither_speed_nor_ranks(length):
    config = choose_settings(length)
    assert config == choose_settings(length, flops=1e15)
    assert config.train.compute_global_batch_size(4) == config.train.compute_global_batch_size(1)


def test_lr_without_optimizer_keeps_conventional_settings():
    settings = read_settings({"sources": {"a": {"files": "a.txt"}}, "train": {"lr": 3e-4}})
    assert not resolve_new_start(settings).is_automatic
    timed = choose_settings({"train.lr": 3e-4, "train.minutes": 1})
    assert timed.train == load_config(settings, {"train.minutes": 1}).train
    assert (timed.train.optimizer, timed.train.schedule, timed.model.dropout) == (
        "adamw",
        "cosine",
        0,
    )


@pytest.mark.parametrize("name", ["gutenberg", "dmtllm-base", "tf3", "pairs-base"])
@pytest.mark.parametrize("length", [{}, {"train.minutes": 5}])
def test_recipe_pins_every_automatic_setting(name, length):
    chosen = choose_settings(length, 30e3, source=name)
    assert chosen.model_dump() == load_config(name, length).model_dump()


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("my notes", "my notes"),
        ("my notes/", "my notes"),
        ("my notes/*.txt", "my notes"),
        ("my notes/**/p?.txt", "my notes"),
        ("my notes/part0.txt", "part0"),
        ("{stdlib}/*.py", "stdlib"),
        ("data/v1.2.jsonl.gz", "v1.2"),
        ("my notes/../.diary.txt", "diary"),
        ("https://example.invalid/a/book.txt?token=secret", "book"),
    ],
)
def test_run_is_named_after_first_path(workspace, path, name):
    assert load_config([path, "other.txt"]).run.dir == f"runs/{name}"


def test_paths_default_to_minutes_and_configs_to_steps():
    assert resolve_new_start(read_settings(["a.txt"])).config.train.length == ("minutes", 3)
    assert resolve_new_start(read_settings(["a.txt"], ["train.epochs=2"])).config.train.epochs == 2
    config = {"sources": {"a": {"files": "a.txt"}}}
    assert resolve_new_start(read_settings(config)).config.train.length == ("steps", 1000)


def test_command_trains_resumes_and_repeats_without_settings(workspace, capsys):
    Path("a=b.txt").write_bytes(generate_story(5, 100).encode())
    output = run_command(capsys, "train", "my notes", "run.seed=3", "a=b.txt", "--minutes", ".02")
    run = Path("runs/my notes")
    assert output.out == f"{run / 'model'}\n"
    settings = read_config(run)
    assert settings["sources"]["text"]["files"] == ["my notes", "a=b.txt"]
    assert (settings["train"]["minutes"], settings["run"]["seed"]) == (0.02, 3)
    for table, key in [("model", "hidden_dim"), ("train", "lr"), ("train", "token_split")]:
        assert f"{key}={settings[table][key]}" in output.err
    assert "too small" not in output.err
    assert "already finished" in run_command(capsys, "train", "my notes", "a=b.txt").err
    run_command(capsys, "train", "--config", run / "config.toml", "run.dir=runs/again")
    assert_identical(load_final_weights("runs/again"), load_final_weights(run))


@pytest.mark.parametrize("text", ["my notes", Path("my notes/part0.txt"), "my*/*", ["my notes"]])
def test_python_accepts_text_paths(workspace, text):
    result = minillama.train(text, {"train.steps": 2})
    assert read_config(result.run_dir)["train"]["optimizer"] == "muon"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the text to train on"),
        (["train.steps=5"], "give the text to train on"),
        (["missing.txt"], "nothing matches 'missing.txt'"),
        (["my.toml"], "Pass it as --config"),
        (["my notes", "--minutes", "0"], "train.minutes: should be greater than 0"),
        (["my notes", "--minutes", "inf"], "train.minutes: should be a finite number"),
        (["my notes", "--minutes", "1", "train.steps=5"], "both set the run's length"),
        (["my notes", "train.stesp=5"], "did you mean train.steps"),
        (["my notes", "model.hidden_dim=33"], "hidden_dim (33) must be"),
    ],
)
def test_invalid_command_names_its_cause(workspace, capsys, arguments, message):
    assert message in run_command(capsys, "train", *arguments, status=2).err


def test_prepare_fills_the_cache_that_train_uses(workspace, capsys):
    prepared = prepare_run(["my notes"], ["train.steps=3"])
    log = run_command(capsys, "train", "my notes", "train.steps=3").err
    assert "tokenizing" not in log
    assert json.loads(Path("runs/my notes/run.json").read_text())["config"]["model"] == (
        prepared.config.model.model_dump()
    )


def test_text_beyond_the_time_is_not_read(workspace, monkeypatch, capsys):
    monkeypatch.setattr(auto_config, "_PREPARED_BYTES_PER_MINUTE", 8000)
    assert prepare_run(["my notes"], ["train.minutes=1"]).corpus.count_tokens("train") <= 2000
    assert "only the first 2,000 tokens" in capsys.readouterr().err
    assert prepare_run(["my notes"], ["train.steps=1"]).corpus.count_tokens("train") > 3000


@pytest.fixture
def method_config(config):
    del config["train"]["lr"]
    config["train"] |= {"softmax_samples": 20, "token_noise": 0.1, "token_split": 0.1}
    config["model"] |= {"dropout": 0.0, "tie_embeddings": False}
    return config


def test_resume_is_exact_and_ignores_later_rules(method_config, monkeypatch):
    train_until(5, method_config)
    with monkeypatch.context() as patch:
        patch.delattr(auto_config, "_apply_rules")
        minillama.train(method_config)
    assert_matches_uninterrupted_run(method_config)


def test_weights_depend_on_neither_logging_nor_accumulation(method_config, tmp_path):
    method_config["train"] |= {"steps": 20, "optimizer": "adamw"}
    run = minillama.train(method_config).run_dir
    quiet = minillama.train(method_config, {"run.dir": tmp_path / "a", "train.log_every": 7})
    assert_identical(load_final_weights(quiet.run_dir), load_final_weights(run))
    overrides = {"run.dir": tmp_path / "b", "train.batch_size": 1, "train.accumulation": 4}
    accumulated = minillama.train(method_config, overrides).run_dir
    losses = [[e["loss"] for e in read_log(d, required_key="lr")] for d in (accumulated, run)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_logged_loss_is_that_of_the_full_softmax(method_config, tmp_path):
    method_config["train"]["steps"] = 2
    runs = [
        minillama.train(method_config, {"run.dir": tmp_path / str(n), "train.softmax_samples": n})
        for n in (0, 5)
    ]
    full, sampled = (read_log(result.run_dir)[0] for result in runs)
    assert sampled["loss"] == pytest.approx(full["loss"], rel=1e-5)
    assert sampled["grad_norm"] != full["grad_norm"]


def test_dry_run_estimates_time_and_memory(workspace, capsys):
    lines = run_command(
        capsys, "train", "my notes", "--minutes", 2, "train.max_epochs=0", "--dry-run"
    )
    assert "\ntime        about 0:02:00\nmemory      about " in lines.out
    assert not Path("runs/my notes").exists()


def test_a_teacher_takes_part_of_the_minutes_so_the_student_is_regularised_less():
    config = load_config(["text.txt"], ["train.minutes=5", "model.hidden_dim=48"])
    teacher = {
        "num_layers": 6,
        "hidden_dim": 256,
        "ffn_dim": 704,
        "num_heads": 4,
        "num_kv_heads": 1,
    }
    alone, taught = (
        auto_config.choose_training_settings(config, 10**6, 8192, CPU_FLOPS, teachers).train
        for teachers in ([], [teacher])
    )
    assert taught.token_noise < alone.token_noise
    assert taught.batch_size < alone.batch_size
