"""Worker processes, and Ctrl-C during each stage of `prepare`."""

import os
import random
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from support import generate_story, write_config

from minillama import UserError, sentencepiece_model
from minillama.config import TokenizerConfig
from minillama.data.parallel import call_in_process, run_in_processes


def test_worker_exit_raises_error_with_status():
    with pytest.raises(UserError, match="exited with status 3"):
        list(run_in_processes([partial(os._exit, 3), partial(bytes, 1), partial(bytes, 2)], 2))


def test_worker_error_before_input_ends_is_raised():
    with pytest.raises(TypeError, match="has no len"):
        call_in_process(len, (str(number) for number in range(100_000)))


def test_interrupt_during_sentencepiece_training_is_not_reported_as_failure():
    def iterate_texts():
        yield generate_story(0, 10)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sentencepiece_model.train(iterate_texts(), TokenizerConfig())


@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
@pytest.mark.parametrize(
    "repeat_count",
    [pytest.param(1, marks=pytest.mark.slow), pytest.param(15, marks=pytest.mark.exhaustive)],
)
def test_interrupt_in_each_stage_exits_cleanly(config, text_file, tmp_path, repeat_count):
    text_file.write_bytes("".join(generate_story(seed, 20_000) for seed in range(6)).encode())
    script = """
import signal, sys
from minillama.cli import main
from minillama.data import cleaning
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
cleaning._BYTES_PER_PROCESS = 1
sys.exit(main(sys.argv[1:]))
"""
    config_path, rng = write_config(config, tmp_path / "c.toml"), random.Random(0)
    stages = [
        ("text", "bpe"),
        ("tokenizers", "sentencepiece"),
        ("tokenizers", "bpe"),
        ("tokens", "bpe"),
    ]
    for index in range(repeat_count):
        for stage, kind in stages:
            cache = tmp_path / f"cache-{index}"
            overrides = [f"data.cache_dir={cache}", f"tokenizer.kind={kind}"]
            command = [sys.executable, "-c", script, "prepare", "--config", config_path, *overrides]
            with subprocess.Popen(
                command, stderr=subprocess.PIPE, encoding="utf-8", start_new_session=True
            ) as process:
                while process.poll() is None and not any(cache.glob(f"{stage}/.*.partial")):
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.1))
                children = psutil.Process(process.pid).children()
                workers = [
                    child for child in children if "minillama.data.parallel" in child.cmdline()
                ]
                os.killpg(process.pid, signal.SIGINT)
                try:
                    stderr = process.communicate(timeout=60)[1]
                finally:
                    process.kill()
            assert process.returncode == 130, stderr
            assert stderr.endswith("interrupted\n")
            assert "Traceback" not in stderr
            assert not any(cache.glob("*/.*.partial"))
            assert not any(worker.is_running() for worker in workers)
