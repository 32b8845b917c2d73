"""Remove Project Gutenberg's headers and licences from a stream of text, and nothing else.

A marker line anchors each part. Its other end is a known phrase within `_WINDOW_CHARS`, so any
text may come before, between and after the books. Text that is not recognised is kept.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, pairwise

_WINDOW_CHARS = 30_000  # the longest licence has about 22,000
_MAX_HEADER_CHARS = 4000  # unless it includes the "small print" of the 1990s
_MAX_TRAILER_CHARS = 500
_MAX_GAP_CHARS = 1000  # between two matches of _HEADER_WORD in one header
_MIN_BOOK_CHARS = 2000  # markers that are closer, and have no header, are a quotation

_compile = partial(re.compile, flags=re.IGNORECASE | re.MULTILINE)
_INDENT = r"^[ \t\ufeff]*"
_GUTENBERG = r"OF (?:THE|THIS) (?:COPYRIGHTED )?PROJECT GUTENBERG"
# With a long title, the closing asterisks are on the next line.
_START = rf"\*{{3}} ?START {_GUTENBERG}(?:[^*\n]*\n[^*\n]+\*{{3}}[ \t]*$|.*)"
_END = rf"\*{{3}} ?END {_GUTENBERG}(?:[^*\n]*(?:\n[^*\n]+)?\*{{3,}}|.*)"
_SMALL_PRINT_END = r"\*END[* ]THE SMALL PRINT.*"
_TRAILER = r"End of (?:the |this )?Project Gutenberg.*(?:(?:(?<=,)|(?<= by))\n.+|\nby .+)?"
_MARKER = _compile(
    rf"{_INDENT}(?:(?P<start>{_START})|(?P<end>{_END})"
    rf"|(?P<small_print>{_SMALL_PRINT_END})|(?P<trailer>{_TRAILER}))"
)
_BOOK_MARKER = _compile(rf"{_INDENT}(?:{_START}|(?P<end>{_END}))")
_TRAILER_LINE = _compile(_INDENT + _TRAILER)
_SMALL_PRINT_START = _compile(rf"{_INDENT}\*+ ?START\*+ ?THE SMALL PRINT")
# A title need not start a line: the file before it may have had no final newline.
_TITLE = (
    r"[* ]{0,40}(?:(?:This is )?(?:The|A) )?Project Gutenberg(?:\S{1,3}s |,? e-?(?:book|text)\b)"
)
# With no notice after it, a title must be more than a mention: "Project Gutenberg's Emma, by".
_TITLE_LINE = _compile(rf"(?:^|(?<=\ufeff)){_TITLE}(?:(?<! )|.{{0,200}}, by\b)")
_HEADER = _compile(
    rf"{_TITLE}.{{0,200}}\n(?:(?!{_TITLE}).*\n){{0,6}}?\W{{0,40}}"
    r"(?:(?P<recent>This e-?book is for the use of)|Copyright laws are changing"
    r"|This file should be named|Please take a look at the important)"
)
_HEADER_WORD = _compile(
    r"gutenberg|e-?book|e-?text|licen[cs]e|copyright|donat|contribut|distribut|warrant|liab"
    r"|small print|ftp|http|www\.|^(?:title|author|release date|language|credits):|\Z"
)
_CREDITS = re.compile(r"\s*(?:Produced by|E-?text prepared by) .*\n(?:.+\n){0,5}\n")
_LICENCE_WORD = r"(?:gutenberg|licen[cs]e|e-?book|e-?text|should be named|updated editions)"
_LICENCE_START = _compile(rf"[\s\S]{{0,300}}?{_LICENCE_WORD}")
_LICENCE_LINES = _compile(rf"(?:[\s\ufeff]*+(?!{_TITLE})(?=.{{0,100}}{_LICENCE_WORD}).{{1,200}}$)*")
_LICENCE_END = _compile(
    rf"hear\s+about\s+new\s+eBooks\.|/GUTINDEX\.ALL$|END: FULL LICENSE \*+|^{_SMALL_PRINT_END}"
)
_BLANK = re.compile(r"[\s\ufeff]*")


def may_have_boilerplate(text: str) -> bool:
    """A substring search is far faster than `_MARKER`."""
    return "Gutenberg" in text or "GUTENBERG" in text or "SMALL PRINT" in text


def strip_boilerplate(blocks: Iterable[str], changes: Counter[str]) -> Iterator[str]:
    """Yield `blocks`, whose lines end in LF, with one blank line in place of each removed part."""
    scanner, position = _Scanner(), 0
    for block in chain(blocks, [None]):
        # Each marker is examined with _WINDOW_CHARS of text on both sides.
        text = scanner.text = scanner.text[scanner.start :] + (block or "")
        position, scanner.start = position - scanner.start, 0
        limit = len(text) if block is None else len(text) - _WINDOW_CHARS
        for marker in _MARKER.finditer(text, position) if may_have_boilerplate(text) else ():
            if scanner.start <= marker.start() < limit and (span := scanner.find_span(marker)):
                yield scanner.take_text(span[0], True)
                changes["boilerplate_bytes_removed"] += len(text[span[0] : span[1]].encode())
                scanner.start, scanner.is_section_start = span[1], True
                scanner.last_marker = marker.lastgroup
        position = max(position, limit, scanner.start)
        if block is None:
            yield scanner.take_text(limit, bool(scanner.last_marker))
        elif limit - scanner.start > 2 * _WINDOW_CHARS:
            yield scanner.take_text(limit - _WINDOW_CHARS, False)


class _Scanner:
    """The buffered text, in which it finds the extent of the boilerplate around a marker."""

    def __init__(self) -> None:
        self.text, self.start = "", 0  # text[:start] has been yielded or removed
        self.is_section_start = True  # nothing was yielded since the last removal
        self.last_marker: str | None = None  # the group of _MARKER that was last removed
        self.gap = ""  # precedes the next section

    def take_text(self, end: int, is_section_end: bool) -> str:
        """Consume kept text. A section is the text between two removed parts."""
        text, self.start = self.text[self.start : end], end
        if self.is_section_start and is_section_end and _BLANK.fullmatch(text):
            return ""
        if self.is_section_start and self.last_marker:
            text = self.gap + text.lstrip("\n\ufeff")
        self.is_section_start, self.gap = False, "\n"
        return text.rstrip("\n\ufeff") + "\n" if is_section_end else text

    def find_span(self, marker: re.Match[str]) -> tuple[int, int] | None:
        """Return None if `marker` is only quoted, or if a later marker's span will include it."""
        match marker.lastgroup:
            case "start":
                return self._find_header(*marker.span())
            case "small_print":
                return self._find_small_print(*marker.span())
            case "end":
                return self._find_footer(*marker.span())
        return self._find_trailer(*marker.span())

    def _find_header(self, start: int, end: int) -> tuple[int, int] | None:
        window_start = max(self.start, start - _MAX_HEADER_CHARS)
        if "SMALL PRINT" in self.text[window_start:start]:
            window_start = max(self.start, start - _WINDOW_CHARS)
        window_start = self._skip_other_text(window_start, start)
        if (title_start := self._find_title(window_start, start)) is not None:
            return title_start, self._skip_credits(end)
        # Recent editions have no header.
        if following := _BOOK_MARKER.search(self.text, end, end + _WINDOW_CHARS):
            is_book = bool(following["end"]) and following.start() - end > _MIN_BOOK_CHARS
        else:
            is_book = len(self.text) - end >= _WINDOW_CHARS
        is_book &= self.text[start] not in " \t"  # as in a docstring
        is_first = self.is_section_start and _BLANK.fullmatch(self.text, self.start, start)
        return (start, self._skip_credits(end)) if is_book or is_first else None

    def _find_small_print(self, start: int, end: int) -> tuple[int, int] | None:
        following = _BOOK_MARKER.search(self.text, end, end + _MIN_BOOK_CHARS)
        if (
            following
            and not following["end"]
            and not _HEADER.search(self.text, end, following.end())
        ):
            return None
        window_start = self._skip_other_text(max(self.start, start - _WINDOW_CHARS), start)
        opening = _SMALL_PRINT_START.search(self.text, window_start, start)
        if header := self._find_notice(window_start, start):
            return header.start(), self._skip_credits(end)
        if not opening:
            return None
        title_start = self._find_title(window_start, opening.start())
        return opening.start() if title_start is None else title_start, self._skip_credits(end)

    def _find_footer(self, start: int, end: int) -> tuple[int, int] | None:
        text, limit, licence_ends = self.text, end + _WINDOW_CHARS, []
        if _LICENCE_START.match(text, end):
            for pattern in (_BOOK_MARKER, _HEADER):  # the next book's
                limit = match.start() if (match := pattern.search(text, end, limit)) else limit
            licence_ends = [match.end() for match in _LICENCE_END.finditer(text, end, limit)]
        if not (licence_ends or self._is_in_book() or self._ends_section(end)):
            return None
        if not licence_ends:
            end = _skip_pattern(_LICENCE_LINES, text, end, limit)  # an abridged licence
        window_start = max(self.start, start - _MAX_TRAILER_CHARS)
        trailers = [match.start() for match in _TRAILER_LINE.finditer(text, window_start, start)]
        return max(trailers, default=start), max(licence_ends, default=end)

    def _find_trailer(self, start: int, end: int) -> tuple[int, int] | None:
        following = _BOOK_MARKER.search(self.text, end, start + 2 * _MAX_TRAILER_CHARS)
        if following and following["end"]:
            return None
        # In a book that will have an end marker, a trailer ends one volume of several.
        is_last = self.last_marker == "small_print" or self._ends_section(end)
        return (start, end) if is_last else None

    def _skip_other_text(self, start: int, end: int) -> int:
        """Return the start of the line after the last text that is too long to be in a header."""
        offsets = [word.start() for word in _HEADER_WORD.finditer(self.text, start, end)]
        gap_ends = [b for a, b in pairwise(offsets) if b - a > _MAX_GAP_CHARS]
        return max(start, self.text.rfind("\n", start, max(gap_ends, default=start)) + 1)

    def _find_notice(self, start: int, end: int) -> re.Match[str] | None:
        """Return the last header's first title and notice. Only an old header has several."""
        headers = list(_HEADER.finditer(self.text, start, end))
        if headers and headers[-1]["recent"]:
            return headers[-1]
        return next((header for header in headers if not header["recent"]), None)

    def _find_title(self, start: int, end: int) -> int | None:
        if header := self._find_notice(start, end):
            return header.start()
        titles = _TITLE_LINE.finditer(self.text, start, end)
        return max((title.start() for title in titles), default=None)

    def _skip_credits(self, position: int) -> int:
        return _skip_pattern(_CREDITS, self.text, position, position + _MAX_HEADER_CHARS)

    def _is_in_book(self) -> bool:
        return self.last_marker in ("start", "small_print")

    def _ends_section(self, position: int) -> bool:
        """Return whether only whitespace lies between `position` and the next book or the end."""
        position = _skip_pattern(_BLANK, self.text, position)
        return position == len(self.text) or bool(_HEADER.match(self.text, position))


def _skip_pattern(pattern: re.Pattern[str], text: str, start: int, end: int | None = None) -> int:
    match = pattern.match(text, start, end or len(text))
    return match.end() if match else start
