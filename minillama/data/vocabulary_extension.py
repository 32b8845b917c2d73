"""Continue a base model's BPE on new text. Every old token keeps its id."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from typing import Any

import tokenizers
from tokenizers import models, trainers

from minillama.errors import UserError
from minillama.sentencepiece_model import SPACE, derive_ranked_merges
from minillama.tokenizer import Tokenizer
from minillama.unknown_text import BYTE_TOKENS, has_affixes

_FIRST_SYMBOL = 0x10000  # while merges are learned, token n is the character at this offset plus n


class ExtensibleTokenizer(Tokenizer):
    """The base model's tokenizer, in a run that has yet to extend it."""


def extend_tokenizer(
    tokenizer: Tokenizer, texts: list[str], vocab_size: int, min_occurrences: int
) -> Tokenizer:
    """Add merges until there are `vocab_size` tokens, or no pair occurs `min_occurrences` times."""
    definition = tokenizer.parse_definition()
    model = definition["model"]
    if model["type"] != "BPE" or has_affixes(model) or not model["merges"]:
        raise UserError(
            "tokenizer.vocab_size: only a BPE tokenizer can be extended, and that of model.init "
            "is of another kind. Omit the key."
        )
    # An added token's id would otherwise move to the end of the larger vocabulary.
    vocab = model["vocab"] = dict(tokenizer.vocab)
    added = {token["content"] for token in definition["added_tokens"]}
    next_ids = iter(range(tokenizer.vocab_size, vocab_size))

    def add_token(token: str) -> bool:
        if token not in vocab and (token_id := next(next_ids, None)) is not None:
            vocab[token] = token_id
        return token in vocab

    if model["byte_fallback"]:  # its bytes do not merge, so the characters need tokens first
        characters = Counter("".join(texts)).most_common(
            (vocab_size - len(vocab)) // 2 + len(vocab)
        )
        missing = [c for c, n in characters if n >= min_occurrences and c not in vocab]
        for character in [c for c in missing if not c.isspace()][: (vocab_size - len(vocab)) // 2]:
            add_token(character)
    word_counts = _count_words(definition, texts, added | BYTE_TOKENS)
    merges = _learn_merges(word_counts, 2 * (vocab_size - len(vocab)), min_occurrences)
    tokens = {chr(_FIRST_SYMBOL + token_id): token for token, token_id in vocab.items()}
    for symbols in merges:
        left, right = ("".join(map(tokens.__getitem__, part)) for part in symbols)
        if (
            left in vocab
            and right in vocab
            and left + right not in added
            and add_token(left + right)
        ):
            model["merges"].append([left, right])
    # A repeated merge would take the later rank.
    model["merges"] = list(dict.fromkeys(map(tuple, model["merges"])))
    if model["byte_fallback"]:  # llama.cpp merges by the scores of pieces, and not by pairs
        pieces = dict.fromkeys(map("".join, model["merges"]))
        scores = {piece: -rank for rank, piece in enumerate(pieces)}
        all_merges = dict.fromkeys([*model["merges"], *derive_ranked_merges(vocab, scores)])
        model["merges"] = sorted(all_merges, key=lambda pair: -scores["".join(pair)])
    text = tokenizers.Tokenizer.from_str(json.dumps(definition)).to_str()
    return Tokenizer(text, tokenizer.eos_token, tokenizer.stop_ids, tokenizer.chat_template)


def _count_words(
    definition: dict[str, Any], texts: Iterable[str], unmerged_tokens: set[str]
) -> Counter[str]:
    """Return the words as the current tokens spell them, with a character for each token."""
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.no_truncation()
    backend.no_padding()
    vocab, counts = backend.get_vocab(), Counter[str]()
    # SentencePiece has no pre-tokenizer, but no piece spans two words.
    symbols = {i: " " * t.startswith(SPACE) + chr(_FIRST_SYMBOL + i) for t, i in vocab.items()}
    symbols |= {vocab[token]: " " for token in unmerged_tokens & vocab.keys()}
    for batch in batched(texts, 1024):
        for encoding in backend.encode_batch(batch, add_special_tokens=False):
            words = groupby(zip(encoding.word_ids, encoding.ids, strict=True), lambda pair: pair[0])
            text = " ".join("".join([symbols[i] for _, i in word]) for _, word in words)
            counts.update(text.split())
    return counts


def _learn_merges(word_counts: Counter[str], count: int, min_occurrences: int) -> list[list[str]]:
    def iterate_words() -> Iterator[str]:
        return (f"{word} " * n for word, n in word_counts.items() if len(word) > 1)

    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    size = len(set("".join(word_counts))) + count
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=min_occurrences, show_progress=False
    )
    backend.train_from_iterator(iterate_words(), trainer)
    return json.loads(backend.to_str())["model"]["merges"]


def list_token_parts(base: Tokenizer, extended: Tokenizer) -> dict[int, list[int]]:
    """Return, for the id of each token that `base` lacks, the ids of its parts in `base`."""
    model = tokenizers.Tokenizer.from_str(base.definition).model
    added = {token["id"] for token in extended.parse_definition()["added_tokens"]}
    return {
        token_id: [part.id for part in model.tokenize(token)]
        for token, token_id in extended.vocab.items()
        if token not in base.vocab and token_id not in added
    }
