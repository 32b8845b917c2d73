"""Whole commands, each timed from the start of its process to its exit."""

import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.generation import PROMPT
from benchmarks.harness import Benchmark
from benchmarks.shapes import SOURCES, save_random_model
from benchmarks.worker import Timer
from minillama.device import select_device

_NEW_TOKENS = 300
_TRANSFORMERS_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
directory, prompt, token_count, device = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(directory).to(device)
tokenizer = AutoTokenizer.from_pretrained(directory)
inputs = tokenizer(prompt, return_tensors="pt").to(device)
options = dict(do_sample=True, temperature=0.8, top_k=50, max_new_tokens=int(token_count))
print(tokenizer.decode(model.generate(**inputs, **options)[0]))
"""


def build_generate_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    device = select_device(args.device).torch
    for name in args.shapes:
        directory = save_random_model(name, args.temp_directory)
        command = ["-m", "minillama", "generate", PROMPT, "--model", directory]
        command += ["--device", args.device, "--max-new-tokens"]
        commands: dict[str, list[object]] = {
            "minillama": [*command, _NEW_TOKENS, "--no-compile"],
            "transformers": ["-c", _TRANSFORMERS_SCRIPT, directory, PROMPT, _NEW_TOKENS, device],
            "minillama, one token": [*command, 1, "--no-compile"],
            "import torch": ["-c", "import torch"],
        }
        implementations = {key: partial(_time_python, value) for key, value in commands.items()}
        yield Benchmark(name, "s", implementations)


def build_compile_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    """A run of one step: its difference from eager mode is the time to compile."""
    run_directory = args.temp_directory / "compile"
    command = ["-m", "minillama", "train", SOURCES["python"]["files"], f"run.dir={run_directory}"]
    command += ["train.steps=1", "model.hidden_dim=192", "model.max_seq_len=256"]
    command += [f"run.device={args.device}", "samples.prompts=[]"]
    time_run = partial(_time_run, command, run_directory)
    implementations = {
        "eager": partial(time_run, False, []),
        "compiled, cached": partial(time_run, True, []),
        "compiled, a new shape": partial(time_run, True, ["TORCHINDUCTOR_CACHE_DIR"]),
        # torch keeps its precompiled C++ headers in the temporary directory.
        "compiled, a new machine": partial(time_run, True, ["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"]),
    }
    yield Benchmark("train one step", "s", implementations)


def _time_run(
    command: list[str], run_directory: Path, compiled: bool, variables: list[str], timer: Timer
) -> None:
    """Each of the environment's `variables` names an empty directory."""

    def train_model() -> None:
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | dict.fromkeys(variables, directory)
            _run_python([*command, f"run.compile={str(compiled).lower()}"], environment)
        shutil.rmtree(run_directory)

    if variables:
        timer.record_iteration(0)  # there is nothing to warm up
    timer.repeat_call(train_model)


def _time_python(arguments: Sequence[object], timer: Timer) -> None:
    timer.repeat_call(partial(_run_python, arguments))


def _run_python(arguments: Sequence[object], environment: dict[str, str] | None = None) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
