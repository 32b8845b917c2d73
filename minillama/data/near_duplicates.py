"""Remove the training documents that resemble an earlier one, by MinHash."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from minillama.data.shingles import IGNORED, fold_case, hash_short_shingles
from minillama.data.splitting import RecordStatus, SplitAssignment
from minillama.errors import import_extra

_PERMUTATIONS, _BANDS = 128, 32  # a pair at similarity 0.5 shares a band 87% of the time
_MAX_SHINGLES = 1024  # of each text: those with the smallest hashes, which similar texts share


def mark_near_duplicates(
    chunks: Iterable[tuple[SplitAssignment, list[list[bytes]]]], threshold: float
) -> None:
    """`chunks` have the texts of each side. A document is a record, a pair or a whole file."""
    rensa = import_extra("rensa", "dedup")
    index = rensa.RMinHashDeduplicator(threshold, _PERMUTATIONS, True, _BANDS, 0)

    def is_new(hashes: np.ndarray) -> bool:
        if not len(hashes):  # too short to compare
            return True
        minhash = rensa.RMinHash(_PERMUTATIONS, 0)
        minhash.update(hashes.view("S8").tolist())
        return index.add(str(index.len()), minhash)

    def mark_records(statuses: np.ndarray) -> None:
        statuses[statuses == RecordStatus.TRAIN] = RecordStatus.NEAR_DUPLICATE

    for document_id, group in groupby(chunks, lambda chunk: chunk[0].document_id):
        file_statuses, file_hashes = [], np.zeros(0, np.uint64)
        for assignment, sides in group:
            if assignment.explicit_split:
                continue
            if document_id is None:
                for row in np.flatnonzero(assignment.get_mask(RecordStatus.TRAIN)):
                    if not is_new(_sample_shingles(b"".join(texts[row] for texts in sides))):
                        mark_records(assignment.statuses[row])
            elif assignment.get_mask(RecordStatus.TRAIN).any():
                hashes = np.union1d(file_hashes, _sample_shingles(b"".join(sides[0])))
                file_hashes = hashes[:_MAX_SHINGLES]
                file_statuses.append(assignment.statuses)
        for statuses in [] if is_new(file_hashes) else file_statuses:
            mark_records(statuses)


def _sample_shingles(text: bytes) -> np.ndarray:
    hashes = hash_short_shingles(fold_case(text).translate(None, IGNORED + b"\n"))
    return hashes if len(hashes) <= _MAX_SHINGLES else np.unique(hashes)[:_MAX_SHINGLES]
