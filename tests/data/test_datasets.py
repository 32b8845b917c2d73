import math
from collections import Counter

import numpy as np
import pytest
import torch
from data.helpers import prepare_with_overrides
from support import (
    SHARED_DATA_DIRECTORY,
    build_sources_config,
    build_tiny_model,
    decode_documents,
    needs_real_text,
    prepare_sources,
)

from minillama import UserError
from minillama.config_loading import load_config
from minillama.data.batching import IGNORE_INDEX
from minillama.data.datasets import build_eval_splits, build_training_mixture


@pytest.fixture
def paragraph_sources(text_file):
    return {"s": {"files": str(text_file), "document": "paragraph"}}


def test_packed_epoch_has_each_token_as_target_once(paragraph_sources, tmp_path):
    overrides = ["data.packing=documents", "model.max_seq_len=64", "tokenizer.vocab_size=320"]
    corpus = prepare_sources(tmp_path, paragraph_sources, *overrides)
    mixture = build_training_mixture(
        corpus, build_sources_config(tmp_path, paragraph_sources, *overrides)
    )
    batch = mixture.get_batch(0, mixture.sequences_per_epoch)
    assert Counter(batch.targets[batch.targets != IGNORE_INDEX]) == Counter(
        corpus.parts["train"][0].ids
    )
    assert ((batch.inputs == corpus.tokenizer.pad_id) == (batch.targets == IGNORE_INDEX)).all()


@pytest.mark.parametrize("packing", ["stream", "documents"])
def test_segments_disable_cross_document_attention(paragraph_sources, tmp_path, packing):
    overrides = [
        f"data.packing={packing}",
        "model.max_seq_len=64",
        "data.validation=0.2",
        "tokenizer.vocab_size=320",
    ]
    corpus = prepare_sources(tmp_path, paragraph_sources, *overrides)
    model = build_tiny_model(vocab_size=320)
    config = build_sources_config(tmp_path, paragraph_sources, *overrides)
    assert build_training_mixture(corpus, config).get_batch(0, 1).segments is None
    config = build_sources_config(
        tmp_path, paragraph_sources, *overrides, "data.cross_document_attention=false"
    )
    eval_sequences, *_ = build_eval_splits(corpus.parts["validation"], corpus.tokenizer, config)[
        "s"
    ]
    assert eval_sequences.num_targets == corpus.parts["validation"][0].stats["tokens"]
    comparison_count = 0
    for batch in (build_training_mixture(corpus, config).get_batch(0, 8), eval_sequences):
        inputs, _, segments = map(torch.from_numpy, batch)
        logits = model(inputs, segments=segments)
        for index, start in (inputs == corpus.tokenizer.eos_id).nonzero()[:20].tolist():
            expected = model(inputs[index : index + 1, start : start + 3])[0]
            torch.testing.assert_close(
                logits[index, start : start + 3], expected, rtol=1e-4, atol=1e-4
            )
            comparison_count += start > 0
    assert comparison_count > 5


@needs_real_text
def test_real_fables_pack_into_minimum_sequence_count(tmp_path):
    fables = {
        "s": {
            "files": str(SHARED_DATA_DIRECTORY / "romanian/fables"),
            "columns": "translated_fable",
        }
    }
    overrides = ["data.packing=documents", "model.max_seq_len=2048", "tokenizer.vocab_size=3000"]
    overrides.append("tokenizer.sample_mb=32")
    corpus = prepare_sources(tmp_path, fables, *overrides)
    mixture = build_training_mixture(corpus, build_sources_config(tmp_path, fables, *overrides))
    batch = mixture.get_batch(0, mixture.sequences_per_epoch)
    # The lengths are so similar that a sequence fits four fables, or five of the shortest.
    lengths = np.sort(
        [len(corpus.tokenizer.encode(text)) + 1 for text in decode_documents(corpus, "s")]
    )
    five_span_count = max(n for n in range(21) if lengths[: 5 * n].sum() <= 2048 * n)
    assert lengths[:6].sum() > 2048
    assert mixture.sequences_per_epoch == math.ceil((100 - five_span_count) / 4)
    texts = [corpus.tokenizer.decode(ids.tolist()) for ids in batch.inputs]
    assert all(any(fable in text for text in texts) for fable in decode_documents(corpus, "s"))


def test_eval_split_byte_count_matches_targets(config):
    corpus = prepare_with_overrides(config, "data.validation=0.5", "tokenizer.vocab_size=258")
    for max_tokens in (10**9, 5000):
        eval_splits = build_eval_splits(
            corpus.parts["validation"], corpus.tokenizer, load_config(config), max_tokens
        )
        sequences, num_bytes, _ = eval_splits["story"]
        assert num_bytes == sequences.num_targets
    assert 0 < num_bytes < corpus.count_tokens("validation") / 2


def test_corpus_shorter_than_one_window_raises_error(config):
    with pytest.raises(UserError, match=r"one window needs 100,001.*model\.max_seq_len"):
        build_training_mixture(
            prepare_with_overrides(config), load_config(config, ["model.max_seq_len=100_000"])
        )
