"""Fault injection in real processes: SIGKILL, and limits on disk and memory."""

import ctypes
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import (
    ROOT,
    assert_matches_uninterrupted_run,
    generate_story,
    read_log,
    run_script,
    snapshot_files,
    train_until,
    write_config,
)

import minillama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux resource limits")


@pytest.mark.parametrize(
    "kill_count",
    [pytest.param(4, marks=pytest.mark.slow), pytest.param(50, marks=pytest.mark.exhaustive)],
)
def test_random_sigkills_resume_bit_identically(config, text_file, tmp_path, kill_count):
    text_file.write_bytes(generate_story(0, 20_000).encode())
    config["model"]["dropout"] = 0.1
    config["train"] |= {"steps": 40 * kill_count, "checkpoint_every": 3, "eval_every": 7}
    config["train"]["eval_tokens"] = 1000
    run, cache, rng = (
        Path(config["run"]["dir"]),
        tmp_path / ".minillama-cache",
        random.Random(kill_count),
    )
    command = [sys.executable, ROOT / "train.py", "--config", write_config(config, tmp_path / "c")]

    def has_modified_file(directory, pattern, since):
        try:
            return any(path.stat().st_ctime > since for path in directory.glob(pattern))
        except FileNotFoundError:  # renamed since the glob
            return False

    triggers = {  # the condition to wait for, and the maximum delay after it
        "prepare": (lambda since: has_modified_file(cache, "*/.*.partial", since), 0.005),
        "save": (lambda since: has_modified_file(run, "checkpoints/.*.partial", since), 0.005),
        "any": (lambda since: has_modified_file(run, "metrics.jsonl", since), 0.2),
    }
    for index in range(kill_count):
        prepared = any(cache.glob("tokens/[!.]*/tokens.json"))
        during_prepare = index < max(1, kill_count // 8) and not prepared
        is_triggered, max_delay = triggers[
            "prepare" if during_prepare else ("any", "save")[index % 2]
        ]
        started = time.time()
        if index == kill_count * 3 // 4:  # the remaining kills are during a continuation
            steps = minillama.train(config).steps
            command.append(f"train.steps={2 * steps}")
            started = time.time()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not is_triggered(started):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, max_delay))
            process.kill()
        assert process.returncode == -9
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert not list(run.glob("checkpoints/*damaged*"))
    minillama.train(config, {"run.dir": f"{run}-reference"})
    assert_matches_uninterrupted_run(config, command[-1])


def make_limit_setter(name, amount):
    import resource

    return lambda: resource.setrlimit(getattr(resource, name), (amount, amount))


def drop_permission_override():
    if os.geteuid() == 0:
        pr_capbset_drop, cap_dac_override = 24, 1
        ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override)


@pytest.mark.parametrize("fault", ["file size limit", "read-only"])
def test_unwritable_checkpoint_preserves_previous_one(config, tmp_path, fault):
    config["train"] |= {"checkpoint_every": 4, "keep_checkpoints": 1}
    train_until(4, config)
    checkpoints = Path(config["run"]["dir"]) / "checkpoints"
    before = snapshot_files(checkpoints)
    checkpoints.chmod(0o555 if fault == "read-only" else 0o755)
    # The weights fit under this limit, and the optimizer's state does not.
    restrict = (
        drop_permission_override
        if fault == "read-only"
        else make_limit_setter("RLIMIT_FSIZE", 150_000)
    )
    process = run_script(
        "train.py", "--config", write_config(config, tmp_path / "c"), preexec_fn=restrict
    )
    checkpoints.chmod(0o755)
    assert process.returncode == 2, process.stderr
    assert "cannot save step 8" in process.stderr
    assert snapshot_files(checkpoints) == before
    minillama.train(config)
    assert_matches_uninterrupted_run(config)


@pytest.mark.slow
def test_out_of_memory_error_suggests_overrides_that_resume(config, tmp_path):
    config["model"] |= {"ffn_dim": 16_384, "num_layers": 1}
    config["train"] |= {"steps": 2, "batch_size": 8, "accumulation": 16, "eval_tokens": 100}
    train_until(1, config)
    script = """
import resource, sys, psutil, torch._dynamo, minillama.training.session
from minillama.cli import main
limit = psutil.Process().memory_info().data + 900_000_000
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
sys.exit(main(sys.argv[1:]))
"""
    command = [
        sys.executable,
        "-c",
        script,
        "train",
        "--config",
        write_config(config, tmp_path / "c"),
    ]
    too_large = ["train.batch_size=128", "train.accumulation=1"]
    process = subprocess.run([*command, *too_large], capture_output=True, text=True)
    assert process.returncode == 2, process.stderr
    suggested_overrides = re.search("out of memory.* add: (.*)", process.stderr)[1].split()
    assert suggested_overrides == ["train.batch_size=64", "train.accumulation=2"]
    assert [
        entry["step"]
        for entry in read_log(
            minillama.train(config, suggested_overrides).run_dir, required_key="loss"
        )
    ] == [1, 2]


@pytest.mark.slow
def test_memory_is_constant_over_5000_steps(config, tmp_path):
    config["train"] |= {"steps": 5000, "eval_every": 50, "checkpoint_every": 100, "log_every": 10}
    # In a new process: in this one, RSS would grow as pages freed by earlier tests are reused.
    script = """
import sys, psutil, minillama
rss = lambda entry: print(entry["step"], psutil.Process().memory_info().rss)
minillama.train(sys.argv[1], callbacks=[rss])
"""
    command = [sys.executable, "-c", script, write_config(config, tmp_path / "c")]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    rss_by_step = dict(map(int, line.split()) for line in lines)
    assert rss_by_step[5000] - rss_by_step[1000] < 5_000_000
