import json
import random
import string
from collections import Counter

import pytest
from support import decode_documents, generate_random_text, generate_story, prepare_sources

from minillama.config import TokenizerConfig
from minillama.data import tokenization
from minillama.data.tokenizer_training import train_on_sample

SECRET = "qzxvjkwqpfjzkx"
KINDS = ["bpe", "sentencepiece"]


def generate_diary(seed, secret_count):
    rng = random.Random(seed)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(400)]
    text = (
        rng.choices(words, [1 / rank for rank in range(1, 401)], k=4000) + [SECRET] * secret_count
    )
    rng.shuffle(text)
    return "".join(word + rng.choice([" ", " ", " ", ".\n", ",  "]) for word in text) + "end\n"


def list_merged_tokens(tokenizer):
    texts = (tokenizer.decode([token_id]) for token_id in range(tokenizer.vocab_size))
    return [text for text in texts if len(text) > 1 and text.isascii()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("secret_count", [2, 5])
def test_every_token_occurs_five_times(tmp_path, kind, secret_count):
    (path := tmp_path / "diary.txt").write_text(text := generate_diary(secret_count, secret_count))
    overrides = [f"tokenizer.kind={kind}", "tokenizer.vocab_size=4096"]
    corpus = prepare_sources(tmp_path, {"s": {"files": str(path)}}, *overrides)
    tokens = list_merged_tokens(corpus.tokenizer)
    assert len(tokens) > 300
    assert [token for token in tokens if text.count(token) < 5] == []
    assert any(len(token) > 3 and token in SECRET for token in tokens) == (secret_count == 5)
    assert sorted(corpus.tokenizer.vocab.values()) == list(range(corpus.tokenizer.vocab_size))
    assert decode_documents(corpus) == [text]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("in_worker", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_oversampled_copies_are_not_occurrences(tmp_path, monkeypatch, kind, in_worker):
    (tmp_path / "en").write_text(generate_story(0), "utf-8")
    (tmp_path / "ro").write_text(f"my password is {SECRET} or {SECRET}")
    sources = {name: {"files": str(tmp_path / name), "language": name} for name in ("en", "ro")}
    overrides = [f"tokenizer.kind={kind}", "tokenizer.vocab_size=1000"]
    tokenizer = prepare_sources(tmp_path, sources, *overrides).tokenizer
    assert [token for token in list_merged_tokens(tokenizer) if token in SECRET] == []
    if in_worker:
        monkeypatch.setattr(tokenization, "_MAX_IN_PROCESS_BYTES", 0)
        from_worker = prepare_sources(tmp_path / "other", sources, *overrides).tokenizer
        assert from_worker.fingerprint == tokenizer.fingerprint


def test_special_id_above_remaining_tokens_is_kept(tmp_path):
    (path := tmp_path / "diary.txt").write_text(text := generate_diary(0, 1))
    overrides = ["kind=sentencepiece", "vocab_size=1200", "special_ids.eos_id=1199"]
    corpus = prepare_sources(
        tmp_path, {"s": {"files": str(path)}}, *(f"tokenizer.{item}" for item in overrides)
    )
    assert (corpus.tokenizer.eos_id, len(corpus.tokenizer.vocab)) == (1199, 1200)
    assert decode_documents(corpus) == [text]


@pytest.mark.parametrize(
    "settings", [{"split": "qwen35"}, {"split": "gpt-2"}, {"kind": "sentencepiece"}], ids=str
)
def test_removed_tokens_match_counts_from_encoding_whole_texts(settings):
    rng = random.Random(0)
    sample = [[generate_random_text(rng, 60).replace("42", "fox,")] for _ in range(60)]
    config = TokenizerConfig(vocab_size=600, min_occurrences=0, **settings)
    full = train_on_sample(config, {}, sample)
    parts = {a + b: (a, b) for a, b in reversed(json.loads(full.definition)["model"]["merges"])}
    tokens_by_id = {token_id: token for token, token_id in full.vocab.items()}
    formed = [tokens_by_id[token_id] for (text,) in sample for token_id in full.encode(text)]
    for token in formed:  # also visits the parts that it appends
        formed.extend(parts.get(token, ()))
    counts = Counter(formed)
    pruned = train_on_sample(config.model_copy(update={"min_occurrences": 5}), {}, sample)
    assert full.vocab.keys() - pruned.vocab.keys() == {t for t in parts if counts[t] < 5} != set()
