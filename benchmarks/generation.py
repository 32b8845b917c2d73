"""Generation at batch size 1, including tokenization, sampling and detokenization."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import minillama
from benchmarks.hardware_peak import time_memory_read
from benchmarks.harness import Benchmark
from benchmarks.llama_cpp_decoding import time_llama_cpp
from benchmarks.shapes import SHAPES, save_random_model
from benchmarks.worker import Timer
from minillama.device import DTYPES, select_device
from minillama.formats.gguf_file import export_gguf

PROMPT, _NEW_TOKENS, _LONG_NEW_TOKENS = "def main():", 128, 680
_BYTES_PER_PARAMETER = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1}


def build_eager_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    for name in args.shapes:
        for dtype in ("fp32", "bf16"):
            common_args = (save_random_model(name, args.temp_directory), args.device, dtype)
            implementations = {
                "minillama": partial(_time_minillama, *common_args, False, _NEW_TOKENS),
                "transformers": partial(time_transformers, *common_args, 1, _NEW_TOKENS),
            }
            peak = _build_hardware_peak(name, dtype, args.device)
            yield Benchmark(f"{name}, {dtype}", "tokens/s", implementations, peak)


def build_compiled_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    for name in args.shapes:
        directory, device = save_random_model(name, args.temp_directory), args.device
        for dtype, gguf_dtype in [("fp16", "f16"), ("int8", "q8_0")]:
            gguf_file = export_gguf(
                directory, args.temp_directory / "model.gguf", gguf_dtype, overwrite=True
            )
            # A long text shows the cost of attention.
            for count in (_NEW_TOKENS, _LONG_NEW_TOKENS) if name == "odd" else (_NEW_TOKENS,):
                implementations = {
                    "minillama": partial(_time_minillama, directory, device, dtype, True, count),
                    "llama.cpp": partial(time_llama_cpp, gguf_file, device, PROMPT, 1, count),
                }
                title = f"{name}, {dtype}, {count} tokens"
                peak = _build_hardware_peak(name, dtype, device)
                yield Benchmark(title, "tokens/s", implementations, peak)


def _build_hardware_peak(name: str, dtype: str, device: str) -> partial[None]:
    shape = SHAPES[name][0]
    parameter_count = shape.block_parameter_count + shape.head_parameter_count
    bytes_per_token = parameter_count * _BYTES_PER_PARAMETER[dtype]
    return partial(time_memory_read, device, bytes_per_token)


def _time_minillama(
    model_directory: Path, device: str, dtype: str, compiled: bool, token_count: int, timer: Timer
) -> None:
    model = minillama.load(model_directory, device=device, dtype=dtype, compile=compiled)
    model.tokenizer.stop_ids = []  # so that all implementations generate equally many tokens
    timer.repeat_call(lambda: model.generate(PROMPT, max_new_tokens=token_count), token_count)


def time_transformers(
    model_directory: Path, device: str, dtype: str, batch_size: int, token_count: int, timer: Timer
) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=DTYPES[dtype])
    model.to(select_device(device).torch)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 50, "eos_token_id": None}

    def generate_text() -> None:
        inputs = tokenizer([PROMPT] * batch_size, return_tensors="pt").to(model.device)
        tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=token_count, **options))

    timer.repeat_call(generate_text, batch_size * token_count)
