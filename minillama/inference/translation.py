"""Translate segments of text, such as sentences, each as a whole."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from minillama.device import Device
from minillama.errors import UserError
from minillama.inference.batch_decoding import BatchDecoder, group_by_length
from minillama.inference.beam_search import beam_search
from minillama.modeling import TextGenerationModel
from minillama.template import Direction, Template
from minillama.text_files import BLOCK_CHARS, batch_by_characters
from minillama.tokenizer import Tokenizer

_MIN_LINES_TO_CONFIGURE_RUNTIME = 32
_LOOP_TOKENS = 32
_BOUNDARY_TOKENS = 64  # cutting a text can change the tokens next to the cut


class Translation(NamedTuple):
    text: str
    finished: bool  # False if the model had not ended it by the token limit, or by a loop
    looped: bool = False  # the text then ends with the first copy of the repeated phrase


@dataclass(frozen=True)
class Translator:
    model: TextGenerationModel
    tokenizer: Tokenizer
    device: Device
    template: Template
    beams: int = 1
    length_penalty: float = 1.0
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.beams < 1 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise UserError("beams and max_new_tokens must be 1 or more")
        if not (math.isfinite(self.length_penalty) and abs(self.length_penalty) <= 10):
            raise UserError(f"length_penalty must be from -10 to 10, not {self.length_penalty}")

    def encode_prompts(self, lines: Iterable[str], direction: Direction) -> Iterator[list[int]]:
        """Yield each line's ids. One that cannot fit is not encoded: padding fills the context."""
        texts = (self.template.format_prompt(line, direction) for line in lines)
        max_chars = self._max_prompt_chars
        for batch in batch_by_characters(texts, min(max_chars, BLOCK_CHARS)):
            if len(batch[0]) > max_chars:  # alone in its batch
                yield [self.tokenizer.pad_id] * self.model.max_seq_len
            else:
                yield from self.tokenizer.encode_prompts(batch)

    @cached_property
    def _max_prompt_chars(self) -> int:
        return get_max_prompt_chars(self.model, self.tokenizer)

    def fits_context(self, prompt: Sequence[int]) -> bool:
        return len(prompt) < self.model.max_seq_len

    def translate(
        self,
        segments: Sequence[str],
        direction: Direction,
        on_progress: Callable[[int], object] = lambda count: None,
    ) -> list[Translation]:
        """Translate each segment as a whole. One that is blank, or does not fit, gives no text."""
        model, device = self.model, self.device
        prompts = list(self.encode_prompts(segments, direction))
        results = [Translation("", self.fits_context(prompt)) for prompt in prompts]
        pending = [i for i, text in enumerate(segments) if text.strip() and results[i].finished]
        on_progress(len(segments) - len(pending))
        limits = [self.get_token_limit(segments[index], prompts[index]) for index in pending]
        lengths = [len(prompts[index]) for index in pending]
        is_large = len(pending) >= _MIN_LINES_TO_CONFIGURE_RUNTIME
        with device.configure_runtime() if is_large else nullcontext():
            for batch in group_by_length(model, device, lengths, limits, self.beams):
                indices = [pending[i] for i in batch]
                outputs = self._search([prompts[i] for i in indices], [limits[i] for i in batch])
                for index, output in zip(indices, outputs, strict=True):
                    results[index] = output
                on_progress(len(batch))
        return results

    def get_token_limit(self, line: str, prompt: list[int]) -> int:
        # A model that has begun to loop never stops. No tokenizer uses over one token per byte,
        # and few translations have over 1.5 times the bytes of their source.
        limit = self.max_new_tokens or 32 + len(line.encode()) * 3 // 2
        return min(limit, self.model.max_seq_len - len(prompt))

    def _search(self, prompts: list[list[int]], limits: list[int]) -> Iterator[Translation]:
        tokenizer = self.tokenizer
        decoder = BatchDecoder(self.model, self.device, tokenizer.vocab_size, prompts, max(limits))

        def is_looping(index: int, ids: Sequence[int]) -> bool:
            is_due = len(ids) >= _LOOP_TOKENS and len(ids) % 4 == 0
            return is_due and bool(_find_period(ids)) and not _has_repetition(prompts[index])

        options = tokenizer.stop_ids, self.beams, self.length_penalty
        for index, best in enumerate(beam_search(decoder, limits, *options, is_looping)):
            ids = best.ids
            if looped := not best.finished and is_looping(index, ids[:-1]):
                ids = _remove_repetitions(ids[:-1])
            one_line = " ".join(tokenizer.decode(ids).splitlines()).strip()
            yield Translation(one_line, best.finished, looped)


def _find_period(ids: Sequence[int]) -> int:
    """Return the length of a phrase whose copies fill the last `_LOOP_TOKENS`, four at least."""
    for period in range(1, len(ids) // 4 + 1):
        if ids[-1] == ids[-1 - period]:
            tail = ids[-max(_LOOP_TOKENS, 4 * period) :]
            if tail[period:] == tail[:-period]:
                return period
    return 0


def _remove_repetitions(ids: tuple[int, ...]) -> tuple[int, ...]:
    period, end = _find_period(ids), len(ids)
    while end > period and ids[end - 1] == ids[end - 1 - period]:
        end -= 1
    return ids[:end]


def _has_repetition(ids: Sequence[int]) -> bool:
    """Whether three or more copies of a phrase span 8 ids, so that a translation may repeat too."""
    for period in range(1, len(ids) // 3 + 1):
        matches = bytes(a == b for a, b in zip(ids, ids[period:], strict=False))
        if b"\1" * max(2 * period, 8 - period) in matches:
            return True
    return False


def get_max_prompt_chars(model: TextGenerationModel, tokenizer: Tokenizer) -> int:
    """Return a character count that overfills the context, even with only the longest token."""
    return (model.max_seq_len + _BOUNDARY_TOKENS) * tokenizer.max_token_length


def find_matching_directions(
    template: Template | None, source: str | None, target: str | None
) -> list[Direction]:
    """Return the model's directions that match. Either language may be left out."""
    if template is None or template.task != "translate":
        raise UserError(
            'this model was not trained to translate. Fine-tune it with train.task = "translate".'
        )
    matches = [
        (a, b)
        for a, b in template.directions
        if (source or a).lower() == a.lower() and (target or b).lower() == b.lower()
    ]
    if not matches:
        requested = f"{source or 'any language'} to {target or 'any language'}"
        raise UserError(
            f"the model was not trained on {requested}: {_format_directions(template.directions)}"
        )
    return matches


def resolve_direction(
    template: Template | None, source: str | None, target: str | None
) -> Direction:
    matches = find_matching_directions(template, source, target)
    if matches[1:]:
        raise UserError(f"say which direction, with --from and --to: {_format_directions(matches)}")
    return matches[0]


def _format_directions(directions: Sequence[Direction]) -> str:
    return f"it translates {', '.join(f'{a} to {b}' for a, b in directions)}"
