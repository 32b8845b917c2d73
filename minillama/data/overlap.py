"""Find the text that two sets of clean text files share, by streaming the larger past an index.

Text is compared without whitespace, case and most punctuation, which differ between editions.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from minillama.data.parallel import run_in_threads
from minillama.data.shingles import IGNORED, SHINGLE_BYTES, fold_case, hash_shingles, read_blocks

_MIN_COPY_BYTES = 160  # a shorter match is a stock phrase, unless it is a whole record
_MAX_GAP_BYTES = 96  # between the matches of one copy, as where a name has been changed
_MAX_OCCURRENCES = 10  # more frequent text, such as a licence header, is boilerplate and no copy
_MIN_FREQUENT_COPY_BYTES = 1000  # unless it is a whole record of this size
_MIN_COVERAGE = 0.8  # a training record with this fraction of copied shingles is removed whole
_MAX_SHINGLES = 1 << 24  # of a larger text, a sample is indexed
_IS_TEXT = ~np.isin(np.arange(256), list(IGNORED + b"\n\0"))
_LENGTH_MASK = np.uint64(0xFF)

type Span = tuple[int, int]  # byte offsets in a file; that of a whole record includes its separator


class _Shingles(NamedTuple):
    """A block's sampled shingles. Offsets count folded bytes. Record 0 precedes any separator."""

    records: list[bytes]
    bounds: np.ndarray  # (records + 1,)
    offsets: np.ndarray
    hashes: np.ndarray


class _Occurrences(NamedTuple):
    shingle_counts: np.ndarray  # for each entry of the index
    text_counts: Counter[bytes]
    records: set[bytes]  # the short texts that occur as records
    rare_blocks: set[tuple[Path, int]]  # those with a match that may not be boilerplate


@dataclass(frozen=True)
class TextIndex:
    entries: np.ndarray  # sorted shingle hashes; the low byte is the length that makes a copy
    short_texts: frozenset[bytes]  # the lines and records under _MIN_COPY_BYTES
    short_records: frozenset[bytes]  # those of them that are records
    sampling_rate: int  # one shingle in this power of two is kept, by its hash
    min_coverage: float = 1.0  # the fraction of a record's shingles that makes all of it a copy
    candidate_blocks: frozenset[tuple[Path, int]] | None = None  # no other block has a match

    @classmethod
    def build(cls, paths: Sequence[Path], sampling_rate: int | None = None) -> Self:
        byte_count = sum(path.stat().st_size for path in paths)
        rate = sampling_rate or 1 << (byte_count // _MAX_SHINGLES).bit_length()
        entries, lines, records = [np.zeros(0, np.uint64)], set[bytes](), set[bytes]()
        for _, block in chain.from_iterable(map(read_blocks, paths)):
            shingles = _list_shingles(block := fold_case(block), rate)
            lengths = np.diff(shingles.bounds).clip(max=_MIN_COPY_BYTES).astype(np.uint64)
            record_indices = np.searchsorted(shingles.bounds, shingles.offsets, "right") - 1
            entries.append(shingles.hashes & ~_LENGTH_MASK | lengths[record_indices])
            records.update(text for text in shingles.records if 0 < len(text) < _MIN_COPY_BYTES)
            lines.update(text for text in _list_lines(block) if 0 < len(text) < _MIN_COPY_BYTES)
        sorted_entries = np.concatenate(entries)
        sorted_entries.sort()
        return cls(sorted_entries, frozenset(lines | records), frozenset(records), rate)

    def __bool__(self) -> bool:
        return bool(len(self.entries) or self.short_texts)

    def select_found(self, paths: Iterable[Path]) -> Self:
        """Return the part of this index that occurs in `paths`, as records or as other text."""
        found = self._count_occurrences(paths)
        entries, texts = self.entries[found.shingle_counts > 0], frozenset(found.text_counts)
        return type(self)(entries, texts, frozenset(found.records), self.sampling_rate)

    def select_copied(self, paths: Iterable[Path], indexed_paths: Iterable[Path]) -> Self:
        """Return the part that occurs in `paths` and is no boilerplate, to search those alone."""
        counts, text_counts, _, blocks = self._count_occurrences(paths)
        is_copied = (counts > 0) & (counts <= _MAX_OCCURRENCES)
        frequent = list(self._find_frequent_copies(counts, indexed_paths))
        for indices in frequent:
            is_copied[indices] = True
        texts = frozenset(text for text, count in text_counts.items() if count <= _MAX_OCCURRENCES)
        entries, records = self.entries[is_copied], self.short_records & texts
        candidates = None if frequent else frozenset(blocks)
        return type(self)(entries, texts, records, self.sampling_rate, _MIN_COVERAGE, candidates)

    def _find_frequent_copies(
        self, counts: np.ndarray, paths: Iterable[Path]
    ) -> Iterator[np.ndarray]:
        """Yield the entries of each long record whose shingles are all frequent, about equally."""
        if counts.max(initial=0) <= _MAX_OCCURRENCES:
            return
        for _, block in chain.from_iterable(map(read_blocks, paths)):
            _, bounds, offsets, hashes = _list_shingles(fold_case(block), self.sampling_rate)
            records = np.split(self._look_up(hashes)[1], np.searchsorted(offsets, bounds[1:-1]))
            for index in np.flatnonzero(np.diff(bounds) >= _MIN_FREQUENT_COPY_BYTES):
                if len(indices := records[index]):
                    low, high = np.quantile(counts[indices], [0.1, 0.9])
                    if low > 0 and _MAX_OCCURRENCES < high <= 2 * low:
                        yield indices

    def _count_occurrences(self, paths: Iterable[Path]) -> _Occurrences:
        def scan_block(path: Path, offset: int, block: bytes, previous: bytes) -> tuple:
            text = fold_case(block).translate(None, IGNORED)
            records = text.replace(b"\n", b"").split(b"\0")
            # Shingles span blocks and records here, since the indexed text may be split otherwise.
            tail = fold_case(previous[-1024:].decode(errors="ignore").encode())
            tail = tail.translate(None, IGNORED + b"\n\0")[1 - SHINGLE_BYTES :]
            hashes = hash_shingles(b"".join([tail, *records]))
            if self.sampling_rate > 1:
                hashes = hashes[_is_sampled(hashes, self.sampling_rate)]
            found_records = list(filter(self.short_texts.__contains__, records))
            has_lines = self.short_texts and b"\n" in text
            texts = [*filter(self.short_texts.__contains__, _list_lines(text))] if has_lines else []
            return (path, offset), self._look_up(hashes)[1], found_records, texts

        def create_jobs() -> Iterator[partial]:
            for path in paths:
                previous = b""
                for offset, block in read_blocks(path):
                    yield partial(scan_block, path, offset, block, previous)
                    previous = block

        counts, text_counts = np.zeros(len(self.entries), np.uint32), Counter[bytes]()
        records, candidate_blocks = set[bytes](), set[tuple[Path, int]]()
        _ = self._prefix_table  # built once, before the threads need it
        thread_count = min(4, os.cpu_count() or 1)
        for location, indices, found_records, lines in run_in_threads(create_jobs(), thread_count):
            np.add.at(counts, indices, 1)
            text_counts.update(texts := Counter(found_records) | Counter(lines))
            records.update(found_records)
            rarest = [counts[indices].min(initial=2**31), *map(text_counts.__getitem__, texts)]
            if min(rarest) <= _MAX_OCCURRENCES:
                candidate_blocks.add(location)
        return _Occurrences(counts, text_counts, records, candidate_blocks)

    def subtract(self, other: Self) -> Self:
        entries = np.delete(self.entries, other._look_up(self.entries)[0])
        texts = self.short_texts - other.short_texts
        records = self.short_records & texts
        return replace(self, entries=entries, short_texts=texts, short_records=records)

    def find_whole_records(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets that delimit the records, and a mask of those that are indexed."""
        offsets, masks = [], [np.zeros(0, bool)]
        for offset, block in read_blocks(path):
            offsets.append(offset + np.flatnonzero(np.frombuffer(block, np.uint8) == 0))
            if self._may_match(path, offset):
                masks.append(self._match_block(fold_case(block))[0][1:])
            else:
                masks.append(np.zeros(len(offsets[-1]), bool))
        return np.concatenate([*offsets, [path.stat().st_size]]), np.concatenate(masks)

    def find_copies(self, path: Path) -> Iterator[Span]:
        """Yield the indexed records and long parts of records, and each line that is an indexed
        record. The spans may overlap.
        """
        for offset, block in read_blocks(path):
            if self._may_match(path, offset):
                block = fold_case(block)
                for start, end in chain(self._find_passages(block), self._find_lines(block)):
                    yield offset + start, offset + end

    def _may_match(self, path: Path, offset: int) -> bool:
        return self.candidate_blocks is None or (path, offset) in self.candidate_blocks

    def _find_lines(self, block: bytes) -> Iterator[Span]:
        if b"\n" in block and not self.short_records.isdisjoint(_list_lines(block)):
            for line in re.finditer(rb"\0?([^\0\n]+)\n*", block):
                if line[1].translate(None, IGNORED) in self.short_records:
                    yield line.span()

    def _find_passages(self, block: bytes) -> Iterator[Span]:
        is_whole, bounds, matches, copy_lengths = self._match_block(block)
        data = np.frombuffer(block, np.uint8)
        record_offsets = [0, *np.flatnonzero(data == 0).tolist(), len(block)]
        yield from ((record_offsets[i], record_offsets[i + 1]) for i in np.flatnonzero(is_whole))
        if not len(matches):
            return
        offsets = np.flatnonzero(_IS_TEXT[data])  # of each folded byte, in `block`

        def find_character_start(folded_offset: int) -> int:
            offset = int(offsets[folded_offset])
            while block[offset] & 0xC0 == 0x80:  # a UTF-8 continuation byte
                offset -= 1
            return offset

        # Group the matches into runs, and count the bytes that each run covers.
        records, steps = np.searchsorted(bounds, matches, "right") - 1, np.diff(matches, prepend=0)
        is_first = (steps > SHINGLE_BYTES + _MAX_GAP_BYTES) | (np.diff(records, prepend=-1) > 0)
        firsts = np.flatnonzero(is_first)
        lasts = np.append(firsts[1:], len(matches)) - 1
        new_bytes = np.where(is_first, SHINGLE_BYTES, steps.clip(max=SHINGLE_BYTES))
        covered = np.add.reduceat(new_bytes, firsts) + 2 * (self.sampling_rate - 1)
        is_copy = covered >= np.minimum.reduceat(copy_lengths, firsts)
        for first, last in zip(firsts[is_copy], lasts[is_copy], strict=True):
            start, end, record = matches[first], matches[last] + SHINGLE_BYTES, records[first]
            # A remainder that is too short to be compared counts as copied.
            is_start = start - bounds[record] < SHINGLE_BYTES
            is_end = bounds[record + 1] - end < SHINGLE_BYTES
            yield (
                record_offsets[record] if is_start else find_character_start(start),
                record_offsets[record + 1] if is_end else find_character_start(end),
            )

    def _match_block(self, block: bytes) -> tuple[np.ndarray, ...]:
        """Return whether each record is a copy, the records' bounds, and for each indexed shingle
        its offset and the length that makes a copy.
        """
        records, bounds, offsets, hashes = _list_shingles(block, self.sampling_rate)
        positions, indices = self._look_up(hashes)
        counts, match_counts = (
            np.diff(np.searchsorted(x, bounds)) for x in (offsets, offsets[positions])
        )
        is_whole = (match_counts >= self.min_coverage * counts) & (counts > 0)
        is_whole |= np.fromiter(map(self.short_texts.__contains__, records), bool)
        return is_whole, bounds, offsets[positions], self.entries[indices].astype(np.uint8)

    def _look_up(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in `hashes` of the indexed ones, and their indices in `entries`."""
        positions = np.flatnonzero(self._prefix_table[self._get_prefixes(hashes)])
        keys = hashes[positions] & ~_LENGTH_MASK
        indices = np.searchsorted(self.entries, keys)
        is_found = self.entries.take(indices, mode="clip") & ~_LENGTH_MASK == keys
        return positions[is_found], indices[is_found]

    def _get_prefixes(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> (64 - self._prefix_bits)).view(np.int64)

    @property
    def _prefix_bits(self) -> int:
        return min(28, len(self.entries).bit_length() + 5)

    @cached_property
    def _prefix_table(self) -> np.ndarray:
        """Rules out most hashes in one memory access, where a binary search takes twenty."""
        table = np.zeros(1 << self._prefix_bits, bool)
        table[self._get_prefixes(self.entries)] = True
        return table


def _list_shingles(block: bytes, sampling_rate: int) -> _Shingles:
    records = block.translate(None, IGNORED + b"\n").split(b"\0")
    bounds = np.cumsum([0, *map(len, records)])
    hashes = hash_shingles(b"".join(records))
    record_ends = bounds[1:].repeat(np.diff(bounds))[: len(hashes)]
    is_within_record = np.arange(len(hashes)) + SHINGLE_BYTES <= record_ends
    offsets = np.flatnonzero(is_within_record & _is_sampled(hashes, sampling_rate))
    return _Shingles(records, bounds, offsets, hashes[offsets])


def _list_lines(block: bytes) -> list[bytes]:
    return block.translate(None, IGNORED).replace(b"\0", b"\n").split(b"\n")


def _is_sampled(hashes: np.ndarray, sampling_rate: int) -> np.ndarray:
    return hashes & ((sampling_rate - 1) << 8) == 0
