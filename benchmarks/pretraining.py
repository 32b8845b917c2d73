"""Pretraining: forward, backward, gradient clipping and fused AdamW; compiled, mixed precision."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import minillama
from benchmarks.baseline_training import ModelAndLoss, compile_litgpt_model, time_baseline_training
from benchmarks.hardware_peak import time_matmul
from benchmarks.harness import Benchmark
from benchmarks.shapes import SHAPES, SOURCES, save_random_model
from benchmarks.worker import Timer
from minillama.formats.model_config import TRANSFORMERS_NAMES
from minillama.training.monitor import Monitor
from minillama.training.trainer import StepResult

_SAMPLED_SOFTMAX = "train.softmax_samples=512"  # as in the automatic settings


def build_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    for name in args.shapes:
        shape, batch_size = SHAPES[name]
        baseline = partial(time_baseline_training, shape._asdict(), batch_size, args.device)
        transformers = partial(baseline, _compile_transformers_model)
        implementations = {
            "minillama": _build_training(args, name, "full"),
            "minillama, sampled softmax": _build_training(args, name, "sampled", _SAMPLED_SOFTMAX),
            "transformers": transformers,
            "litgpt": partial(baseline, compile_litgpt_model),
            "transformers, our malloc settings": partial(transformers, tune_malloc=True),
        }
        peak = partial(time_matmul, args.device, shape.training_flops_per_token)
        title = f"{name}, {batch_size} x {shape.max_seq_len:,}"
        yield Benchmark(title, "tokens/s", implementations, peak, {"litgpt": args.litgpt_python})


def build_distillation_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    for name in set(args.shapes) & {"odd"}:
        teacher = f"train.teacher={save_random_model(name, args.temp_directory)}"
        implementations = {
            "with a teacher of its shape": _build_training(args, name, "student", teacher),
            "alone": _build_training(args, name, "alone"),
        }
        yield Benchmark(name, "tokens/s", implementations)


def _build_training(args: Namespace, shape: str, run_name: str, *overrides: str) -> partial[None]:
    config = {
        "run": {"dir": args.temp_directory / f"run-{shape}-{run_name}", "device": args.device},
        "model": {"init": save_random_model(shape, args.temp_directory)},
        "sources": SOURCES,
    }
    return partial(time_training, config, [f"train.batch_size={SHAPES[shape][1]}", *overrides])


def time_training(config: dict[str, Any] | Path, overrides: list[str], timer: Timer) -> None:
    """Time `minillama.train`, including data loading and logging. A unit is a target token."""
    run_monitor = Monitor.run

    def record_steps(results: Iterable[StepResult]) -> Iterator[StepResult]:
        for result in results:
            yield result
            timer.record_iteration(result.target_count)

    defaults = ["train.steps=1000000", "train.eval_every=0", "train.checkpoint_every=0"]
    defaults += ["train.checkpoint_minutes=0", "train.log_every=50", "run.compile=true"]
    # Not a callback, which sees only logged steps, and those always take the full softmax.
    with patch.object(Monitor, "run", lambda self, steps: run_monitor(self, record_steps(steps))):
        minillama.train(config, [*defaults, *overrides])


def build_transformers_model(shape: dict[str, Any]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    kwargs = {name: shape[key] for key, name in TRANSFORMERS_NAMES.items() if key in shape}
    return LlamaForCausalLM(LlamaConfig(**kwargs, use_cache=False, attn_implementation="sdpa"))


def _compile_transformers_model(shape: dict[str, Any]) -> ModelAndLoss:
    model = build_transformers_model(shape)
    compiled = torch.compile(model)
    return model, lambda ids: compiled(input_ids=ids, labels=ids).loss
