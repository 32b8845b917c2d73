"""Remove duplicate records and files, and training text that overlaps a held-out split."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress, groupby

import numpy as np

from minillama.config import Config
from minillama.data.cleaning import hash_texts
from minillama.data.splitting import RecordStatus, SplitAssignment

_KEYS_PER_PARTITION = 2_000_000  # bounds the memory used to find duplicates
_MIN_LINE_BYTES = 20  # a shorter line of a held-out document is too common to indicate overlap


def filter_whole_files(assignments: Sequence[SplitAssignment], config: Config) -> None:
    """Apply deduplication and the length limits to each one-document file as a whole."""
    seen_hashes = set()
    for document_id, group in groupby(assignments, key=lambda chunk: chunk.document_id):
        chunks = list(group)
        if document_id is None or chunks[0].explicit_split:
            continue
        settings = config.sources[chunks[0].source]
        char_count = sum(chunk.char_count for chunk in chunks)
        file_hash = hash_texts([b"".join(chunk.hashes.tobytes() for chunk in chunks)]).item()
        if char_count < settings.min_chars:
            status = RecordStatus.TOO_SHORT
        elif settings.max_chars and char_count > settings.max_chars:
            status = RecordStatus.TOO_LONG
        elif settings.deduplicate and file_hash in seen_hashes:
            status = RecordStatus.DUPLICATE
        else:
            seen_hashes.add(file_hash)
            continue
        for chunk in chunks:
            chunk.statuses[:] = status


def deduplicate_records(
    assignments: Sequence[SplitAssignment], explicit_texts: Iterable[list[bytes]], config: Config
) -> np.ndarray:
    """Mark overlapping and duplicate records. Return the sorted hashes of held-out lines.

    `explicit_texts` are the records of validation_files and test_files, in batches.
    """
    explicit_lines = [
        hash_texts(
            line
            for line in map(bytes.strip, b"\n".join(texts).split(b"\n"))
            if len(line) >= _MIN_LINE_BYTES
        )
        for texts in explicit_texts
    ]
    held_out_splits = (RecordStatus.VALIDATION, RecordStatus.TEST)
    test_hashes = _collect_hashes(assignments, RecordStatus.TEST)
    _mark_overlap(assignments, RecordStatus.VALIDATION, test_hashes)
    held_out = _collect_hashes(assignments, *held_out_splits)
    excluded = np.sort(np.concatenate([held_out, *explicit_lines]))
    _mark_overlap(assignments, RecordStatus.TRAIN, excluded)

    chunks = [chunk for chunk in assignments if chunk.document_id is None]
    _mark_duplicates(
        [c for c in chunks if config.sources[c.source].deduplicate and not c.explicit_split],
        compare_pairs=config.train.task != "pretrain",
    )

    # A held-out sentence may also occur as a line of a training document.
    sentences = [c for c in chunks if c.explicit_split or config.sources[c.source].languages]
    hashes = _collect_hashes(sentences, *held_out_splits, RecordStatus.DUPLICATE)
    return np.sort(np.concatenate([hashes[_is_in_sorted(hashes, held_out)], *explicit_lines]))


def remove_held_out_lines(texts: list[bytes], statuses: np.ndarray, line_hashes: np.ndarray) -> int:
    """Delete lines in `line_hashes` from the training documents in `texts`. Return their count."""
    removed_count = 0
    for index, text in enumerate(texts):
        if b"\n" not in text or statuses[index] != RecordStatus.TRAIN:
            continue
        lines = text.split(b"\n")
        is_held_out = _is_in_sorted(hash_texts(map(bytes.strip, lines)), line_hashes)
        if is_held_out.any():
            texts[index] = b"\n".join(compress(lines, ~is_held_out))
            removed_count += int(is_held_out.sum())
            if not texts[index].strip():
                statuses[index] = RecordStatus.HELD_OUT_OVERLAP
    return removed_count


def _collect_hashes(assignments: Iterable[SplitAssignment], *statuses: RecordStatus) -> np.ndarray:
    """Return the sorted hashes of every side of the records that have one of `statuses`."""
    hashes = [chunk.hashes[chunk.get_mask(*statuses)].ravel() for chunk in assignments]
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *hashes]))


def _is_in_sorted(hashes: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    if not len(sorted_hashes):
        return np.zeros(hashes.shape, bool)
    return sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes


def _mark_overlap(
    assignments: Sequence[SplitAssignment], split: RecordStatus, sorted_hashes: np.ndarray
) -> None:
    """Remove the records of `split` that have any side in `sorted_hashes`."""
    for chunk in assignments:
        if not chunk.explicit_split:
            overlaps = _is_in_sorted(chunk.hashes, sorted_hashes).any(axis=1)
            chunk.statuses[overlaps & chunk.get_mask(split)] = RecordStatus.HELD_OUT_OVERLAP


def _mark_duplicates(assignments: Sequence[SplitAssignment], compare_pairs: bool) -> None:
    """Keep the first of equal texts or, with `compare_pairs`, of equal pairs in either order."""

    def get_keys_and_statuses(chunk: SplitAssignment) -> tuple[np.ndarray, np.ndarray]:
        if not compare_pairs:
            return chunk.hashes.reshape(-1), chunk.statuses.reshape(-1, 1)
        sorted_sides = np.sort(chunk.hashes, axis=1)
        return sorted_sides[:, 0] * 3 + sorted_sides[:, -1], chunk.statuses

    key_count = sum(chunk.hashes.size for chunk in assignments)
    partition_count = math.ceil(key_count / _KEYS_PER_PARTITION)
    for partition in range(partition_count):  # equal keys are in the same partition
        selections, partition_keys = [], []
        for keys, statuses in map(get_keys_and_statuses, assignments):
            is_kept = statuses[:, 0] <= RecordStatus.TEST
            indices = np.flatnonzero((keys % partition_count == partition) & is_kept)
            selections.append((statuses, indices))
            partition_keys.append(keys[indices])
        is_duplicate = np.ones(sum(map(len, partition_keys)), bool)
        is_duplicate[np.unique(np.concatenate(partition_keys), return_index=True)[1]] = False
        start = 0
        for statuses, indices in selections:
            statuses[indices[is_duplicate[start : start + len(indices)]]] = RecordStatus.DUPLICATE
            start += len(indices)
