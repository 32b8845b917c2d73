"""Normalise and hash the records of every source, and mark those that a filter removes."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import chain, count
from operator import call
from typing import NamedTuple

import numpy as np

from minillama.config import DataConfig, SourceConfig
from minillama.console import create_progress_bar, log_message
from minillama.data import record_text
from minillama.data.discovery import Source
from minillama.data.parallel import Job, run_in_processes
from minillama.data.readers import read_chunks
from minillama.data.readers.base import Chunk, Records
from minillama.data.readers.source_file import ProgressCallback, SourceFile
from minillama.data.readers.text import PassageSplitter, TextChunk
from minillama.data.splitting import RecordStatus, SplitAssignment
from minillama.messages import UNSUPPORTED_MARKER
from minillama.template import normalise_text

SEPARATOR = "\0"  # between records on disk, so it is removed from their text
_MAX_WHOLE_RECORD_CHARS = 16_000  # under data.strict_splits, a longer record has passages
_MIN_ESCAPES, _MAX_CHARS_PER_ESCAPE = 10, 2000  # for a note that names unescape_html
_RATIO_SMOOTHING_BYTES = 12  # added to both sides, since the ratio of short sentences is noisy
_BYTES_PER_PROCESS = 16_000_000  # for less input, a process costs more to start than it saves
_MAX_PROCESSES = 8  # beyond this, the single reader is the bottleneck


class CleanedChunk(NamedTuple):
    texts: list[bytes]  # for each side, its records joined by SEPARATOR
    assignment: SplitAssignment  # each status is TRAIN or a removal reason
    malformed_indices: Sequence[int]  # for each skipped record, the index of the next one
    changes: Mapping[str, int] = {}  # such as bytes of boilerplate removed, for the summary
    escape_count: int = 0  # HTML escapes that remain in the text

    @property
    def malformed_count(self) -> int:
        return len(self.malformed_indices)


def hash_texts(texts: Iterable[bytes]) -> np.ndarray:
    """Return a 64-bit hash of each text that is stable across machines and releases."""
    digests = [blake2b(text, digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<u8")


def clean_sources(sources: Sequence[Source], data: DataConfig) -> Iterator[CleanedChunk]:
    """Yield the cleaned chunks in input order, using worker processes for a large corpus."""
    total_bytes = sum(source.num_bytes for source in sources)

    def create_jobs(on_progress: ProgressCallback) -> Iterator[Job[list[CleanedChunk]]]:
        for source in sources:
            for explicit_split, inputs in source.inputs:
                files = [
                    SourceFile(file, source.name, source.settings, source.digests[file.name])
                    for file in inputs
                ]
                for chunk in read_chunks(files, on_progress, source.has_one_input):
                    yield partial(clean_and_split_chunk, files[0], explicit_split, data, chunk)

    worker_count = min(total_bytes // _BYTES_PER_PROCESS, os.cpu_count() or 1, _MAX_PROCESSES)
    with create_progress_bar(
        "cleaning", total=total_bytes, unit="B", unit_scale=True, leave=False
    ) as bar:
        jobs = create_jobs(bar.update)
        results = run_in_processes(jobs, worker_count) if worker_count > 1 else map(call, jobs)
        yield from number_documents(report_escapes(chain.from_iterable(results)), count())


def number_documents(
    chunks: Iterable[CleanedChunk], document_ids: Iterator[int]
) -> Iterator[CleanedChunk]:
    """Replace the batch index that `clean_chunk` stores in `document_id` by a unique id."""
    document_id = None
    for chunk in chunks:
        if (batch_index := chunk.assignment.document_id) is not None:
            document_id = document_id if batch_index else next(document_ids)
            chunk.assignment.document_id = document_id
        yield chunk


def report_escapes(chunks: Iterable[CleanedChunk]) -> Iterator[CleanedChunk]:
    """Yield `chunks`, and then log a note for each source that has many HTML escapes."""
    escape_counts, char_counts = Counter[str](), Counter[str]()
    for chunk in chunks:
        escape_counts[chunk.assignment.source] += chunk.escape_count
        char_counts[chunk.assignment.source] += chunk.assignment.char_count
        yield chunk
    for name, escape_count in escape_counts.items():
        if escape_count >= max(_MIN_ESCAPES, char_counts[name] / _MAX_CHARS_PER_ESCAPE):
            log_message(
                f"note: sources.{name} has {escape_count:,} HTML escapes, such as &amp; or &quot;. "
                f"To replace them by their characters, set sources.{name}.unescape_html=true."
            )


def clean_and_split_chunk(
    file: SourceFile, explicit_split: RecordStatus | None, data: DataConfig, chunk: Chunk
) -> list[CleanedChunk]:
    """Clean a reader's chunk, and give each long record that passes the filters its own chunk."""
    batch_index = chunk.batch_index if isinstance(chunk, TextChunk) else None
    cleaned = clean_chunk(file, explicit_split, batch_index, data.character_map, chunk)
    is_hashed_text = len(cleaned.texts) == 1 and not explicit_split and batch_index is None
    return _split_long_records(cleaned) if data.strict_splits and is_hashed_text else [cleaned]


def clean_chunk(
    file: SourceFile,
    explicit_split: RecordStatus | None,
    batch_index: int | None,  # see TextChunk
    character_map: Mapping[str, str],
    chunk: Chunk,
) -> CleanedChunk:
    records, settings, is_passages = chunk(), file.settings, batch_index is not None
    changes = Counter(chunk.changes if isinstance(chunk, TextChunk) else {})
    record_count, escape_count = len(records.texts[0]), 0
    is_invalid, sides, encoded, keys = np.zeros(record_count, bool), [], [], []
    for side, column in enumerate(records.texts):
        column, invalid_indices = record_text.remove_stray_characters(column, is_passages, changes)
        is_invalid[invalid_indices] = True
        joined = SEPARATOR.join(column)
        if settings.unescape_html:
            changes["escapes_replaced"] += record_text.count_escapes(joined)
            joined = record_text.unescape_html(joined)
        else:
            escape_count += record_text.count_escapes(joined)
        texts = stripped = normalise_text(joined, character_map).split(SEPARATOR)[:record_count]
        if not is_passages:
            stripped, texts = _trim_records(texts, file, side, changes)
        sides.append(texts)
        keys.append(list(map(str.encode, stripped)))
        encoded.append(keys[-1] if texts is stripped else list(map(str.encode, texts)))

    hashes = np.stack([hash_texts(map(bytes.strip, texts)) for texts in keys], axis=1)
    if settings.has_responses:  # prompts that share a response, such as "yes", do not overlap
        hashes[:, 1] = hash_texts(map(SEPARATOR.encode().join, zip(*keys, strict=True)))
    char_counts, byte_counts = _get_lengths(sides), _get_lengths(encoded)  # (sides, records)
    removals = {RecordStatus.EMPTY: char_counts.min(0) == 0, RecordStatus.INVALID: is_invalid}
    if settings.conversations:
        is_unsupported = np.array([text == UNSUPPORTED_MARKER for text in sides[1]], bool)
        removals[RecordStatus.UNSUPPORTED_ROLE] = is_unsupported
    # Validation and test files are evaluated as they were published, so they are not filtered.
    if not explicit_split and not is_passages:
        removals[RecordStatus.TOO_SHORT] = char_counts.min(0) < settings.min_chars
        removals[RecordStatus.TOO_LONG] = char_counts.max(0) > (settings.max_chars or np.inf)
        removals[RecordStatus.SCORE] = ~_check_scores(records, settings)
    if not explicit_split and len(settings.languages) == 2:
        is_identical = hashes[:, 0] == hashes[:, 1]
        removals[RecordStatus.IDENTICAL_SIDES] = is_identical & settings.drop_identical
        # Korean and English have similar lengths in bytes; in characters, Korean has half.
        smoothed = byte_counts + _RATIO_SMOOTHING_BYTES
        ratio = smoothed.max(0) / smoothed.min(0)
        removals[RecordStatus.LENGTH_RATIO] = ratio > (settings.max_length_ratio or np.inf)

    statuses = np.select(list(removals.values()), list(removals), RecordStatus.TRAIN)
    statuses = statuses.astype(np.uint8)[:, None].repeat(len(sides), 1)
    assignment = SplitAssignment(
        file.source_name, explicit_split, batch_index, hashes, statuses, int(char_counts.sum())
    )
    joined_sides = [SEPARATOR.encode().join(texts) for texts in encoded]
    return CleanedChunk(joined_sides, assignment, records.malformed_indices, +changes, escape_count)


def _trim_records(
    texts: list[str], file: SourceFile, side: int, changes: Counter[str]
) -> tuple[list[str], list[str]]:
    """Return the texts to hash and the texts to keep, which are one list if they are equal.

    Indentation and boilerplate do not affect a record's hash, so every release gives it one split.
    """
    settings, is_plain_text = file.settings, file.input.format == "text"
    if not is_plain_text:  # its reader has removed the separators and the boilerplate
        texts = record_text.remove_edge_separators(texts, settings.document_separator, changes)
    kept = stripped = list(map(str.strip, texts))
    is_document = settings.sides == 1 and (not is_plain_text or settings.document == "file")
    if is_document or (settings.has_responses and side == 1):
        kept = record_text.restore_indentation(stripped, texts, not is_document)
    if is_document and settings.strip_gutenberg and not is_plain_text:
        kept = record_text.strip_record_boilerplate(kept, changes)
    return stripped, kept


def _split_long_records(chunk: CleanedChunk) -> list[CleanedChunk]:
    """Return the records in order: each long one as passages, and the others in slices."""
    assignment, separator = chunk.assignment, SEPARATOR.encode()
    texts = chunk.texts[0].split(separator)[: len(assignment.hashes)]
    if max(map(len, texts), default=0) <= _MAX_WHOLE_RECORD_CHARS:
        return [chunk]

    def slice_chunk(start: int, end: int) -> CleanedChunk:
        joined = separator.join(texts[start:end])
        part = replace(
            assignment,
            hashes=assignment.hashes[start:end],
            statuses=assignment.statuses[start:end],
            char_count=len(joined.decode()) - joined.count(separator),
        )
        malformed_indices = [i - start for i in chunk.malformed_indices if start <= i <= end]
        return CleanedChunk([joined], part, malformed_indices)

    chunks, start = [], 0
    for index in np.flatnonzero(assignment.get_mask(RecordStatus.TRAIN)).tolist():
        if len(text := texts[index].decode()) > _MAX_WHOLE_RECORD_CHARS:
            chunks.append(slice_chunk(start, index))
            passages = list(map(str.encode, PassageSplitter().split_block(text, is_last=True)))
            hashes = hash_texts(map(bytes.strip, passages))[:, None]
            statuses = np.full(hashes.shape, RecordStatus.TRAIN, np.uint8)
            document = SplitAssignment(assignment.source, None, 0, hashes, statuses, len(text))
            chunks.append(CleanedChunk([separator.join(passages)], document, ()))
            start = index + 1
    first, *rest = [*chunks, slice_chunk(start, len(texts))]
    return [first._replace(changes=chunk.changes, escape_count=chunk.escape_count), *rest]


def _get_lengths(sides: Sequence[Sequence[str | bytes]]) -> np.ndarray:
    return np.stack([np.fromiter(map(len, texts), np.int64) for texts in sides])


def _check_scores(records: Records, settings: SourceConfig) -> np.ndarray:
    """Return a mask of the records whose scores are all within the thresholds."""
    in_range = np.ones(len(records.texts[0]), bool)
    for field, column in zip(settings.score_fields, records.scores, strict=True):
        scores = np.array(column)  # a missing score is NaN, which fails both comparisons
        in_range &= scores >= settings.min_scores.get(field, -np.inf)
        in_range &= scores <= settings.max_scores.get(field, np.inf)
    return in_range
