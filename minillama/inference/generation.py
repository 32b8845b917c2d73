"""Generate one sequence: prefill the KV cache with the prompt, then decode a token at a time."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from minillama.architecture import get_architecture
from minillama.device import Device
from minillama.inference.sampling import Sampler
from minillama.kernels.compilation import CompiledDecodeStep
from minillama.kernels.private_ops import may_have_forward_hooks
from minillama.modeling import KVCache, TextGenerationModel

_GRAPH_TOKENS_PER_READ = 16  # a captured step feeds itself, so the host need not wait for each


class PrefixCache:
    """The KV cache of an earlier call, for a prompt that begins with the same ids."""

    def __init__(self) -> None:
        self.cache: KVCache | None = None
        self.ids: list[int] = []  # the cache has at least all but the last

    def rewind(self, prompt_ids: list[int]) -> KVCache | None:
        """Keep only the ids that `prompt_ids` begins with, and never its last."""
        pairs = zip(self.ids[:-1], prompt_ids[:-1], strict=False)
        length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.ids = prompt_ids[: length + 1]
        if self.cache:
            self.cache.length = length
        return self.cache


def generate_ids(
    model: TextGenerationModel,
    device: Device,
    vocab_size: int,  # the tokenizer's, which may be smaller than the model's
    prompt_ids: Sequence[int],
    sampler: Sampler,
    max_new_tokens: int,
    compiled_step: CompiledDecodeStep | None = None,
    prefix_cache: PrefixCache | None = None,
) -> Iterator[int]:
    """Yield the ids that follow a prompt. The caller stops at an end-of-text id."""
    # On a first read, take `forward` to be the model and `use_graph` to be False.
    step = compiled_step if compiled_step and compiled_step.matches_model(model) else None
    forward = step or model
    use_graph = device.captures_graphs and not may_have_forward_hooks(model)
    use_graph = use_graph and get_architecture(model).supports_fixed_shapes
    prefix_cache = prefix_cache if get_architecture(model).supports_cache else None

    def sample_token(logits: Tensor, uniform: float) -> Tensor:
        device.mark_step()
        logits = logits if use_graph else logits.cpu()
        return sampler.sample(logits[0, -1, :vocab_size].float(), uniform)

    def read_ids(tokens: list[Tensor]) -> list[int]:
        sampler.check_logits()
        return (torch.cat(tokens) if tokens[1:] else tokens[0]).tolist()

    def generate_until_cache_is_full(window: list[int], max_count: int) -> Iterator[int]:
        # A step that is compiled for a graph has one capacity: the whole context.
        is_whole = prefix_cache or (use_graph and step)
        max_length = model.max_seq_len if is_whole else len(window) + max_count
        with device.no_grad():
            cache = prefix_cache.rewind(window) if prefix_cache else None
            cache = cache or create_cache(model, device, len(window), max_length, use_graph)
            new_ids = torch.tensor([window[cache.length :]])
            if step and new_ids.size(1) <= step.max_prompt_length:
                *_, logits = (step(ids, cache) for ids in new_ids.split(1, dim=1))
            else:
                logits = prefill(model, device, new_ids, cache)
            token = sample_token(logits, sampler.rng.random())
        if prefix_cache:  # the caller appends each new id to `window`
            prefix_cache.cache, prefix_cache.ids = cache, window

        def decode_token(token: Tensor, uniform: float) -> Tensor:
            return sample_token(forward(token.to(device.torch)[None], cache=cache), uniform)

        decode = device.capture(decode_token) if use_graph else decode_token
        unread_tokens = [token]
        for _ in range(min(cache.capacity - len(window), max_count - 1)):
            if not use_graph or len(unread_tokens) == _GRAPH_TOKENS_PER_READ:
                yield from read_ids(unread_tokens)
                unread_tokens = []
            with device.no_grad():
                token = decode(token, sampler.rng.random())
            unread_tokens.append(token)
        yield from read_ids(unread_tokens)

    window, remaining = list(prompt_ids[-model.max_seq_len :]), max_new_tokens
    while remaining:  # repeats only when the sequence outgrows the context
        window = slide_window(window, model.max_seq_len)
        for token_id in generate_until_cache_is_full(window, remaining):
            yield token_id
            window.append(token_id)
            remaining -= 1


def slide_window(ids: list[int], max_seq_len: int) -> list[int]:
    """Sliding needs a new prefill, so it frees a quarter of the context at once."""
    return ids[-max(1, max_seq_len * 3 // 4) :] if len(ids) > max_seq_len else ids


def create_cache(
    model: TextGenerationModel,
    device: Device,
    prompt_length: int,
    max_length: int,
    fixed_shapes: bool = False,
) -> KVCache:
    architecture = get_architecture(model)
    if not architecture.supports_cache:  # full after the prefill, so each token gets a new one
        return KVCache(prompt_length)
    fixed_shapes = (fixed_shapes or device.fixed_shapes) and architecture.supports_fixed_shapes
    return KVCache(min(model.max_seq_len, device.round_size(max_length)), fixed_shapes)


def prefill(
    model: TextGenerationModel,
    device: Device,
    ids: Tensor,  # (batch, prompt_length), on the CPU
    cache: KVCache,
    segments: Tensor | None = None,
) -> Tensor:
    """Add `ids` to the cache, and return the last position's logits (batch, 1, vocab_size)."""
    start, length = cache.length, ids.size(1)
    padding = (0, min(device.round_size(length), cache.capacity - start) - length)
    logits = model(
        F.pad(ids, padding).to(device.torch),
        segments=None if segments is None else F.pad(segments, padding),
        cache=cache,
        output_indices=torch.tensor([length - 1]).to(device.torch),
    )
    cache.length = start + length  # later tokens overwrite the padding
    return logits
