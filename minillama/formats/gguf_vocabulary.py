"""Conversion of a tokenizer to GGUF metadata, if llama.cpp can reproduce its ids, and back."""

import json
from itertools import product
from typing import Any

from minillama.errors import UserError
from minillama.sentencepiece_model import SPACE, derive_ranked_merges
from minillama.tokenizer import SPLIT_PATTERNS, Tokenizer
from minillama.unknown_text import BYTE_TOKENS, flatten_steps, has_affixes

_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DIGIT_PATTERN = r"\p{N}"
# (split patterns, ignore_merges) -> llama.cpp's name for that pre-tokenizer
_PRE_TOKENIZER_NAMES = {
    ((SPLIT_PATTERNS["qwen35"],), False): "qwen35",
    ((SPLIT_PATTERNS["gpt-2"],), False): "gpt-2",
    ((_DIGIT_PATTERN, SPLIT_PATTERNS["gpt-2"]), False): "smollm",
    ((_QWEN2_PATTERN,), False): "qwen2",
    ((_QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),), True): "llama-bpe",
}
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's token types
_WORD_PATTERN = {"Regex": f"{SPACE}+[^{SPACE}]*"}  # has no effect on ids: no piece spans two words
# GGUF has no list of EOS ids, but llama.cpp also ends generation at each of these tokens.
_EXTRA_STOP_TOKENS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class GgufVocabulary:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.extra_stop_ids = [
            token_id
            for token_id in tokenizer.stop_ids
            if token_id != tokenizer.eos_id and token_id < vocab_size
        ]
        if len(self.extra_stop_ids) > len(_EXTRA_STOP_TOKENS):
            raise UserError(
                f"this model has {len(self.extra_stop_ids) + 1:,} end tokens, and GGUF can declare "
                f"{len(_EXTRA_STOP_TOKENS) + 1}. Shorten eos_token_id in generation_config.json."
            )
        definition = tokenizer.parse_definition()
        self.model, self.added_tokens = definition["model"], definition["added_tokens"]
        if tokenizer.is_word_level:
            raise _build_unsupported_error("splits text into whole words, and looks each one up")
        if self.model["type"] != "BPE" or has_affixes(self.model):
            raise _build_unsupported_error(f"is not plain BPE (its type is {self.model['type']})")
        if len(tokenizer.prefix) > 1:
            raise _build_unsupported_error("has more than one prefix token")
        plain_tokens = [token for token in self.added_tokens if not token["special"]]
        _check_plain_tokens(plain_tokens)
        self.merges = [
            tuple(merge.split(" ") if isinstance(merge, str) else merge)
            for merge in self.model["merges"]
        ]
        normalizers = list(flatten_steps(definition["normalizer"], "normalizers"))
        pre_tokenizers = list(flatten_steps(definition["pre_tokenizer"], "pretokenizers"))
        self.pre_tokenizer_name = self.scores = None
        self.normalisation_steps: list[str] = []  # which the caller of llama.cpp must apply
        step_types = [step["type"] for step in pre_tokenizers]
        if tokenizer.uses_longest_match:
            if any(SPACE in token for token in tokenizer.vocab):
                raise _build_unsupported_error(f"has {SPACE!r}, llama.cpp's symbol for a space")
        elif "ByteLevel" in step_types:
            self.pre_tokenizer_name = self._identify_pre_tokenizer(pre_tokenizers)
        elif step_types == ["Metaspace"] and pre_tokenizers[0].get("replacement") == SPACE:
            self.add_space_prefix = pre_tokenizers[0].get("prepend_scheme") != "never"
            splits_words = pre_tokenizers[0].get("split", True)
            self.scores = self._compute_scores(pre_tokenizers if splits_words else [])
            self.normalisation_steps += ["remove any leading space"] * self.add_space_prefix
        else:
            self.add_space_prefix = _pop_space_normalizers(normalizers)
            self.scores = self._compute_scores(pre_tokenizers)
        self.normalisation_steps += map(_describe_normalizer, normalizers)
        # llama.cpp matches an added token before it escapes spaces, and adds a prefix after it.
        for token in plain_tokens if self.scores is not None else ():
            is_metaspace = step_types == ["Metaspace"]
            moves_prefix = self.add_space_prefix and (is_metaspace or token["normalized"])
            if moves_prefix or {" ", SPACE} & set(token["content"]):
                raise _build_unsupported_error(
                    f"treats the spaces at its added token {token['content']!r:.60} differently"
                )

    def _identify_pre_tokenizer(self, pre_tokenizers: list[dict[str, Any]]) -> str:
        patterns = []
        for step in pre_tokenizers:
            match step:
                case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"} if (
                    not step["invert"]
                ):
                    patterns.append(regex)
                case {"type": "Digits", "individual_digits": True}:
                    patterns.append(_DIGIT_PATTERN)
                case {"type": "ByteLevel", "add_prefix_space": False}:
                    patterns += [SPLIT_PATTERNS["gpt-2"]] * step.get("use_regex", True)
                case _:
                    patterns.append("unknown")
        key = (tuple(patterns), bool(self.model.get("ignore_merges")))
        if key not in _PRE_TOKENIZER_NAMES:
            raise _build_unsupported_error("has a pre-tokenizer that llama.cpp does not implement")
        return _PRE_TOKENIZER_NAMES[key]

    def _compute_scores(self, pre_tokenizers: list[dict[str, Any]]) -> dict[str, float]:
        """Score pieces by merge rank, as llama.cpp merges the highest-scoring adjacent pair."""
        vocab = self.model["vocab"]
        if not self.model.get("byte_fallback") or not vocab.keys() >= BYTE_TOKENS:
            raise _build_unsupported_error(
                "has no byte fallback, so llama.cpp would abort on an unknown character"
            )
        scores: dict[str, float] = {}
        for left, right in self.merges:
            scores.setdefault(left + right, -len(scores))
        if self.model.get("ignore_merges") or (
            pre_tokenizers and any(SPACE in piece.lstrip(SPACE) for piece in scores)
        ):
            raise _build_unsupported_error("has user-defined symbols")
        if any(step.get("pattern") != _WORD_PATTERN for step in pre_tokenizers):
            raise _build_unsupported_error("pre-tokenizes text before merging")
        if not set(derive_ranked_merges(vocab, scores)) <= set(self.merges):
            raise _build_unsupported_error("merges pieces in a different order from SentencePiece")
        return scores

    def describe_tokenizer(self) -> dict[str, Any]:
        """Return what `restore_tokenizer` needs, beside the keys that `write` adds."""
        tokenizer, definition = self.tokenizer, self.tokenizer.parse_definition()
        only_added_ids = [
            t["id"] for t in self.added_tokens if t["content"] not in self.model["vocab"]
        ]
        merges = None if self.pre_tokenizer_name and self.merges else self.merges
        definition["model"] |= {"vocab": None, "merges": merges}
        if self.scores is not None and merges == derive_ranked_merges(
            self.model["vocab"], self.scores
        ):
            definition["model"]["merges"] = None
        return {
            "definition": definition,
            "only_added_ids": only_added_ids,
            "eos_token": tokenizer.eos_token,
            "stop_ids": tokenizer.stop_ids,
        }

    def write(self, writer: Any) -> None:
        tokenizer = self.tokenizer
        id_to_token = {token_id: token for token, token_id in tokenizer.vocab.items()}
        is_special_by_id = {token["id"]: token["special"] for token in self.added_tokens}

        def get_token_type(token_id: int) -> int:
            if token_id not in id_to_token:
                return _UNUSED
            if token_id in is_special_by_id:
                if not is_special_by_id[token_id]:
                    return _USER_DEFINED
                return _UNKNOWN if token_id == tokenizer.unknown_id else _CONTROL
            is_byte = self.scores is not None and id_to_token[token_id] in BYTE_TOKENS
            return _BYTE if is_byte else _NORMAL

        tokens = [id_to_token.get(index, f"[unused {index}]") for index in range(self.vocab_size)]
        if tokenizer.uses_longest_match:
            tokens = [SPACE if token == " " else token for token in tokens]
        writer.add_token_list(tokens)
        writer.add_token_types(list(map(get_token_type, range(self.vocab_size))))
        if tokenizer.uses_longest_match:
            # llama.cpp's unigram model, as its BPE models have no unknown token. It only looks up
            # characters, since the longer symbols are added tokens.
            writer.add_tokenizer_model("t5")
            writer.add_token_scores([-1.0] * self.vocab_size)
            writer.add_add_space_prefix(False)
            writer.add_remove_extra_whitespaces(False)
        elif self.scores is None:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.pre_tokenizer_name)
            # llama.cpp requires a merge. No text has this one's parts, which are not bytes.
            writer.add_token_merges([" ".join(merge) for merge in self.merges or [(SPACE, SPACE)]])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([float(self.scores.get(token, -1e9)) for token in tokens])
            writer.add_add_space_prefix(self.add_space_prefix)
        if tokenizer.unknown_id >= 0:
            writer.add_unk_token_id(tokenizer.unknown_id)
        writer.add_bos_token_id(tokenizer.empty_prompt[0])
        writer.add_eos_token_id(tokenizer.eos_id)
        for name, token_id in zip(_EXTRA_STOP_TOKENS, self.extra_stop_ids, strict=False):
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token_id)
        writer.add_pad_token_id(tokenizer.pad_id)
        writer.add_add_bos_token(bool(tokenizer.prefix))
        writer.add_add_eos_token(False)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.chat_template)


def restore_tokenizer(description: dict[str, Any], fields: dict[str, Any]) -> Tokenizer:
    """`fields` are the keys of a GGUF file."""
    definition, only_added_ids = description["definition"], set(description["only_added_ids"])
    model, tokens = definition["model"], fields["tokenizer.ggml.tokens"]
    if fields["tokenizer.ggml.model"] == "t5":
        tokens = [" " if token == SPACE else token for token in tokens]
    model["vocab"] = {
        token: index
        for index, (token, kind) in enumerate(
            zip(tokens, fields["tokenizer.ggml.token_type"], strict=True)
        )
        if kind != _UNUSED and index not in only_added_ids
    }
    if model["merges"] is None and "tokenizer.ggml.merges" in fields:
        model["merges"] = [merge.split(" ") for merge in fields["tokenizer.ggml.merges"]]
    elif model["merges"] is None:
        scores = zip(tokens, fields["tokenizer.ggml.scores"], strict=True)
        model["merges"] = derive_ranked_merges(tokens, {t: x for t, x in scores if x > -1e9})
    arguments = description["eos_token"], description["stop_ids"]
    return Tokenizer(json.dumps(definition), *arguments, fields.get("tokenizer.chat_template"))


def _check_plain_tokens(tokens: list[dict[str, Any]]) -> None:
    """Of two added tokens that overlap, llama.cpp matches the longer, and we match the left one."""
    for token, flag in product(tokens, ("lstrip", "rstrip", "single_word")):
        if token[flag]:
            raise _build_unsupported_error(f"sets {flag} on its token {token['content']!r:.60}")
    # `tokenizers` also matches the tokens that it does not normalise before all others.
    raw_texts = [token["content"] for token in tokens if not token["normalized"]]
    normalised_texts = [token["content"] for token in tokens if token["normalized"]]
    for raw, normalised in product(raw_texts, normalised_texts):
        if raw in normalised or _overlaps(raw, normalised) or _overlaps(normalised, raw):
            raise _build_overlap_error(raw, normalised)
    texts_by_prefix: dict[str, list[str]] = {}
    for text in raw_texts + normalised_texts:
        for length in range(1, len(text)):
            texts_by_prefix.setdefault(text[:length], []).append(text)
    for left in raw_texts + normalised_texts:
        for start in range(1, len(left)):
            for right in texts_by_prefix.get(left[start:], ()):
                is_run = len(set(left + right)) == 1  # both orders take its longest token first
                if right != left and len(right.encode()) >= len(left.encode()) and not is_run:
                    raise _build_overlap_error(left, right)


def _overlaps(left: str, right: str) -> bool:
    return any(right.startswith(left[start:]) for start in range(1, len(left)))


def _build_overlap_error(first: str, second: str) -> UserError:
    return _build_unsupported_error(
        f"has symbols that overlap, as {first!r:.60} and {second!r:.60} do"
    )


def _pop_space_normalizers(normalizers: list[dict[str, Any]]) -> bool:
    """Remove the space normalizers that llama.cpp applies; return whether one adds a prefix."""
    replace_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if normalizers[-1:] != [replace_spaces]:
        raise _build_unsupported_error("does not escape spaces as SentencePiece does")
    normalizers.pop()
    if has_prefix := normalizers[-1:] == [{"type": "Prepend", "prepend": SPACE}]:
        normalizers.pop()
    return has_prefix


def _describe_normalizer(step: dict[str, Any]) -> str:
    match step:
        case {"type": "NFC" | "NFKC" as form}:
            return f"apply Unicode {form} normalisation"
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return f"replace {old!r} with {new!r}"
    raise _build_unsupported_error(f"has an unsupported normalizer ({step['type']})")


def _build_unsupported_error(reason: str) -> UserError:
    return UserError(
        f"llama.cpp cannot reproduce this model's tokenizer, which {reason}. For GGUF, train the "
        'model with a new tokenizer: omit tokenizer.path, and set tokenizer.kind to "bpe" or '
        '"sentencepiece".'
    )
