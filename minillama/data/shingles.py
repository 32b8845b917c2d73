"""Read clean text in blocks, fold its case and punctuation, and hash its shingles."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

SHINGLE_BYTES = 48
# Editions differ in these. Brackets and most operators stay, as they matter in code and formulas.
IGNORED = b" \t\r\v\f.,;:!?'\"`-_*>"
_BLOCK_BYTES = 1 << 18
_MAX_BLOCK_BYTES = 1 << 20
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def read_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, whole records), except that a long record is split between two characters."""
    with path.open("rb") as file:
        block, offset = b"", 0
        while chunk := file.read(_BLOCK_BYTES):
            block += chunk
            end = block.rfind(b"\0")
            if end <= 0 and len(block) >= _MAX_BLOCK_BYTES:
                end = len(block) - len(re.findall(rb"[^\x80-\xbf][\x80-\xbf]*", block[-4:])[-1])
            if end > 0:
                yield offset, block[:end]
                block, offset = block[end:], offset + end
        if block:
            yield offset, block


def fold_case(block: bytes) -> bytes:
    """Return `block` in lower case, and with spaces for non-ASCII punctuation, at equal offsets."""
    if block.isascii():
        return block.lower()
    text = block.decode().replace("Ş", "ș").replace("ş", "ș").replace("Ţ", "ț").replace("ţ", "ț")
    for byte_count, pattern in _get_ignored_patterns().items():
        text = pattern.sub(" " * byte_count, text)
    return text.casefold().encode()


@cache
def _get_ignored_patterns() -> dict[int, re.Pattern[str]]:
    """By length in bytes: spaces, punctuation, and letters whose folded form has another length."""
    ignored: dict[int, list[str]] = {2: [], 3: []}
    for character in map(
        chr, [*range(0x80, 0x3040), *range(0xA640, 0xAC00), *range(0xFB00, 0xFF66)]
    ):
        byte_count, category = len(character.encode()), unicodedata.category(character)
        if (
            category[0] in "PZ"
            or character.isspace()
            or len(character.casefold().encode()) != byte_count
        ):
            ignored[byte_count].append(character)
    return {count: re.compile(f"[{''.join(characters)}]") for count, characters in ignored.items()}


def hash_short_shingles(text: bytes) -> np.ndarray:
    """Return a 64-bit hash of the 24 bytes at each offset, which are about five words."""
    if len(text) < 24:
        return np.zeros(0, np.uint64)
    a, b, _ = _MULTIPLIERS
    words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,)) * a  # 8 bytes at each offset
    words ^= words >> 32
    return (words[:-16] * b + words[8:-8]) * b + words[16:]


def hash_shingles(text: bytes) -> np.ndarray:
    """Return a 64-bit hash of the SHINGLE_BYTES at each offset."""
    halves = hash_short_shingles(text)
    return halves[:-24] * _MULTIPLIERS[2] + halves[24:]
