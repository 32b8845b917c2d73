import errno
import gc
import json
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import (
    ROOT,
    assert_matches_uninterrupted_run,
    find_last_checkpoint,
    generate_story,
    read_log,
    run_script,
    snapshot_files,
    train_until,
    write_config,
)

import minillama
from minillama import UserError
from minillama.tokenizer import Tokenizer


@pytest.fixture
def run(config):
    config["model"]["dropout"] = 0.1
    config["train"] |= {"checkpoint_every": 4, "eval_every": 3}
    return Path(config["run"]["dir"])


def list_checkpoint_names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("fp32", "adamw"), ("bf16", "muon"), ("fp16", "adamw")]
)
def test_resume_is_bit_identical(config, run, precision, optimizer):
    config["run"]["precision"], config["train"]["optimizer"] = precision, optimizer
    train_until(2, config)
    train_until(7, config)
    minillama.train(config)
    assert_matches_uninterrupted_run(config)


def test_resume_restores_fp16_loss_scale(config, run, monkeypatch):
    def read_loss_scale_state():
        state = json.loads((find_last_checkpoint(run) / "state.json").read_text())
        return state["loss_scale"], state["steps_at_scale"]

    with monkeypatch.context() as patch:
        patch.setattr("minillama.training.optimizers._INITIAL_LOSS_SCALE", 8.0)
        train_until(5, config, "run.precision=fp16")
    assert read_loss_scale_state() == (8, 5)
    minillama.train(config, ["run.precision=fp16"])
    assert read_loss_scale_state() == (8, 12)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_resume_after_sigterm_sigint_and_sigkill(config, run, tmp_path, compiled):
    config["run"]["compile"] = compiled
    config["train"] |= {"steps": 400, "checkpoint_every": 25, "eval_every": 40}  # about 4 epochs
    args = ["--config", write_config(config, tmp_path / "c.toml")]
    metrics = run / "metrics.jsonl"
    for signal_number, line_count, exit_status in [
        (signal.SIGTERM, 30, 143),
        (signal.SIGKILL, 140, -9),
        (signal.SIGINT, 220, 130),
    ]:
        with (
            (tmp_path / "log").open("w") as log,
            subprocess.Popen([sys.executable, ROOT / "train.py", *args], stderr=log) as process,
        ):
            while process.poll() is None and not (
                metrics.exists() and metrics.read_text().count("\n") > line_count
            ):
                time.sleep(0.005)
            process.send_signal(signal_number)
        assert process.returncode == exit_status
        assert "Traceback" not in (tmp_path / "log").read_text()
        if signal_number != signal.SIGKILL:
            assert find_last_checkpoint(run).name == f"step-{read_log(run)[-1]['step']}"
    with metrics.open("a") as log:
        log.write('{"step": 2')  # a partial line, as after SIGKILL during a write
    assert "resuming from" in run_script("train.py", *args).stderr
    assert_matches_uninterrupted_run(config)


def test_pruning_keeps_latest_checkpoints_and_foreign_directories(config, run):
    train_until(1, config)
    (run / "checkpoints" / "step-0").mkdir()
    (run / "checkpoints" / "step-0" / "notes.txt").write_text("mine")
    minillama.train(config, ["train.checkpoint_every=1", "train.keep_checkpoints=2"])
    assert list_checkpoint_names(run) == ["step-0", "step-11", "step-12"]


def test_checkpoint_minutes_triggers_saves(config, run):
    minillama.train(config, ["train.checkpoint_every=0", "train.checkpoint_minutes=1e-9"])
    assert list_checkpoint_names(run) == ["step-10", "step-11", "step-12"]


@pytest.mark.parametrize("failure_count", [3, 1000])
def test_checkpoint_survives_a_windows_sharing_violation(
    config, run, monkeypatch, capsys, failure_count
):
    failures, replace = iter(range(failure_count)), os.replace

    def replace_unless_locked(source, destination):
        if str(destination).endswith("step-8") and next(failures, None) is not None:
            error = PermissionError(errno.EACCES, "Access is denied", str(source))
            error.winerror = 5
            raise error
        replace(source, destination)

    config["train"]["checkpoint_every"] = 4
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_unless_locked)
        patch.setattr("minillama.atomic._LOCK_RETRY_DELAYS", [0] * 5)
        if failure_count > 5:
            with pytest.raises(OSError, match="step-8: another program holds it open"):
                minillama.train(config)
            patch.undo()
        minillama.train(config)
    assert ("step-8\n" in capsys.readouterr().err.partition("resuming")[2]) == (failure_count > 5)
    assert_matches_uninterrupted_run(config)


def test_failed_save_preserves_previous_checkpoint(config, run, monkeypatch):
    config["train"] |= {"keep_checkpoints": 1, "eval_every": 0}
    train_until(4, config)
    before, real_fsync = snapshot_files(run / "checkpoints"), os.fsync

    def make_failing_fsync(name):
        def fsync(descriptor):
            path = run / "checkpoints" / ".step-8.partial" / name
            if path.exists():
                raise OSError(errno.ENOSPC, "No space left on device")
            real_fsync(descriptor)

        return fsync

    for path in before:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "fsync", make_failing_fsync(path.name))
            minillama.train(config)
        assert snapshot_files(run / "checkpoints") == before
    shutil.copytree(run / "checkpoints" / "step-4", run / "checkpoints" / ".step-9.partial")
    minillama.train(config)
    assert list_checkpoint_names(run) == ["step-12"]
    assert_matches_uninterrupted_run(config)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "state.json", "tokenizer.json"]
)
def test_damaged_checkpoint_is_reported_renamed_and_skipped(config, run, capsys, name):
    train_until(9, config)
    path = run / "checkpoints" / "step-9" / name
    path.write_bytes(path.read_bytes()[:-4] + b"junk")
    minillama.train(config)
    log = capsys.readouterr().err
    assert name in log
    assert f"resuming from {run / 'checkpoints' / 'step-8'}" in log
    assert "step-9.damaged-1" in list_checkpoint_names(run)
    assert_matches_uninterrupted_run(config)


@pytest.mark.parametrize("name", ["state.json", "optimizer.safetensors"])
def test_read_error_is_not_damage(config, run, name):
    train_until(9, config)
    path = run / "checkpoints" / "step-9" / name
    path.rename(run / name)
    path.mkdir()  # reading it fails, even for root
    with pytest.raises(OSError, match=name):
        minillama.train(config)
    assert list_checkpoint_names(run) == ["step-4", "step-8", "step-9"]


def test_edited_state_file_fails_checksum(config, run, capsys):
    train_until(9, config)
    path = run / "checkpoints" / "step-9" / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 10}))
    minillama.train(config)
    assert "state.json has been altered" in capsys.readouterr().err
    assert_matches_uninterrupted_run(config)


def test_checkpoints_are_never_unpickled(config, run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    train_until(2, config)
    assert {path.suffix for path in snapshot_files(run / "checkpoints")} == {
        ".json",
        ".safetensors",
        ".md",
        ".py",
    }
    for path in run.rglob("*.safetensors"):
        path.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match=r"every checkpoint .* is damaged"):
        minillama.train(config)
    with pytest.raises(UserError, match="cannot read"):
        minillama.load(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "override",
    [
        "train.lr=0.5",
        "train.steps=9",
        "train.batch_size=8",
        "run.seed=1",
        "model.hidden_dim=64",
        "tokenizer.vocab_size=300",
        "data.stride=1",
        "sources.story.drop_blank_lines=true",
    ],
)
def test_resume_refuses_changed_setting(config, run, override):
    train_until(4, config)
    before = snapshot_files(run)
    with pytest.raises(UserError, match=f"{override.split('=')[0]}.* was "):
        minillama.train(config, [override])
    assert snapshot_files(run) == before


def test_resume_refuses_changed_text(config, run, text_file):
    train_until(4, config)
    text_file.write_bytes(generate_story(1).encode())
    with pytest.raises(UserError, match=r"sources\.story has changed: .*story\.txt was edited"):
        minillama.train(config)


def test_resume_refuses_replaced_tokenizer(config, run, tmp_path):
    path = tmp_path / "tokenizer.json"
    config["tokenizer"] = {"path": str(path)}
    path.write_bytes(Tokenizer.train([generate_story(0)], 300).definition.encode())
    train_until(2, config)
    train_until(4, config)
    path.write_bytes(Tokenizer.train([generate_story(0).upper()], 300).definition.encode())
    with pytest.raises(UserError, match=r"tokenizer\.path: .* is not the tokenizer"):
        minillama.train(config)


def test_resume_after_move_with_different_micro_batch_size(config, run, text_file, tmp_path):
    train_until(4, config)
    gc.collect()  # the interrupted run leases its cache entries, which Windows would not delete
    shutil.rmtree(tmp_path / ".minillama-cache")
    moved, text = run.rename(tmp_path / "moved"), text_file.rename(tmp_path / "moved.txt")
    minillama.train(
        config,
        [
            f"run.dir={moved}",
            f"sources.story.files={text}",
            "train.batch_size=2",
            "train.accumulation=2",
            "train.eval_every=1",
        ],
    )
    assert [entry["step"] for entry in read_log(moved, required_key="loss")] == list(range(1, 13))


@pytest.mark.parametrize("checkpoints_deleted", [False, True])
def test_train_finished_run_prints_extend_hint(config, run, capsys, checkpoints_deleted):
    first = minillama.train(config)
    if checkpoints_deleted:
        shutil.rmtree(run / "checkpoints")
    before = snapshot_files(run)
    assert minillama.train(config) == minillama.train(run / "config.toml") == first
    log = capsys.readouterr().err
    assert "has already finished" in log
    if checkpoints_deleted:
        with pytest.raises(UserError, match="no checkpoint left"):
            minillama.train(config, ["train.steps=24"])
    assert snapshot_files(run) == before
    extended = minillama.train(config, shlex.split(log.rpartition(": ")[2]))
    assert extended.best["val_loss"] < first.best["val_loss"]
    assert (extended.run_dir == run) != checkpoints_deleted


def test_finished_run_with_damaged_model_names_its_checkpoint(config, run):
    minillama.train(config)
    (run / "model" / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match=r"model is damaged(?s:.*)step-12"):
        minillama.train(config)


def test_crash_after_last_checkpoint_is_marked_finished_on_rerun(config, run):
    with pytest.raises(ZeroDivisionError):
        minillama.train(config, callbacks=[lambda entry: "text" in entry and 1 / 0])
    assert not json.loads((run / "run.json").read_text())["finished"]
    minillama.train(config)
    assert json.loads((run / "run.json").read_text())["finished"]


def test_init_sets_shape_and_is_not_needed_to_resume(config, run, trained_run, tmp_path):
    base = shutil.copytree(trained_run / "model", tmp_path / "base")
    config["model"] = {"init": str(base)}
    with pytest.raises(UserError, match=r"model\.hidden_dim is 64, but model\.init has 32"):
        minillama.train(config, ["model.hidden_dim=64"])
    train_until(4, config)
    shutil.rmtree(base)
    minillama.train(config)
    assert read_log(run, required_key="loss")[0]["loss"] < 1.5


def test_train_does_not_overwrite_foreign_files(config, run):
    run.mkdir()
    (run / "config.toml").write_text("mine")
    with pytest.raises(UserError, match=r"would overwrite its config\.toml"):
        minillama.train(config)
    (run / "config.toml").rename(run / "notes.txt")
    minillama.train(config)
    assert (run / "notes.txt").read_text() == "mine"


def test_concurrent_train_in_same_directory_is_refused(config, run, tmp_path):
    path, attempts = write_config(config, tmp_path / "c.toml"), []
    minillama.train(
        config,
        callbacks=[lambda _: attempts or attempts.append(run_script("train.py", "--config", path))],
    )
    assert attempts[0].returncode == 2
    assert "another process is training" in attempts[0].stderr
