"""Encode conversations as examples, in which only the replies and their end tokens are targets."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from itertools import islice
from typing import NamedTuple

from minillama.chat_template import ChatTemplate, TemplateError
from minillama.data.tokenization import (
    BATCH_CHARS,
    EncodedBatch,
    EncodingJob,
    Pairs,
    read_documents,
    stack_examples,
)
from minillama.messages import split_messages
from minillama.text_files import batch_by_characters
from minillama.tokenizer import Tokenizer

_TEMPLATE_TIME = datetime(2025, 1, 1)  # a template that prints today's date would break resuming


class _Turn(NamedTuple):
    context: str  # as rendered: what precedes the reply, since the example's last one
    reply: str  # as rendered, with its end token
    content: str
    is_first: bool  # of an example


def create_conversation_jobs(
    pairs: Pairs, tokenizer: Tokenizer, max_seq_len: int
) -> Iterator[EncodingJob]:
    """A conversation of over `max_seq_len` ids is cut after its last reply that fits."""
    template = ChatTemplate(tokenizer, lambda: _TEMPLATE_TIME)
    max_chars = max_seq_len * tokenizer.max_token_length
    encode = partial(_encode_conversations, template, max_seq_len, max_chars)
    for texts in batch_by_characters(read_documents(pairs.targets), BATCH_CHARS):
        yield partial(encode, texts)
    yield partial(encode, [])  # so that an empty split has its files and statistics


def _render_turns(template: ChatTemplate, text: str, max_chars: int) -> Iterator[_Turn]:
    """If the template rewrites the earlier turns, a reply begins an example of its own."""
    rendered = ""
    for prompt, reply, message in template.iterate_turns(split_messages(text)):
        is_first = not rendered or not prompt.startswith(rendered)
        yield _Turn(
            prompt if is_first else prompt[len(rendered) :], reply, message.content, is_first
        )
        if len(rendered := prompt + reply) > max_chars:  # rendering all turns is quadratic
            return


def _encode_conversations(
    template: ChatTemplate, max_seq_len: int, max_chars: int, texts: list[str]
) -> EncodedBatch:
    conversations, counts = [], Counter(too_long=0, cut=0, rejected=0)
    for text in texts:
        try:
            conversations.append(list(_render_turns(template, text, max_chars)))
        except TemplateError:
            counts["rejected"] += 1
    turns = [turn for conversation in conversations for turn in conversation]
    # A reply is encoded apart from its prompt, which is all that the model has when it chats.
    after_token = template.ends_in_text(template.tokenizer.eos_token)
    contexts = template.encode_spans(
        [turn.context for turn in turns], [after_token and not turn.is_first for turn in turns]
    )
    replies = template.encode_spans(
        [turn.reply for turn in turns], [template.ends_in_text(turn.context) for turn in turns]
    )

    examples: list[list[list[int]]] = []  # contexts and replies, alternating
    contents: list[str] = []
    unknown: list[str] = []
    encoded_turns = zip(turns, contexts.ids, replies.ids, replies.unknown, strict=True)
    for conversation in conversations:
        length = 0
        own_turns = list(islice(encoded_turns, len(conversation)))
        for index, (turn, context, reply, symbols) in enumerate(own_turns):
            length = len(context) + len(reply) + (0 if turn.is_first else length)
            if length > max_seq_len:
                counts["cut" if index else "too_long"] += 1
                break
            if turn.is_first:
                examples.append([])
                contents.append("")
            examples[-1] += context, reply
            contents[-1] += turn.content
            unknown += symbols
    context_texts = [turn.context for turn in turns]
    batch = stack_examples(
        examples, contents, unknown, context_texts, contexts.unknown, template.tokenizer
    )
    return batch._replace(stats=batch.stats | counts)
