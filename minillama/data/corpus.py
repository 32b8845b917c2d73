"""Prepare a config's sources in three cached steps: clean text, tokenizer, token files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillama import atomic, unknown_text
from minillama.cache import ensure_cached
from minillama.chat_template import enable_chat
from minillama.config import Config
from minillama.console import create_progress_bar, log_message
from minillama.data.chat_examples import create_conversation_jobs
from minillama.data.clean_text import CleanText, prepare_text
from minillama.data.splitting import SPLITS, get_text_path
from minillama.data.text_edits import TextEdits, write_edited_text
from minillama.data.tokenization import (
    Examples,
    Pairs,
    create_document_jobs,
    create_example_jobs,
    open_token_file,
    read_first_texts,
    train_character_tokenizer,
    train_tokenizer,
    write_token_file,
)
from minillama.data.vocabulary_extension import ExtensibleTokenizer
from minillama.errors import UserError
from minillama.formats.gguf_vocabulary import GgufVocabulary
from minillama.formats.run_files import RECORD_FILE
from minillama.symbols import SymbolList
from minillama.tokenizer import Tokenizer

_LENGTH_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class Part:
    """One split of one source, in one language or one translation direction."""

    name: str  # the source's name, plus the language or the direction for a parallel source
    source: str
    language: str
    text: Path
    ids: np.ndarray  # an EOS id before each document, or after each example
    stats: dict[str, Any]
    examples: Examples | None

    def compute_unknown_nats(self, byte_count: int) -> float:
        """Return the cost of the unknown text in a sample of `byte_count` of the part's bytes."""
        if not (unknown_bytes := self.stats.get("unknown_bytes")):
            return 0
        nats = unknown_text.compute_unknown_nats(unknown_bytes, self.stats["unknown"])
        return nats * byte_count / self.stats["bytes"]


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    parts: dict[str, list[Part]]  # by split; no part is empty
    counts: list[dict[str, Any]]  # records by status, for each source and language
    text: CleanText
    example_counts: list[dict[str, Any]]  # kept and dropped examples, for each part

    def count_tokens(self, split: str) -> int:
        return sum(len(part.ids) for part in self.parts[split])

    def compute_digests(self) -> dict[str, str]:
        return {entry["source"]: self.compute_digest(entry["source"]) for entry in self.counts}

    def compute_digest(self, source: str) -> str:
        """Return a hash of the training and validation ids of `source`."""
        parts = [*self.parts["train"], *self.parts["validation"]]
        return atomic.compute_digest(
            [part.stats["digest"] for part in parts if part.source == source]
        )


class _TokenSource(NamedTuple):
    """The clean text from which one `Part` is encoded."""

    split: str
    name: str
    source: str
    language: str
    text_path: Path
    pairs: Pairs | None


def prepare_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """Return the corpus, encoded by `tokenizer` or else by one trained on its training split."""
    tokenizer = prepare_counting_tokenizer(config, tokenizer)
    return encode_corpus(config, prepare_text(config, tokenizer), tokenizer)


def prepare_counting_tokenizer(config: Config, tokenizer: Tokenizer | None) -> Tokenizer | None:
    """If `max_tokens` needs the tokenizer first, resolve it on an estimate of the limited text."""
    has_limit = any(source.max_tokens for source in config.sources.values())
    if not has_limit or (tokenizer and not isinstance(tokenizer, SymbolList | ExtensibleTokenizer)):
        return tokenizer
    directory = prepare_text(config).directory
    _check_record_counts(json.loads((directory / "counts.json").read_bytes()))
    return _resolve_tokenizer(directory, config, tokenizer)


def _resolve_tokenizer(directory: Path, config: Config, tokenizer: Tokenizer | None) -> Tokenizer:
    is_chat = config.train.task == "chat"
    if isinstance(tokenizer, ExtensibleTokenizer):  # control tokens count towards its size
        base = enable_chat(tokenizer) if is_chat else tokenizer
        return _prepare_tokenizer(directory, config, ExtensibleTokenizer(*base.get_arguments()))
    if isinstance(tokenizer, SymbolList):
        texts = read_first_texts(_list_text_paths(directory, config, ["train"]))
        tokenizer = Tokenizer(*tokenizer.select_variant(texts).get_arguments())  # only once
    tokenizer = tokenizer or _prepare_tokenizer(directory, config)
    return enable_chat(tokenizer) if is_chat else tokenizer


def apply_text_edits(config: Config, text: CleanText, edits: TextEdits) -> CleanText:
    if not edits:
        return text
    write = partial(write_edited_text, directory=text.directory, edits=edits)
    directory = ensure_cached(config.cache_dir / "text", [text.key, edits], write)
    return text._replace(directory=directory)


def sample_example_lengths(
    config: Config, text: CleanText, tokenizer: Tokenizer | None
) -> list[int]:
    """Return the token counts of evenly spaced training examples that fit model.max_seq_len."""
    _check_record_counts(json.loads((text.directory / "counts.json").read_bytes()))
    tokenizer = _resolve_tokenizer(text.directory, config, tokenizer)
    stride = max(1, text.count_bytes() // _LENGTH_SAMPLE_BYTES)
    parts = encode_splits(text.directory, tokenizer, config, ["train"], stride)["train"]
    return [n for part in parts if part.examples for n in part.examples.sizes[:, 0].tolist()]


def encode_corpus(config: Config, text: CleanText, tokenizer: Tokenizer | None) -> Corpus:
    counts = json.loads((text.directory / "counts.json").read_bytes())
    _check_record_counts(counts)
    may_be_unsupported = tokenizer is not None or config.tokenizer.kind == "char"
    tokenizer = _resolve_tokenizer(text.directory, config, tokenizer)
    parts = encode_splits(text.directory, tokenizer, config, SPLITS)
    _check_unknown_text(parts, config)
    if may_be_unsupported:
        _check_gguf_support(tokenizer)
    example_counts = _count_examples(parts) if config.template else []
    nonempty_parts = {split: [part for part in parts[split] if len(part.ids)] for split in SPLITS}
    if not nonempty_parts["train"]:
        if rejected_count := sum(part.stats.get("rejected", 0) for part in parts["train"]):
            raise UserError(
                f"no conversation remains: the model's chat template rejects {rejected_count:,}. "
                "It may allow no system message, or need users and replies to alternate."
            )
        if not (too_long_count := sum(part.stats.get("too_long", 0) for part in parts["train"])):
            raise UserError(
                "no training examples remain in the selected train.directions"
                if config.train.directions
                else "no training text remains: all of it is held out, here or by model.init"
            )
        raise UserError(
            f"all {too_long_count:,} training examples are longer than the context of "
            f"{config.model.max_seq_len:,} tokens. Increase model.max_seq_len."
        )
    return Corpus(tokenizer, nonempty_parts, counts, text, example_counts)


def _check_unknown_text(parts: dict[str, list[Part]], config: Config) -> None:
    """Refuse a part of which much has no token. A run that has already begun may go on."""
    findings = []
    for split in parts:
        for part in parts[split]:
            stats = part.stats
            if count := stats.get("unknown_bytes", 0) + stats.get("prompt_unknown_bytes", 0):
                total = stats["bytes"] + stats.get("prompt_bytes", 0)
                description = unknown_text.describe_unknown_text(
                    f"the {split} split of {part.name}", stats["unknown_symbols"], count, total
                )
                findings.append((not unknown_text.is_rare(count, total), count, description))
    if not findings:
        return
    is_common, _, description = max(findings)
    has_begun = config.run.resume_from or (Path(config.run.dir) / RECORD_FILE).exists()
    if is_common and not has_begun:
        remedy = (
            "The tokenizer comes from model.init: choose another model"
            if config.model.init
            else "Add them to tokenizer.path, or omit that key to train a tokenizer"
        )
        raise UserError(f"{description}\n{remedy}, or replace them with data.character_map.")
    log_message(f"{'warning' if is_common else 'note'}: {description}")


def _check_gguf_support(tokenizer: Tokenizer) -> None:
    try:
        GgufVocabulary(tokenizer, tokenizer.vocab_size)
    except UserError as error:
        log_message(f"note: this model cannot be exported to GGUF: {error}")


def _count_examples(parts: dict[str, list[Part]]) -> list[dict[str, Any]]:
    return [
        {
            "examples": splits[0].name,
            "over_the_context": sum(part.stats["too_long"] for part in splits),
            **{
                name: sum(part.stats[key] for part in splits)
                for name, key in [("cut_at_a_turn", "cut"), ("rejected_by_template", "rejected")]
                if key in splits[0].stats
            },
            **{split: part.stats["examples"] for split, part in zip(parts, splits, strict=True)},
        }
        for splits in zip(*parts.values(), strict=True)
    ]


def _check_record_counts(counts: list[dict[str, Any]]) -> None:
    for side in counts:
        if not side["read"]:
            raise UserError(f"sources.{side['source']}: the files contain no text")
    if not any(side["train"] for side in counts):
        lines = ["no training records remain:"]
        for side in counts:
            by_status = side["removed"] | {split: side[split] for split in SPLITS}
            details = ", ".join(f"{n:,} {status}" for status, n in by_status.items() if n)
            lines.append(f"sources.{side['source']}: of {side['read']:,} read, {details}")
        if any(s["language"] == "prompt" and s["removed"]["held_out_overlap"] for s in counts):
            lines.append(
                "Records with the same prompt, or the same first question, share a split. If all "
                "have the same, remove it from them, or set data.validation=0."
            )
        raise UserError("\n  ".join(dict.fromkeys(lines)))


def _iterate_sides(config: Config) -> Iterator[tuple[int, int, str, str]]:
    for index, (source, settings) in enumerate(sorted(config.sources.items())):
        for side, language in enumerate(settings.side_names):
            yield index, side, source, language


def _list_text_paths(text_directory: Path, config: Config, splits: Sequence[str]) -> list[Path]:
    return [
        get_text_path(text_directory, index, side, split)
        for index, side, _, _ in _iterate_sides(config)
        for split in splits
    ]


def _prepare_tokenizer(
    text_directory: Path, config: Config, base: ExtensibleTokenizer | None = None
) -> Tokenizer:
    paths: dict[str, list[Path]] = {}  # by language
    for index, side, _, language in _iterate_sides(config):
        paths.setdefault(language, []).append(get_text_path(text_directory, index, side, "train"))
    if config.train.task == "chat":  # the other side repeats the opening question
        paths = {"": paths["response"]}

    is_char = config.tokenizer.kind == "char"

    def write_tokenizer(path: Path) -> None:
        if is_char:  # from every split, so that no held-out character is unknown
            all_paths = _list_text_paths(text_directory, config, SPLITS)
            trained = train_character_tokenizer(config, all_paths)
        else:
            trained = train_tokenizer(config, paths, base)
        atomic.write_json(path, trained.get_arguments())

    key: list[Any] = [text_directory.name, config.tokenizer.model_dump(exclude={"extend"})]
    key += [base.get_arguments()] if base else []
    if is_char and config.template:
        key.append(config.template.model_dump())
    path = ensure_cached(config.cache_dir / "tokenizers", key, write_tokenizer)
    tokenizer = Tokenizer(*json.loads(path.read_bytes()))
    is_explicit = "vocab_size" in config.tokenizer.model_fields_set
    if is_char and tokenizer.vocab_size > config.tokenizer.vocab_size:
        log_message(
            f"note: each character has a token, so the vocabulary has {tokenizer.vocab_size:,}; "
            "tokenizer.vocab_size does not limit it"
        )
    elif not is_char and is_explicit and tokenizer.vocab_size < config.tokenizer.vocab_size:
        log_message(
            "note: the corpus is too small for tokenizer.vocab_size = "
            f"{config.tokenizer.vocab_size:,}; the vocabulary has {tokenizer.vocab_size:,} tokens"
        )
    return tokenizer


def _iterate_token_sources(
    text_directory: Path, config: Config, split: str
) -> Iterator[_TokenSource]:
    template = config.template
    for index, side, source, language in _iterate_sides(config):
        settings = config.sources[source]
        text_path = get_text_path(text_directory, index, side, split)
        if template is None:
            name = f"{source}/{language}" if settings.sides > 1 else source
            yield _TokenSource(split, name, source, language, text_path, None)
            continue
        direction = (settings.side_names[1 - side], language)
        pairs = Pairs(get_text_path(text_directory, index, 1 - side, split), text_path, direction)
        if direction in template.directions:
            name = f"{source}/{'-'.join(direction)}"
            yield _TokenSource(split, name, source, language, text_path, pairs)
        elif settings.has_responses and side == 1:
            yield _TokenSource(split, source, source, language, text_path, pairs)


def encode_splits(
    text_directory: Path,
    tokenizer: Tokenizer,
    config: Config,
    splits: Sequence[str],
    stride: int = 1,
) -> dict[str, list[Part]]:
    """Return the parts of each split, including the empty ones."""
    template, max_seq_len = config.template, config.model.max_seq_len
    is_chat = config.train.task == "chat"
    token_sources = [
        token_source
        for split in splits
        for token_source in _iterate_token_sources(text_directory, config, split)
    ]

    def write_token_files(directory: Path) -> None:
        directory.mkdir()
        total_bytes, stats = sum(source.text_path.stat().st_size for source in token_sources), {}
        with create_progress_bar(
            "tokenizing", total=total_bytes, unit="B", unit_scale=True, leave=False
        ) as bar:
            for *_, text_path, pairs in token_sources:
                if pairs and is_chat:
                    jobs = create_conversation_jobs(pairs, tokenizer, max_seq_len)
                elif pairs and template:
                    jobs = create_example_jobs(
                        pairs._replace(stride=stride), tokenizer, template, max_seq_len
                    )
                else:
                    jobs = create_document_jobs(text_path, tokenizer)
                stem = text_path.stem
                stats[stem] = write_token_file(directory / stem, jobs, bar.update)
        atomic.write_json(directory / "tokens.json", stats)

    example_format = [template.model_dump(), max_seq_len] if template else None
    key: list[Any] = [text_directory.name, tokenizer.fingerprint, splits, example_format]
    if stride > 1:
        key.append(stride)
    if is_chat:
        key.append([tokenizer.chat_template, tokenizer.stop_ids])
    if not tokenizer.covers_all_text:  # earlier releases' statistics lack the unknown text
        key.append("unknown_symbols")
    directory = ensure_cached(config.cache_dir / "tokens", key, write_token_files)
    parts: dict[str, list[Part]] = {split: [] for split in splits}
    stats_by_stem = json.loads((directory / "tokens.json").read_bytes())
    for split, name, source, language, text_path, pairs in token_sources:
        stats = stats_by_stem[text_path.stem]
        ids, examples = open_token_file(directory / text_path.stem, stats, tokenizer, pairs)
        parts[split].append(Part(name, source, language, text_path, ids, stats, examples))
    return parts
