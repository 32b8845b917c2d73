"""From messages to token ids, by a model's Jinja chat template, for both training and chatting."""

__lazy_modules__ = ["jinja2.sandbox"]  # it would delay `generate`

import json
import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from datetime import datetime
from itertools import chain, takewhile
from operator import eq
from typing import Any, NoReturn

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minillama.errors import UserError
from minillama.messages import Message
from minillama.tokenizer import EncodedTexts, Tokenizer

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For comparing a base model that has no control tokens with its fine-tune.
_PLAIN_CHAT = CHATML.replace(TURN_START, "").replace(f"'{TURN_END}", "eos_token + '")
_ESCAPE = "\ufdd6"  # a noncharacter. It precedes a message's text that looks like a control token
_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_PROBE = [Message("user", "A question."), Message("assistant", "The answer.", True)]


class TemplateError(UserError):
    """The chat template rejects a conversation, or omits a part of it."""


class ChatTemplate:
    """Renders as transformers does, except that a message's text never becomes a control token."""

    def __init__(
        self, tokenizer: Tokenizer, get_time: Callable[[], datetime] = datetime.now
    ) -> None:
        self.tokenizer, definition = tokenizer, tokenizer.parse_definition()
        source = tokenizer.chat_template or _add_bos(_PLAIN_CHAT, tokenizer)
        self._template = _compile_template(source, get_time)
        tokens = [token for token in definition["added_tokens"] if token["special"]]
        tokens.sort(key=lambda token: -len(token["content"]))
        names = [token["content"] for token in tokens]
        # The template could complete a prefix that ends a message.
        prefixes = {re.escape(name[:end]) for name in names for end in range(1, len(name))}
        typed = [*map(re.escape, names), rf"(?:{'|'.join(prefixes) or '(?!)'})\s*\Z"]
        initials = re.escape("".join({name[0] for name in names}))  # a quick test comes first
        self._typed_token = re.compile(
            f"(?=[{initials}])(?={'|'.join(typed)})" if names else "(?!)"
        )
        patterns = (
            r"\s*" * t["lstrip"] + f"(?<!{_ESCAPE}){re.escape(t['content'])}" + r"\s*" * t["rstrip"]
            for t in tokens
        )
        self._control_token = re.compile(f"({'|'.join(patterns) or '(?!)'})")
        # Text after a control token gets a prefix space, if any text does, except by this scheme.
        self._has_one_prefix = '"prepend_scheme": "first"' in json.dumps(
            definition["pre_tokenizer"]
        )
        self._ending = self.render_messages(_PROBE).rpartition(_PROBE[-1].content)[2]  # of a reply
        self.stop_ids = sorted({*tokenizer.stop_ids, *self._find_turn_end()})

    def _find_turn_end(self) -> list[int]:
        """Return the control token that follows a reply, which a model may not declare."""
        match = self._control_token.match(self._ending.lstrip())
        return [self._get_control_id(match[0])] if match else []

    def _get_control_id(self, text: str) -> int:
        vocab = self.tokenizer.vocab
        return vocab[text if text in vocab else text.strip()]

    def render_messages(self, messages: Sequence[Message], is_prompt: bool = False) -> str:
        """A prompt ends with the opening of the assistant's turn."""
        tokenizer = self.tokenizer
        try:
            return self._template.render(
                messages=[{"role": m.role, "content": self._escape(m.content)} for m in messages],
                add_generation_prompt=is_prompt,
                bos_token=tokenizer.bos_token or tokenizer.eos_token,
                eos_token=tokenizer.eos_token,
                pad_token=tokenizer.pad_token,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template can raise any type
            raise TemplateError(f"the chat template fails: {error!s:.300}") from None

    def _escape(self, text: str) -> str:
        return self._typed_token.sub(_ESCAPE, text.replace(_ESCAPE, ""))

    def check_rendered(self, messages: Sequence[Message], text: str) -> None:
        """Some templates skip a role, such as `system`, with no error."""
        for role, content, _ in messages:
            if role != "assistant" and self._escape(content).strip() not in text:
                raise TemplateError(f"the chat template omits a message of the role {role!r}")

    def encode_prompt(self, messages: Sequence[Message]) -> list[int]:
        text = self.render_messages(messages, is_prompt=True)
        self.check_rendered(messages, text)
        encoded = self.encode_spans([text], [False])
        self.tokenizer.warn_of_unknown_text(encoded)
        return encoded.ids[0]

    def iterate_turns(self, messages: Sequence[Message]) -> Iterator[tuple[str, str, Message]]:
        """Yield each target's whole prompt, what the model is to generate, and the message."""
        for index, message in enumerate(messages):
            if message.is_target:
                prompt = self.render_messages(messages[:index], is_prompt=True)
                text = self.render_messages(messages[: index + 1])
                self.check_rendered(messages[:index], prompt)
                reply = text[len(prompt) :]
                if not text.startswith(prompt):  # the prompt begins the reply, as with "<think>"
                    beginning = prompt[sum(takewhile(bool, map(eq, prompt, text))) :]
                    reply = self._escape(message.content).removeprefix(beginning) + self._ending
                yield prompt, self._end_reply(reply), message

    def _end_reply(self, text: str) -> str:
        for match in self._control_token.finditer(text):
            if self._get_control_id(match[0]) in self.stop_ids:
                return text[: match.end()]
        return text.rstrip() + self.tokenizer.eos_token

    def encode_spans(self, texts: Sequence[str], follows_text: Sequence[bool]) -> EncodedTexts:
        """Encode rendered `texts`, each on its own. `follows_text`: it continues a line of text."""
        pieces = [self._control_token.split(text) for text in texts]  # text and tokens, alternating
        plain = [
            (piece.replace(_ESCAPE, ""), self._has_one_prefix if index else follows)
            for parts, follows in zip(pieces, follows_text, strict=True)
            for index, piece in enumerate(parts[::2])
        ]
        encoded: dict[tuple[str, bool], tuple[list[int], Sequence[str]]] = {}
        for continuing in {flag for _, flag in plain}:
            keys = list({key for key in plain if key[1] == continuing})
            batch = self.tokenizer.encode_checked([text for text, _ in keys], continuing)
            encoded.update(zip(keys, zip(*batch, strict=True), strict=True))
        results, remaining = EncodedTexts([], []), map(encoded.__getitem__, plain)
        for parts in pieces:
            ids, unknown = zip(
                *(
                    ([self._get_control_id(part)], ()) if index % 2 else next(remaining)
                    for index, part in enumerate(parts)
                ),
                strict=True,
            )
            results.ids.append(list(chain(*ids)))
            results.unknown.append(list(chain(*unknown)))
        return results

    def ends_in_text(self, rendered: str) -> bool:
        """Whether what follows `rendered` gets no prefix space."""
        return bool(rendered) and (
            self._has_one_prefix or bool(self._control_token.split(rendered)[-1])
        )


def enable_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Return `tokenizer` with a chat template, ChatML if it has none, and with its end token."""
    if tokenizer.chat_template:
        tokenizer = copy(tokenizer)
    else:
        backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
        backend.add_special_tokens([TURN_START, TURN_END])
        source = _add_bos(CHATML, tokenizer)
        tokenizer = Tokenizer(backend.to_str(), tokenizer.eos_token, tokenizer.stop_ids, source)
    tokenizer.stop_ids = ChatTemplate(tokenizer).stop_ids
    return tokenizer


def _add_bos(source: str, tokenizer: Tokenizer) -> str:
    return "{{ bos_token }}" * bool(tokenizer.prefix and tokenizer.bos_token) + source


def _compile_template(source: str, get_time: Callable[[], datetime]) -> Any:
    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter would escape HTML.
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False} | kw)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: get_time().strftime(pattern)
    # transformers' own tag marks the replies, and renders as its body.
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    try:
        return environment.from_string(source)
    except Exception as error:  # a syntax error, or too deep a nesting
        raise UserError(f"the model's chat template is invalid: {error!s:.300}") from None
