"""Train or load the run's tokenizer, and encode clean text into token files.

A pretraining token file has an EOS id before each document. A fine-tuning one has a prompt, a
target and an EOS id for each example, and two sidecar files: see `Examples`.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillama import sentencepiece_model
from minillama.config import Config
from minillama.console import create_progress_bar
from minillama.data.cleaning import SEPARATOR
from minillama.data.parallel import call_in_process, run_in_threads
from minillama.data.tokenizer_training import train_on_sample
from minillama.data.vocabulary_extension import ExtensibleTokenizer, extend_tokenizer
from minillama.messages import replace_markers
from minillama.symbols import SymbolList, build_character_tokenizer
from minillama.template import FIELD_SEPARATOR, Direction, Template, normalise_text
from minillama.tokenizer import Tokenizer
from minillama.unknown_text import MAX_COUNTED_SYMBOLS, count_unknown_bytes

BATCH_CHARS = 1 << 19
_FRAGMENT_CHARS = 4096
# Pre-tokenizers also split here, so the ids of the fragments concatenate to those of the document.
_BOUNDARIES = [re.compile(pattern) for pattern in (r"\S(?= )", r"\n(?=\S)")]
_MAX_REPEATS = 4  # more oversampling would fill the vocabulary with a small language's rare words
_MAX_IN_PROCESS_BYTES = 500_000  # training on this much takes about a second, and defers Ctrl-C
_JSON_OBJECT_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"\w+"\s*:')
_IDS_SUFFIX, _LOSS_MASK_SUFFIX, _SIZES_SUFFIX = ".bin", ".counted", ".sizes"


class Fragments(NamedTuple):
    """A batch of documents, in which a long document may be several fragments."""

    texts: list[str]
    is_continuation: list[bool]


class Pairs(NamedTuple):
    """Two clean text files whose documents are prompts and their targets."""

    prompts: Path
    targets: Path
    direction: Direction
    stride: int = 1  # above 1, only a sample is read

    def read(self) -> Iterator[tuple[str, str]]:
        pairs = zip(read_documents(self.prompts), read_documents(self.targets), strict=True)
        return islice(pairs, 0, None, self.stride)


class Examples(NamedTuple):
    """The text and the sidecar files of a fine-tuning token file."""

    pairs: Pairs
    loss_mask: np.ndarray  # (ids,): the loss mask
    sizes: np.ndarray  # (examples, 2): the example's id count, and its target's byte count


class EncodedBatch(NamedTuple):
    arrays: dict[str, np.ndarray]  # by the suffix of the file to append to
    stats: dict[str, int]
    text_count: int
    unknown_symbols: list[str]


type EncodingJob = Callable[[], EncodedBatch]


def load_configured_tokenizer(config: Config) -> Tokenizer | None:
    settings, character_map = config.tokenizer, config.data.character_map
    if settings.path is None:
        return None
    path = Path(settings.path)
    if path.suffix.lower() == ".model":
        serialized = path.read_bytes()
        return sentencepiece_model.convert(serialized, character_map, settings.eos_token, str(path))
    if path.suffix.lower() == ".json" or not path.is_file() or _is_json_object(path):
        return Tokenizer.from_file(path, settings.eos_token, character_map)
    return SymbolList(path, settings.eos_token, character_map)


def _is_json_object(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_JSON_OBJECT_START.match(file.read(4096)))


def read_first_texts(paths: Iterable[Path]) -> list[str]:
    """Return a bounded amount of text from the start of each clean text file."""
    return [text for path in paths for text in next(_read_fragments(path)).texts]


def train_character_tokenizer(config: Config, paths: Iterable[Path]) -> Tokenizer:
    """Give a token to each character of the clean text files, and of the prompt template."""
    characters, character_map, template = set[str](), config.data.character_map, config.template
    if template:
        for direction in template.directions or [("", "")]:
            characters.update(normalise_text(template.format_prompt("", direction), character_map))
    if is_chat := config.train.task == "chat":
        characters.update("system\nuser\nassistant")
    for path in paths:
        for texts, _ in _read_fragments(path):
            text = replace_markers(SEPARATOR.join(texts)) if is_chat else SEPARATOR.join(texts)
            # The tokenizer applies the map once more.
            characters.update(normalise_text(text, character_map) if character_map else text)
    separators = {SEPARATOR, FIELD_SEPARATOR} if _has_several_fields(config) else {SEPARATOR}
    return build_character_tokenizer(characters - separators, character_map)


def _has_several_fields(config: Config) -> bool:
    return bool(config.template and config.template.field_names[1:])


def train_tokenizer(
    config: Config,
    paths_by_language: Mapping[str, Sequence[Path]],
    base: ExtensibleTokenizer | None = None,
) -> Tokenizer:
    train = partial(train_on_sample, config.tokenizer, config.data.character_map)
    texts = sample_balanced_text(paths_by_language, config.tokenizer.sample_mb * 1e6)
    sample = (list(copies) for _, copies in groupby(texts, id))
    if _has_several_fields(config):
        sample = ([c[0].replace(FIELD_SEPARATOR, "\n")] * len(c) for c in sample)
    if config.train.task == "chat":
        sample = ([replace_markers(c[0], "\n")] * len(c) for c in sample)
    if base:
        sizes = config.tokenizer.vocab_size, config.tokenizer.min_occurrences
        return extend_tokenizer(base, [copies[0] for copies in sample], *sizes)
    byte_count = sum(path.stat().st_size for path in chain(*paths_by_language.values()))
    with closing(texts):  # erases the progress bar before an error is printed
        return (
            call_in_process(train, sample) if byte_count > _MAX_IN_PROCESS_BYTES else train(sample)
        )


def sample_balanced_text(
    paths_by_language: Mapping[str, Sequence[Path]], max_bytes: float
) -> Generator[str]:
    """Yield about the same number of bytes per language, sampled evenly from its clean text.

    The copies of an oversampled text are consecutive, and are the same object.
    """
    sizes = {
        language: size
        for language, paths in paths_by_language.items()
        if (size := sum(path.stat().st_size for path in paths))
    }
    max_size, remaining_bytes = max(sizes.values()), max_bytes
    with create_progress_bar(
        "training the tokenizer", total=sum(sizes.values()), unit="B", unit_scale=True, leave=False
    ) as bar:
        # Smallest first, so that the larger languages share any unused quota.
        for index, language in enumerate(sorted(sizes, key=sizes.__getitem__)):
            equal_share = remaining_bytes / (len(sizes) - index)
            quota = min(equal_share, max_size, _MAX_REPEATS * sizes[language])
            remaining_bytes -= quota
            sampling_rate, offset = quota / sizes[language], 0
            for path in paths_by_language[language]:
                for texts, _ in _read_fragments(path):
                    # Systematic sampling: the first n fragments give ceil(n * sampling_rate) texts.
                    totals = np.ceil(np.arange(offset, offset + len(texts) + 1) * sampling_rate)
                    offset += len(texts)
                    indices = np.arange(len(texts)).repeat(np.diff(totals).astype(int))
                    yield from map(texts.__getitem__, indices)
                bar.update(path.stat().st_size)


def write_token_file(
    path: Path, jobs: Iterable[EncodingJob], on_progress: Callable[[int], object]
) -> dict[str, Any]:
    """Append each job's arrays to `path` plus a suffix. Return the statistics and id digest."""
    digest, totals, symbol_counts = hashlib.sha256(), Counter[str](), Counter[str]()
    # The tokenizer has its own threads. Two jobs keep them busy while Python unpacks one result.
    for batch in run_in_threads(jobs, thread_count=2):
        for suffix, array in batch.arrays.items():
            with path.with_suffix(suffix).open("ab") as file:
                file.write(array.tobytes())
        digest.update(batch.arrays[_IDS_SUFFIX].data)
        totals.update(batch.stats)
        symbol_counts.update(batch.unknown_symbols)
        symbol_counts = Counter(dict(symbol_counts.most_common(MAX_COUNTED_SYMBOLS)))
        on_progress(batch.stats["bytes"] + batch.text_count)  # one separator per text
    return {**totals, "unknown_symbols": dict(symbol_counts), "digest": digest.hexdigest()[:32]}


def open_token_file(
    path: Path, stats: dict[str, Any], tokenizer: Tokenizer, pairs: Pairs | None
) -> tuple[np.ndarray, Examples | None]:
    """Memory-map what `write_token_file` wrote at `path`."""
    dtype, id_count = _get_id_dtype(tokenizer), stats["ids"]
    if id_count == 0:  # an empty file cannot be mapped
        return np.zeros(0, dtype), None
    ids = np.memmap(path.with_suffix(_IDS_SUFFIX), dtype, "r", shape=id_count)
    if pairs is None:
        return ids, None
    loss_mask = np.memmap(path.with_suffix(_LOSS_MASK_SUFFIX), bool, "r", shape=id_count)
    sizes = np.memmap(path.with_suffix(_SIZES_SUFFIX), "<u4", "r", shape=(stats["examples"], 2))
    return ids, Examples(pairs, loss_mask, sizes)


def create_document_jobs(text_path: Path, tokenizer: Tokenizer) -> Iterator[EncodingJob]:
    def encode_batch(fragments: Fragments) -> EncodedBatch:
        ids, unknown = _encode_fragments(fragments, tokenizer)
        special_count = fragments.is_continuation.count(False) * len(tokenizer.document_start)
        stats = _count_tokens(fragments.texts, ids, special_count, unknown)
        return EncodedBatch({_IDS_SUFFIX: ids}, stats, len(fragments.texts), unknown)

    return (partial(encode_batch, fragments) for fragments in _read_fragments(text_path, tokenizer))


def create_example_jobs(
    pairs: Pairs, tokenizer: Tokenizer, template: Template, max_seq_len: int
) -> Iterator[EncodingJob]:
    """Encode the examples of at most `max_seq_len` ids. The statistics describe their targets."""

    def encode_batch(prompt_texts: list[str], target_texts: list[str]) -> EncodedBatch:
        # Encoded separately, so that no token spans the boundary: inference has only the prompt.
        prompt_texts = [template.format_prompt(text, pairs.direction) for text in prompt_texts]
        prompts, unknown_by_prompt = tokenizer.encode_checked(prompt_texts)
        targets, unknown_by_target = tokenizer.encode_checked(target_texts, continuing=True)
        examples = [
            [tokenizer.add_prefix(prompt), [*target, tokenizer.eos_id]]
            for prompt, target in zip(prompts, targets, strict=True)
        ]
        fits = [len(prompt) + len(target) <= max_seq_len for prompt, target in examples]
        batch = stack_examples(
            list(compress(examples, fits)),
            list(compress(target_texts, fits)),
            list(chain.from_iterable(compress(unknown_by_target, fits))),
            prompt_texts,
            unknown_by_prompt,
            tokenizer,
        )
        return batch._replace(stats=batch.stats | {"too_long": fits.count(False)})

    prompt_texts, target_texts, char_count = [], [], 0
    for prompt, target in pairs.read():
        prompt_texts.append(prompt)
        target_texts.append(target)
        char_count += len(prompt) + len(target)
        if char_count >= BATCH_CHARS:
            yield partial(encode_batch, prompt_texts, target_texts)
            prompt_texts, target_texts, char_count = [], [], 0
    # Even if it is empty, so that an empty split has its files and statistics.
    yield partial(encode_batch, prompt_texts, target_texts)


def stack_examples(
    examples: list[list[list[int]]],  # each is ids of prompts and of their targets, alternating
    target_texts: list[str],  # one for each example
    unknown: list[str],  # in the targets
    prompt_texts: list[str],
    unknown_by_prompt: list[Sequence[str]],
    tokenizer: Tokenizer,
) -> EncodedBatch:
    spans = list(chain.from_iterable(examples))
    lengths, target_count = np.fromiter(map(len, spans), np.int64), len(spans) // 2
    ids = np.fromiter(chain.from_iterable(spans), _get_id_dtype(tokenizer))
    loss_mask = np.tile([False, True], target_count).repeat(lengths)
    ends = lengths.cumsum()[np.fromiter(map(len, examples), np.int64).cumsum() - 1]
    byte_counts = [len(text.encode()) for text in target_texts]
    sizes = np.array([np.diff(ends, prepend=0), byte_counts], "<u4").T
    stats = _count_tokens(target_texts, ids, int(lengths[::2].sum()) + target_count, unknown)
    unknown_in_prompts = list(chain.from_iterable(unknown_by_prompt))
    stats["prompt_bytes"] = len("".join(prompt_texts).encode())
    stats["prompt_unknown_bytes"] = count_unknown_bytes(unknown_in_prompts)
    stats |= {"examples": len(examples), "later_turns": target_count - len(examples)}
    arrays = {_IDS_SUFFIX: ids, _LOSS_MASK_SUFFIX: loss_mask, _SIZES_SUFFIX: sizes}
    return EncodedBatch(arrays, stats, len(examples), unknown + unknown_in_prompts)


def encode_document(text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, list[str]]:
    """Return the ids of `text`, which may be of any size, and its unknown symbols."""
    texts, arrays, unknown = list(split_fragments(text, tokenizer)), [], []
    for start in range(0, len(texts), 128):
        batch = texts[start : start + 128]
        is_continuation = [start + index > 0 for index in range(len(batch))]
        ids, symbols = _encode_fragments(Fragments(batch, is_continuation), tokenizer)
        arrays.append(ids)
        unknown += symbols
    return np.concatenate(arrays, dtype=np.int64)[len(tokenizer.document_start) :], unknown


def read_documents(path: Path) -> Iterator[str]:
    return chain.from_iterable(texts for texts, _ in _read_fragments(path, split_long=False))


def _read_fragments(
    path: Path, tokenizer: Tokenizer | None = None, split_long: bool = True
) -> Iterator[Fragments]:
    """Yield a clean text file in batches. An empty file gives one empty batch."""
    with path.open(encoding="utf-8", newline="") as file:
        if not file.read(1):  # the first document's separator
            yield Fragments([], [])
            return
        remainder, remainder_continues = "", False
        for block in iter(partial(file.read, BATCH_CHARS), ""):
            texts = (remainder + block).split(SEPARATOR)
            is_continuation = [remainder_continues] + [False] * (len(texts) - 1)
            if split_long and max(map(len, texts)) > 2 * _FRAGMENT_CHARS:
                documents = [list(split_fragments(text, tokenizer)) for text in texts]
                is_continuation = [
                    continues or index > 0
                    for continues, fragments in zip(is_continuation, documents, strict=True)
                    for index in range(len(fragments))
                ]
                texts = list(chain.from_iterable(documents))
            remainder, remainder_continues = texts.pop(), is_continuation.pop()
            if texts:
                yield Fragments(texts, is_continuation)
        yield Fragments([remainder], [remainder_continues])


def split_fragments(text: str, tokenizer: Tokenizer | None = None) -> Iterator[str]:
    start = 0
    while len(text) - start > 2 * _FRAGMENT_CHARS:
        end = start + _FRAGMENT_CHARS
        matches = (pattern.search(text, end, end + _FRAGMENT_CHARS) for pattern in _BOUNDARIES)
        if match := next(filter(None, matches), None):
            end = match.end()
        elif tokenizer:
            end = tokenizer.find_symbol_boundary(text, start, end)
        yield text[start:end]
        start = end
    yield text[start:]


def _encode_fragments(fragments: Fragments, tokenizer: Tokenizer) -> tuple[np.ndarray, list[str]]:
    """Return the ids, with `tokenizer.document_start` before each document, and unknown symbols."""
    texts, is_continuation = fragments
    is_start = ~np.array(is_continuation, bool)
    if is_start.all():
        encoded, unknown = tokenizer.encode_checked(texts)
    else:
        heads = tokenizer.encode_checked(list(compress(texts, is_start)))
        tails = tokenizer.encode_checked(list(compress(texts, is_continuation)), continuing=True)
        first, rest, unknown = iter(heads.ids), iter(tails.ids), heads.unknown + tails.unknown
        encoded = [next(rest if continues else first) for continues in is_continuation]
    lengths = np.fromiter(map(len, encoded), np.int64)
    ids = np.fromiter(chain.from_iterable(encoded), _get_id_dtype(tokenizer), lengths.sum())
    starts, prefix = (lengths.cumsum() - lengths)[is_start], tokenizer.document_start
    ids = np.insert(ids, starts.repeat(len(prefix)), np.tile(prefix, len(starts)))
    return ids, list(chain.from_iterable(filter(None, unknown)))


def _count_tokens(
    texts: list[str], ids: np.ndarray, non_text_count: int, unknown: list[str]
) -> dict[str, int]:
    """Return the statistics of `texts`. `non_text_count` of `ids` are prompt or special ids."""
    data = np.frombuffer(" ".join(["", *texts]).encode(), np.uint8)
    is_space = data <= ord(" ")
    return {
        "ids": len(ids),
        "tokens": len(ids) - non_text_count,
        "bytes": len(data) - len(texts),
        "words": int(np.count_nonzero(is_space[:-1] & ~is_space[1:])),
        "unknown": len(unknown),
        "unknown_bytes": count_unknown_bytes(unknown),
    }


def _get_id_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
