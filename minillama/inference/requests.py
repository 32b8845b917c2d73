"""What a caller asks of `generate` or `chat`, and the text that its generated ids give."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from random import Random
from typing import Any, NamedTuple

from minillama.errors import UserError
from minillama.inference.sampling import Sampler, SamplingOptions
from minillama.tokenizer import Tokenizer


@dataclass(frozen=True)
class GenerationOptions(SamplingOptions):
    """The options of `generate` and `stream`: those of `SamplingOptions`, and these."""

    max_new_tokens: int = 200
    seed: int | None = None
    stop: str | Sequence[str] = ()  # the text ends just before any of them
    raw: bool = False  # leave a fine-tuned model's template out
    source: str | None = None  # the languages for a translator's template
    target: str | None = None
    fields: Mapping[str, str] | None = None  # the template's other fields; by default, empty

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens < 0:
            raise UserError(f"max_new_tokens must be 0 or more, not {self.max_new_tokens}")
        if "" in self.stop_strings:
            raise UserError("a stop string cannot be empty")

    def create_rng(self, index: int) -> Random:
        """Return the generator of sample `index`. No two seeds share a sample."""
        if self.seed is None:
            return Random()
        return Random(f"{self.seed} {index}" if index else self.seed % 2**64)  # a text is hashed

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)


def build_chat_options(options: dict[str, Any]) -> GenerationOptions:
    names = {field.name for field in fields(GenerationOptions)}
    if unsupported := options.keys() - (names - {"raw", "source", "target", "fields"}):
        raise UserError(f"chat has no option {min(unsupported)}")
    return GenerationOptions(**dict[str, Any](max_new_tokens=512) | options)


class Completion(NamedTuple):
    text: str
    finish_reason: str  # "stop", at an end token or a stop string; or "length"
    prompt_tokens: int
    completion_tokens: int


class Request(NamedTuple):
    prompt_ids: list[int]
    sampler: Sampler
    is_truncated: bool = False  # whether the prompt exceeds the context
    overlap: int = 0  # the number of the prompt's last characters that the model generates again

    def detokenize(
        self, tokenizer: Tokenizer, ids: Iterable[int], options: GenerationOptions
    ) -> Iterator[str]:
        pieces = tokenizer.decode_stream(ids, after=self.prompt_ids)
        return _truncate_at_stop(_skip_characters(pieces, self.overlap), options.stop_strings)

    def has_stop_string(
        self, tokenizer: Tokenizer, ids: list[int], options: GenerationOptions
    ) -> bool:
        text = tokenizer.decode(ids)[self.overlap :]
        return any(stop in text for stop in options.stop_strings)

    def complete(
        self, tokenizer: Tokenizer, ids: list[int], options: GenerationOptions
    ) -> Completion:
        count, start = len(ids), len(tokenizer.decode(self.prompt_ids)) + self.overlap
        text = tokenizer.decode([*self.prompt_ids, *ids])[start:]
        # Decoding a token at a time is slower, but finds the token that completes a stop string,
        # and confines an invalid byte to its own token.
        if options.stop or "\N{REPLACEMENT CHARACTER}" in text:
            remaining = iter(ids)
            text = "".join(self.detokenize(tokenizer, remaining, options))
            count -= sum(1 for _ in remaining)
        is_stopped = count < options.max_new_tokens or self.has_stop_string(tokenizer, ids, options)
        return Completion(text, "stop" if is_stopped else "length", len(self.prompt_ids), count)


def _skip_characters(pieces: Iterable[str], count: int) -> Iterator[str]:
    for piece in pieces:
        yield piece[count:]
        count = max(0, count - len(piece))


def _truncate_at_stop(pieces: Iterable[str], stop_strings: Sequence[str]) -> Iterator[str]:
    """Yield the text before the first stop string, buffering any suffix that may begin one."""
    buffer = ""
    for piece in pieces:
        buffer += piece
        if stop_indices := [buffer.index(stop) for stop in stop_strings if stop in buffer]:
            buffer = buffer[: min(stop_indices)]
            break
        end = 0
        while end < len(buffer) and not any(s.startswith(buffer[end:]) for s in stop_strings):
            end += 1
        if end:
            yield buffer[:end]
            buffer = buffer[end:]
    if buffer:
        yield buffer
