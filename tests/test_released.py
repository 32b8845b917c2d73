"""Runs saved by released versions still load and resume.

Each archive contains runs that its release interrupted at step 6 of 10, the logits that it computed
from their models, and the final weights of the same runs without the interruption.
"""

import json
import tarfile
import zlib
from pathlib import Path

import pytest
import torch
from changed_defaults import override_defaults
from safetensors.torch import load_file
from support import load_final_weights, run_command, snapshot_files

import minillama
from minillama import UserError
from minillama.config import Config, TrainConfig
from minillama.config_loading import load_config
from minillama.formats import migrations
from minillama.formats.model_config import read_record
from minillama.training.checkpoints import open_checkpoint
from minillama.training.plan import Plan

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))
RUN, CHECKPOINT = Path("runs/muon"), Path("runs/muon/checkpoints/step-6")


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name)
def extracted_archive(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_resumes_to_released_weights(config, optimizer="muon", overrides=()):
    steps = []
    result = minillama.train(config, overrides, callbacks=[lambda e: steps.append(e["step"])])
    assert min(steps) == 7
    expected = load_file(f"{optimizer}-final.safetensors")
    torch.testing.assert_close(load_final_weights(result.run_dir), expected, rtol=0, atol=1e-4)


def edit_stored_config(edit):
    """Apply `edit` to the config in run.json and state.json, and keep the checksum valid."""
    record = json.loads((RUN / "run.json").read_text())
    state = json.loads((CHECKPOINT / "state.json").read_text())
    edit(record["config"])
    edit(state["run"]["config"])
    del state["checksum"]
    state["checksum"] = zlib.crc32(json.dumps(state, sort_keys=True).encode())
    (RUN / "run.json").write_text(json.dumps(record))
    (CHECKPOINT / "state.json").write_text(json.dumps(state))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_released_run_loads_and_resumes(optimizer):
    logits = minillama.load(f"runs/{optimizer}", device="cpu").model(torch.arange(100, 108)[None])
    torch.testing.assert_close(logits, load_file(f"{optimizer}-logits.safetensors")["logits"])
    assert_resumes_to_released_weights(f"{optimizer}.toml", optimizer)
    saved = json.loads(Path(f"runs/{optimizer}/run.json").read_text())
    assert saved["format_version"] == migrations.FORMAT_VERSION


def test_released_run_continues_and_is_scored_after_a_file_is_added():
    edit_stored_config(lambda config: config["sources"]["story"].update(files=["story*.txt"]))
    expected = minillama.evaluate(RUN, memorisation=False)
    Path("story-2.txt").write_text("The end. " * 500)
    assert minillama.evaluate(RUN, memorisation=False) == expected
    result = minillama.train("muon.toml", {"train.steps": 20})
    assert (result.steps, result.best["val_loss"] < expected["loss"]) == (20, True)


@pytest.mark.parametrize("config", ["muon.toml", RUN / "config.toml"], ids=str)
def test_released_run_resumes_after_defaults_change(config):
    defaults = {"schedule": "wsd", "momentum": 0.5, "embedding_factor": 3.0, "weight_decay": 0.9}
    with override_defaults({TrainConfig: defaults}):
        assert load_config("muon.toml").train.weight_decay == 0.9
        assert_resumes_to_released_weights(config)


def test_upgraded_record_has_every_current_key():
    """A failure means that a new or renamed setting lacks its line in migrations.py."""
    for record in (read_record(RUN / "run.json"), open_checkpoint(CHECKPOINT).state.run):
        assert Config(**record["config"]).model_dump() == record["config"]
        assert record["plan"].keys() == Plan.model_fields.keys()
        assert record["config"]["data"]["test"] == 0


def test_renamed_settings_resume_from_old_record_and_old_config(monkeypatch):
    def restore_old_names(config):
        config["train"]["old_lr"] = config["train"].pop("lr")
        config["sources"]["story"]["old_weight"] = config["sources"]["story"].pop("weight")

    edit_stored_config(restore_old_names)
    path = RUN / "config.toml"
    text = path.read_text().replace("\nlr =", "\nold_lr =").replace("\nweight =", "\nold_weight =")
    path.write_text(text)
    version = migrations.FORMAT_VERSION + 1
    renames = [
        (version, "config.train", "old_lr", "lr"),
        (version, "config.sources.*", "old_weight", "weight"),
    ]
    monkeypatch.setattr(migrations, "RENAMED_KEYS", migrations.RENAMED_KEYS + renames)
    with pytest.raises(UserError, match=r"train\.lr was 0\.01, and is now 0\.5"):
        minillama.train(path, ["train.old_lr=0.5"])
    assert_resumes_to_released_weights(path)


@pytest.mark.parametrize("table", ["train", "model"])
def test_unknown_stored_setting_is_named_and_is_not_damage(table, capsys):
    edit_stored_config(lambda config: config[table].update(future_setting=1))
    older = CHECKPOINT.with_name("step-3")  # an intact checkpoint that must not be resumed instead
    Path("runs/adamw/checkpoints/step-6").rename(older)
    before = snapshot_files(RUN)
    commands = [["train", "--config", "muon.toml"], ["prepare", "--config", "muon.toml"]]
    for command in commands + [["eval", "--model", RUN]] * (table == "train"):
        message = run_command(capsys, *command, status=2).err
        assert f"{table}.future_setting" in message
        assert "damaged" not in message
    assert snapshot_files(RUN) == before
