"""What a step draws at random: noise in its tokens, and the candidates of a sampled softmax.

Each is a pure function of the data, the seed and a sequence's index in the run, so it does not
depend on how a batch is divided among ranks and micro-batches.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from minillama.data.batching import IGNORE_INDEX, Batch, derive_seed
from minillama.tokenizer import Tokenizer

_MAX_COUNTED_TOKENS = 1 << 23  # of each part
_PROPOSAL_EXPONENT = 0.85  # flattens the unigram distribution, since a context favours rare tokens
_OTHER_PARTS_SHARE = 0.02  # of their counts: other languages are unlikely, and need few samples


class Candidates(NamedTuple):
    """Tokens over which sum(exp(logit + log_weight)) estimates the softmax's denominator."""

    ids: np.ndarray  # (batch_size, width + sample_count): a sequence's targets, then its samples
    log_weights: np.ndarray  # the same shape
    positions: np.ndarray | None = None  # (batch_size, width), of those targets; None: all

    def select_rows(self, rows: slice) -> "Candidates":
        positions = None if self.positions is None else self.positions[rows]
        return Candidates(self.ids[rows], self.log_weights[rows], positions)


class TokenSampler:
    def __init__(
        self,
        parts: Sequence[np.ndarray],  # the training ids
        tokenizer: Tokenizer,
        vocab_size: int,  # the model's, which may be padded
        seed: int,
        target_masks: Sequence[np.ndarray] = (),  # for each part, if each has its own language
    ) -> None:
        self._tokenizer, self._vocab_size, self._seed = tokenizer, vocab_size, seed

        def count_tokens(ids: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
            stride = len(ids) // _MAX_COUNTED_TOKENS + 1
            counted = ids[::stride] if mask is None else ids[::stride][mask[::stride]]
            return stride * np.bincount(counted, minlength=vocab_size)

        counts = sum(map(count_tokens, parts), np.zeros(vocab_size))
        self._cumulative_counts = counts.cumsum()
        part_counts = [
            c + _OTHER_PARTS_SHARE * counts for c in map(count_tokens, parts, target_masks)
        ]
        proposals = (np.array(part_counts or [counts]) + 1) ** _PROPOSAL_EXPONENT
        self._log_proposals = np.log(proposals / proposals.sum(1, keepdims=True))

        @cache
        def compute_probs(count: int) -> tuple[np.ndarray, np.ndarray]:
            probs = np.array([compute_inclusion_probs(proposal, count) for proposal in proposals])
            return probs, probs.cumsum(1)

        self._compute_probs = compute_probs

    def _draw_uniform(self, purpose: str, step: int, shard: slice, count: int) -> np.ndarray:
        """Return `count` numbers in [0, 1) for each sequence of the `shard` of a step's batch."""
        # Unlike a Generator's methods, a bit generator's stream is stable across NumPy's releases.
        generator = np.random.PCG64(derive_seed(purpose, self._seed, step))
        generator.advance(shard.start * count)
        return (generator.random_raw((shard.stop - shard.start, count)) >> 11) / 2**53

    @cached_property
    def _merge_parts(self) -> np.ndarray:
        """(vocab_size, 2): the two tokens that BPE merges into each one, or -1."""
        vocab, parts = self._tokenizer.vocab, np.full((self._vocab_size, 2), -1)
        for left, right in reversed(self._tokenizer.parse_definition()["model"].get("merges", [])):
            if left + right in vocab:  # a merge may also remove a subword prefix
                parts[vocab[left + right]] = vocab[left], vocab[right]
        return parts

    def split_tokens(self, batch: Batch, rate: float, step: int, shard: slice) -> Batch:
        """BPE-dropout: undo a target's last merge with probability `rate`, and cut the excess."""
        inputs, targets, segments = batch
        batch_size, seq_len = inputs.shape
        left, right = np.moveaxis(self._merge_parts[targets.clip(min=0)], -1, 0)
        is_split = self._draw_uniform("split", step, shard, seq_len) < rate
        is_split &= (left >= 0) & (targets >= 0)
        inputs = inputs.copy()
        np.copyto(
            inputs[:, 1:],
            right[:, :-1],
            where=is_split[:, :-1] & (inputs[:, 1:] == targets[:, :-1]),
        )
        # Each position has two slots, of which the second is used only by a split target.
        is_unused = np.stack([np.zeros_like(is_split), ~is_split], -1).reshape(
            batch_size, 2 * seq_len
        )
        slots = is_unused.argsort(kind="stable")[:, :seq_len]

        def select_slots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return np.take_along_axis(
                np.stack([first, second], -1).reshape(is_unused.shape), slots, 1
            )

        return Batch(
            select_slots(inputs, left),
            select_slots(np.where(is_split, left, targets), right),
            None if segments is None else select_slots(segments, segments),
        )

    def replace_tokens(self, batch: Batch, rate: float, step: int, shard: slice) -> Batch:
        """Replace each input, with probability `rate`, by a token of the unigram distribution."""
        uniform = self._draw_uniform("noise", step, shard, batch.inputs.shape[1])
        inputs, is_replaced = batch.inputs.copy(), uniform < rate
        quantiles = uniform[is_replaced] / rate * self._cumulative_counts[-1]
        inputs[is_replaced] = self._cumulative_counts.searchsorted(quantiles)
        return batch._replace(inputs=inputs)

    def draw_candidates(
        self, batch: Batch, count: int, step: int, shard: slice, skip_prompts: bool = False
    ) -> Candidates:
        """Draw `count` distinct tokens by systematic sampling, with inverse-probability weights.

        With `skip_prompts`, most positions with no target are left out, so the shapes vary.
        """
        targets, positions = batch.targets, None
        if skip_prompts:
            is_ignored = targets == IGNORE_INDEX
            positions = is_ignored.argsort(kind="stable")[:, : (~is_ignored).sum(1).max() + 1]
            targets = np.take_along_axis(targets, positions, 1)
        # Each sequence takes the proposal under which its targets are likeliest.
        likelihoods = (self._log_proposals[:, targets.clip(min=0)] * (targets >= 0)).sum(-1)
        choices, (probs, cumulative_probs) = likelihoods.argmax(0), self._compute_probs(count)
        points = self._draw_uniform("candidates", step, shard, 1) + np.arange(count)
        samples = np.array(
            [cumulative_probs[i].searchsorted(row) for i, row in zip(choices, points, strict=True)]
        )
        ids = np.concatenate([targets.clip(min=0), samples.clip(max=self._vocab_size - 1)], axis=1)
        # A target is always a candidate, so its copies share a weight of 1.
        keys = ids + self._vocab_size * np.arange(len(ids))[:, None]
        _, groups, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
        copy_counts = group_sizes[groups]
        is_target = (copy_counts > 1) | (np.arange(ids.shape[1]) < targets.shape[1])
        divisors = np.where(is_target, copy_counts, probs[choices[:, None], ids])
        return Candidates(ids, -np.log(divisors, dtype=np.float32), positions)


def compute_inclusion_probs(proposal: np.ndarray, sample_count: int) -> np.ndarray:
    """Return probabilities that sum to `sample_count`: proportional to `proposal`, up to 1."""
    descending = np.sort(proposal)[::-1]
    # The scale, if exactly the first 0, 1, 2... tokens are certain. The right one is the largest.
    scales = (sample_count - np.arange(len(proposal))) / descending[::-1].cumsum()[::-1]
    return (proposal * scales.max()).clip(max=1)
