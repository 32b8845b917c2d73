"""Tokenizers for sequences that are not prose: a token for each character or listed symbol."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from minillama.errors import UserError
from minillama.template import normalise_text
from minillama.text_files import read_text
from minillama.tokenizer import (
    EOS,
    LONGEST_MATCH_PATTERN,
    PAD,
    ConvertedTokenizer,
    Tokenizer,
    build_normalizers,
)

UNKNOWN = "[unk]"
# Each special token, and the symbols that take its role if a list has them.
_SPECIAL_PATTERNS = {
    PAD: r"(?i)[\[<]pad[\]>]",
    EOS: r"(?i:[\[<]eos[\]>])|</s>|<\|endoftext\|>",
    UNKNOWN: r"(?i)[\[<]unk[\]>]",
}
_MAX_COMPOUND_FRACTION = 0.001  # of the words in text that counts as separated by spaces


def build_character_tokenizer(
    characters: Iterable[str], character_map: Mapping[str, str]
) -> Tokenizer:
    special_tokens = [PAD, EOS, UNKNOWN]
    tokens = [*special_tokens, *sorted({*characters, "\n"})]  # a file or a template has lines
    return _build_tokenizer(tokens, special_tokens, character_map, is_separated=False)


class SymbolList(ConvertedTokenizer):
    """A file with one symbol on each line, in the order of their ids."""

    def __init__(self, path: Path, eos_token: str | None, character_map: Mapping[str, str]) -> None:
        self._symbols, self._character_map = _read_symbols(path, character_map), character_map
        if eos_token is not None and eos_token not in self._symbols:
            raise UserError(f"tokenizer.eos_token: {path} has no symbol {eos_token!r}")
        pad, eos, unknown = (
            next(filter(re.compile(pattern).fullmatch, self._symbols), default)
            for default, pattern in _SPECIAL_PATTERNS.items()
        )
        self._special_tokens = [pad, eos_token or eos, unknown]
        tokenizer = self._build_variant(is_separated=False)
        super().__init__(tokenizer.definition, tokenizer.eos_token)

    def is_equivalent(self, other: Tokenizer) -> bool:
        # Only the variant for adjacent symbols has a token for the space, and it is the last.
        return super().is_equivalent(other) or (
            " " not in self._symbols
            and (self.vocab, self.eos_id) == (other.vocab | {" ": other.vocab_size}, other.eos_id)
        )

    def select_variant(self, texts: Sequence[str]) -> Tokenizer:
        """Make spaces separators if `texts` have some, and hardly a word joins several symbols."""
        text = "\n".join(texts)
        if " " in self._symbols or not re.search(r"\S[^\S\n]+\S", text):
            return self
        words = text.split()
        other_words = [word for word in words if word not in self.vocab]
        compound_count = sum(self.unknown_id not in ids for ids in self.encode_batch(other_words))
        if compound_count > _MAX_COMPOUND_FRACTION * len(words):
            return self
        return self._build_variant(is_separated=True)

    def _build_variant(self, is_separated: bool) -> Tokenizer:
        tokens = [*self._symbols, *self._special_tokens, "\n", *([] if is_separated else [" "])]
        return _build_tokenizer(tokens, self._special_tokens, self._character_map, is_separated)


def _read_symbols(path: Path, character_map: Mapping[str, str]) -> list[str]:
    symbols = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if len(line.split()) > 1:
            raise UserError(
                f"tokenizer.path: {path} is not a tokenizer.json, nor a list with one symbol on "
                f"each line: line {line_number} is {line!r:.60}"
            )
        # A line that is one space or one tab lists that character.
        if symbol := normalise_text(line if len(line) == 1 else line.strip(), character_map):
            symbols.append(symbol)
    if not any(map(str.strip, symbols)):
        raise UserError(f"tokenizer.path: {path} lists no symbols")
    return symbols


def _build_tokenizer(
    tokens: list[str],
    special_tokens: list[str],  # pad, EOS, unknown
    character_map: Mapping[str, str],
    is_separated: bool,
) -> Tokenizer:
    _, eos_token, unknown_token = special_tokens
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    backend: Any
    if is_separated:
        backend = tokenizers.Tokenizer(models.WordLevel(vocab, unknown_token))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)
        insert_spaces = decoders.WordPiece(prefix="\0", cleanup=False)
        trim_lines = decoders.Replace(Regex(" ?\n ?"), "\n")
        backend.decoder = decoders.Sequence([insert_spaces, decoders.Fuse(), trim_lines])
    else:
        # Without merges, BPE looks up each character. Added tokens match leftmost and longest.
        backend = tokenizers.Tokenizer(
            models.BPE(vocab, [], unk_token=unknown_token, fuse_unk=True)
        )
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(LONGEST_MATCH_PATTERN), "isolated")
        backend.decoder = decoders.Fuse()
        symbols = [token for token in vocab if len(token) > 1 and token not in special_tokens]
        backend.add_tokens([AddedToken(symbol, normalized=True) for symbol in symbols])
    backend.normalizer = normalizers.Sequence(build_normalizers(character_map))
    backend.add_special_tokens(special_tokens)
    return Tokenizer.from_backend(backend, eos_token)
