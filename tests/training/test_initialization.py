import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    SHARED_DATA_DIRECTORY,
    assert_identical,
    assert_matches_uninterrupted_run,
    build_fine_tuning_config,
    build_pairs_config,
    load_final_weights,
    needs_real_text,
    train_until,
)

import minillama
from minillama.data.batching import Mixture, SlidingWindows
from minillama.modeling import RMSNorm, TextGenerationModel
from minillama.training.initialization import compute_token_vectors, initialize_from_bigrams

BIGRAM_INIT = "train.first_weights=bigrams"


@pytest.mark.parametrize("seed", range(5))
def test_tokens_with_similar_contexts_get_similar_embeddings(seed):
    rng, class_count = np.random.default_rng(seed), 3 + seed
    torch.manual_seed(seed)
    # A token of class c is followed by one of class c + 1. The last 10 token ids never occur.
    ids = np.arange(20_000) % class_count + class_count * rng.integers(8, size=20_000)
    vectors = F.normalize(compute_token_vectors(ids[:-1], ids[1:], 8 * class_count + 10, 16))
    assert vectors.isfinite().all()
    similarity = vectors[:-10] @ vectors[:-10].T
    token_class = torch.arange(8 * class_count) % class_count
    same_class = token_class[:, None] == token_class
    assert similarity[same_class].min() > similarity[~same_class].max() + 0.3


@needs_real_text
def test_bigram_init_lowers_validation_loss_on_real_text(config):
    config["sources"] = {
        "book": {"files": str(SHARED_DATA_DIRECTORY / "gutenberg" / "tom_sawyer.txt")}
    }
    config["model"] |= {"num_layers": 1, "hidden_dim": 64}
    config["tokenizer"]["vocab_size"], config["data"]["validation"] = 1000, 0.03
    config["train"] |= {"steps": 80, "batch_size": 8, "optimizer": "muon", "lr": 1e-2}
    baseline = minillama.train(
        config, [f"run.dir={config['run']['dir']}-baseline", "train.first_weights=random"]
    )
    assert (
        minillama.train(config, [BIGRAM_INIT]).best["val_loss"] < baseline.best["val_loss"] - 0.05
    )


@pytest.mark.parametrize("hidden_dim", [64, 512])
def test_bigram_init_initial_loss_is_near_uniform(config, hidden_dim):
    config["model"]["hidden_dim"], entries = hidden_dim, []
    minillama.train(config, [BIGRAM_INIT, "train.steps=1"], callbacks=[entries.append])
    assert entries[0]["loss"] < np.log(config["tokenizer"]["vocab_size"]) + 1.5


def test_bigram_init_is_skipped_if_edited_norm_inflates_logits(config, monkeypatch, capsys):
    monkeypatch.setattr(
        RMSNorm, "forward", lambda self, x: F.rms_norm(x, x.shape[-1:], 1 + self.weight)
    )
    entries = []
    minillama.train(config, [BIGRAM_INIT, "train.steps=1"], callbacks=[entries.append])
    assert entries[0]["loss"] < np.log(config["tokenizer"]["vocab_size"]) + 1.5
    assert "starts from random weights" in capsys.readouterr().err


def test_bigram_init_resumed_run_matches_uninterrupted_run(config):
    overrides = [BIGRAM_INIT, "train.optimizer=muon", "train.embedding_factor=0.5"]
    train_until(5, config, *overrides)
    minillama.train(config, overrides)
    assert_matches_uninterrupted_run(config, *overrides)


def test_bigram_init_handles_hidden_dim_above_vocab_size(config, text_file):
    text_file.write_text("ab " * 40)
    overrides = ["model.hidden_dim=288", "data.validation=0", "train.steps=2"]
    weights = load_final_weights(minillama.train(config, [BIGRAM_INIT, *overrides]).run_dir)
    embedding = weights["model.embed_tokens.weight"]
    assert len(embedding.unique(dim=0)) == len(embedding) < 288
    assert all(weight.isfinite().all() for weight in weights.values())


def test_bigram_init_does_not_overwrite_pretrained_weights(tmp_path):
    base_config = build_pairs_config(tmp_path, 200)
    minillama.train(base_config, ["train.steps=1"])
    config = build_fine_tuning_config(base_config, steps=1)
    baseline = minillama.train(config, [f"run.dir={tmp_path / 'baseline'}"]).run_dir
    assert_identical(
        load_final_weights(minillama.train(config, [BIGRAM_INIT]).run_dir),
        load_final_weights(baseline),
    )


@pytest.mark.parametrize(("hidden_dim", "num_heads", "num_kv_heads"), [(96, 2, 1), (192, 4, 2)])
@pytest.mark.parametrize("tie_embeddings", [False, True])
def test_untrained_model_predicts_repeated_text(
    hidden_dim, num_heads, num_kv_heads, tie_embeddings
):
    torch.manual_seed(0)
    shape = {"hidden_dim": hidden_dim, "num_heads": num_heads, "num_kv_heads": num_kv_heads}
    shape |= {"vocab_size": 500, "num_layers": 2, "ffn_dim": 32, "max_seq_len": 64}
    model = TextGenerationModel(**shape, rope_theta=5e5, tie_embeddings=tie_embeddings).eval()
    text = np.random.default_rng(0).integers(500, size=20_000)
    initialize_from_bigrams(model, Mixture([SlidingWindows(text, 64, 64, 0)], [1], False, 0))
    ids = torch.randint(500, (16, 32)).repeat(1, 2)
    with torch.no_grad():
        losses = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:], reduction="none")
    assert losses[:, 32:].mean() < losses[:, :31].mean() - 0.5
