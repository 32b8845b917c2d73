"""Bin-pack whole documents or examples into sequences.

Only the lengths of the spans matter, so the plan groups spans by length and scales to millions.
"""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from minillama.atomic import write_json
from minillama.tokenizer import Tokenizer

_SCAN_IDS, _SCAN_EXAMPLES = 1 << 22, 1 << 20
_TERMINATORS, _CJK_TERMINATORS, _CLOSERS = r".!?…।។؟", "。！？", r"\"'”’»)\]」』_*"
_SENTENCE_END = re.compile(
    rf"(?:[{_TERMINATORS}][{_CLOSERS}]*|[{_CJK_TERMINATORS}][{_CLOSERS}]*()|\n\s*\n)\s*\Z"
)
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|St|Prof|Dl|Dna)\.\s*\Z")
_MAY_END_SENTENCE = re.compile(rf"[{_TERMINATORS}{_CJK_TERMINATORS}{_CLOSERS}\n\ufffd]")

type _Spans = tuple[np.ndarray, np.ndarray]  # (starts, lengths)


class Pattern(NamedTuple):
    """Sequences that have the same span lengths."""

    num_sequences: int
    # (span length, spans of that length in earlier patterns, spans per sequence)
    groups: list[tuple[int, int, int]]


@dataclass
class Packing:
    """An assignment of each span of a token stream to one sequence."""

    starts: np.ndarray  # of all spans, sorted by length
    counts: list[int]  # the number of spans of each length, from 0 to the sequence length
    patterns: list[Pattern]
    forced_cuts: int = 0  # splits within a sentence that is longer than a sequence
    directory: Path | None = None  # referenced so that its cache entry stays in use

    def __post_init__(self) -> None:
        self._length_offsets = [0, *accumulate(self.counts)]
        self._pattern_offsets = [0, *accumulate(pattern.num_sequences for pattern in self.patterns)]
        self.num_sequences = self._pattern_offsets[-1]
        self.num_ids = sum(length * count for length, count in enumerate(self.counts))

    @classmethod
    def from_spans(cls, spans: Iterable[_Spans], seq_len: int) -> Self:
        """Pack batches of spans, none of which is longer than `seq_len`."""
        batches = [(starts, sizes.astype(np.min_scalar_type(seq_len))) for starts, sizes in spans]
        histograms = (np.bincount(lengths, minlength=seq_len + 1) for _, lengths in batches)
        counts = sum(histograms, np.zeros(seq_len + 1, np.int64))
        sorted_starts, next_index = np.empty(counts.sum(), np.int64), counts.cumsum() - counts
        while batches:  # a counting sort that frees each batch once it is placed
            starts, lengths = batches.pop(0)
            order = lengths.argsort(kind="stable")
            histogram = np.bincount(lengths, minlength=seq_len + 1)
            offsets = next_index - histogram.cumsum() + histogram
            sorted_starts[offsets[lengths[order]] + np.arange(len(order))] = starts[order]
            next_index += histogram
        return cls(sorted_starts, counts.tolist(), list(_plan_patterns(counts.tolist(), seq_len)))

    def get_spans(self, index: int, shift: int = 0) -> list[tuple[int, int]]:
        """Return a sequence's (start, length) spans. `shift` rotates spans of equal length."""
        pattern_index = bisect_right(self._pattern_offsets, index) - 1
        index -= self._pattern_offsets[pattern_index]
        (num_sequences, groups), spans = self.patterns[pattern_index], []
        for length, offset, span_count in groups:
            for slot in range(span_count):
                # Strided, so that adjacent spans of a file are not adjacent in a sequence.
                rank = (offset + slot * num_sequences + index + shift) % self.counts[length]
                spans.append((self.starts.item(self._length_offsets[length] + rank), length))
        return spans

    def save(self, directory: Path) -> None:
        plan = {"counts": self.counts, "patterns": self.patterns, "forced_cuts": self.forced_cuts}
        write_json(directory / "packing.json", plan)
        np.save(directory / "starts.npy", self.starts)

    @classmethod
    def load(cls, directory: Path) -> Self:
        plan = json.loads((directory / "packing.json").read_bytes())
        patterns = [Pattern(*pattern) for pattern in plan["patterns"]]
        starts = np.load(directory / "starts.npy", mmap_mode="r")
        return cls(starts, plan["counts"], patterns, plan["forced_cuts"], directory)


def _plan_patterns(counts: list[int], seq_len: int) -> Iterator[Pattern]:
    spans = Counter({length: count for length, count in enumerate(counts) if count})
    plans = [_pack_greedily(spans, seq_len)]
    # With similar lengths, a bin fits n or n + 1 spans, and greedy packing wastes the short ones.
    # So also try a plan that first reserves all the spans that can be packed n + 1 to a bin.
    id_count = sum(length * count for length, count in spans.items())
    dense_count = seq_len * spans.total() // max(1, id_count) + 1
    short_spans, slack = Counter[int](), 0
    for length, count in spans.items():
        excess = length * dense_count - seq_len
        short_spans[length] = count if excess <= 0 else min(count, slack // excess)
        slack -= excess * short_spans[length]
    dense_bins = [b for b in _pack_greedily(+short_spans, seq_len) if b[0].total() >= dense_count]
    for lengths, repeats in dense_bins:
        spans.subtract({length: count * repeats for length, count in lengths.items()})
    if dense_bins:
        plans.append(dense_bins + _pack_greedily(+spans, seq_len))

    used = Counter[int]()
    for lengths, repeats in min(plans, key=lambda plan: sum(repeats for _, repeats in plan)):
        yield Pattern(repeats, [(length, used[length], count) for length, count in lengths.items()])
        used.update({length: count * repeats for length, count in lengths.items()})


def _pack_greedily(spans: Counter[int], seq_len: int) -> list[tuple[Counter[int], int]]:
    """Return (span counts by length, number of repeats) for each distinct bin."""
    remaining, bins = dict(sorted(spans.items(), reverse=True)), []
    while remaining:
        lengths = _fill_bin(remaining, seq_len)
        repeats = min(remaining[length] // count for length, count in lengths.items())
        bins.append((lengths, repeats))
        for length, count in lengths.items():
            remaining[length] -= repeats * count
            if not remaining[length]:
                del remaining[length]
    return bins


def _fill_bin(remaining: dict[int, int], seq_len: int) -> Counter[int]:
    """Take the longest span, then minimise the padding by solving subset sum with a bitset."""
    longest = next(iter(remaining))
    capacity = seq_len - longest
    candidates = (
        length
        for length, count in remaining.items()
        for _ in range(min(count - (length == longest), capacity // length))
    )
    sums, mask, history = 1, (2 << capacity) - 1, []  # bit n of sums: a subset adds up to n
    for length in candidates:
        history.append((length, sums))
        sums |= (sums << length) & mask
        if sums >> capacity:
            break
    lengths, total = Counter([longest]), sums.bit_length() - 1
    for length, previous_sums in reversed(history):
        if not previous_sums >> total & 1:
            lengths[length] += 1
            total -= length
    return lengths


def pack_examples(example_lengths: np.ndarray, seq_len: int, stride: int = 1) -> Packing:
    """Pack every `stride`-th example. Its last id is only a target, so it needs no position."""

    def iterate_spans() -> Iterator[_Spans]:
        offset, block_size = 0, _SCAN_EXAMPLES * stride
        for first in range(0, len(example_lengths), block_size):
            lengths = example_lengths[first : first + block_size].astype(np.int64)
            yield (offset + lengths.cumsum() - lengths)[::stride], lengths[::stride] - 1
            offset += int(lengths.sum())

    return Packing.from_spans(iterate_spans(), seq_len)


def pack_documents(ids: np.ndarray, seq_len: int, tokenizer: Tokenizer) -> Packing:
    """Pack the documents in `ids`. One longer than `seq_len` is split at sentence boundaries."""
    forced_cuts = 0

    @cache
    def may_end_sentence(token_id: int) -> bool:
        return bool(_MAY_END_SENTENCE.search(tokenizer.decode([token_id])))

    def find_span_end(start: int) -> int:
        nonlocal forced_cuts
        window, ends = ids[start : start + seq_len + 4].tolist(), range(seq_len, 0, -1)
        for end in ends:
            if may_end_sentence(window[end - 1]) and _is_sentence_end(window, end, tokenizer):
                return start + end
        forced_cuts += 1
        word_ends = (e for e in ends if _decode_context(window, e, tokenizer)[1][:1].isspace())
        return start + next(word_ends, seq_len)

    def iterate_spans() -> Iterator[_Spans]:
        for boundaries in _scan_document_boundaries(ids, tokenizer.eos_id):
            split_points = []
            for index in np.flatnonzero(np.diff(boundaries) > seq_len):
                start, end = boundaries[index : index + 2].tolist()
                while end - start > seq_len:
                    split_points.append(start := find_span_end(start))
            boundaries = np.sort(np.append(boundaries, np.array(split_points, np.int64)))
            yield boundaries[:-1], np.diff(boundaries)

    packing = Packing.from_spans(iterate_spans(), seq_len)
    packing.forced_cuts = forced_cuts
    return packing


def _scan_document_boundaries(ids: np.ndarray, eos_id: int) -> Iterator[np.ndarray]:
    """Yield batches of document offsets. Each batch begins with the last offset of the previous."""
    last_offset = np.zeros(0, np.int64)
    for offset in range(0, len(ids), _SCAN_IDS):
        block = ids[offset : offset + _SCAN_IDS]
        if isinstance(ids, np.memmap):  # reading through the map would keep the file resident
            block = np.fromfile(str(ids.filename), ids.dtype, len(block), "", offset * ids.itemsize)
        boundaries = np.append(last_offset, np.flatnonzero(block == eos_id) + offset)
        last_offset = boundaries[-1:]
        yield boundaries
    yield np.append(last_offset, len(ids))


def _decode_context(window: list[int], end: int, tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the text just before and just after index `end` of `window`."""
    start = max(0, end - 8)
    before = tokenizer.decode(window[start:end])
    return before, tokenizer.decode(window[start : end + 4])[len(before) :]


def _is_sentence_end(window: list[int], end: int, tokenizer: Tokenizer) -> bool:
    before, after = _decode_context(window, end, tokenizer)
    match = _SENTENCE_END.search(before)
    if not match or _ABBREVIATION.search(before) or after.lstrip()[:1].islower():
        return False
    # Only a CJK terminator needs no following space; otherwise this is "3.14" or a closing quote.
    return match[1] is not None or before[-1].isspace() or after[:1].isspace()
