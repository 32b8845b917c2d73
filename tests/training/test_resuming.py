"""A resumed run takes each omitted setting from its record, whatever the current defaults are."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from changed_defaults import override_defaults
from support import (
    assert_identical,
    build_fine_tuning_config,
    build_pairs_config,
    dry_run,
    generate_story,
    load_final_weights,
    snapshot_files,
    train_until,
    write_config,
)

import minillama
from minillama import UserError
from minillama.config import DataConfig, ModelConfig, SourceConfig, TrainConfig
from minillama.config_loading import load_config
from minillama.template import DEFAULT_TEMPLATES
from minillama.training.preparation import prepare_run
from minillama.training.resuming import check_corpus

CHANGED_DEFAULTS = {
    ModelConfig: {"dropout": 0.3, "rope_theta": 500.0, "tie_embeddings": False},
    SourceConfig: {"document": "paragraph"},
    DataConfig: {"packing": "documents", "character_map": {"é": "e"}},
    TrainConfig: {"lr": 0.05, "optimizer": "muon", "accumulation": 3, "epochs": 2.0},
}


@pytest.fixture
def run(config):
    return Path(config["run"]["dir"])


def read_recorded_config(run):
    return json.loads((run / "run.json").read_text())["config"]


def train_reference(config, *overrides):
    """Return the final weights of an uninterrupted run."""
    result = minillama.train(config, [*overrides, f"run.dir={config['run']['dir']}-reference"])
    return load_final_weights(result.run_dir)


def test_resume_after_defaults_change_is_bit_identical(config, run):
    config["data"]["stride"] = 16  # invalid under the new default of data.packing
    expected = train_reference(config)
    train_until(5, config)
    with override_defaults(CHANGED_DEFAULTS):
        with pytest.raises(UserError, match="stride applies only"):
            load_config(config)
        minillama.train(config)
    assert_identical(load_final_weights(run), expected)


@pytest.mark.parametrize(
    "override",
    ["train.lr=0.02", "train.epochs=0.1", "run.precision=bf16", "model.ffn_dim=48"],
)
def test_omitted_override_is_inherited(config, run, override):
    del config["train"]["steps"], config["run"]["precision"], config["model"]["ffn_dim"]
    del config["train"]["lr"]
    overrides = ["train.steps=12", override]
    train_until(2, config, *overrides)
    minillama.train(config)
    assert_identical(load_final_weights(run), train_reference(config, *overrides))


def test_fine_tuning_inherits_init_and_derived_defaults(tmp_path, monkeypatch):
    base = build_pairs_config(tmp_path, 300)
    base_run = minillama.train(base, ["train.steps=1"]).run_dir
    config = build_fine_tuning_config(base)
    run, expected = Path(config["run"]["dir"]), train_reference(config)
    train_until(5, config)
    data = read_recorded_config(run)["data"]
    assert (data["test"], data["pivot"]) == (0.03, "ko")
    shutil.rmtree(base_run)
    monkeypatch.setitem(
        DEFAULT_TEMPLATES, "translate", "{source_language}{target_language}{source}"
    )
    del config["model"], config["train"]["task"]
    with pytest.raises(UserError, match=r"train\.task was translate, and is now pretrain"):
        minillama.train(config, ["train.task=pretrain"])
    minillama.train(config)
    assert_identical(load_final_weights(run), expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=11", "train.steps was 12, and is now 11"),
        ("train.batch_size=2", "ranks was 4, and is now 2"),
        ('data.character_map={"é"="e"}', "data.character_map.x was z, and is now not set"),
        ("data.packing=documents", "data.packing was stream, and is now documents"),
        ("sources.more.files=more.txt", "sources.more was added"),
        ("train.lrr=1", "did you mean train.lr?"),
        ("train=1", "train: must be a table"),
    ],
)
def test_explicit_change_is_refused_by_train_and_reported_by_dry_run(
    config, override, message, capsys
):
    train_until(2, config, "data.stride=16", 'data.character_map={"é"="e", x="z"}')
    with pytest.raises(UserError) as raised:
        minillama.train(config, [override])
    assert message in str(raised.value)
    try:
        dry_run(config, [override])
    except UserError as error:  # the config is invalid for a new run too
        print(error, file=sys.stderr)
    assert re.search(f"{re.escape(message)}|nothing matches 'more.txt'", capsys.readouterr().err)


def test_one_changed_file_among_many_is_named(config, run):
    train_until(1, config)
    record = json.loads((run / "run.json").read_text())
    corpus = prepare_run(config).corpus
    digests = {f"{index}.txt": f"{index:064}" for index in range(100_000)}  # minutes if quadratic
    record |= {"file_digests": {"story": digests}, "token_digests": {"story": ""}}
    corpus.text.file_digests["story"] = digests | {"99999.txt": "changed"}
    with pytest.raises(UserError, match=r"has changed: 99999\.txt was edited\n"):
        check_corpus(load_config(config), corpus, record)


def test_special_ids_are_inherited_key_by_key(config, run):
    train_until(2, config, "tokenizer.special_ids={ pad_id = -1, eos_id = 7 }")
    minillama.train(config, ["tokenizer.special_ids.pad_id=-1"])
    assert read_recorded_config(run)["tokenizer"]["special_ids"]["eos_id"] == 7


def test_removed_source_is_refused(config, tmp_path):
    (tmp_path / "more.txt").write_bytes(generate_story(1).encode())
    train_until(2, config, f"sources.more.files={tmp_path / 'more.txt'}")
    with pytest.raises(UserError, match=r"sources\.more was removed"):
        minillama.train(config)


def test_original_config_resumes_after_smaller_micro_batches(config, run):
    train_until(2, config)
    train_until(4, config, "train.batch_size=2", "train.accumulation=2")
    minillama.train(config)
    assert read_recorded_config(run)["train"]["accumulation"] == 1


def test_resume_from_inherits_no_machine_settings(config, run, tmp_path):
    cache, other = str(tmp_path / "cache"), tmp_path / "other"
    del config["train"]["lr"]
    train_until(2, config, "train.lr=0.02", "run.tensorboard=true", f"data.cache_dir={cache}")
    del config["run"]["device"]
    train_until(3, config)
    recorded = read_recorded_config(run)
    assert (recorded["run"]["tensorboard"], recorded["data"]["cache_dir"]) == (True, cache)
    assert recorded["run"]["device"] == "auto"

    config["run"] |= {"dir": str(other), "device": "cpu"}
    train_until(5, config, f"run.resume_from={run}")
    minillama.train(config)
    recorded = read_recorded_config(other)
    assert (recorded["run"]["tensorboard"], recorded["data"]["cache_dir"]) == (False, None)
    assert (recorded["run"]["dir"], recorded["run"]["resume_from"]) == (str(other), None)
    assert (recorded["train"]["lr"], (other / "tensorboard").exists()) == (0.02, False)


def test_prepare_and_dry_run_match_resumed_train(config, run, tmp_path, capsys):
    del config["train"]["lr"]
    train_until(2, config, "data.stride=16", "train.lr=0.02")
    train_until(3, config)
    train_log = capsys.readouterr().err
    (run / "checkpoints" / "step-3" / "state.json").write_text("damaged")
    before = snapshot_files(run)
    with override_defaults(CHANGED_DEFAULTS):
        assert dry_run(config) in train_log
        assert prepare_run(config).summary == json.loads(before[run / "data-summary.json"])
    script = "import sys; sys.modules['torch'] = None; import minillama.cli as c; exit(c.main())"
    path = write_config(config, tmp_path / "c.toml")
    subprocess.run([sys.executable, "-c", script, "prepare", "--config", path], check=True)
    assert snapshot_files(run) == before


def test_prepare_with_changed_setting_warns_and_inherits_nothing(config, capsys):
    expected = prepare_run(config, ["tokenizer.vocab_size=300"]).summary
    train_until(2, config, "data.stride=16")
    assert prepare_run(config, ["tokenizer.vocab_size=300"]).summary == expected
    assert "tokenizer.vocab_size was 320" in capsys.readouterr().err


def test_invalid_config_creates_no_directory(config, run):
    with pytest.raises(UserError, match="unknown key"):
        minillama.train(config, ["train.lrr=1"])
    assert not run.exists()
