"""GGUF's q4_0: blocks of 32 weights, each an integer from -8 to 7 times the block's fp16 scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_SIZE = 32
# llama.cpp maps a block's extreme weight to -8. Another level often fits the rest better.
_EXTREME_LEVELS = (-8.0, -9.0, -8.5, -7.5, -7.0, 7.0, 7.5)
_CHUNK_BLOCKS = 1 << 14


def quantize_q4_0(weight: Tensor) -> np.ndarray:
    """Return the bytes (rows, blocks x 18), with the scales of least weighted error."""
    chunks = map(_quantize_blocks, weight.reshape(-1, BLOCK_SIZE).split(_CHUNK_BLOCKS))
    return torch.cat(list(chunks)).view(len(weight), -1).numpy()


def _quantize_blocks(blocks: Tensor) -> Tensor:
    def round_to_levels(scales: Tensor) -> Tensor:
        return (blocks / scales).nan_to_num_(0).round_().clamp_(-8, 7)

    def sum_weighted(values: Tensor) -> Tensor:
        return (importance * values).sum(1, keepdim=True)

    extremes = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    importance = (blocks / extremes).square()  # plain least squares would shrink the outliers
    best_scales, least_errors = extremes, torch.full_like(extremes, torch.inf)
    for level in _EXTREME_LEVELS:
        levels = round_to_levels(extremes / level)
        fitted = sum_weighted(blocks * levels) / sum_weighted(levels.square())
        scales = fitted.nan_to_num_(0).half().float()
        errors = sum_weighted((blocks - scales * round_to_levels(scales)).square())
        best_scales = scales.where(errors < least_errors, best_scales)
        least_errors = errors.minimum(least_errors)
    low, high = (round_to_levels(best_scales) + 8).byte().chunk(2, dim=1)
    return torch.cat([best_scales.half().view(torch.uint8), low | high << 4], dim=1)


def round_up_widths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the same function, with widths that divide into blocks."""
    hidden_dim, ffn_dim = (
        config[key] + -config[key] % BLOCK_SIZE for key in ("hidden_dim", "ffn_dim")
    )
    norm_eps = config["norm_eps"] * config["hidden_dim"] / hidden_dim
    return {**config, "hidden_dim": hidden_dim, "ffn_dim": ffn_dim, "norm_eps": norm_eps}


def resize_weight(
    name: str, weight: Tensor, old: Mapping[str, Any], new: Mapping[str, Any]
) -> Tensor:
    """Add channels of zeros to the residual stream and the FFN, or remove them. Heads get none."""
    hidden, ffn = (new[key] - old[key] for key in ("hidden_dim", "ffn_dim"))
    if weight.ndim == 1:  # the zeros lower the RMS by which a norm divides
        return F.pad(weight, (0, hidden)) * (old["hidden_dim"] / new["hidden_dim"]) ** 0.5
    paddings = {
        "o_proj": (0, 0, 0, hidden),
        "gate_proj": (0, hidden, 0, ffn),
        "up_proj": (0, hidden, 0, ffn),
        "down_proj": (0, ffn, 0, hidden),
    }
    padding = paddings.get(name.split(".")[-2], (0, hidden))
    return F.pad(weight, padding) if any(padding) else weight
