"""Decode many sequences together, in a batch from which they can leave or branch."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from minillama.architecture import get_architecture
from minillama.device import Device
from minillama.inference.generation import create_cache, prefill, slide_window
from minillama.inference.sampling import check_finite, find_top_k
from minillama.modeling import KVCache, TextGenerationModel

_MAX_BATCH_SIZE = 256
MAX_PREFILL_TOKENS = 8192
_MAX_CACHE_BYTES = 1 << 30


class BatchDecoder:
    """Each sequence gets the logits that it would get alone. Call `advance` between steps."""

    def __init__(
        self,
        model: TextGenerationModel,
        device: Device,
        vocab_size: int,  # the tokenizer's, which may be smaller than the model's
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
    ) -> None:
        self.model, self.device, self.vocab_size = model, device, vocab_size
        self._windows = [list(prompt[-model.max_seq_len :]) for prompt in prompts]
        self._max_new_tokens = max_new_tokens
        self._slots = list(range(len(prompts)))  # each sequence's index in the windows and cache
        self._padded_batch_size = 0
        self._reset_cache()

    def _reset_cache(self) -> None:
        self._windows = [slide_window(ids, self.model.max_seq_len) for ids in self._windows]
        self._length = max(map(len, self._windows))  # including left padding
        self._padding = [self._length - len(ids) for ids in self._windows]
        max_length = self._length + self._max_new_tokens
        self._cache = create_cache(self.model, self.device, self._length, max_length)

    def compute_logits(self) -> Tensor:
        """Return fp32 logits (batch, vocab_size) for the next tokens, on the CPU."""
        with self.device.no_grad():
            logits = self._run_model().cpu()[:, -1, : self.vocab_size].float()
            return logits if self._slots == list(range(len(logits))) else logits[self._slots]

    def compute_top_k(self, k: int) -> list[list[tuple[float, int]]]:
        """Return each sequence's `k` likeliest (log-probability, id), selected on the device.

        With k = 1 there is nothing to rank, and the log-probability is left at 0.
        """
        with self.device.no_grad():
            logits = self._run_model()[:, -1, : self.vocab_size].float()
            values, ids = find_top_k(logits, min(k, logits.size(1)))
            if k > 1:  # log_softmax, without another tensor of the logits' size
                maxima = values[:, :1]
                values = values - maxima - logits.sub_(maxima).exp_().sum(-1, keepdim=True).log()
            values, ids = values.cpu()[self._slots], ids.cpu()[self._slots]
        check_finite(values.max().item())
        rows = zip((values * (k > 1)).tolist(), ids.tolist(), strict=True)
        return [list(zip(*row, strict=True)) for row in rows]

    def _run_model(self) -> Tensor:
        segments = None
        if any(self._padding):
            first_positions = torch.tensor(self._pad_batch(self._padding))[:, None]
            length = self._cache.capacity if self._cache.fixed_shapes else self._length
            segments = torch.arange(length) >= first_positions
        if self._cache.layers:
            ids = torch.tensor(self._pad_batch([ids[-1:] for ids in self._windows]))
            logits = self.model(ids.to(self.device.torch), segments=segments, cache=self._cache)
        else:
            prompts = [[0] * (self._length - len(ids)) + ids for ids in self._windows]
            segments = None if segments is None else segments[:, : self._length]
            logits = self._prefill(torch.tensor(self._pad_batch(prompts)), segments)
        self.device.mark_step()
        return logits

    def _prefill(self, ids: Tensor, segments: Tensor | None) -> Tensor:
        """Skip most of the left padding, by taking neighbours of similar length together."""
        model, device, cache, length = self.model, self.device, self._cache, self._length
        if segments is None or device.fixed_shapes or not get_architecture(model).is_llama:
            return prefill(model, device, ids, cache, segments)
        allocate_cache(cache, model, len(ids), length)
        logits, start = [], 0
        for _, group in groupby(self._padding, lambda size: int(3 * math.log2(length - size))):
            paddings, part = list(group), KVCache(cache.capacity)
            rows, part.length = slice(start, start := start + len(paddings)), min(paddings)
            part.layers = {layer: (k[rows], v[rows]) for layer, (k, v) in cache.layers.items()}
            logits.append(prefill(model, device, ids[rows, part.length :], part, segments[rows]))
        cache.length = length
        return torch.cat(logits)

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Replace the sequences with new ones: each is the one at index `parent`, plus a token."""
        source_slots = self._assign_slots([self._slots[parent] for parent in parents])
        moved_slots = [slot for slot, source in enumerate(source_slots) if slot != source]
        is_reordered = moved_slots or len(source_slots) != len(self._windows)
        if is_reordered:
            self._windows = [self._windows[source].copy() for source in source_slots]
            self._padding = [self._padding[source] for source in source_slots]
        for slot, token in zip(self._slots, tokens, strict=True):
            self._windows[slot].append(token)
        if self._length == self._cache.capacity:
            self._reset_cache()
            return
        if is_reordered:
            with self.device.no_grad():
                self._reorder_cache(source_slots, moved_slots)
        self._length += 1

    def _assign_slots(self, parent_slots: list[int]) -> list[int]:
        """Keep sequences in their parents' slots where possible. Return each slot's source."""
        free_slots, self._slots = set(range(len(parent_slots))), []
        for slot in parent_slots:
            self._slots.append(slot if slot in free_slots else -1)
            free_slots.discard(slot)
        self._slots = [free_slots.pop() if slot < 0 else slot for slot in self._slots]
        return [source for _, source in sorted(zip(self._slots, parent_slots, strict=True))]

    def _reorder_cache(self, source_slots: list[int], moved_slots: list[int]) -> None:
        sources = torch.tensor(self._pad_batch(source_slots)).to(self.device.torch)
        destinations = sources.new_tensor(moved_slots)

        def reorder_tensor(tensor: Tensor) -> Tensor:
            if self.device.fixed_shapes or len(sources) > len(tensor):
                return tensor.index_select(0, sources)
            if moved_slots:
                used = tensor[:, :, : self._length]
                used.index_copy_(0, destinations, used.index_select(0, sources[destinations]))
            return tensor[: len(sources)]

        for layer, (keys, values) in self._cache.layers.items():
            self._cache.layers[layer] = reorder_tensor(keys), reorder_tensor(values)

    def _pad_batch[T](self, items: list[T]) -> list[T]:
        """With fixed shapes the batch never shrinks, so repeat the first item to fill it."""
        if not self.device.fixed_shapes:
            return items
        self._padded_batch_size = max(self._padded_batch_size, self.device.round_size(len(items)))
        return items + items[:1] * (self._padded_batch_size - len(items))


def allocate_cache(
    cache: KVCache, model: TextGenerationModel, batch_size: int, length: int
) -> None:
    """For a plain Llama. The first `length` positions are zeros, as a mask cannot hide NaN."""
    config = model.config
    head_dim = config["hidden_dim"] // config["num_heads"]
    shape = (2, batch_size, config["num_kv_heads"], cache.capacity, head_dim)
    for layer in range(config["num_layers"]):
        tensor = model.model.norm.weight.new_empty(shape)
        tensor[:, :, :, :length] = 0
        cache.layers[layer] = tensor[0], tensor[1]


def count_fitting_sequences(model: TextGenerationModel, device: Device, capacity: int) -> int:
    """Return the largest batch whose KV cache is within the memory budget, and at least 1."""
    config = model.config
    kv_dim = config["hidden_dim"] * config["num_kv_heads"] // config["num_heads"]
    token_bytes = 2 * config["num_layers"] * kv_dim * device.dtype.itemsize
    return max(1, min(_MAX_BATCH_SIZE, _MAX_CACHE_BYTES // (capacity * token_bytes)))


def group_by_length(
    model: TextGenerationModel,
    device: Device,
    prompt_lengths: Sequence[int],
    max_new_tokens: Sequence[int],
    beams: int = 1,
) -> Iterator[list[int]]:
    """Yield the indices of each batch: prompts of similar length, within a memory budget."""
    round_size, can_pad = device.round_size, get_architecture(model).supports_left_padding
    batch: list[int] = []
    new_tokens = 0
    for index in sorted(range(len(prompt_lengths)), key=lambda index: -prompt_lengths[index]):
        size, longest = len(batch) + 1, prompt_lengths[batch[0] if batch else index]
        new_tokens = max(new_tokens, max_new_tokens[index])
        length, capacity = (
            min(model.max_seq_len, round_size(n)) for n in (longest, longest + new_tokens)
        )
        if batch and (
            round_size(size * beams) > count_fitting_sequences(model, device, capacity)
            or round_size(size) * length > MAX_PREFILL_TOKENS
            or (prompt_lengths[index] < longest and not can_pad)
        ):
            yield batch
            batch, new_tokens = [], max_new_tokens[index]
        batch.append(index)
    if batch:
        yield batch
