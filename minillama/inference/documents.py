"""Translate a document: split each line into sentences, translate them, and join them again."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, batched, pairwise

import sentencex

from minillama.console import create_progress_bar, log_message
from minillama.inference.translation import Translation, Translator
from minillama.template import Direction
from minillama.text_files import batch_by_characters, check_encodable

_LINES_PER_CHUNK, _CHARS_PER_CHUNK = 4096, 1 << 20  # translated together, and yielded together
_MAX_SOURCE_SHARE = 0.4  # of the context, as a translation may have more tokens than its source
_UNSPACED_LANGUAGES = {"zh", "zho", "ja", "jpn"}  # no space between sentences
# sentencex keeps a quotation whole, however many sentences it has, unless it lacks its opening.
_OPENING_MARK = re.compile(r"""(?<!\w)(?<![.!?…,;:])["'“‘„«‹(\[「『](?=\S)""")
_CLOSING_MARKS = tuple("\"'”’»›)]")  # the sentence goes on, if a lower-case word follows one
_KOREAN_QUOTATIVE = re.compile(r"\s*(?:이?라[고며는]|하[고며는]|하면서|고\b)")  # or one of these
# Where to cut a sentence that is too long, the best first.
_CUT_POINTS = [
    re.compile(pattern)
    for pattern in (r"[;:]\s+|[；：]|\s[-–—]+\s+|—|--", r",\s+|[，、]", r"\s+", r"(?s).")
]
_LOOP = re.compile(r"(\w.{2,79}?)\1{3}|\b(\w.{0,79}?)(?:\W+\2){3}\b")


def translate_document(
    translator: Translator,
    lines: Iterable[str],
    direction: Direction,
    split_sentences: bool = True,
    line_count: int | None = None,  # for the progress bar
) -> Iterator[str]:
    """Yield a line for each of `lines`, and name on stderr those that may have lost something."""
    source, target = (re.split("[-_]", language.lower())[0] for language in direction)
    separator, first_number = "" if target in _UNSPACED_LANGUAGES else " ", 1
    bar = create_progress_bar("translating", total=line_count, unit="line", leave=False, delay=1)

    def advance_bar(lines_per_segment: float, segment_count: int) -> None:
        bar.update(int(lines_per_segment * segment_count))

    def needs_model(segment: str) -> bool:  # a scene break or a date is copied
        return not split_sentences or any(map(str.isalpha, segment))

    with bar:
        for chunk in _iterate_chunks(lines):
            for number, line in enumerate(chunk, first_number):
                check_encodable(line, f"line {number:,}")
            chunk = [line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}") for line in chunk]  # a BOM
            sentences = [_split_line(line, source) if split_sentences else [line] for line in chunk]
            segments = _cut_long_sentences(translator, sentences, direction, needs_model)
            flat = [s for line_segments in segments for s in line_segments if needs_model(s)]
            on_progress = partial(advance_bar, len(chunk) / max(1, len(flat)))
            outputs = iter(translator.translate(flat, direction, on_progress))
            translations = [
                [next(outputs) if needs_model(s) else Translation(s, True) for s in line_segments]
                for line_segments in segments
            ]
            _warn_of_losses(segments, translations, first_number)
            first_number += len(chunk)
            bar.n = first_number - 1
            for line, parts in zip(chunk, translations, strict=True):
                text = separator.join(part.text for part in parts if part.text)
                yield text and line[: len(line) - len(line.lstrip())].lstrip("\r\n") + text


def _iterate_chunks(lines: Iterable[str]) -> Iterator[list[str]]:
    for batch in batch_by_characters(lines, _CHARS_PER_CHUNK):
        yield from map(list, batched(batch, _LINES_PER_CHUNK))


def _split_line(line: str, language: str) -> list[str]:
    sentences = sentencex.segment(language, _OPENING_MARK.sub("X", line))
    starts = [
        start
        for start, previous in zip(accumulate(map(len, sentences)), sentences[:-1], strict=False)
        if not (
            previous.rstrip().endswith(_CLOSING_MARKS)
            and (line[start : start + 1].islower() or _KOREAN_QUOTATIVE.match(line, start))
        )
    ]
    return [line[start:end] for start, end in pairwise([0, *starts, len(line)])]


def _cut_long_sentences(
    translator: Translator,
    lines: list[list[str]],
    direction: Direction,
    needs_model: Callable[[str], bool],
) -> list[list[str]]:
    """Return each line's segments, stripped. Each leaves room for its translation."""
    overhead = len(next(translator.encode_prompts([""], direction)))
    max_length = overhead + max(1, _MAX_SOURCE_SHARE * (translator.model.max_seq_len - overhead))

    def cut_text(text: str, length: int) -> Iterator[str]:
        if length <= max_length or len(text) == 1 or not needs_model(text):
            yield text
            return
        halves = _halve_text(text)
        for half, ids in zip(halves, translator.encode_prompts(halves, direction), strict=True):
            yield from cut_text(half, len(ids))

    lines = [list(filter(None, map(str.strip, sentences))) for sentences in lines]
    prompts = translator.encode_prompts((s for line in lines for s in line), direction)
    return [
        [part for text in line for part in cut_text(text, len(next(prompts)))] for line in lines
    ]


def _halve_text(text: str) -> list[str]:
    """Cut stripped `text` at the best kind of point in its middle three fifths."""
    start, end = len(text) // 5, len(text) - max(1, len(text) // 5)
    for pattern in _CUT_POINTS:
        if points := [match.end() for match in pattern.finditer(text, start, end)]:
            break
    point = min(points, key=lambda point: abs(2 * point - len(text)))
    return [text[:point].rstrip(), text[point:].lstrip()]


def _warn_of_losses(
    segments: Sequence[list[str]], translations: Sequence[list[Translation]], first_number: int
) -> None:
    numbers: dict[str, dict[int, None]] = {}
    for number, line in enumerate(zip(segments, translations, strict=True), first_number):
        for source, (text, is_finished, looped) in zip(*line, strict=True):
            if looped:
                numbers.setdefault("looped, and was cut after the first copy", {})[number] = None
            elif _LOOP.search(text) and not _LOOP.search(source):
                numbers.setdefault("repeats itself", {})[number] = None
            elif not is_finished:
                numbers.setdefault("was truncated at the token limit", {})[number] = None
            elif not text:
                numbers.setdefault("is empty", {})[number] = None
    for problem, lines in numbers.items():
        listed = ", ".join(map(str, lines))
        log_message(f"warning: a sentence's translation {problem}. Lines: {listed}")
