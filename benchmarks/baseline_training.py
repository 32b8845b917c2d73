"""The baselines' training loop, and litgpt's model.

litgpt's environment imports this module, and has none of minillama's own dependencies.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.worker import Timer
from minillama.device import select_device

type ModelAndLoss = tuple[nn.Module, Callable[[Tensor], Tensor]]


def compile_litgpt_model(shape: dict[str, Any]) -> ModelAndLoss:
    """Build the model and the loss function as litgpt's pretraining script does."""
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    config = Config(
        vocab_size=shape["vocab_size"],
        padding_multiple=1,
        n_layer=shape["num_layers"],
        n_head=shape["num_heads"],
        n_query_groups=shape["num_kv_heads"],
        n_embd=shape["hidden_dim"],
        intermediate_size=shape["ffn_dim"],
        block_size=shape["max_seq_len"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model = GPT(config)
    model.apply(model._init_weights)
    if shape["tie_embeddings"]:
        model.transformer.wte.weight = model.lm_head.weight
    compiled = torch.compile(model)
    return model, lambda ids: chunked_cross_entropy(compiled(ids), ids.roll(-1, 1))


def time_baseline_training(
    shape: dict[str, Any],
    batch_size: int,
    device_name: str,
    compile_model: Callable[[dict[str, Any]], ModelAndLoss],
    timer: Timer,
    tune_malloc: bool = False,
) -> None:
    """Time a minimal loop with no data loading, which is faster than either baseline's trainer."""
    device, seq_len = select_device(device_name), shape["max_seq_len"]

    def run_step() -> None:
        ids = torch.randint(shape["vocab_size"], (batch_size, seq_len), device=device.torch)
        with device.autocast():
            loss = compute_loss(ids)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    with device.configure_runtime() if tune_malloc else nullcontext():
        model, compute_loss = compile_model(shape)
        optimizer = torch.optim.AdamW(model.to(device.torch).parameters(), lr=1e-4, fused=True)
        timer.repeat_call(run_step, batch_size * seq_len)
