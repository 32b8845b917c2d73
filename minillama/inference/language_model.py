"""A model with its tokenizer, which takes and returns text: the result of `minillama.load`."""

# Their imports would delay `generate`.
__lazy_modules__ = ["minillama.inference.scoring", "minillama.inference.documents"]

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property, partial
from itertools import batched, count, takewhile
from pathlib import Path
from typing import Any, overload

from torch import Tensor

from minillama.chat_template import ChatTemplate
from minillama.console import create_progress_bar, log_message
from minillama.device import Device
from minillama.errors import UserError
from minillama.inference.batch_generation import decode_batches
from minillama.inference.chat import Conversation, Messages, fit_prompt, parse_messages
from minillama.inference.continuous_batching import Generation
from minillama.inference.documents import translate_document
from minillama.inference.generation import PrefixCache, generate_ids
from minillama.inference.requests import Completion, GenerationOptions, Request, build_chat_options
from minillama.inference.sampling import Sampler
from minillama.inference.scoring import Scorer, TextScore
from minillama.inference.translation import Translator, get_max_prompt_chars, resolve_direction
from minillama.kernels.compilation import CompiledDecodeStep
from minillama.modeling import TextGenerationModel
from minillama.template import Template, normalise_text
from minillama.text_files import check_encodable
from minillama.tokenizer import Tokenizer

_PROMPTS_PER_CHUNK = 4096
_STOP_CHECK_INTERVAL = 8  # tokens


class LanguageModel:
    def __init__(
        self,
        model: TextGenerationModel,
        tokenizer: Tokenizer,
        device: Device,
        template: Template | None = None,
        compiled_step: CompiledDecodeStep | None = None,
        start_ids: list[int] | None = None,  # precede a scored text; by default, the empty prompt
        directory: Path | None = None,  # that it was loaded from
    ) -> None:
        self.directory = directory
        self.model, self.tokenizer, self.device, self.template = model, tokenizer, device, template
        self.compiled_step, self.start_ids = compiled_step, start_ids or tokenizer.empty_prompt

    @overload
    def generate(self, prompt: str = "", **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], **options: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str] = "", **options: Any) -> str | list[str]:
        """Return the continuation of a prompt, or of each in a list. See `GenerationOptions`.

        Prompt n of a list is sampled with a hash of `seed` and n; the first, as if it were alone.
        """
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, **options))
        settings = GenerationOptions(**options)
        requests = [self._build_request(text, settings, i) for i, text in enumerate(prompt)]
        return self._generate_texts(requests, settings)

    def _generate_texts(self, requests: list[Request], settings: GenerationOptions) -> list[str]:
        completions = _collect_results(self._complete_requests(requests, settings), len(requests))
        return [completion.text for completion in completions]

    def complete(
        self, prompts: str | Iterable[str], first_number: int = 0, **options: Any
    ) -> Iterator[Completion]:
        """Yield the completions in order, in flat memory. Samples count from `first_number`."""
        settings = GenerationOptions(**options)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        for chunk in batched(enumerate(prompts, first_number), _PROMPTS_PER_CHUNK):
            requests = [self._build_request(text, settings, number) for number, text in chunk]
            yield from self._complete_requests(requests, settings, chunk[0][0])

    def _complete_requests(
        self, requests: list[Request], settings: GenerationOptions, first_number: int = 0
    ) -> Iterator[Completion]:
        def has_stop_string(generation: Generation) -> bool:
            is_due = bool(settings.stop) and len(generation.ids) % _STOP_CHECK_INTERVAL == 0
            request = requests[generation.index]
            return is_due and request.has_stop_string(self.tokenizer, generation.ids, settings)

        self._warn_of_long_prompts(requests, first_number)
        prompts, samplers = [r.prompt_ids for r in requests], [r.sampler for r in requests]
        outputs = self._iterate_batch_ids(
            prompts, samplers, settings.max_new_tokens, has_stop_string
        )
        pairs = zip(requests, outputs, strict=True)
        return (request.complete(self.tokenizer, ids, settings) for request, ids in pairs)

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Yield the continuation of `prompt` in pieces. See `GenerationOptions`."""
        settings = GenerationOptions(**options)
        return self._stream_text(self._build_request(prompt, settings), settings)

    def _stream_text(
        self, request: Request, settings: GenerationOptions, cache: PrefixCache | None = None
    ) -> Iterator[str]:
        self._warn_of_long_prompts([request])
        ids = self.stream_ids(request.prompt_ids, request.sampler, settings.max_new_tokens, cache)
        return request.detokenize(self.tokenizer, ids, settings)

    @overload
    def chat(self, messages: Messages, **options: Any) -> str: ...
    @overload
    def chat(
        self, messages: Sequence[Sequence[Mapping[str, str]]], **options: Any
    ) -> list[str]: ...
    def chat(self, messages: Any, **options: Any) -> str | list[str]:
        """Return the reply to [{"role": "user", "content": ...}, ...], or to each list of a list.

        The options are those of `generate`. The oldest turns are left out if the context is full.
        """
        match messages:
            case [[*_] | str(), *_]:
                settings = build_chat_options(options)
                build = partial(self._build_chat_request, options=settings)
                requests = [build(conversation, index=i) for i, conversation in enumerate(messages)]
                return self._generate_texts(requests, settings)
        return "".join(self.stream_chat(messages, **options))

    def stream_chat(
        self, messages: Messages, cache: PrefixCache | None = None, **options: Any
    ) -> Iterator[str]:
        """Yield the reply to one conversation in pieces."""
        settings = build_chat_options(options)
        return self._stream_text(self._build_chat_request(messages, settings), settings, cache)

    def start_chat(self, system: str | None = None, **options: Any) -> Conversation:
        """Return a conversation that keeps its messages and its KV cache between turns."""
        conversation = Conversation(self, system, **options)
        self.stream_chat([*conversation.messages, {"role": "user", "content": ""}], **options)
        return conversation  # that call has checked the arguments, and has generated nothing

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise UserError(
                "this model has no chat template. Continue a text with `generate`, or fine-tune it "
                "first: minillama train CONVERSATIONS train.task=chat model.init=MODEL"
            )
        return ChatTemplate(self.tokenizer)

    def _build_chat_request(
        self, messages: Messages, options: GenerationOptions, index: int = 0
    ) -> Request:
        parsed = parse_messages(messages)
        if self.template and (mapping := self.template.character_map):
            parsed = [m._replace(content=normalise_text(m.content, mapping)) for m in parsed]
        ids = fit_prompt(
            self._chat_template, parsed, self.model.max_seq_len, options.max_new_tokens
        )
        return Request(ids, Sampler(options, options.create_rng(index), ids))

    @overload
    def score(self, texts: str, *, stride: int | None = None) -> "TextScore": ...
    @overload
    def score(self, texts: list[str], *, stride: int | None = None) -> "list[TextScore]": ...
    def score(
        self, texts: str | list[str], *, stride: int | None = None
    ) -> "TextScore | list[TextScore]":
        """Return the log-probability of each token of a text, or of each text in a list.

        Past the context, the window advances by `stride` tokens: by default, half of the context.
        """
        scores = list(self.scorer.score_texts(_list_texts(texts), stride))
        return scores[0] if isinstance(texts, str) else scores

    def embed(
        self, texts: str | list[str], *, pooling: str = "mean", stride: int | None = None
    ) -> Tensor:
        """Return pooled final hidden states in fp32, (hidden_dim,) or (len(texts), hidden_dim).

        pooling: "mean" over the text's tokens, in the windows of `score`, or its "last" token.
        """
        embeddings = self.scorer.embed_texts(_list_texts(texts), pooling, stride)
        return embeddings[0] if isinstance(texts, str) else embeddings

    @property
    def scorer(self) -> "Scorer":
        return Scorer(self.model, self.tokenizer, self.device, self.start_ids)

    @overload
    def translate(
        self, text: str, source: str | None = None, target: str | None = None, **options: Any
    ) -> str: ...
    @overload
    def translate(
        self, text: list[str], source: str | None = None, target: str | None = None, **options: Any
    ) -> list[str]: ...
    def translate(
        self,
        text: str | list[str],
        source: str | None = None,
        target: str | None = None,
        **options: Any,
    ) -> str | list[str]:
        """Translate each line of a text, or each text of a list, a sentence at a time.

        The options are beams (1 is greedy), length_penalty, max_new_tokens and split_sentences.
        """
        if isinstance(text, str):
            return "\n".join(self.translate(text.split("\n"), source, target, **options))
        return list(self.translate_lazily(list(text), source, target, **options))

    def translate_lazily(
        self,
        lines: Iterable[str],
        source: str | None = None,
        target: str | None = None,
        *,
        split_sentences: bool = True,
        line_count: int | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Check the options now, and read and translate `lines` as the result is read."""
        direction = resolve_direction(self.template, source, target)
        assert self.template is not None
        translator = Translator(self.model, self.tokenizer, self.device, self.template, **options)
        line_count = len(lines) if isinstance(lines, Sized) else line_count
        return translate_document(translator, lines, direction, split_sentences, line_count)

    def format_prompt(
        self,
        prompt: str = "",
        raw: bool = False,
        source: str | None = None,
        target: str | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> str:
        """Return the text that the model is given for a prompt."""
        if fields:
            if raw or not self.template or self.template.task != "sft":
                raise UserError('fields require the template of train.task = "sft", without raw')
            prompt = self.template.merge_fields(prompt, fields)
        if source or target:
            direction = resolve_direction(self.template, source, target)
        elif self.template and len(self.template.directions) <= 1:
            direction = next(iter(self.template.directions), ("", ""))
        else:
            return prompt
        return (
            self.template.format_prompt(prompt, direction) if self.template and not raw else prompt
        )

    def stream_ids(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_new_tokens: int,
        cache: PrefixCache | None = None,
    ) -> Iterator[int]:
        """Yield the ids that follow one prompt, up to an end-of-text id."""
        tokenizer, step = self.tokenizer, self.compiled_step
        ids = generate_ids(
            self.model,
            self.device,
            tokenizer.vocab_size,
            prompt,
            sampler,
            max_new_tokens,
            step,
            cache,
        )
        return takewhile(lambda token: token not in tokenizer.stop_ids, ids)

    def generate_batch_ids(
        self, prompts: Sequence[list[int]], samplers: Sequence[Sampler], max_new_tokens: int
    ) -> list[list[int]]:
        """Return the ids that follow each of any number of prompts."""
        return _collect_results(
            self._iterate_batch_ids(prompts, samplers, max_new_tokens), len(prompts)
        )

    def _iterate_batch_ids(
        self,
        prompts: Sequence[list[int]],
        samplers: Sequence[Sampler],
        max_new_tokens: int,
        has_stop_string: Callable[[Generation], bool] = lambda generation: False,
    ) -> Iterator[list[int]]:
        """Yield them in order, each as soon as it and the earlier ones are complete."""
        if len(prompts) == 1 or not max_new_tokens:
            for prompt, sampler in zip(prompts, samplers, strict=True):
                yield list(self.stream_ids(prompt, sampler, max_new_tokens))
            return
        windows = (prompt[-self.model.max_seq_len :] for prompt in prompts)
        generations = list(map(Generation, count(), windows, samplers))
        complete, next_index = set(), 0
        for generation in decode_batches(
            self.model, self.device, self.tokenizer, generations, max_new_tokens, has_stop_string
        ):
            complete.add(generation.index)
            while next_index in complete:
                yield generations[next_index].ids
                next_index += 1

    def _build_request(self, prompt: str, options: GenerationOptions, index: int = 0) -> Request:
        if not isinstance(prompt, str):
            raise UserError(f"a prompt must be a string, not {prompt!r:.60}")
        tokenizer, max_seq_len = self.tokenizer, self.model.max_seq_len
        text = self.format_prompt(
            prompt, options.raw, options.source, options.target, options.fields
        )
        if self.template and self.template.task == "chat" and not options.raw:
            return self._build_chat_request(prompt, options, index)
        check_encodable(prompt, "the prompt")
        check_encodable(text, "a field")
        rng = options.create_rng(index)
        tail = text[-self._max_prompt_chars :]
        (ids,) = tokenizer.encode_prompts([tail])
        is_cut = len(tail) < len(text)
        if text != prompt and (is_cut or len(ids) >= max_seq_len):
            size = f"{len(prompt):,} characters" if is_cut else f"{len(ids):,} tokens"
            raise UserError(
                f"the prompt {prompt[:30]!r}... has {size}, and shares a context of "
                f"{max_seq_len:,} tokens with its response. Shorten it."
            )
        # Token healing. A space belongs to the next word, so a model has rarely seen one alone:
        # remove it, and sample a token that begins with it. Greedy decoding keeps the ids, to give
        # the text that transformers and llama.cpp give.
        if (
            text == prompt
            and text.endswith(" ")
            and not options.is_greedy
            and tokenizer.encode(tail)
        ):
            context = ids[:-1] or [tokenizer.eos_id]
            sampler = Sampler(options, rng, ids[:-1], tokenizer.find_ids_with_prefix(ids[-1]))
            overlap = len(tokenizer.decode(ids)) - len(tokenizer.decode(context))
            return Request(context, sampler, is_cut or len(context) > max_seq_len, overlap)
        sampler = Sampler(options, rng, ids if text else [])
        return Request(ids, sampler, is_cut or len(ids) > max_seq_len)

    @cached_property
    def _max_prompt_chars(self) -> int:
        return get_max_prompt_chars(self.model, self.tokenizer)

    def _warn_of_long_prompts(self, requests: Sequence[Request], first_number: int = 0) -> None:
        if numbers := [
            n for n, request in enumerate(requests, first_number + 1) if request.is_truncated
        ]:
            limit = f"truncated to the last {self.model.max_seq_len:,} tokens, the model's context"
            log_message(
                f"warning: {len(numbers):,} of {len(requests):,} prompts were {limit}. "
                f"Prompts: {_format_numbers(numbers)}"
                if requests[1:]
                else f"warning: the prompt was {limit}"
            )


def _collect_results[T](results: Iterator[T], total: int) -> list[T]:
    options: dict[str, Any] = {"total": total, "unit": "prompt", "leave": False, "delay": 1}
    with create_progress_bar("generating", iterable=results, **options) as bar:
        return list(bar)


def _list_texts(texts: str | Iterable[str]) -> list[str]:
    items = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(items):
        if not isinstance(text, str):
            raise UserError(f"texts[{index}] must be a string, not {text!r:.60}")
        check_encodable(text, f"texts[{index}]")
    return items


def _format_numbers(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:20])) + (", ..." if numbers[20:] else "")
