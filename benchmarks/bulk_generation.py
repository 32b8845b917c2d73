"""Writing a corpus: many samples of one prompt, all of the same length."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import minillama
from benchmarks.generation import PROMPT, time_transformers
from benchmarks.harness import Benchmark
from benchmarks.llama_cpp_decoding import time_llama_cpp
from benchmarks.shapes import save_random_model
from benchmarks.worker import Timer
from minillama.formats.gguf_file import export_gguf

_SAMPLE_COUNT, _NEW_TOKENS = 128, 64


def build_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    for name in args.shapes:
        directory = save_random_model(name, args.temp_directory)
        implementations = {
            "minillama": partial(_time_minillama, directory, args.device, "fp32"),
            "minillama, int8": partial(_time_minillama, directory, args.device, "int8"),
            "transformers": partial(
                time_transformers, directory, args.device, "fp32", _SAMPLE_COUNT, _NEW_TOKENS
            ),
        }
        for dtype in ("f16", "q8_0"):
            gguf_file = export_gguf(directory, args.temp_directory / f"{name}-{dtype}.gguf", dtype)
            implementations[f"llama.cpp, {dtype.upper()}"] = partial(
                time_llama_cpp, gguf_file, args.device, PROMPT, _SAMPLE_COUNT, _NEW_TOKENS
            )
        yield Benchmark(name, "tokens/s", implementations)


def _time_minillama(model_directory: Path, device: str, dtype: str, timer: Timer) -> None:
    model = minillama.load(model_directory, device=device, dtype=dtype)
    model.tokenizer.stop_ids = []
    timer.repeat_call(
        lambda: list(model.complete([PROMPT] * _SAMPLE_COUNT, max_new_tokens=_NEW_TOKENS)),
        _SAMPLE_COUNT * _NEW_TOKENS,
    )
