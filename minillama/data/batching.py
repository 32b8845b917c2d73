"""A batch is a pure function of the tokens, the seed and the step: there is no iterator state."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from operator import sub
from typing import NamedTuple, Protocol

import numpy as np

from minillama.data.packing import Packing

IGNORE_INDEX = -100  # a target that is excluded from the loss


class Batch(NamedTuple):
    inputs: np.ndarray  # (batch_size, seq_len)
    targets: np.ndarray  # (batch_size, seq_len): the next id, or IGNORE_INDEX
    segments: np.ndarray | None = None  # (batch_size, seq_len): attention stays within a segment

    @property
    def num_targets(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum())

    def split(self, batch_size: int) -> Iterator["Batch"]:
        for start in range(0, len(self.inputs), batch_size):
            indices = slice(start, start + batch_size)
            segments = None if self.segments is None else self.segments[indices]
            yield Batch(self.inputs[indices], self.targets[indices], segments)

    def find_loss_positions(self, multiple: int) -> np.ndarray | None:
        """Return the flat indices of the targets, padded with ignored ones to a `multiple`.

        Return None if that would be every position.
        """
        count = max(1, -(-self.num_targets // multiple)) * multiple
        if count >= self.targets.size:
            return None
        return np.argsort(self.targets.ravel() == IGNORE_INDEX, kind="stable")[:count]

    def pad_to_size(self, batch_size: int) -> "Batch":
        """Return the batch padded to `batch_size` with sequences that have no targets."""
        pad = partial(np.pad, pad_width=((0, batch_size - len(self.inputs)), (0, 0)))
        segments = None if self.segments is None else pad(self.segments)
        return Batch(pad(self.inputs), pad(self.targets, constant_values=IGNORE_INDEX), segments)


def derive_seed(*key: object) -> int:
    """Return a 63-bit hash of `key` that is stable across machines and releases."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


# A permutation of n items has only about 4 * sqrt(n) round keys. A full cache is about 20 MB.
_derive_seed_cached = lru_cache(maxsize=1 << 16)(derive_seed)


def permute_index(index: int, count: int, seed: int) -> int:
    """Return item `index` of a permutation of range(count), without building the permutation.

    A Feistel network permutes all integers of an even bit length; cycle walking keeps it in range.
    """
    half_bits = max(2, (count.bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_index in range(4):
            left, right = right, left ^ (_derive_seed_cached(seed, round_index, right) & mask)
        index = left << half_bits | right
        if index < count:
            return index


class SequenceSource(Protocol):
    num_sequences: int  # in one pass over the data

    def get_sequence(self, index: int, shift: int, with_segments: bool) -> Batch:
        """Return one sequence as 1-D arrays. `shift` varies its contents between passes."""


class SlidingWindows:
    """A window every `stride` tokens of a stream, which wraps around at its end."""

    def __init__(self, ids: np.ndarray, seq_len: int, stride: int, eos_id: int) -> None:
        self.ids = np.asarray(ids)  # a plain view is faster to slice than an np.memmap
        self.seq_len, self.stride, self.eos_id = seq_len, stride, eos_id
        self.num_sequences = max(1, len(ids) // stride)

    def get_sequence(self, index: int, shift: int, with_segments: bool) -> Batch:
        window = _slice_circular(self.ids, shift + index * self.stride, self.seq_len + 1)
        segments = (window[:-1] == self.eos_id).cumsum() if with_segments else None
        return Batch(window[:-1], window[1:], segments)


class PackedSequences:
    """Whole spans of a stream, concatenated, then padding that is excluded from the loss."""

    def __init__(
        self,
        ids: np.ndarray,
        seq_len: int,
        packing: Packing,
        pad_id: int,
        loss_mask: np.ndarray | None = None,  # (ids,); None makes every id a target
    ) -> None:
        self.ids, self.packing, self.seq_len = np.asarray(ids), packing, seq_len
        self.loss_mask = None if loss_mask is None else np.asarray(loss_mask)
        self.num_sequences = packing.num_sequences
        self._padding = np.array([[pad_id], [IGNORE_INDEX], [0]]).repeat(seq_len, axis=1)

    def get_sequence(self, index: int, shift: int, with_segments: bool) -> Batch:
        inputs, targets, segments = self._padding.copy()
        offset = 0
        for segment, (start, length) in enumerate(self.packing.get_spans(index, shift), 1):
            span, end = _slice_circular(self.ids, start, length + 1), offset + length
            inputs[offset:end], segments[offset:end] = span[:-1], segment
            mask = True if self.loss_mask is None else self.loss_mask[start + 1 :][:length]
            np.copyto(targets[offset:end], span[1:], where=mask)
            offset = end
        return Batch(inputs, targets, segments if with_segments else None)


def _slice_circular(ids: np.ndarray, start: int, count: int) -> np.ndarray:
    start %= len(ids)
    if start + count <= len(ids):
        return ids[start : start + count]
    return ids[np.arange(start, start + count) % len(ids)]


def stack_sequences(sequences: Sequence[Batch]) -> Batch:
    inputs, targets, segments = zip(*sequences, strict=True)
    stack = partial(np.array, dtype=np.int64)
    return Batch(stack(inputs), stack(targets), None if segments[0] is None else stack(segments))


class Mixture:
    """Sequences from several sources. An epoch is `weight` passes over each source, reshuffled."""

    def __init__(
        self,
        sources: Sequence[SequenceSource],
        weights: Sequence[float],
        with_segments: bool,
        seed: int,
    ) -> None:
        self.sources, self.with_segments, self.seed = sources, with_segments, seed
        self.quotas = [  # each source's sequences per epoch
            max(1, round(source.num_sequences * weight))
            for source, weight in zip(sources, weights, strict=True)
        ]
        self.sequences_per_epoch = sum(self.quotas)

    def count_sequences(self, epoch_count: int) -> list[int]:
        """Return how many sequences each source has in the first `epoch_count` epochs."""
        return [epoch_count * quota for quota in self.quotas]

    def get_batch(self, step: int, batch_size: int, shard: slice = slice(None)) -> Batch:
        """Return the batch for the zero-based `step`, or one rank's `shard` of it."""
        indices = range(step * batch_size, (step + 1) * batch_size)[shard]
        return stack_sequences([self._get_sequence(index) for index in indices])

    def _get_sequence(self, global_index: int) -> Batch:
        epoch, slot = divmod(global_index, self.sequences_per_epoch)
        slot_seed = _derive_seed_cached("slot", self.seed, epoch)
        slot = permute_index(slot, self.sequences_per_epoch, slot_seed)
        first_positions = self.count_sequences(epoch)
        slot_offsets = [0, *accumulate(map(sub, self.count_sequences(epoch + 1), first_positions))]
        source_index = bisect_right(slot_offsets, slot) - 1
        source = self.sources[source_index]
        # A pass continues across epochs, so a source with a weight below 1 is still seen in full.
        position = first_positions[source_index] + slot - slot_offsets[source_index]
        pass_index, index = divmod(position, source.num_sequences)
        order_seed = _derive_seed_cached("order", self.seed, source_index, pass_index)
        shift = _derive_seed_cached("shift", self.seed, source_index, pass_index)
        index = permute_index(index, source.num_sequences, order_seed)
        return source.get_sequence(index, shift, self.with_segments)


class FractionalMixture(Mixture):
    """A mixture whose quotas are not rounded, so even a small corpus has exact proportions."""

    def __init__(
        self,
        sources: Sequence[SequenceSource],
        weights: Sequence[float],
        with_segments: bool,
        seed: int,
    ) -> None:
        super().__init__(sources, [weight * 2**32 for weight in weights], with_segments, seed)
        self.sequences_per_epoch = max(1, round(sum(self.quotas) / 2**32))  # fixed-point quotas

    def count_sequences(self, epoch_count: int) -> list[int]:
        # Each source takes its fraction of what the earlier ones leave, so no count ever decreases.
        counts, remaining_quota = [], sum(self.quotas)
        remaining_count = epoch_count * self.sequences_per_epoch
        for quota in self.quotas:
            counts.append((remaining_count * quota + remaining_quota // 2) // remaining_quota)
            remaining_count, remaining_quota = remaining_count - counts[-1], remaining_quota - quota
        return counts
