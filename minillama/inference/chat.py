"""A conversation with a model: its messages, the part of them that fits, and its KV cache."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from minillama.chat_template import ChatTemplate
from minillama.errors import UserError
from minillama.inference.generation import PrefixCache
from minillama.messages import Message
from minillama.text_files import check_encodable

if TYPE_CHECKING:
    from minillama.inference.language_model import LanguageModel

type Messages = str | Sequence[Mapping[str, str]]  # a text is the user's only message


class Conversation:
    """Each turn feeds the model only the tokens that the last one has not left in the KV cache."""

    def __init__(self, model: "LanguageModel", system: str | None = None, **options: Any) -> None:
        """`options` are those of `LanguageModel.chat`."""
        self.messages = [{"role": "system", "content": system}] if system else []
        self._model, self._options, self._cache = model, options, PrefixCache()

    def send(self, text: str) -> str:
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """Yield the reply in pieces. One that is interrupted is kept as far as it has come."""
        question = {"role": "user", "content": text}
        pieces = self._model.stream_chat([*self.messages, question], self._cache, **self._options)
        reply = {"role": "assistant", "content": ""}
        for piece in pieces:
            if not reply["content"] and piece:
                self.messages += question, reply
            reply["content"] += piece
            yield piece
        if not reply["content"]:
            self.messages += question, reply


def parse_messages(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise UserError(f"messages must be a non-empty list, not {messages!r:.60}")
    parsed = []
    for index, message in enumerate(messages):
        match message:
            case {"role": str(role), "content": str(content)} if role.isidentifier():
                check_encodable(content, f"messages[{index}]")
                parsed.append(Message(role, content))
            case _:
                raise UserError(
                    f'messages[{index}] must be like {{"role": "user", "content": "Hello"}}, '
                    f"not {message!r:.60}"
                )
    return parsed


def fit_prompt(
    template: ChatTemplate, messages: list[Message], max_seq_len: int, max_new_tokens: int
) -> list[int]:
    """Return the prompt's ids, without as many of the oldest turns as its reply needs room."""
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    system = [message for message in messages[: min(starts, default=0)] if message.role == "system"]
    starts[:1] = [0]
    max_length = max_seq_len - max(1, min(max_new_tokens, max_seq_len // 4))
    max_chars = max_seq_len * template.tokenizer.max_token_length

    @cache
    def encode_from(start: int) -> list[int] | None:
        kept = system * bool(start) + messages[start:]
        is_short = sum(len(message.content) for message in kept) <= max_chars
        return template.encode_prompt(kept) if is_short else None

    def fits_context(start: int) -> bool:
        return (ids := encode_from(start)) is not None and len(ids) <= max_length

    index = 0 if fits_context(0) else bisect_left(starts[:-1], True, key=fits_context)
    if (ids := encode_from(starts[index])) is None or len(ids) >= max_seq_len:
        raise UserError(
            f"the last message{' and the system prompt' * bool(system)} would leave no room for a "
            f"reply in the context of {max_seq_len:,} tokens. Shorten the text."
        )
    return ids
