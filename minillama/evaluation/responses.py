"""Exact match of greedy responses, for the tasks sft and chat."""

from bisect import bisect_right
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

from minillama.chat_template import ChatTemplate, TemplateError
from minillama.evaluation.results import sample_evenly
from minillama.inference.language_model import LanguageModel
from minillama.inference.sampling import Sampler, SamplingOptions
from minillama.messages import split_messages
from minillama.template import Template, normalise_text

_FIRST_TOKENS = 8  # most responses differ from the reference by then, and need no more
_EXTRA_TOKENS, _MAX_SHOWN_TOKENS = 16, 256


class _Example(NamedTuple):
    prompt: str  # to show
    ids: list[int]
    reference: str


def score_responses(
    model: LanguageModel, template: Template, pairs: Sequence[tuple[str, str]], example_count: int
) -> dict[str, Any]:
    """Of a conversation, one reply is generated, after the reference's earlier ones."""
    tokenizer, examples = model.tokenizer, _build_examples(model, template, pairs)
    context, shown = model.model.max_seq_len, sample_evenly(len(examples), example_count)
    outputs = [""] * len(examples)

    def generate_outputs(indices: list[int], max_new_tokens: int) -> None:
        indices = [index for index in indices if 0 < len(examples[index].ids) < context]
        prompts = [examples[index].ids for index in indices]
        samplers = [Sampler(SamplingOptions(temperature=0), Random(0)) for _ in indices]
        all_ids = model.generate_batch_ids(prompts, samplers, max_new_tokens)
        for index, prompt, ids in zip(indices, prompts, all_ids, strict=True):
            outputs[index] = "".join(tokenizer.decode_stream(ids, after=prompt))

    def normalise(text: str) -> str:
        return normalise_text(text, template.character_map).strip()

    references = [normalise(example.reference) for example in examples]
    generate_outputs(list(range(len(examples))), _FIRST_TOKENS)
    # The output may end within a character, or before a mark that composes with its last.
    beginnings = [normalise(output).rstrip("\ufffd")[:-1] for output in outputs]
    candidates = [i for i, text in enumerate(beginnings) if references[i].startswith(text)]
    lengths = map(len, tokenizer.encode_batch([references[index] for index in candidates]))
    limit = max(lengths, default=0) + _EXTRA_TOKENS
    generate_outputs(sorted({*candidates, *shown}), max(limit, _MAX_SHOWN_TOKENS * bool(shown)))
    matches = [normalise(output) == text for output, text in zip(outputs, references, strict=True)]
    return {
        "lines": len(examples),
        "exact_match": sum(matches) / len(examples),
        "too_long": sum(not 0 < len(example.ids) < context for example in examples),
        "examples": [
            {"prompt": examples[i].prompt, "reference": examples[i].reference, "output": outputs[i]}
            for i in shown
        ],
    }


def _build_examples(
    model: LanguageModel, template: Template, pairs: Sequence[tuple[str, str]]
) -> list[_Example]:
    if template.task == "sft":
        prompts = [template.format_prompt(prompt) for prompt, _ in pairs]
        all_ids = model.tokenizer.encode_prompts(prompts)
        return list(map(_Example, map(str.strip, prompts), all_ids, [text for _, text in pairs]))
    chat_template = ChatTemplate(model.tokenizer)
    return [_build_chat_example(chat_template, text, model.model.max_seq_len) for _, text in pairs]


def _build_chat_example(template: ChatTemplate, conversation: str, context: int) -> _Example:
    """Take the last reply whose prompt leaves it a quarter of the context, or else the first."""
    messages = split_messages(conversation)
    indices = [index for index, message in enumerate(messages) if message.is_target]

    def encode_prompt(index: int) -> list[int]:
        try:
            return template.encode_prompt(messages[:index])
        except TemplateError:
            return []

    fitting_count = bisect_right(indices, context * 3 // 4, key=lambda i: len(encode_prompt(i)))
    index = indices[max(0, fitting_count - 1)]
    turns = [f"{m.role}: " * (index > 1) + m.content for m in messages[:index]]
    return _Example("\n".join(turns), encode_prompt(index), messages[index].content)
