"""Encode text to ids and decode it: train a byte-level BPE, or load any tokenizer.json."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from minillama import unknown_text
from minillama.console import log_message
from minillama.errors import UserError

PAD, EOS = "[pad]", "[eos]"
_EOS_TOKENS = (EOS, "</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")
_PAD_TOKENS = (PAD, "<pad>", "[PAD]")
_BOS_TOKENS = ("<s>", "<bos>")

# Pre-tokenization patterns, keyed by their names in llama.cpp.
SPLIT_PATTERNS = {
    "qwen35": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
}
# It splits nothing, and marks the tokenizers of symbols.py that match the longest symbol.
LONGEST_MATCH_PATTERN = r"[\s\S]+"


class EncodedTexts(NamedTuple):
    ids: list[list[int]]
    unknown: list[Sequence[str]]  # for each text, in order, the parts that have no token


class Tokenizer:
    """A tokenizer.json and its EOS token. Text never encodes to a special token."""

    def __init__(
        self,
        definition: str,
        eos_token: str = EOS,
        stop_ids: Iterable[int] = (),
        chat_template: str | None = None,  # Jinja source: see chat_template.py
    ) -> None:
        self.chat_template = chat_template
        self.definition = definition  # stored verbatim, so that the fingerprint is stable
        self._backend = _build_backend(definition)
        self.vocab = self._backend.get_vocab()
        self.special_tokens = special_tokens = _get_special_tokens(self._backend)
        self.vocab_size = max(self.vocab.values()) + 1
        if eos_token not in self.vocab:
            raise ValueError(f"eos_token {eos_token!r:.80} is not in the vocabulary")
        self.eos_token = eos_token
        self.eos_id: int = self.vocab[eos_token]
        self.stop_ids = sorted({self.eos_id, *stop_ids})  # each of them ends generation
        # The ids that a third-party tokenizer prepends, such as <s>.
        self.prefix: list[int] = []
        if self._backend.num_special_tokens_to_add(False):
            encoding = self._backend.encode("a")
            self.prefix = encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]
        self.pad_token = next((pad for pad in _PAD_TOKENS if pad in special_tokens), eos_token)
        self.pad_id: int = self.vocab[self.pad_token]
        bos_candidates = [*map(self._backend.id_to_token, self.prefix), *_BOS_TOKENS]
        self.bos_token = next((bos for bos in bos_candidates if bos in special_tokens), None)
        model = self._backend.model
        self.unknown_id = self.vocab.get(getattr(model, "unk_token", None) or "<unk>", -1)
        self.is_word_level = isinstance(model, models.WordLevel)
        if isinstance(model, models.Unigram):
            unknown_id = json.loads(definition)["model"].get("unk_id")
            self._has_unknown_token = unknown_id is not None
            self.unknown_id = -1 if unknown_id is None else unknown_id
        else:
            unknown_token = model.unk_token
            self._has_unknown_token = bool(
                unknown_token and model.token_to_id(unknown_token) is not None
            )
        self._expects_unknown_ids = False
        self._known_characters: set[str] = set()
        self._reported_symbols: set[str] = set()

    def __reduce__(self) -> Any:
        return type(self), self.get_arguments()

    def get_arguments(self) -> tuple[str, str, list[int], str | None]:
        return self.definition, self.eos_token, self.stop_ids, self.chat_template

    @classmethod
    def train(
        cls,
        texts: Iterable[str],
        vocab_size: int,
        split: str = "qwen35",
        character_map: Mapping[str, str] = {},
    ) -> Self:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.normalizer = normalizers.Sequence(build_normalizers(character_map))
        split_words = pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERNS[split]), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split_words, to_bytes])
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[PAD, EOS],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # includes unseen bytes
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str())

    @classmethod
    def from_file(
        cls, path: Path, eos_token: str | None = None, character_map: Mapping[str, str] = {}
    ) -> Self:
        """Load an existing tokenizer.json for training a new model."""
        path = path / "tokenizer.json" if path.is_dir() else path
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(
                f"tokenizer.path: cannot load {path} as a tokenizer.json: {error!s:.200}"
            ) from None
        if character_map:
            existing = [] if backend.normalizer is None else [backend.normalizer]
            steps = [*build_normalizers(character_map), *existing]
            backend.normalizer = normalizers.Sequence(steps)
        return cls.from_backend(backend, eos_token)

    @classmethod
    def from_backend(cls, backend: Any, eos_token: str | None) -> Self:
        """Give `backend` an EOS token, and stop it from producing special tokens from text."""
        vocab = backend.get_vocab()
        if eos_token is not None and eos_token not in vocab:
            raise UserError(f"tokenizer.eos_token: the tokenizer has no token {eos_token!r}")
        eos_token = eos_token or next((eos for eos in _EOS_TOKENS if eos in vocab), EOS)
        backend.add_special_tokens([eos_token])
        # Training neither adds tokens nor truncates, so other readers of the file must not either.
        overrides = {"post_processor": None, "truncation": None, "padding": None}
        definition = json.loads(backend.to_str()) | overrides
        model = definition["model"]
        whole_words = model.get("ignore_merges") and eos_token in model["vocab"]
        if model["type"] != "BPE" or whole_words:
            # Without merges, any vocabulary entry can match text. So split a word just before
            # the character that would complete a special token or a byte token.
            start, end = (r"\A", r"\z") if whole_words else ("", "")
            names = [name for name in _get_special_tokens(backend) if len(name) > 1]
            split_points = [(escape_literals([n[:-1]]), escape_literals([n[-1]])) for n in names]
            split_points.append(("<0x[0-9A-F]{2}", ">"))
            pattern = "|".join(f"(?<={start}{head}){last}{end}" for head, last in split_points)
            split_step = {
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "MergedWithNext",
                "invert": False,
            }
            steps = [step for step in (definition["pre_tokenizer"], split_step) if step]
            definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        return cls(tokenizers.Tokenizer.from_str(json.dumps(definition)).to_str(), eos_token)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the definition and the EOS token, independent of JSON formatting."""
        canonical_json = json.dumps([json.loads(self.definition), self.eos_token], sort_keys=True)
        return hashlib.sha256(canonical_json.encode()).hexdigest()

    def is_equivalent(self, other: "Tokenizer") -> bool:
        """Compare after re-serialising both, since `tokenizers` releases write different JSON."""
        return (self._backend.to_str(), self.eos_id) == (other._backend.to_str(), other.eos_id)

    def parse_definition(self) -> dict[str, Any]:
        """Return the tokenizer.json with every key, of which an older file omits some."""
        return json.loads(self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        """Encode in parallel. `continuing` texts follow other text, so get no prefix space."""
        backend = self._continuing_backend if continuing else self._backend
        try:
            encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:  # tokenizers raises a plain Exception for a missing unknown token
            counts = Counter(chain(*self._probe._encode_with_offsets(texts, continuing).unknown))
            if not counts:
                raise
            raise UserError(
                "the tokenizer has no unknown token, and no token for "
                f"{unknown_text.format_symbols(counts)}. Add these symbols to its vocabulary, or "
                "remove them from the text."
            ) from None
        return [encoding.ids for encoding in encodings]

    def encode_checked(self, texts: Sequence[str], continuing: bool = False) -> EncodedTexts:
        """Return the ids of `encode_batch`, and the text that they do not represent."""
        if self.covers_all_text:
            return EncodedTexts(self.encode_batch(texts, continuing), [()] * len(texts))
        # Offsets take half as long again, which pays only if most texts need them.
        if self._expects_unknown_ids:
            encoded = self._encode_with_offsets(texts, continuing)
        else:
            encoded = EncodedTexts(self.encode_batch(texts, continuing), [()] * len(texts))
            if indices := self._find_incomplete_texts(texts, encoded.ids):
                probe = self if self._has_unknown_token else self._probe
                probed = probe._encode_with_offsets([texts[i] for i in indices], continuing)
                for index, symbols in zip(indices, probed.unknown, strict=True):
                    encoded.unknown[index] = symbols
        is_frequent = 2 * sum(map(bool, encoded.unknown)) > len(texts)
        self._expects_unknown_ids = self._has_unknown_token and is_frequent
        return encoded

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """Return the model's input ids."""
        self.warn_of_unknown_text(encoded := self.encode_checked(prompts))
        return list(map(self.add_prefix, encoded.ids))

    def warn_of_unknown_text(self, encoded: EncodedTexts) -> None:
        """Warn once of each symbol of a prompt that has no token."""
        counts = Counter(s for s in chain(*encoded.unknown) if s not in self._reported_symbols)
        if counts:
            self._reported_symbols.update(counts)
            log_message(
                f"warning: the tokenizer has no token for {unknown_text.format_symbols(counts)}, "
                "so the model does not see that part of the prompt"
            )

    def add_prefix(self, ids: list[int]) -> list[int]:
        """An empty prompt is EOS, which precedes every document."""
        return self.prefix + ids or self.empty_prompt

    @cached_property
    def covers_all_text(self) -> bool:
        return unknown_text.covers_all_text(self.parse_definition())

    @cached_property
    def max_token_length(self) -> int:
        """No token has more characters."""
        return max(map(len, self.vocab))

    @cached_property
    def uses_longest_match(self) -> bool:
        pre_tokenizer = json.loads(self.definition).get("pre_tokenizer") or {}
        return pre_tokenizer.get("pattern") == {"Regex": LONGEST_MATCH_PATTERN}

    def find_symbol_boundary(self, text: str, start: int, end: int) -> int:
        """Return the first index from `end` on that is not within a symbol of text[start:]."""
        while self._symbol_lengths and start < end:
            matches = (n for n in self._symbol_lengths if text[start : start + n] in self.vocab)
            start += next(matches, 1)
        return max(start, end)

    @property
    def empty_prompt(self) -> list[int]:
        return [*self.prefix] or [self.eos_id]

    @property
    def document_start(self) -> list[int]:
        """The ids before each document of a token file."""
        return [self.eos_id, *(token_id for token_id in self.prefix if token_id != self.eos_id)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Incrementally decode `ids`, which follow `after`, yielding only complete characters."""
        # A token's text can depend on the one before (a leading space), so some context is kept.
        context, pending = list(after), []
        offset = len(self.decode(context))
        for token in ids:
            pending.append(token)
            piece = self.decode(context + pending)[offset:]
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                context, pending = pending, []
                offset = len(self.decode(context))
        if remainder := self.decode(context + pending)[offset:]:
            yield remainder

    def find_ids_with_prefix(self, token_id: int) -> list[int]:
        """Return the ids of the tokens that have `token_id` as a prefix, including itself."""
        if self.is_word_level:  # a longer token is another word, not a completion of this one
            return [token_id]
        prefix = self._backend.id_to_token(token_id)
        return [other for token, other in self.vocab.items() if token.startswith(prefix)]

    @cached_property
    def _continuing_backend(self) -> Any:
        definition = json.loads(self.definition, object_hook=_disable_prefix_space)
        return _build_backend(json.dumps(definition))

    @cached_property
    def _symbol_lengths(self) -> list[int]:
        """The lengths above 1, longest first, if this tokenizer matches the longest symbol."""
        tokens = self._backend.get_added_tokens_decoder().values()
        lengths = {len(token.content) for token in tokens if not token.special}
        return sorted(lengths, reverse=True) if self.uses_longest_match else []

    @cached_property
    def _probe(self) -> "Tokenizer":
        """A copy with an unknown token, whose offsets locate the text that this one lacks."""
        return Tokenizer(unknown_text.add_probe_token(self.parse_definition()), self.eos_token)

    def _encode_with_offsets(self, texts: Sequence[str], continuing: bool) -> EncodedTexts:
        backend = self._continuing_backend if continuing else self._backend
        encodings = backend.encode_batch(texts, add_special_tokens=False)
        unknown_id = self.unknown_id
        encoded = EncodedTexts([encoding.ids for encoding in encodings], [()] * len(texts))
        for index, ids in enumerate(encoded.ids):
            if unknown_id in ids:
                positions = (i for i, token_id in enumerate(ids) if token_id == unknown_id)
                spans = map(encodings[index].token_to_chars, positions)
                encoded.unknown[index] = [texts[index][start:end] for start, end in spans]
        return encoded

    def _find_incomplete_texts(self, texts: Sequence[str], ids: list[list[int]]) -> Sequence[int]:
        """Return the indices of the texts that their `ids` may not wholly represent."""
        if self._has_unknown_token:
            return [index for index, text_ids in enumerate(ids) if self.unknown_id in text_ids]
        model, normalizer = self._backend.model, self._backend.normalizer
        if not isinstance(model, models.BPE):  # only BPE omits characters; the others raise
            return []
        if model.continuing_subword_prefix or model.end_of_word_suffix:
            return range(len(texts))
        characters = set("".join(texts)) - self._known_characters
        for character in characters:
            text = normalizer.normalize_str(character) if normalizer else character
            if pre_tokenizer := self._backend.pre_tokenizer:
                text = "".join(word for word, _ in pre_tokenizer.pre_tokenize_str(text))
            if self.vocab.keys() >= set(text):
                self._known_characters.add(character)
        missing = characters - self._known_characters
        return [i for i, text in enumerate(texts) if missing and not missing.isdisjoint(text)]


class ConvertedTokenizer(Tokenizer):
    """Converted from a file in another format, for which other releases wrote other definitions."""

    def is_equivalent(self, other: Tokenizer) -> bool:
        return (self.vocab, self.eos_id) == (other.vocab, other.eos_id)


def extend_vocabulary(backend: Any, added_tokens: Mapping[int, Any]) -> None:
    """Add each `tokenizers.AddedToken` whose id, its key, lies beyond the vocabulary."""
    vocab_size = backend.get_vocab_size()
    new_tokens = {i: token for i, token in sorted(added_tokens.items()) if i >= vocab_size}
    backend.add_tokens(list(new_tokens.values()))
    for token_id, token in new_tokens.items():
        if (actual_id := backend.token_to_id(token.content)) != token_id:
            raise ValueError(
                f"the added token {token.content!r:.60} is declared with id {token_id}, "
                f"but has id {actual_id}"
            )


def build_normalizers(character_map: Mapping[str, str]) -> list[Any]:
    """Return the normalizers that apply the training text's normalisation to prompts."""
    return [normalizers.NFC(), *(normalizers.Replace(*pair) for pair in character_map.items())]


def escape_literals(texts: Iterable[str]) -> str:
    """Return a `tokenizers` regex that matches any of `texts` literally, the longest first."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join("".join(f"\\x{{{ord(char):x}}}" for char in text) for text in longest_first)


def _get_special_tokens(backend: Any) -> list[str]:
    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    return [token.content for _, token in added_tokens if token.special]


def _build_backend(definition: str) -> Any:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.encode_special_tokens = True  # encodes "[eos]" as five ordinary characters
    backend.no_truncation()
    backend.no_padding()
    return backend


def _disable_prefix_space(component: dict[str, Any]) -> dict[str, Any]:
    """Disable the prefix space in any tokenizer.json component that adds one."""
    match component.get("type"):
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case "Metaspace":
            return component | {"prepend_scheme": "never"}
        case "ByteLevel":
            return component | {"add_prefix_space": False}
    return component
