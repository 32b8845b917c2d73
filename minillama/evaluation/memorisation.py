"""Memorisation: how much of a model's output occurs verbatim in its training data."""

import random
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from minillama.console import create_progress_bar
from minillama.data.cleaning import SEPARATOR
from minillama.data.corpus import Part
from minillama.data.tokenization import read_documents
from minillama.evaluation.results import MIN_MATCH_LENGTH, sample_evenly
from minillama.evaluation.short_records import ShortRecords, count_known_samples, find_short_records
from minillama.inference.language_model import LanguageModel
from minillama.inference.sampling import Sampler, SamplingOptions
from minillama.messages import split_messages

MIN_COPY_LENGTH = 16  # tokens; shorter n-grams recur in any text
_PROMPT_COUNT, _PROMPT_LENGTH, _MAX_NEW_TOKENS = 64, 32, 96
_SAMPLE_COUNT = 1000  # constant, because the unique share falls as it grows
_SCAN_CHUNK_SIZE = 1 << 22  # tokens
_SEPARATOR = chr(0x10FFFF)  # larger than any token id


def measure_memorisation(model: LanguageModel, parts: Sequence[Part]) -> dict[str, Any]:
    """Compare whole samples with `parts` if those hold short records, and otherwise n-grams.

    A score is None if the model generated nothing that it could apply to.
    """
    prompt_length = min(_PROMPT_LENGTH, max(1, model.model.max_seq_len // 2))
    with TemporaryDirectory() as directory:
        paths = [part.text for part in parts]
        if "cut" in parts[0].stats:  # they are conversations
            paths = [_write_replies(paths, Path(directory, "replies.txt"))]
        if records := find_short_records(paths):
            return _measure_novelty(model, parts, paths, records, prompt_length)
    prompts = list(_sample_prompts(parts, _PROMPT_COUNT, prompt_length))
    samplers = [Sampler(SamplingOptions(temperature=0), random.Random()) for _ in prompts]
    generated = model.generate_batch_ids(prompts, samplers, _MAX_NEW_TOKENS)
    copied_count, longest_match = find_copies(generated, [part.ids for part in parts])
    token_count, max_length = sum(map(len, generated)), max(map(len, generated))
    return {
        "tokens": token_count,
        "copied": copied_count / token_count if max_length >= MIN_COPY_LENGTH else None,
        "longest_span": len(longest_match) if token_count else None,
        "longest_text": model.tokenizer.decode(longest_match),
    }


def _write_replies(paths: list[Path], target: Path) -> Path:
    """Write a clean text file in which each reply of the conversations is a document."""
    messages = (m for path in paths for text in read_documents(path) for m in split_messages(text))
    with target.open("wb") as file:
        file.writelines(f"{SEPARATOR}{m.content.strip()}".encode() for m in messages if m.is_target)
    return target


def _measure_novelty(
    model: LanguageModel,
    parts: Sequence[Part],
    paths: list[Path],
    records: ShortRecords,
    prompt_length: int,
) -> dict[str, Any]:
    """Sample whole records from the model's distribution, and look each one up in `paths`."""
    tokenizer = model.tokenizer
    lengths = list(map(len, tokenizer.encode_batch(records.texts)))
    max_new_tokens = int(1.5 * np.percentile(lengths, 99)) + 4
    if parts[0].examples:
        prompts = list(_sample_prompts(parts, _SAMPLE_COUNT, prompt_length))
    elif records.are_lines:  # the model has seen a line start only after other lines
        ends = (1 + index * len(records.texts) // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT))
        contexts = ["\n".join([*records.texts[:end][-4:], ""]) for end in ends]
        prompts = [
            ids[-prompt_length:] for ids in tokenizer.encode_batch(contexts, continuing=True)
        ]
    else:
        prompts = [tokenizer.empty_prompt] * _SAMPLE_COUNT
    options = SamplingOptions(temperature=1, top_k=0)
    samplers = [Sampler(options, random.Random(seed)) for seed in range(len(prompts))]

    samples, unfinished_count = [], 0
    for ids in model.generate_batch_ids(prompts, samplers, max_new_tokens):
        text, line_end = unicodedata.normalize("NFC", tokenizer.decode(ids)), ""
        if records.are_lines:
            text, line_end, _ = text.partition("\n")
        if len(ids) == max_new_tokens and not line_end:
            unfinished_count += 1
        elif text.strip():
            samples.append(text.strip())
    known_count = count_known_samples(samples, paths, records.are_lines)
    return {
        "samples": len(samples),
        "unfinished": unfinished_count,
        "novel": 1 - known_count / len(samples) if samples else None,
        "unique": len(set(samples)) / len(samples) if samples else None,
    }


def list_diversity_prompts(model: LanguageModel, parts: Sequence[Part]) -> list[list[int]]:
    """A pretrained model starts new documents. A fine-tuned one needs prompts."""
    if parts[0].examples:
        return list(_sample_prompts(parts, _PROMPT_COUNT, _PROMPT_LENGTH))
    return [model.tokenizer.empty_prompt]


def _sample_prompts(
    parts: Sequence[Part], prompt_count: int, prompt_length: int
) -> Iterator[list[int]]:
    """Yield evenly spaced prompts, from each part in proportion to its token count."""
    token_count = sum(len(part.ids) for part in parts)
    for part in parts:
        count = max(1, prompt_count * len(part.ids) // token_count)
        if part.examples:
            ends = part.examples.sizes[:, 0].cumsum(dtype=np.int64)
            for index in sample_evenly(len(ends), count):
                example = slice(ends[index] - part.examples.sizes[index, 0], ends[index])
                yield part.ids[example][: part.examples.loss_mask[example].argmax()].tolist()
        else:
            for start in sample_evenly(len(part.ids), count):
                yield part.ids[start : start + prompt_length].tolist()


def find_copies(
    sequences: Sequence[Sequence[int]], streams: Sequence[np.ndarray]
) -> tuple[int, list[int]]:
    """Return the number of tokens of `sequences` in MIN_COPY_LENGTH-grams that occur in `streams`,
    and the longest match, which is empty if shorter than MIN_MATCH_LENGTH.
    """
    # With one character per token id, Python's string hashing and search work on n-grams.
    generated = _SEPARATOR.join(map(_encode_as_string, sequences))
    hashes = np.concatenate([_hash_ngrams(np.array(ids, np.int64)) for ids in [[], *sequences]])
    regions = {_encode_as_string(ids.tolist()) for ids in _find_candidate_regions(streams, hashes)}
    ngrams = {
        region[start : start + MIN_COPY_LENGTH]
        for region in regions
        for start in range(len(region) - MIN_COPY_LENGTH + 1)
    }
    is_copied = np.zeros(len(generated), bool)
    for start in range(len(generated)):
        if generated[start : start + MIN_COPY_LENGTH] in ngrams:
            is_copied[start : start + MIN_COPY_LENGTH] = True
    longest_match = ""
    for region in sorted(regions, key=lambda region: (-len(region), region)):
        start = 0
        while (end := start + len(longest_match) + 1) <= len(region):
            if region[start:end] in generated:
                longest_match = region[start:end]
            else:
                start += 1
    return int(is_copied.sum()), list(map(ord, longest_match))


def _find_candidate_regions(
    streams: Sequence[np.ndarray], query_hashes: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the maximal slices of `streams` whose n-gram hashes are all in `query_hashes`."""
    prefilter = np.zeros(1 << 20, bool)  # indexed by the top 20 bits of a hash
    prefilter[query_hashes >> 44] = True
    token_count = sum(map(len, streams))
    with create_progress_bar(
        "searching", total=token_count, unit="token", unit_scale=True, leave=False, delay=2
    ) as progress_bar:
        for ids in streams:
            matches = []
            for offset in range(0, len(ids), _SCAN_CHUNK_SIZE):
                hashes = _hash_ngrams(
                    ids[offset : offset + _SCAN_CHUNK_SIZE + MIN_MATCH_LENGTH - 1]
                )
                starts = np.flatnonzero(prefilter[hashes >> 44])
                matches.append(offset + starts[np.isin(hashes[starts], query_hashes)])
                progress_bar.update(len(hashes))
            starts = np.concatenate(matches)
            for consecutive in np.split(starts, np.flatnonzero(np.diff(starts) > 1) + 1):
                if len(consecutive):
                    yield ids[consecutive[0] : consecutive[-1] + MIN_MATCH_LENGTH]


def _hash_ngrams(ids: np.ndarray) -> np.ndarray:
    """Hash every MIN_MATCH_LENGTH-gram, by combining the hashes of 1-, 2- and 4-grams."""
    hashes, width = ids.astype(np.uint64) + np.uint64(1), 1
    while width < MIN_MATCH_LENGTH:
        hashes ^= hashes >> np.uint64(29)
        hashes = hashes[:-width] * np.uint64(0x9E3779B97F4A7C15) + hashes[width:]
        hashes *= np.uint64(0xBF58476D1CE4E5B9)
        width *= 2
    return hashes


def _encode_as_string(ids: Iterable[int]) -> str:
    return "".join(map(chr, ids))
