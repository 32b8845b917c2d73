"""Recognise clean text that consists of short records, such as names, and look samples up in it."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minillama.data.cleaning import SEPARATOR
from minillama.evaluation.results import sample_evenly

_MAX_RECORD_BYTES = 256
_MIN_SHORT_SHARE = 0.8  # of the bytes
_MIN_DOCUMENT_COUNT = 25  # fewer may be the passages of one small file
_MAX_LAYOUT_SHARE = 0.05  # of the lines; prose, verse and code have more blank or indented ones
_EXCERPT_BLOCK_COUNT, _EXCERPT_BLOCK_BYTES = 32, 4096
_SCAN_BLOCK_CHARS = 1 << 20


class ShortRecords(NamedTuple):
    texts: list[str]  # from evenly spaced blocks of the text
    are_lines: bool  # each is a line of a longer document, so ends with a newline and not with EOS


def find_short_records(paths: Sequence[Path]) -> ShortRecords | None:
    """Return some of the records of the clean text files, or None if they are running text."""
    documents = list(filter(str.strip, _read_excerpt(paths).split(SEPARATOR)))
    lines = [line for document in documents for line in document.removesuffix("\n").split("\n")]
    is_many = len(documents) >= min(_MIN_DOCUMENT_COUNT, len(lines))
    if is_many and (texts := _select_short_texts(documents)):
        return ShortRecords(texts, are_lines=False)
    if (texts := _select_short_texts(lines)) and not _is_running_text(lines):
        return ShortRecords(texts, are_lines=True)
    return None


def _read_excerpt(paths: Sequence[Path]) -> str:
    """Return evenly spaced blocks of the files, which is all of their text if they are small."""
    offsets = [
        (path, offset)
        for path in paths
        for offset in range(0, path.stat().st_size, _EXCERPT_BLOCK_BYTES)
    ]
    blocks = []
    for index in sample_evenly(len(offsets), _EXCERPT_BLOCK_COUNT):
        path, offset = offsets[index]
        with path.open("rb") as file:
            file.seek(offset)
            blocks.append(file.read(_EXCERPT_BLOCK_BYTES))
    return b"".join(blocks).decode(errors="ignore")


def _select_short_texts(texts: Sequence[str]) -> list[str]:
    """Return the short `texts` if they are most of the bytes, and otherwise none."""
    short_texts = [text for text in texts if len(text.encode()) <= _MAX_RECORD_BYTES]
    short_bytes, total_bytes = (len("".join(items).encode()) for items in (short_texts, texts))
    return short_texts if short_bytes >= _MIN_SHORT_SHARE * total_bytes else []


def _is_running_text(lines: Sequence[str]) -> bool:
    if np.mean([not line[:1].strip() for line in lines]) > _MAX_LAYOUT_SHARE:
        return True
    # Word-wrapped prose: most lines have several words, and almost reach a common width.
    median_length, width = np.percentile(list(map(len, lines)), [50, 90])
    word_count = np.median([len(line.split()) for line in lines])
    return bool(word_count >= 6 and median_length >= max(50, 0.85 * width))


def count_known_samples(samples: Sequence[str], paths: Sequence[Path], are_lines: bool) -> int:
    """Count the `samples` that equal a document of the files, or with `are_lines` a line."""
    novel = set(samples)
    boundary = re.compile(f"[{SEPARATOR}\n]" if are_lines else SEPARATOR)
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            remainder = ""
            for block in iter(partial(file.read, _SCAN_BLOCK_CHARS), ""):
                # Truncating a long document keeps the scan linear. No sample is that long.
                *records, remainder = boundary.split(remainder[: 64 * _MAX_RECORD_BYTES] + block)
                novel.difference_update(map(str.strip, records))
            novel.discard(remainder.strip())
    return sum(sample not in novel for sample in samples)
