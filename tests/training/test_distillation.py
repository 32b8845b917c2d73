"""Distillation and pruning."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_matches_uninterrupted_run,
    build_chat_config,
    build_tiny_model,
    generate_conversations,
    read_log,
    train_until,
)
from transformers import AutoModelForCausalLM

import minillama
from minillama import UserError
from minillama.data.batching import IGNORE_INDEX, Batch, Mixture, SlidingWindows
from minillama.data.token_sampling import Candidates
from minillama.device import select_device
from minillama.objective import Objective
from minillama.training.pruned_shape import resolve_pruned_shape
from minillama.training.pruning import prune_model


@pytest.mark.parametrize("path", ["chunked", "definition", "sampled"])
@pytest.mark.parametrize("weight", [1.0, 0.3])
def test_gradient_is_that_of_kl_and_value_is_cross_entropy(path, weight):
    student = build_tiny_model(hidden_dim=32)
    teachers = [build_tiny_model(num_layers=n).requires_grad_(False) for n in (1, 3)]
    rng = np.random.default_rng(0)
    inputs, targets = (
        rng.integers(50, size=(3, 20)),
        np.stack([rng.permutation(50) for _ in range(3)]),
    )
    candidates = Candidates(targets.copy(), np.zeros((3, 50), np.float32))  # the whole vocabulary
    targets = np.where(rng.random((3, 20)) < 0.4, IGNORE_INDEX, targets[:, :20])

    is_target, ids = torch.tensor(targets >= 0), torch.tensor(inputs)
    log_probs = student(ids)[is_target].log_softmax(-1)
    mean_probs = sum(teacher(ids)[is_target].softmax(-1) for teacher in teachers) / 2
    cross_entropy = F.nll_loss(log_probs, torch.tensor(targets)[is_target], reduction="sum")
    expected = (
        weight * F.kl_div(log_probs, mean_probs, reduction="sum") + (1 - weight) * cross_entropy
    )

    device = select_device("cpu", "fp32")
    device.loss_chunk_size, device.sparse_gradients = 16, False
    objective = Objective(student, device, teachers, weight)
    objective.use_chunked_loss = path != "definition"
    batch = objective.upload_batch(
        Batch(inputs, targets), candidates if path == "sampled" else None
    )
    loss, weights = objective.compute_loss(*batch), list(student.parameters())
    torch.testing.assert_close(loss, cross_entropy)
    grads = (torch.autograd.grad(value, weights) for value in (loss, expected))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


def test_student_gets_its_teachers_tokenizer_resumes_and_refuses_other_weights(
    config, trained_run, tmp_path
):
    teacher = shutil.copytree(trained_run / "model", tmp_path / "teacher")
    del config["tokenizer"]
    config["train"] |= {"teacher": teacher, "softmax_samples": 20}
    train_until(5, config)
    with pytest.raises(UserError, match=r"train\.teacher has other weights"):
        minillama.train(config, {"train.teacher": [teacher] * 2})
    result = minillama.train(config, {"train.teacher": trained_run})  # the same weights
    assert_matches_uninterrupted_run(config)
    assert (result.model_dir / "tokenizer.json").read_bytes() == (
        teacher / "tokenizer.json"
    ).read_bytes()
    assert str(tmp_path) not in (result.run_dir / "checkpoints/step-12/state.json").read_text()
    assert minillama.train(result.run_dir, {"run.dir": tmp_path / "again"}).best == result.best


def test_unsuitable_teacher_is_refused_before_the_text_is_read(
    config, trained_run, translator_runs
):
    config["sources"]["story"]["files"] = "missing.txt"
    del config["tokenizer"]
    for overrides, message in [
        ({"train.teacher": [trained_run, translator_runs[0]]}, "another tokenizer"),
        ({"train.teacher": translator_runs[0], "model.init": trained_run}, "another tokenizer"),
        ({"train.teacher": trained_run, "tokenizer.vocab_size": 999}, r"comes from train\.teacher"),
        ({"train.teacher": trained_run, "model.max_seq_len": 64}, "context of 32"),
    ]:
        with pytest.raises(UserError, match=message):
            minillama.train(config, overrides)


@torch.no_grad()
def test_pruning_removes_exactly_the_parts_that_contribute_nothing():
    base = build_tiny_model(
        num_layers=3, num_heads=8, num_kv_heads=4, tie_embeddings=False, norm_eps=1e-9
    )
    unused_channels, unused_heads = torch.arange(64) % 4 == 1, torch.arange(64) // 16 == 2
    base.model.embed_tokens.weight[:, unused_channels] = 0
    for index, block in enumerate(base.model.layers):
        for matrix in (block.self_attn.o_proj, block.mlp.down_proj):
            matrix.weight[unused_channels | (index == 1)] = 0
        block.self_attn.o_proj.weight[:, unused_heads] = 0
        block.mlp.down_proj.weight[:, index::3] = 0
    shape = resolve_pruned_shape({"hidden_dim": 48, "num_layers": 2, "ffn_dim": 64}, base.config)
    assert (shape["num_heads"], shape["num_kv_heads"]) == (6, 3)
    ids = np.random.default_rng(0).integers(50, size=999)
    pruned = prune_model(base, shape, Mixture([SlidingWindows(ids, 64, 64, 0)], [1], False, 0))
    inputs = torch.tensor(ids[None, :64])
    torch.testing.assert_close(pruned(inputs), base(inputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "smaller value"),
        ({"hidden_dim": 50}, "num_heads x 8"),
        ({"num_layers": 3}, "cannot be cut"),
        ({"num_heads": 7}, "equal groups"),
    ],
)
def test_impossible_shapes_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        resolve_pruned_shape(given, build_tiny_model().config)


def test_pruned_chat_student_recovers_and_is_a_llama(chat_run, tmp_path):
    config = build_chat_config(tmp_path, chat_run, generate_conversations(900, seed=1), steps=30)
    overrides = {"model.prune": True, "model.num_kv_heads": 1, "train.teacher": chat_run}
    result = minillama.train(config, overrides)
    losses = [entry["val_loss"] for entry in read_log(result.run_dir, required_key="val_loss")]
    assert losses[-1] < 0.8 * losses[0]
    saved = AutoModelForCausalLM.from_pretrained(result.model_dir).config
    assert (saved.hidden_size, saved.num_attention_heads, saved.num_key_value_heads) == (32, 2, 1)
