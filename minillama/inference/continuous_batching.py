"""Decode a stream of requests in one batch, which finished sequences leave and new ones join."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from minillama.device import Device
from minillama.inference.batch_decoding import (
    MAX_PREFILL_TOKENS,
    allocate_cache,
    count_fitting_sequences,
)
from minillama.inference.generation import slide_window
from minillama.inference.sampling import Sampler, sample_batch
from minillama.kernels.linear import use_packed_weights
from minillama.modeling import KVCache, TextGenerationModel

_MIN_JOINING_SHARE = 1 / 16  # of the batch: a prefill of fewer sequences costs almost as much


@dataclass
class Generation:
    index: int
    window: list[int]  # the ids that the model sees. The cache has all but the last
    sampler: Sampler
    ids: list[int] = field(default_factory=list)  # those generated, without an end-of-text id


class RaggedCache(KVCache):
    """A row for each sequence: the i-th has `lengths[i]` tokens. Steps are of one token."""

    lengths: Tensor

    def reserve_positions(self, seq_len: int, device: torch.device) -> tuple[Tensor, int]:
        return self.lengths[
            :, None, None
        ], self.length + 1  # RoPE's tables broadcast over the heads

    def update(
        self, layer_index: int, positions: Tensor, kv_len: int, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(k), device=k.device)
        for stored, new in zip(self.layers[layer_index], (k, v), strict=True):
            stored[rows, :, self.lengths] = new[:, :, 0].to(stored.dtype)
        keys, values = self.layers[layer_index]
        return keys[: len(k), :, :kv_len], values[: len(k), :, :kv_len]


class ContinuousDecoder:
    """For a plain Llama, on a device whose shapes may change."""

    def __init__(
        self,
        model: TextGenerationModel,
        device: Device,
        vocab_size: int,
        max_length: int,  # of a prompt with its new tokens
        max_batch_size: int,
    ) -> None:
        self.model, self.device, self.vocab_size = model, device, vocab_size
        self._cache = RaggedCache(capacity := min(max_length, model.max_seq_len))
        self.batch_size = min(max_batch_size, count_fitting_sequences(model, device, capacity))
        self._active: list[Generation] = []  # in the order of the cache's rows
        with device.no_grad():
            allocate_cache(self._cache, model, self.batch_size, capacity)

    def decode(
        self,
        pending: Iterator[Generation],
        is_finished: Callable[[Generation], bool],
        stop_ids: Sequence[int],
    ) -> Iterator[Generation]:
        """Yield each generation as it finishes."""
        active, sliding = self._active, list[Generation]()
        while True:
            with self.device.no_grad(), use_packed_weights():
                finished: list[Generation] = []
                while not finished:
                    free_count = self.batch_size - len(active) - len(sliding)
                    if sliding or free_count >= _MIN_JOINING_SHARE * self.batch_size:
                        self._join([*sliding, *islice(pending, free_count)])
                    if not active:
                        return
                    finished, sliding = self._take_step(is_finished, stop_ids)
            yield from finished

    def _join(self, generations: list[Generation]) -> None:
        """Prefill each distinct window once, padded on the right, and copy it to its rows."""
        rows_by_prefix: dict[tuple[int, ...], list[int]] = {}
        for row, generation in enumerate(generations, len(self._active)):
            if prefix := tuple(generation.window[:-1]):
                rows_by_prefix.setdefault(prefix, []).append(row)
        self._active += generations
        prefixes = sorted(rows_by_prefix, key=len, reverse=True)
        while prefixes:
            length = len(prefixes[0])
            batch = [
                p for p in prefixes[: max(1, MAX_PREFILL_TOKENS // length)] if 2 * len(p) >= length
            ]
            del prefixes[: len(batch)]
            ids = torch.tensor([[*prefix, *[0] * (length - len(prefix))] for prefix in batch])
            self.model.hidden_states(ids.to(self.device.torch), cache=(cache := KVCache(length)))
            sources = [index for index, prefix in enumerate(batch) for _ in rows_by_prefix[prefix]]
            rows = [row for prefix in batch for row in rows_by_prefix[prefix]]
            self._copy_rows(cache, sources, rows, length)

    def _copy_rows(self, source: KVCache, sources: list[int], rows: list[int], length: int) -> None:
        source_indices, indices = torch.tensor([sources, rows], device=self.device.torch)
        for layer, tensors in self._cache.layers.items():
            for target, tensor in zip(tensors, source.layers[layer], strict=True):
                target[indices, :, :length] = tensor[source_indices, :, :length]

    def _take_step(
        self, is_finished: Callable[[Generation], bool], stop_ids: Sequence[int]
    ) -> tuple[list[Generation], list[Generation]]:
        """Return the generations that have finished, and those that must be prefilled again."""
        active, cache = self._active, self._cache
        inputs = [[len(g.window) - 1 for g in active], [g.window[-1] for g in active]]
        cache.lengths, ids = torch.tensor(inputs, device=self.device.torch)
        cache.length = max(inputs[0])
        is_unused = torch.arange(cache.length + 1, device=ids.device) > cache.lengths[:, None]
        mask = torch.where(is_unused, -math.inf, 0.0)[:, None, None]
        logits = self.model(ids[:, None], mask, cache=cache)[:, -1, : self.vocab_size]
        tokens = sample_batch([g.sampler for g in active], logits.float().cpu())

        finished, sliding, free_rows = [], [], []
        for row, (generation, token) in enumerate(zip(active, tokens, strict=True)):
            if token not in stop_ids:
                generation.ids.append(token)
                generation.window.append(token)
            if token in stop_ids or is_finished(generation):
                finished.append(generation)
                free_rows.append(row)
            elif len(generation.window) > self.model.max_seq_len:
                generation.window = slide_window(generation.window, self.model.max_seq_len)
                sliding.append(generation)
                free_rows.append(row)
        # The last rows move into the gaps.
        size = len(active) - len(free_rows)
        if gaps := [row for row in free_rows if row < size]:
            moved = sorted({*range(size, len(active))} - {*free_rows})
            self._copy_rows(cache, moved, gaps, cache.length + 1)
            for gap, row in zip(gaps, moved, strict=True):
                active[gap] = active[row]
        del active[size:]
        return finished, sliding
