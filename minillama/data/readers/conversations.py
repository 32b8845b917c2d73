"""Read a conversation: OpenAI's messages, ShareGPT, Alpaca, or a prompt and a response."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile, filterfalse
from typing import Any

from minillama.data.readers.base import (
    JSON_DECODER,
    MalformedRecordError,
    convert_to_text,
    format_value,
)
from minillama.messages import UNSUPPORTED_MARKER, Message, join_messages

MESSAGES_FIELDS = ["messages", "conversations", "conversation", "dialog", "dialogue", "chat"]
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "text")
_ROLE_ALIASES = {"developer": "system", "human": "user", "prompter": "user"} | dict.fromkeys(
    ["gpt", "chatgpt", "bing", "bard", "bot", "model"], "assistant"
)
_UNSUPPORTED = Message("unsupported", "")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in _ROLE_KEYS)


def build_conversation(fields: Mapping[str, list[Any]]) -> list[str]:
    """Return the opening question, which determines the split, and the whole conversation.

    `fields` has the record's values for system, and for messages or else history, question, the
    other parts of the prompt, and response. Of alternatives, the first that is not blank is used.
    A conversation with no reply, or with an empty message, is returned empty.
    """
    fields = defaultdict(list, {k: list(filterfalse(_is_blank, v)) for k, v in fields.items()})
    messages = list(_iterate_messages(fields))
    if not messages or messages[0].role != "system":
        messages[:0] = [Message("system", convert_to_text(x)) for x in fields["system"][:1]]
    messages = [m for m in messages if m.role != "system" or m.content.strip()]
    if any(m.role not in ("system", "user", "assistant") for m in messages):
        return [UNSUPPORTED_MARKER] * 2
    messages = list(dropwhile(lambda m: not m.is_target, reversed(messages)))[::-1]
    questions = [m.content for m in messages if m.role == "user"]
    if not questions or not all(m.content.strip() for m in messages):
        return ["", ""]
    return [questions[0], join_messages(messages)]


def _iterate_messages(fields: Mapping[str, list[Any]]) -> Iterator[Message]:
    if lists := list(filter(None, map(_decode_list, fields["messages"]))):
        yield from map(_parse_message, lists[0])
        return
    for history in filter(None, map(_decode_list, fields["history"])):
        for turn in history:
            if isinstance(turn, list) and len(turn) == 2:
                yield from _parse_texts("user", turn[:1])
                yield from _parse_texts("assistant", turn[1:])
            else:
                yield _parse_message(turn)
    question = fields["question"][:1]  # it may be the input, which then is not repeated
    yield from _parse_texts("user", question + [x for x in fields["prompt"] if x not in question])
    yield from _parse_texts("assistant", fields["response"][:1])


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _parse_texts(role: str, values: list[Any]) -> list[Message]:
    if values and isinstance(values[0], list):  # a prompt or a response may itself be messages
        return list(map(_parse_message, values[0]))
    texts = [text for text in map(convert_to_text, values) if text.strip()]
    content = "\n\n".join(map(str.strip, texts)) if texts[1:] else "".join(texts)
    # One space, as after a table's comma, is no indentation.
    return [Message(role, re.sub(r"\A (?=\S)", "", content), role == "assistant")]


def _decode_list(value: Any) -> list[Any]:
    """A table's cell has the list as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = JSON_DECODER.decode(value)
    if not isinstance(value, list):
        raise MalformedRecordError(f"expected a JSON list of messages, got {format_value(value)}")
    return value


def _parse_message(value: Any) -> Message:
    # Arrow gives every message the keys of all, with nulls.
    entries = {k: v for k, v in value.items() if v is not None} if is_message(value) else {}
    role = next((entries[key] for key in _ROLE_KEYS if key in entries), None)
    if not isinstance(role, str):
        raise MalformedRecordError(
            f"expected role and content, or from and value, got {format_value(value)}"
        )
    role = _ROLE_ALIASES.get(role := role.strip().lower(), role)
    content = next((entries[key] for key in _CONTENT_KEYS if key in entries), None)
    if entries.get("tool_calls") or entries.get("function_call"):
        return _UNSUPPORTED
    if isinstance(content, list):  # parts, of which an image or a sound has no text
        if not all(isinstance(part, dict) and part.get("text") is not None for part in content):
            return _UNSUPPORTED
        content = "\n".join(convert_to_text(part["text"]) for part in content)
    is_target = role == "assistant" and str(entries.get("weight")) not in ("0", "0.0")
    return Message(role, convert_to_text(content), is_target)
