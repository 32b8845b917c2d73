import random

import numpy as np
import pytest

from minillama.data import packing as packing_module
from minillama.data.packing import Packing, pack_documents
from minillama.tokenizer import Tokenizer


def pack_lengths(lengths, seq_len):
    lengths = np.array(lengths)
    starts = lengths.cumsum() - lengths
    batches = zip(np.array_split(starts, 3), np.array_split(lengths, 3), strict=True)
    return Packing.from_spans(batches, seq_len), sorted(
        zip(starts.tolist(), lengths.tolist(), strict=True)
    )


def test_each_span_packed_once_within_seq_len():
    rng = random.Random(0)
    for _ in range(100):
        seq_len = rng.randint(1, 300)
        max_length = rng.randint(1, seq_len)
        packing, spans = pack_lengths(
            [rng.randint(1, max_length) for _ in range(rng.randint(1, 300))], seq_len
        )
        shift = rng.randrange(2**63)
        sequences = [packing.get_spans(index, shift) for index in range(packing.num_sequences)]
        assert sorted(span for sequence in sequences for span in sequence) == spans
        assert all(0 < sum(length for _, length in sequence) <= seq_len for sequence in sequences)


@pytest.mark.parametrize(
    ("mean", "std"), [(350, 60), (450, 50), (500, 80), (550, 100), (650, 120), (30, 15)]
)
def test_similar_length_documents_fill_95_percent_of_2048(mean, std):
    lengths = np.random.default_rng(0).normal(mean, std, 5000).clip(2).astype(int)
    assert lengths.sum() / (pack_lengths(lengths, 2048)[0].num_sequences * 2048) >= 0.95


def test_long_document_split_only_at_sentence_boundaries(monkeypatch):
    monkeypatch.setattr(packing_module, "_SCAN_IDS", 100)
    rng = random.Random(0)
    sentences = [
        "Mr. Fox paid 3.50\nfor it.",
        "“Why?” she asked.",
        "He said “Go.”",
        "눈이 와요.",
        "Ce zi!",
    ]
    documents = [" ".join(rng.choices(sentences, k=rng.randint(1, 40))) for _ in range(30)]
    for tokenizer in (Tokenizer.train(documents, 258), Tokenizer.train(documents, 400)):
        ids = np.array(
            [i for text in documents for i in [tokenizer.eos_id, *tokenizer.encode(text)]]
        )
        packing = pack_documents(ids, 64, tokenizer)
        spans = sorted(
            span for index in range(packing.num_sequences) for span in packing.get_spans(index)
        )
        texts = [tokenizer.decode(ids[start : start + length].tolist()) for start, length in spans]
        assert "".join(texts) == "".join(documents)
        assert len(texts) > len(documents)
        assert all(text.rstrip().endswith(tuple(sentences)) for text in texts)
        assert packing.forced_cuts == 0


def test_long_sentence_split_at_word_boundaries_and_counted():
    tokenizer = Tokenizer.train(["a"], 258)
    ids = np.array([tokenizer.eos_id, *tokenizer.encode("word " * 20)])
    packing = pack_documents(ids, 32, tokenizer)
    assert packing.forced_cuts == 3
    assert all(tokenizer.decode([ids[start]]) == " " for start in packing.starts if start)
