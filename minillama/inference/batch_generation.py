"""Generate for many prompts, in the kind of batch that the model and the device allow."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from minillama.architecture import get_architecture
from minillama.device import Device
from minillama.inference.batch_decoding import BatchDecoder, group_by_length
from minillama.inference.continuous_batching import ContinuousDecoder, Generation
from minillama.inference.sampling import sample_batch
from minillama.kernels.linear import use_packed_weights
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer


def decode_batches(
    model: TextGenerationModel,
    device: Device,
    tokenizer: Tokenizer,
    generations: Sequence[Generation],
    max_new_tokens: int,
    has_stop_string: Callable[[Generation], bool],
) -> Iterator[Generation]:
    """Yield each generation when it has all of its ids."""

    def is_finished(generation: Generation) -> bool:
        return len(generation.ids) == max_new_tokens or has_stop_string(generation)

    def classify_length(generation: Generation) -> int:
        return (len(generation.window) + max_new_tokens).bit_length()

    if get_architecture(model).is_llama and not device.fixed_shapes:
        # Every row of a batch pays for the longest, so lengths of over twice as much are apart.
        groups = [
            list(g) for _, g in groupby(sorted(generations, key=classify_length), classify_length)
        ]
        for group in groups:
            max_length = max(len(generation.window) for generation in group) + max_new_tokens
            decoder = ContinuousDecoder(model, device, tokenizer.vocab_size, max_length, len(group))
            yield from decoder.decode(iter(group), is_finished, tokenizer.stop_ids)
        return
    lengths = [len(generation.window) for generation in generations]
    for indices in group_by_length(model, device, lengths, [max_new_tokens] * len(lengths)):
        batch = [generations[index] for index in indices]
        _decode_padded_batch(model, device, tokenizer, batch, max_new_tokens, is_finished)
        yield from batch


@use_packed_weights()
def _decode_padded_batch(
    model: TextGenerationModel,
    device: Device,
    tokenizer: Tokenizer,
    active: list[Generation],
    max_new_tokens: int,
    is_finished: Callable[[Generation], bool],
) -> None:
    windows = [generation.window for generation in active]
    decoder = BatchDecoder(model, device, tokenizer.vocab_size, windows, max_new_tokens)
    while True:
        with device.no_grad():
            tokens = sample_batch([g.sampler for g in active], decoder.compute_logits())
        kept = [index for index, token in enumerate(tokens) if token not in tokenizer.stop_ids]
        for index in kept:
            active[index].ids.append(tokens[index])
        if not (kept := [index for index in kept if not is_finished(active[index])]):
            return
        active = [active[index] for index in kept]
        decoder.advance(kept, [tokens[index] for index in kept])
