"""From one position's logits to the next token id."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minillama.errors import UserError


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float = 0.8
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        constraints = {
            "temperature": (0 <= self.temperature < math.inf, "0 (greedy) or more"),
            "top_k": (self.top_k >= 0, "0 (no limit) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
        }
        for name, (is_valid, expected) in constraints.items():
            if not is_valid:
                raise UserError(f"{name} must be {expected}, not {getattr(self, name)}")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    def describe_sampler(self) -> str:
        if self.is_greedy:
            return "greedy"
        neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        names = ["temperature", *(name for name in neutral if getattr(self, name) != neutral[name])]
        return ", ".join(f"{name} {getattr(self, name):g}" for name in names)

    def apply_repetition_penalty(self, logits: Tensor, is_seen: Tensor) -> Tensor:
        """Make the seen ids less likely, whichever sign their logits have."""
        penalty = self.repetition_penalty
        return torch.where(logits > 0, logits / penalty, logits * penalty).where(is_seen, logits)

    def sample_tokens(self, logits: Tensor, uniform: float | Tensor) -> tuple[Tensor, Any]:
        """Return the ids (..., 1) and the maximum logits, for logits (..., vocab_size).

        `uniform` is a random number from 0 to 1 for each id.
        """
        vocab_size = logits.size(-1)
        k = 1 if self.is_greedy else min(self.top_k or vocab_size, vocab_size)
        if logits.is_cpu and logits.ndim == 1 and not isinstance(uniform, Tensor):
            return self._sample_in_numpy(logits.numpy(), k, uniform)
        top_logits, ids = find_top_k(logits, k)
        if k > 1:
            ids = ids.gather(-1, self._select_ranks(torch, top_logits.double(), uniform)[..., None])
        return ids, top_logits[..., :1]

    def _sample_in_numpy(self, logits: np.ndarray, k: int, uniform: float) -> tuple[Tensor, float]:
        """On one row, the time is that of the calls, and NumPy's are much faster than torch's."""
        ids = logits.argpartition(-k)[-k:] if k > 1 else logits.argmax(keepdims=True)
        ids = ids[logits[ids].argsort()[::-1]]
        top_logits, rank = logits[ids].astype(np.float64), 0
        if k > 1 and math.isfinite(top_logits[0]):
            rank = self._select_ranks(np, top_logits, uniform)
        return torch.from_numpy(ids[rank : rank + 1]), float(top_logits[0])

    def _select_ranks(self, library: ModuleType, top_logits: Any, uniform: float | Tensor) -> Any:
        """Inverse transform sampling from descending logits, in arrays of NumPy or of torch."""
        odds = library.exp((top_logits - top_logits[..., :1]) / self.temperature)  # the first is 1
        if self.top_p < 1:  # the mass before a token decides, so the one that crosses top_p is kept
            odds = odds * (odds.cumsum(-1) - odds < self.top_p * odds.sum(-1)[..., None])
        if self.min_p > 0:
            odds = odds * (odds >= self.min_p)
        cumulative = odds.cumsum(-1)
        return (cumulative < uniform * cumulative[..., -1:]).sum(-1)


def find_top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """torch.topk, which is slow on a CPU. There, NumPy's SIMD selection searches only the k blocks
    with the highest maxima.
    """
    vocab_size = logits.size(-1)
    block_size = int((vocab_size / k) ** 0.5)
    if not logits.is_cpu or logits.ndim != 2 or block_size < 4:
        return logits.topk(k) if k > 1 else logits.max(-1, keepdim=True)
    if k == 1:
        ids = torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
        return logits.gather(1, ids), ids

    def select_largest(values: Tensor) -> Tensor:  # (batch, k), unordered
        return torch.from_numpy(values.numpy().argpartition(-k)[:, -k:])

    # Block i has the ids i, i + block_count..., so that its maximum is a vectorised one.
    block_count = vocab_size // block_size
    end = block_size * block_count
    blocks = select_largest(logits[:, :end].unflatten(1, (block_size, block_count)).amax(1))
    ids = (blocks[:, None] + torch.arange(0, end, block_count)[:, None]).flatten(1)
    ids = torch.cat([ids, torch.arange(end, vocab_size).expand(len(ids), -1)], dim=1)
    ids = ids.gather(1, select_largest(logits.gather(1, ids)))
    top_logits, order = logits.gather(1, ids).sort(descending=True)
    return top_logits, ids.gather(1, order)


class Sampler:
    """The sampling state of one sequence. After its first token, a CUDA graph can capture it."""

    def __init__(
        self,
        options: SamplingOptions,
        rng: Random,  # on the host, so that a seed means the same on every device
        seen_ids: Iterable[int] = (),
        allowed_first_ids: Sequence[int] | None = None,
    ) -> None:
        self.options, self.rng = options, rng
        self._seen_ids, self._allowed_ids = list(seen_ids), allowed_first_ids
        self._is_seen: Tensor | None = None
        self._max_logit_sum: Any = 0.0  # on an accelerator, a tensor after the first token

    def sample(self, logits: Tensor, uniform: float | Tensor) -> Tensor:
        """Return an id (1,) for fp32 logits (vocab_size,), and `uniform` from `rng.random()`."""
        token, max_logit = self.options.sample_tokens(self.constrain_logits(logits), uniform)
        self.record_token(token)
        self._max_logit_sum += max_logit
        return token

    @property
    def has_constraints(self) -> bool:
        return self._allowed_ids is not None or self.options.repetition_penalty != 1

    def constrain_logits(self, logits: Tensor) -> Tensor:
        if self._allowed_ids is not None:
            allowed, self._allowed_ids = torch.tensor(self._allowed_ids).to(logits.device), None
            logits = torch.full_like(logits, -math.inf).index_copy_(0, allowed, logits[allowed])
        if self.options.repetition_penalty == 1:
            return logits
        if self._is_seen is None:
            self._is_seen = torch.zeros_like(logits, dtype=torch.bool)
            self._is_seen[self._seen_ids] = True
        return self.options.apply_repetition_penalty(logits, self._is_seen)

    def record_token(self, token: Tensor) -> None:
        if self._is_seen is not None:
            self._is_seen.index_fill_(0, token, True)

    def check_logits(self) -> None:
        """Check every call of `sample` so far. Unlike `sample`, this synchronises the device."""
        check_finite(float(self._max_logit_sum))


def sample_batch(samplers: Sequence[Sampler], logits: Tensor) -> list[int]:
    """Sample from logits (batch, vocab_size) on the CPU. The samplers have equal options."""
    constrained = [(i, sampler) for i, sampler in enumerate(samplers) if sampler.has_constraints]
    for index, sampler in constrained:
        logits[index] = sampler.constrain_logits(logits[index])
    uniforms = torch.tensor([[sampler.rng.random()] for sampler in samplers], dtype=torch.float64)
    tokens, max_logits = samplers[0].options.sample_tokens(logits, uniforms)
    check_finite(max_logits.sum().item())
    for index, sampler in constrained:
        sampler.record_token(tokens[index])
    return tokens[:, 0].tolist()


def check_finite(max_logit: float) -> None:
    if not math.isfinite(max_logit):
        raise UserError("the model's logits are not finite: its weights overflow this dtype")
