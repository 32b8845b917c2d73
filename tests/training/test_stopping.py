"""Every way in which a run can be ended from outside saves a checkpoint first."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    ROOT,
    assert_matches_uninterrupted_run,
    find_last_checkpoint,
    read_log,
    write_config,
)

import minillama

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


@pytest.mark.parametrize(("step", "key"), [(6, "loss"), (6, "val_loss"), (12, "loss")])
@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_callback_error_is_raised_after_a_checkpoint(config, step, key, error):
    def fail_at_step(entry):
        if entry["step"] == step and key in entry:
            raise error

    config["train"]["eval_every"] = 3
    with pytest.raises(error):
        minillama.train(config, callbacks=[fail_at_step])
    assert find_last_checkpoint(config["run"]["dir"]).name == f"step-{step}"
    minillama.train(config)
    assert_matches_uninterrupted_run(config)


@needs_posix
@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN], ids=["default", "nohup"])
def test_sighup_saves_a_checkpoint_unless_it_is_ignored(config, handler):
    def send_sighup(entry):
        if entry["step"] == 5 and signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
            signal.raise_signal(signal.SIGHUP)

    previous_handler = signal.signal(signal.SIGHUP, handler)
    try:
        minillama.train(config, callbacks=[send_sighup])
    except minillama.Interrupted as interrupt:
        assert interrupt.signal_number == signal.SIGHUP
    finally:
        assert signal.signal(signal.SIGHUP, previous_handler) == handler
    expected = "step-5" if handler == signal.SIG_DFL else "step-12"
    assert find_last_checkpoint(config["run"]["dir"]).name == expected


@needs_posix
@pytest.mark.slow
@pytest.mark.parametrize("channel", ["pipe", "terminal"])
def test_closed_log_saves_a_checkpoint(config, tmp_path, channel):
    config["train"] |= {"steps": 10**6, "eval_every": 20, "checkpoint_every": 0}
    command = [sys.executable, ROOT / "train.py", "--config", write_config(config, tmp_path / "c")]
    reader, writer = os.pipe() if channel == "pipe" else os.openpty()
    with subprocess.Popen(command, stdout=writer, stderr=writer) as process:
        os.close(writer)
        with os.fdopen(reader, "rb") as log:
            next(line for line in log if b"validation loss" in line)
    run = Path(config["run"]["dir"])
    assert process.returncode == (141 if channel == "pipe" else 2)
    assert find_last_checkpoint(run).name == f"step-{read_log(run)[-1]['step']}"
