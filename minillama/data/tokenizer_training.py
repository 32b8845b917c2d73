"""Train a tokenizer whose vocabulary has no rare strings.

On a small corpus, BPE merges until a word that occurs once is a token, and tokenizer.json would
publish a password or a name. A trainer's own minimum frequency cannot prevent that: SentencePiece
has none, and either trainer would count each copy of an oversampled text.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain, count

import tokenizers

from minillama import sentencepiece_model
from minillama.config import TokenizerConfig
from minillama.template import normalise_text
from minillama.tokenizer import Tokenizer

_TEXTS_PER_BATCH = 256
_MAX_SEARCHED_TOKENS = 500  # searching the words for more takes as long as encoding them
_UNMERGED_TOKEN = re.compile(r".|<0x[0-9A-F]{2}>", re.DOTALL)  # a character or a byte


def train_on_sample(
    settings: TokenizerConfig, character_map: Mapping[str, str], sample: Iterable[list[str]]
) -> Tokenizer:
    """Each element of `sample` holds the copies of one text."""
    word_counts = Counter[str]()

    def iterate_texts() -> Iterator[str]:
        for batch in batched(sample, _TEXTS_PER_BATCH):
            if settings.min_occurrences:
                word_counts.update(_split_words(copies[0] for copies in batch))
            yield from chain.from_iterable(batch)

    if settings.kind == "sentencepiece":
        serialized = sentencepiece_model.train(iterate_texts(), settings)
        tokenizer = sentencepiece_model.convert(serialized, character_map)
    else:
        tokenizer = Tokenizer.train(
            iterate_texts(), settings.vocab_size, settings.split, character_map
        )
    if not settings.min_occurrences:
        return tokenizer
    rare_tokens = _find_rare_tokens(tokenizer, word_counts, settings.min_occurrences, character_map)
    return _remove_tokens(tokenizer, rare_tokens)


def _split_words(texts: Iterable[str]) -> list[str]:
    """Split only where both kinds of tokenizer do, so that the words give the ids of the texts."""
    # NUL, which clean text never contains, marks each split. Each pattern begins with a literal,
    # which `re` finds several times faster than a lookbehind.
    text = "\0\0".join(texts).replace(" ", "\0 ")
    text = re.sub(r"\0 (?<=\s\0 )", " ", text)  # no split between whitespace and a space
    text = re.sub(r"\n(?<=[^\s\0]\n)(?=[A-Za-z])", "\n\0", text)
    for mark in "\n,.":
        text = re.sub(f"[{mark}](?<=[A-Za-z][{mark}])", f"\0{mark}", text)
    return text.split("\0")


def _find_rare_tokens(
    tokenizer: Tokenizer,
    word_counts: Mapping[str, int],
    min_count: int,
    character_map: Mapping[str, str],
) -> set[str]:
    """Return the merged tokens that the words form fewer than `min_count` times."""
    definition, vocab = json.loads(tokenizer.definition), tokenizer.vocab
    merges = definition["model"]["merges"]
    special_tokens = {token["content"] for token in definition["added_tokens"]}
    frequent_words = {word: n for word, n in word_counts.items() if n >= min_count}
    other_words = {word: n for word, n in word_counts.items() if n < min_count}
    counts = _count_formed_tokens(tokenizer, merges, frequent_words)
    candidates = [
        token
        for token in vocab.keys() - special_tokens
        if counts[vocab[token]] < min_count and not _UNMERGED_TOKEN.fullmatch(token)
    ]
    # Most distinct words are infrequent, and only those that contain a candidate need encoding.
    if len(candidates) <= _MAX_SEARCHED_TOKENS:
        # A token may begin or end within a character, which decodes to U+FFFD.
        texts = (tokenizer.decode([vocab[token]]).strip("\ufffd") for token in candidates)
        search = re.compile("|".join(map(re.escape, texts)) if candidates else "(?!)").search
        other_words = {
            word: n
            for word, n in other_words.items()
            if search(normalise_text(word, character_map) if character_map else word)
            or sentencepiece_model.SPACE in word  # it decodes to a space
        }
    other_counts = _count_formed_tokens(tokenizer, merges, other_words)
    return {t for t in candidates if counts[vocab[t]] + other_counts[vocab[t]] < min_count}


def _count_formed_tokens(
    tokenizer: Tokenizer, merges: list[list[str]], word_counts: Mapping[str, int]
) -> list[int]:
    """Return, by id, how often encoding the words forms a token, alone or as a part of another."""
    counts, vocab = [0] * tokenizer.vocab_size, tokenizer.vocab
    for words in batched(word_counts, 1024):
        for word, ids in zip(words, tokenizer.encode_batch(words), strict=True):
            for token_id in ids:
                counts[token_id] += word_counts[word]
    parts_by_token = {left + right: (left, right) for left, right in reversed(merges)}
    for token in sorted(parts_by_token, key=len, reverse=True):
        for part in parts_by_token[token]:
            counts[vocab[part]] += counts[vocab[token]]
    return counts


def _remove_tokens(tokenizer: Tokenizer, removed_tokens: set[str]) -> Tokenizer:
    definition, vocab = json.loads(tokenizer.definition), tokenizer.vocab
    merges = definition["model"]["merges"]
    special_tokens = {token["id"]: token["content"] for token in definition["added_tokens"]}
    kept_tokens = sorted(
        vocab.keys() - special_tokens.values() - removed_tokens, key=vocab.__getitem__
    )
    # Special tokens keep their ids. If that leaves a gap below one, placeholders fill it.
    free_ids = (token_id for token_id in count() if token_id not in special_tokens)
    tokens = special_tokens | dict(zip(free_ids, kept_tokens, strict=False))
    new_vocab = {tokens.get(index, f"<unused{index}>"): index for index in range(max(tokens) + 1)}
    kept_merges = [pair for pair in merges if {*pair, "".join(pair)} <= new_vocab.keys()]
    definition["model"] |= {"vocab": new_vocab, "merges": kept_merges}
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return Tokenizer(backend.to_str(), tokenizer.eos_token)
