"""Assign each record to a split by its hash, independently of file names, order and seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from minillama.config import Config
from minillama.errors import UserError

SPLITS = ("train", "validation", "test")


def get_text_path(directory: Path, source_index: int, side: int, split: str) -> Path:
    return directory / f"{source_index}-{side}-{split}.txt"


class RecordStatus(IntEnum):
    """A record's split, or the first reason for its removal. The names are keys in counts.json."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    BROKEN = 3
    EMPTY = 4
    INVALID = 5
    TOO_SHORT = 6
    TOO_LONG = 7
    SCORE = 8
    IDENTICAL_SIDES = 9
    LENGTH_RATIO = 10
    HELD_OUT_OVERLAP = 11
    DUPLICATE = 12
    NEAR_DUPLICATE = 13
    UNSUPPORTED_ROLE = 14


@dataclass
class SplitAssignment:
    """The hashes and statuses of one chunk's records: nine bytes per side, and no text."""

    source: str
    explicit_split: RecordStatus | None  # set for validation_files and test_files
    document_id: int | None  # set if the records are passages of a one-document file
    hashes: np.ndarray  # (records, sides)
    statuses: np.ndarray  # (records, sides)
    char_count: int

    def get_mask(self, *statuses: RecordStatus) -> np.ndarray:
        return (self.statuses[:, :1] == statuses).any(axis=1)


def get_pivot_language(config: Config) -> str | None:
    """Return `data.pivot`, or the language in the most sources. Ties go to the first listed."""
    languages = [code for _, source in sorted(config.sources.items()) for code in source.languages]
    return config.data.pivot or max(languages, key=languages.count, default=None)


def get_pivot_sides(config: Config) -> dict[str, int]:
    """Return, for each source, the side whose hash determines a record's split."""
    pivot = get_pivot_language(config)
    return {
        name: source.languages.index(pivot) if pivot in source.languages else 0
        for name, source in config.sources.items()
    }


def assign_splits(assignments: Sequence[SplitAssignment], config: Config) -> list[np.ndarray]:
    """Move records from TRAIN to VALIDATION and TEST, in place.

    Return a view of the status of each passage that is the fallback for an empty validation split,
    for the caller to set after deduplication: its duplicates may be the only training text.
    """
    pivot_sides = get_pivot_sides(config)
    for chunk in assignments:
        is_kept = chunk.get_mask(RecordStatus.TRAIN)
        if chunk.explicit_split:
            chunk.statuses[is_kept] = chunk.explicit_split
            continue
        settings = config.sources[chunk.source]
        validation_fraction = 0 if settings.validation_files else config.data.validation
        test_fraction = 0 if settings.test_files else config.test_fraction
        uniform = (chunk.hashes[:, pivot_sides[chunk.source]] >> 11) / 2**53  # in [0, 1)
        # The two splits take opposite ends of the range, so resizing one never changes the other.
        chunk.statuses[is_kept & (uniform < validation_fraction)] = RecordStatus.VALIDATION
        chunk.statuses[is_kept & (uniform >= 1 - test_fraction)] = RecordStatus.TEST

    groups, passage_statuses = [assignments], []
    if config.data.strict_splits:
        groups = [list(group) for _, group in groupby(assignments, attrgetter("source"))]
    for group in groups if config.data.validation else ():
        if fallback := _choose_fallback(group, pivot_sides):
            chunk, index = fallback
            if chunk.document_id is None:
                chunk.statuses[index] = RecordStatus.VALIDATION
            else:
                passage_statuses.append(chunk.statuses[index])
    if config.data.validation and not passage_statuses:
        _check_validation_split(assignments)
    return passage_statuses


def _check_validation_split(assignments: Sequence[SplitAssignment]) -> None:
    if not any(chunk.get_mask(RecordStatus.VALIDATION).any() for chunk in assignments) and (
        sum(chunk.get_mask(RecordStatus.TRAIN).sum() for chunk in assignments) == 1
    ):
        raise UserError(
            "there is only one record, so none can be held out. Add text, or set data.validation=0."
        )


def _choose_fallback(
    assignments: Sequence[SplitAssignment], pivot_sides: dict[str, int]
) -> tuple[SplitAssignment, int] | None:
    """Choose one validation record if hashing held out all or none of a few records."""
    hashed = [chunk for chunk in assignments if not chunk.explicit_split]
    if not any(chunk.get_mask(RecordStatus.TRAIN).any() for chunk in hashed):
        for chunk in hashed:
            is_held_out = chunk.get_mask(RecordStatus.VALIDATION, RecordStatus.TEST)
            chunk.statuses[is_held_out] = RecordStatus.TRAIN
    if any(chunk.get_mask(RecordStatus.VALIDATION).any() for chunk in assignments):
        return None
    candidates = [
        (chunk.hashes[index, pivot_sides[chunk.source]], chunk_index, index)
        for chunk_index, chunk in enumerate(hashed)
        for index in np.flatnonzero(chunk.get_mask(RecordStatus.TRAIN))
    ]
    if len(candidates) < 2:
        return None
    _, chunk_index, index = min(candidates)
    return hashed[chunk_index], int(index)
