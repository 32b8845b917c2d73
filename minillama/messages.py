"""The messages of a conversation, and the one string that holds them in clean text."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Unicode reserves these noncharacters for internal use. One precedes each message's content.
_MARKERS = {"system": "\ufdd1", "user": "\ufdd2", "assistant": "\ufdd3"}
_UNTRAINED_MARKER = "\ufdd4"  # of an assistant's message that is only context
UNSUPPORTED_MARKER = "\ufdd5"  # of any other role, such as a tool
_ROLES = {marker: role for role, marker in _MARKERS.items()} | {_UNTRAINED_MARKER: "assistant"}
_MARKER = re.compile("([\ufdd1-\ufdd5])")


class Message(NamedTuple):
    role: str
    content: str
    is_target: bool = False  # whether it counts in the loss


def join_messages(messages: Iterable[Message]) -> str:
    def get_marker(message: Message) -> str:
        if message.role == "assistant" and not message.is_target:
            return _UNTRAINED_MARKER
        return _MARKERS.get(message.role, UNSUPPORTED_MARKER)

    return "".join(get_marker(message) + replace_markers(message.content) for message in messages)


def split_messages(text: str) -> list[Message]:
    _, *parts = _MARKER.split(text)
    return [
        Message(_ROLES.get(marker, "unsupported"), content, marker == _MARKERS["assistant"])
        for marker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def replace_markers(text: str, replacement: str = "") -> str:
    return _MARKER.sub(replacement, text)
