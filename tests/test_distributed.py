"""Distributed training in real processes, started by torchrun, over the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from support import (
    ROOT,
    assert_identical,
    build_fine_tuning_config,
    build_pairs_config,
    find_last_checkpoint,
    generate_story,
    load_final_weights,
    read_log,
    train_until,
    write_config,
)

import minillama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tested only on Linux")


@contextmanager
def launch_torchrun(config, directories, process_count=2, environments=({}, {})):
    """Start a node in each directory, with its output in `log` there, and yield the processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        nodes = []
        for node_rank, directory in enumerate(directories):
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                f"--nnodes={len(directories)}",
            ]
            command += [f"--node-rank={node_rank}", f"--nproc-per-node={process_count}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "train.py"]
            command += ["--config", write_config(config, directory / "config.toml")]
            log = stack.enter_context((directory / "log").open("w"))
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            environment |= environments[node_rank]
            node = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, env=environment)
            nodes.append(stack.enter_context(node))
            stack.callback(node.terminate)
        yield nodes


def train_distributed(rank_count, config, directory):
    with launch_torchrun(config, [directory], rank_count) as (node,):
        assert node.wait(300) == 0, (directory / "log").read_text()
    return (directory / "log").read_text()


def wait_for_step(step, run, node):
    while (
        not (run / "metrics.jsonl").exists()
        or (run / "metrics.jsonl").read_text().count("\n") < step
    ):
        assert node.poll() is None
        time.sleep(0.01)


def find_worker(node, rank):
    return next(
        p for p in psutil.Process(node.pid).children() if p.environ().get("RANK") == str(rank)
    )


def assert_matches_single_process(run, config, accumulation):
    overrides = [f"run.dir={run}-single", f"train.accumulation={accumulation}", "run.compile=false"]
    reference = minillama.train(config, overrides).run_dir
    torch.testing.assert_close(
        load_final_weights(run), load_final_weights(reference), rtol=0, atol=2e-5
    )
    for actual, expected in zip(read_log(run), read_log(reference), strict=True):
        for key in expected.keys() - {"tokens_per_second", "elapsed_seconds"}:
            assert actual[key] == pytest.approx(expected[key], rel=1e-4), key


def test_two_ranks_match_single_process_with_double_accumulation(tmp_path):
    base = build_pairs_config(tmp_path, 300)
    minillama.train(base, ["train.steps=1"])
    # Packed examples give unequal target counts, and validation sets of a single sequence.
    config = build_fine_tuning_config(
        base, accumulation=2, batch_size=2, eval_every=4, optimizer="muon"
    )
    config["model"]["dropout"] = 0.1
    log = train_distributed(2, config, tmp_path)
    assert log.count("finished.") == log.count("step 4: validation loss") == 1
    assert_matches_single_process(Path(config["run"]["dir"]), config, 4)


@pytest.mark.slow
def test_resume_with_different_rank_and_node_counts(config, tmp_path):
    """One process, then two nodes without a shared file system, then one process again."""
    config["train"] |= {"steps": 150, "accumulation": 2, "eval_every": 50, "lr": 1e-4}
    config["run"]["dir"], config["sources"]["story"]["files"] = "runs/a", "story.txt"
    directories = [tmp_path, tmp_path / "other"]
    directories[1].mkdir()
    (directories[1] / "story.txt").write_bytes(generate_story(0).encode())
    run = tmp_path / "runs" / "a"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        train_until(3, config)
        with launch_torchrun(config, directories, process_count=1) as nodes:
            wait_for_step(6, run, nodes[0])
            find_worker(nodes[1], rank=1).send_signal(signal.SIGTERM)
            assert all(node.wait(60) for node in nodes)
        step = read_log(run)[-1]["step"]
        assert find_last_checkpoint(run).name == f"step-{step}"
        assert f"stopped at step {step} and saved" in (tmp_path / "log").read_text()
        assert "keeps its global batch size of 8" in (tmp_path / "log").read_text()
        assert [path.name for path in (directories[1] / "runs").iterdir()] == [".minillama-cache"]
        minillama.train(config)
        assert_matches_single_process(run, config, 2)


@pytest.mark.slow
def test_killed_rank_ends_job_and_resume_is_bit_identical(config, tmp_path):
    config["model"]["dropout"] = 0.1
    config["train"] |= {"steps": 150, "checkpoint_every": 10}
    run = Path(config["run"]["dir"])
    with launch_torchrun(config, [tmp_path], 3) as (node,):
        wait_for_step(25, run, node)
        find_worker(node, rank=2).kill()
        assert node.wait(60)
    assert "cannot communicate with another rank" in (tmp_path / "log").read_text()
    assert "resuming from" in train_distributed(3, config, tmp_path)
    config["run"]["dir"] += "-reference"
    train_distributed(3, config, tmp_path)
    assert_identical(load_final_weights(run), load_final_weights(config["run"]["dir"]))


@pytest.mark.slow
def test_nodes_with_different_data_are_refused(config, tmp_path):
    config["run"]["dir"], config["sources"]["story"]["files"] = "runs/a", "story.txt"
    directories = [tmp_path, tmp_path / "other"]
    directories[1].mkdir()
    (directories[1] / "story.txt").write_bytes(generate_story(1).encode())
    with launch_torchrun(config, directories, process_count=1) as nodes:
        assert all(node.wait(120) for node in nodes)
    assert all(
        "rank 1 has different data" in (directory / "log").read_text() for directory in directories
    )


@pytest.mark.slow
def test_compiled_ranks_agree_on_calibrated_steps(config, tmp_path):
    del config["train"]["steps"]
    config["run"]["compile"] = True
    config["train"] |= {"minutes": 0.005, "activation_checkpointing": True}
    assert "fp32, compiled" in train_distributed(2, config, tmp_path)
    recorded = tomllib.loads(Path(config["run"]["dir"], "config.toml").read_text())
    config["train"]["timing"] = recorded["train"]["timing"]
    assert_matches_single_process(Path(config["run"]["dir"]), config, 2)


@pytest.mark.slow
def test_automatic_settings_and_noise_do_not_depend_on_ranks(config, tmp_path):
    del config["model"]
    config["train"] = {"steps": 10, "log_every": 1, "softmax_samples": 20, "token_split": 0.1}
    train_distributed(2, config, tmp_path)
    runs = [
        Path(config["run"]["dir"]),
        minillama.train(config, {"run.dir": tmp_path / "one"}).run_dir,
    ]
    settings = [tomllib.loads((run / "config.toml").read_text()) | {"run": None} for run in runs]
    assert settings[0] == settings[1]
    losses = [[entry["loss"] for entry in read_log(run, required_key="lr")] for run in runs]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.slow
def test_node_without_compiler_does_not_deadlock(config, tmp_path):
    config["run"]["compile"] = True
    (tmp_path / "other").mkdir()
    without_compiler = {"CXX": "no-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    with launch_torchrun(
        config, [tmp_path, tmp_path / "other"], 1, [{}, without_compiler]
    ) as nodes:
        assert [node.wait(200) for node in nodes] == [0, 0]
    assert "torch.compile failed" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_gradients_are_all_reduced_once_per_step(config, tmp_path):
    script = """
import sys, minillama, torch.distributed as dist
all_reduces, all_reduce = [], dist.all_reduce
def count_gradient_all_reduce(tensor, **options):
    if tensor.numel() > 10:  # the others hold a few counters
        all_reduces.append(1)
    all_reduce(tensor, **options)
dist.all_reduce = count_gradient_all_reduce
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=int(sys.argv[3]), world_size=2)
counts = []
minillama.train(sys.argv[1], callbacks=[lambda e: "loss" in e and counts.append(len(all_reduces))])
print(*(after - before for before, after in zip(counts, counts[1:])))
dist.destroy_process_group()
"""
    config["train"] |= {"accumulation": 3, "steps": 4}
    command = [
        sys.executable,
        "-c",
        script,
        write_config(config, tmp_path / "c"),
        tmp_path / "store",
    ]
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen([*command, "1"], env=environment):
        main_rank = subprocess.run([*command, "0"], env=environment, capture_output=True, text=True)
    assert main_rank.stdout.split() == ["1"] * 3, main_rank.stderr


def test_connection_error_at_startup_keeps_its_cause(config, monkeypatch):
    environment = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (environment | {"GLOO_SOCKET_IFNAME": "no-such-interface"}).items():
        monkeypatch.setenv(name, value)
    initialize, store = torch.distributed.init_process_group, torch.distributed.HashStore()
    monkeypatch.setattr(  # with no rendezvous, so that the other rank is not needed
        torch.distributed,
        "init_process_group",
        lambda backend: initialize(backend, store=store, rank=0, world_size=2),
    )
    with pytest.raises(ConnectionError, match=r"(?s)no-such-interface.*set GLOO_SOCKET_IFNAME"):
        minillama.train(config)
