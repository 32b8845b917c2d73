"""Recognise the language that a column's name denotes: `ko`, `kor`, `ko-KR`, `Korean text`."""

import re
from collections.abc import Collection

from minillama.data.readers.base import normalise_field_name

# ISO 639-1 code, then ISO 639-2 and 639-3 codes, the English name, and some native names.
_LANGUAGES = """
af afr afrikaans, am amh amharic, ar ara arb arabic, az aze azerbaijani, be bel belarusian,
bg bul bulgarian, bn ben bengali, ca cat catalan, cs ces cze czech, cy cym wel welsh, da dan danish,
de deu ger german deutsch, el ell gre greek, en eng english, eo epo esperanto,
es spa spanish español, et est estonian, eu eus baq basque, fa fas per pes persian farsi,
fi fin finnish, fr fra fre french français, ga gle irish, gl glg galician, gu guj gujarati,
ha hau hausa, he heb hebrew, hi hin hindi, hr hrv croatian, hu hun hungarian, hy hye armenian,
id ind indonesian, is isl icelandic, it ita italian italiano, ja jpn japanese 日本語,
ka kat georgian, kk kaz kazakh, km khm khmer, kn kan kannada, ko kor korean 한국어, la lat latin,
lo lao, lt lit lithuanian, lv lav latvian, mk mkd macedonian, ml mal malayalam, mn mon mongolian,
mr mar marathi, ms msa malay, my mya burmese, ne nep nepali, nl nld dut dutch nederlands,
no nor nb nob norwegian, pa pan punjabi, pl pol polish polski, pt por portuguese português,
ro ron rum romanian română, ru rus russian русский, si sin sinhala, sk slk slovak, sl slv slovenian,
sq sqi albanian, sr srp serbian, sv swe swedish, sw swa swh swahili, ta tam tamil, te tel telugu,
th tha thai, tl tgl tagalog, tr tur turkish türkçe, uk ukr ukrainian, ur urd urdu, uz uzb uzbek,
vi vie vietnamese, yo yor yoruba, zh zho chi cmn chinese 中文, zu zul zulu
"""
_CODES = {name: names[0] for names in map(str.split, _LANGUAGES.split(",")) for name in names}
_HEADER_WORD = (
    "(?:source|src|target|tgt|trg|original|translation|text|sentence|segment|word|phrase|prompt|"
    "response|instruction|input|output|question|answer|language|lang|column|col)s?"
)
_HEADER_WORDS = re.compile(rf"(?<![^\W_]){_HEADER_WORD}(?![^\W\d_])")
_NUMBER_COLUMN = re.compile(r"(?<![^\W_])(?:index|idx|score)s?(?![^\W\d_])")
# `en_id` and `en_hash` are not English, although they have the form of a region and of a script.
_REGION = r"(?!id|no|nr)[a-z]{2}|(?<=id.)id|(?<=n[bno].)no|\d{3}"
_SCRIPT = (
    "arab|armn|beng|cyrl|deva|ethi|geor|grek|gujr|guru|hang|hans|hant|hebr|jpan|khmr|knda|kore|"
    "laoo|latn|mlym|mong|mtei|mymr|olck|orya|sinh|taml|telu|tfng|thai|tibt"
)
_TAG = re.compile(rf"([^\W\d_]+)((?:(?:[-_]| \()(?:{_SCRIPT}|{_REGION})\)?)*)")
_MAX_NAME_CHARS = 40


def match_language(name: str, language: str) -> bool:
    """Both are normalised. `en` and `en-us` match each other, but `en-us` and `en-gb` do not."""
    tag, expected = _parse_tag(name), _parse_tag(language)
    return bool(tag and expected) and all(a == b for a, b in zip(tag, expected, strict=False))


def is_column_name(cell: str, languages: Collection[str] = ()) -> bool:
    """Return whether `cell` names one of `languages`; by default, any language or usual column."""
    if len(cell) <= 3 and cell.istitle():  # "Hi", "No" and "Cat" are words
        return False
    name = normalise_field_name(cell)
    if languages:
        return any(match_language(name, language.lower()) for language in languages)
    name = _NUMBER_COLUMN.sub("column", name)
    if tag := _parse_tag(name):
        return tag[0] in _CODES
    return bool(_HEADER_WORDS.search(name)) and _remove_header_words(name) in ("", *"012")


def _parse_tag(name: str) -> list[str]:
    """Return the language's code and any subtags, or [] if `name` has another form."""
    match = len(name) <= _MAX_NAME_CHARS and _TAG.fullmatch(_remove_header_words(name))
    return [_CODES.get(match[1], match[1]), *re.findall("[a-z0-9]+", match[2])] if match else []


def _remove_header_words(name: str) -> str:
    return _HEADER_WORDS.sub("", name).strip(" _-/:()")
