"""Edits to the text of records: stray characters, HTML escapes, whitespace and boilerplate.

Each function takes one side of a chunk. It searches the joined texts first, so that a chunk which
needs no edit costs no Python call per record.
"""

import html
import re
from collections import Counter
from collections.abc import Sequence
from html.entities import html5

from minillama.data.readers.gutenberg import may_have_boilerplate, strip_boilerplate

# Control characters, lone surrogates and the replacement character.
_SUSPICIOUS = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\ud800-\udfff\ufffd]")
_NUL, _NUL_RUN, _SURROGATE = map(re.compile, ("\0", "\0+", "[\ud800-\udfff]"))
_MAX_SUSPICIOUS_FRACTION = 0.2  # UTF-16 or a legacy Asian encoding, read as UTF-8, has about half
# The semicolon is required: html.unescape alone would also edit the query string "?a=1&copy=2".
_ESCAPE = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|([A-Za-z][A-Za-z0-9]{1,31}));")
_INDENTATION = re.compile(r"(?:[ \t]*+\n)*+((?:\t| [ \t])[ \t]*+)\S")  # one space is not one
_INDENTED_RECORD = re.compile("\0" + _INDENTATION.pattern)


def remove_stray_characters(
    texts: Sequence[str], is_passages: bool, changes: Counter[str]
) -> tuple[Sequence[str], list[int]]:
    """Return `texts` without NULs and lone surrogates, and the indices of the invalid ones."""
    # A passage is part of a document, so it can be invalid only as binary data, which has NULs.
    pattern = _NUL if is_passages else _SUSPICIOUS
    if not pattern.search("".join(texts)):
        return texts, []
    texts, invalid_indices = list(texts), []
    for index, text in enumerate(texts):
        if pattern.search(text):
            collapsed = _NUL_RUN.sub("\0", text)  # padding counts as one character
            if _SUSPICIOUS.subn("", collapsed)[1] > _MAX_SUSPICIOUS_FRACTION * len(collapsed):
                invalid_indices.append(index)
            else:
                changes["NULs_removed"] += text.count("\0")
            texts[index] = _SURROGATE.sub("\ufffd", text.replace("\0", ""))
    return texts, invalid_indices


def count_escapes(text: str) -> int:
    return sum(not name or f"{name};" in html5 for name in _ESCAPE.findall(text))


def unescape_html(text: str) -> str:
    return _ESCAPE.sub(lambda m: html5.get(f"{m[1]};", m[0]) if m[1] else html.unescape(m[0]), text)


def remove_edge_separators(texts: list[str], separator: str, changes: Counter[str]) -> list[str]:
    """A record is already a document, so a separator at its start or end has no meaning."""
    if not (separator and separator in "".join(texts)):
        return texts
    for index, text in enumerate(texts):
        if text.lstrip().startswith(separator):
            text = text.lstrip().removeprefix(separator)
            changes["separators_removed"] += 1
        if text.rstrip().endswith(separator):
            text = text.rstrip().removesuffix(separator)
            changes["separators_removed"] += 1
        texts[index] = text
    return texts


def restore_indentation(stripped: list[str], texts: list[str], is_response: bool) -> list[str]:
    """Give the `stripped` texts their first line's indentation back, if they are code or verse.

    Except in a response, a later line must be indented as far: prose indents only its first.
    """
    if not _INDENTED_RECORD.search("\0".join(["", *texts])):
        return stripped
    return [
        match[1] + text if match and (is_response or f"\n{match[1]}" in text) else text
        for text, match in zip(stripped, map(_INDENTATION.match, texts), strict=True)
    ]


def strip_record_boilerplate(texts: list[str], changes: Counter[str]) -> list[str]:
    if not may_have_boilerplate("".join(texts)):
        return texts
    return [
        "".join(strip_boilerplate([text], changes)).rstrip() if may_have_boilerplate(text) else text
        for text in texts
    ]
