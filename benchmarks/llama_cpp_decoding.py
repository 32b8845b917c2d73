"""The llama.cpp baselines, through llama-cpp-python, which pip builds for the host's CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.worker import Timer
from minillama.device import select_device


def time_llama_cpp(
    gguf_file: Path, device: str, prompt: str, batch_size: int, token_count: int, timer: Timer
) -> None:
    """Time its C interface, which unlike `Llama.generate` can decode a batch."""
    import llama_cpp

    layer_count = 0 if select_device(device).kind == "cpu" else -1
    model = llama_cpp.Llama(str(gguf_file), n_ctx=32, n_gpu_layers=layer_count, verbose=False)
    prompt_length = len(model.tokenize(prompt.encode()))
    options = llama_cpp.llama_context_default_params()
    options.n_seq_max, options.n_ctx = batch_size, batch_size * (prompt_length + token_count)
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = llama_cpp.llama_init_from_model(model.model, options)
    batch = llama_cpp.llama_batch_init(batch_size * prompt_length, 0, 1)
    sampler = _build_sampler(llama_cpp)

    def append_next_ids(sequences: Sequence[list[int]], count: int) -> None:
        """Run the model on the last `count` ids of each sequence."""
        batch.n_tokens = batch_size * count
        for index in range(batch.n_tokens):
            row, offset = divmod(index, count)
            position = len(sequences[row]) - count + offset
            batch.token[index], batch.pos[index] = sequences[row][position], position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
            batch.logits[index] = offset == count - 1
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        for row, ids in enumerate(sequences, 1):
            ids.append(llama_cpp.llama_sampler_sample(sampler, context, row * count - 1))

    def generate_texts() -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        sequences = [model.tokenize(prompt.encode()) for _ in range(batch_size)]
        for count in [prompt_length, *[1] * (token_count - 1)]:
            append_next_ids(sequences, count)
        for ids in sequences:
            model.detokenize(ids)

    timer.repeat_call(generate_texts, batch_size * token_count)


def _build_sampler(llama_cpp: Any) -> Any:
    """Return a chain with minillama's default options."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(50))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_temp(0.8))
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_dist(0))
    return chain
