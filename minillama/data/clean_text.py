"""A corpus's clean text: one file per source, side and split, with counts.json.

Cleaned records are spooled to a temporary file, their statuses are computed from their hashes, and
the kept records are copied from the spool. In a text file, SEPARATOR precedes each document.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, count, product
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from minillama import atomic
from minillama.cache import ensure_cached
from minillama.config import Config
from minillama.data.cleaning import SEPARATOR, CleanedChunk, clean_sources
from minillama.data.deduplication import (
    deduplicate_records,
    filter_whole_files,
    remove_held_out_lines,
)
from minillama.data.discovery import Source
from minillama.data.near_duplicates import mark_near_duplicates
from minillama.data.prefixes import (
    Prefix,
    create_byte_budget,
    create_token_budget,
    prepare_prefixes,
    sum_recorded_bytes,
)
from minillama.data.splitting import (
    SPLITS,
    RecordStatus,
    SplitAssignment,
    assign_splits,
    get_pivot_sides,
    get_text_path,
)
from minillama.data.text_edits import list_text_files, remove_held_out_copies
from minillama.errors import UserError
from minillama.tokenizer import Tokenizer

TEXT_VERSION = 1  # increment it whenever the same files and settings would give other text
_SEPARATOR_BYTES = SEPARATOR.encode()


class CleanText(NamedTuple):
    directory: Path
    key: str  # identifies the files' contents and the settings that clean and split them
    file_digests: dict[str, dict[str, str]]  # by source, then by file name
    files: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (never mutated); Source.describe_files

    def count_bytes(self) -> int:
        return sum(path.stat().st_size for path in list_text_files(self.directory, SPLITS))


def prepare_text(
    config: Config,
    tokenizer: Tokenizer | None = None,
    recorded_files: Mapping[str, Collection[str]] = {},
) -> CleanText:
    """`tokenizer` counts the tokens for `max_tokens`. Without one, they are estimated.

    `recorded_files` are the names, by source, of those that a resumed run has read.
    """
    sources = [
        Source(name, config, recorded_files.get(name, ())) for name in sorted(config.sources)
    ]
    prefixes = []
    for source in sources:
        budget = create_token_budget(source.settings.max_tokens, config, tokenizer)
        prefixes += prepare_prefixes(source, config, budget)
    return _prepare_sources(config, sources, prefixes)


def _prepare_sources(config: Config, sources: list[Source], prefixes: list[Prefix]) -> CleanText:
    key = atomic.compute_digest(
        [
            [source.build_cache_key() for source in sources],
            [config.data.validation, config.test_fraction, get_pivot_sides(config)],
            [config.data.character_map, config.train.task == "pretrain"],
            [TEXT_VERSION, config.data.strict_splits, config.data.near_duplicate_threshold],
            *([p.source, p.explicit_split, list(p.digests.values())] for p in prefixes),
        ]
    )
    write = partial(_write_clean_text, config=config, sources=sources, prefixes=prefixes)
    directory = ensure_cached(config.cache_dir / "text", key, write)
    digests = {source.name: _collect_digests(source, prefixes) for source in sources}
    return CleanText(directory, key, digests, {s.name: s.describe_files() for s in sources})


def _collect_digests(source: Source, prefixes: list[Prefix]) -> dict[str, str]:
    own_prefixes = [prefix for prefix in prefixes if prefix.source == source.name]
    return {name: d for p in own_prefixes for name, d in p.digests.items()} | source.digests


def prepare_recorded_text(
    config: Config, key: str | None, file_digests: dict[str, dict[str, str]]
) -> CleanText:
    """Return the text that `prepare_text` once gave. Files added since then are ignored."""

    def find_inputs() -> tuple[list[Source], list[Prefix]]:
        sources = [Source(name, config, file_digests[name]) for name in sorted(config.sources)]
        prefixes = []
        for source in sources:
            recorded = file_digests[source.name]
            # Added files go last, where the recorded size excludes them.
            source.streamed_inputs.get(None, []).sort(key=lambda f: f[0].name not in recorded)
            limit = sum_recorded_bytes(recorded) if source.settings.max_tokens else math.inf
            prefixes += prepare_prefixes(source, config, create_byte_budget(limit))
            current = _collect_digests(source, prefixes)
            current_digests, recorded_digests = set(current.values()), set(recorded.values())
            if missing := [name for name in recorded if recorded[name] not in current_digests]:
                raise UserError(f"{missing[0]} has been edited or removed")
            source.inputs = [
                (split, files)
                for split, files in source.inputs
                if all(current[file.name] in recorded_digests for file in files)
            ]
        return sources, prefixes

    if key is None:
        return _prepare_sources(config, *find_inputs())
    directory = ensure_cached(
        config.cache_dir / "text", key, lambda path: _write_clean_text(path, config, *find_inputs())
    )
    return CleanText(directory, key, file_digests)


class _Spool:
    """Cleaned chunks: their text in a temporary file, and their assignments in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.assignments: list[SplitAssignment] = []
        self.extents: list[tuple[int, list[int]]] = []  # (file offset, bytes of each side)
        self.malformed_counts = Counter[str]()  # by source
        self.changes = defaultdict[str, Counter[str]](Counter)  # by source

    def add_chunk(self, chunk: CleanedChunk) -> None:
        self.malformed_counts[chunk.assignment.source] += chunk.malformed_count
        self.changes[chunk.assignment.source].update(chunk.changes)
        if len(chunk.assignment.hashes):
            self.assignments.append(chunk.assignment)
            self.extents.append((self.file.tell(), [self.file.write(text) for text in chunk.texts]))

    def read_sides(self, chunk_index: int) -> list[list[bytes]]:
        offset, sizes = self.extents[chunk_index]
        self.file.seek(offset)
        return [self.file.read(size).split(_SEPARATOR_BYTES) for size in sizes]

    def read_explicit_texts(self) -> Iterator[list[bytes]]:
        for chunk_index, chunk in enumerate(self.assignments):
            if chunk.explicit_split:
                yield from self.read_sides(chunk_index)


def _write_clean_text(
    directory: Path, config: Config, sources: Sequence[Source], prefixes: Sequence[Prefix]
) -> None:
    directory.mkdir()
    document_ids = count(-1, -1)  # clean_sources counts upwards
    chunks = heapq.merge(
        (chunk for prefix in prefixes for chunk in prefix.read_chunks(document_ids)),
        clean_sources(sources, config.data),
        key=lambda chunk: chunk.assignment.source,  # deduplication keeps the earlier source's copy
    )
    with TemporaryFile(dir=directory) as file:
        spool = _Spool(file)
        for chunk in chunks:
            spool.add_chunk(chunk)
        filter_whole_files(spool.assignments, config)
        fallback_statuses = assign_splits(spool.assignments, config)
        held_out_lines = deduplicate_records(spool.assignments, spool.read_explicit_texts(), config)
        for status in fallback_statuses:
            status[:] = RecordStatus.VALIDATION
        if threshold := config.data.near_duplicate_threshold:
            all_sides = map(spool.read_sides, range(len(spool.assignments)))
            mark_near_duplicates(zip(spool.assignments, all_sides, strict=True), threshold)
        counts = []
        for index, source in enumerate(sources):
            get_path = partial(get_text_path, directory, index)
            counts += _write_source(spool, source, get_path, held_out_lines)
    if config.data.strict_splits:
        remove_held_out_copies(directory, config, counts)
    atomic.write_json(directory / "counts.json", counts)


def _write_source(
    spool: _Spool, source: Source, get_path: Callable[[int, str], Path], held_out_lines: np.ndarray
) -> list[dict[str, Any]]:
    """Write a source's kept records, and return the record counts of each side."""
    sides = range(source.settings.sides)
    counts, removed_line_count = np.zeros((len(sides), len(RecordStatus)), np.int64), 0
    counts[:, RecordStatus.BROKEN] = spool.malformed_counts[source.name]
    for side, split in product(sides, SPLITS):
        get_path(side, split).touch()

    open_document_id = None  # the document whose latest passage is in the training split
    for chunk_index, chunk in enumerate(spool.assignments):
        if chunk.source != source.name:
            continue
        for side, texts in enumerate(spool.read_sides(chunk_index)):
            statuses, separator = chunk.statuses[:, side], _SEPARATOR_BYTES
            if len(sides) == 1 and len(held_out_lines):
                removed_line_count += remove_held_out_lines(texts, statuses, held_out_lines)
            if chunk.document_id is not None:  # consecutive training passages form one document
                is_train = statuses == RecordStatus.TRAIN
                follows_train = np.append(open_document_id == chunk.document_id, is_train[:-1])
                open_document_id = chunk.document_id if is_train[-1] else None
                texts = [
                    text if is_continuation else separator + text
                    for text, is_continuation in zip(texts, is_train & follows_train, strict=True)
                ]
                separator = b""
            counts[side] += np.bincount(statuses, minlength=len(RecordStatus))
            for status, split in enumerate(SPLITS):
                if kept := list(compress(texts, (statuses == status).tolist())):
                    with get_path(side, split).open("ab") as file:
                        file.write(separator.join([b"", *kept]))

    reasons = [status for status in RecordStatus if status > RecordStatus.TEST]
    return [
        {
            "source": source.name,
            "language": source.settings.side_names[side],
            "read": int(counts[side].sum()),
            "removed": {reason.name.lower(): int(counts[side, reason]) for reason in reasons},
            **{split: int(counts[side, status]) for status, split in enumerate(SPLITS)},
            "held_out_lines_removed": removed_line_count,
            "changes": dict(spool.changes[source.name]) if side == 0 else {},
        }
        for side in sides
    ]
