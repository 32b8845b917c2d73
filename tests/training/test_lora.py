"""LoRA: its arithmetic, its checkpoints and its merged model."""

import pytest
import torch
from safetensors.torch import load_file
from support import (
    assert_identical,
    assert_matches_uninterrupted_run,
    build_chat_config,
    build_tiny_model,
    find_last_checkpoint,
    generate_conversations,
    read_log,
    train_until,
)
from transformers import AutoModelForCausalLM

import minillama
from minillama import UserError
from minillama.training.lora import add_adapters, merge_adapters

EMBEDDING = "model.embed_tokens.weight"


def test_adapters_start_as_the_identity_and_merge_exactly():
    model, ids = build_tiny_model(), torch.arange(20)[None]
    expected, keys = model(ids), model.state_dict().keys()
    add_adapters(model, 4, trains_embeddings=False)
    assert_identical(model(ids), expected)
    for name, weight in model.named_parameters():
        assert weight.requires_grad == ("lora" in name)
        if "lora_b" in name:
            torch.nn.init.normal_(weight, std=0.02)
    adapted = model(ids)
    with merge_adapters(model):
        assert model.state_dict().keys() == keys
        torch.testing.assert_close(model(ids), adapted, rtol=1e-4, atol=1e-4)
    assert_identical(model(ids), adapted)
    assert not torch.allclose(adapted, expected, atol=0.1)


@pytest.mark.parametrize("has_template", [True, False])
def test_lora_resumes_exactly_and_saves_a_plain_llama(
    has_template, chat_run, trained_run, tmp_path
):
    base = (chat_run if has_template else trained_run) / "model"
    conversations = generate_conversations(60, seed=3)
    config = build_chat_config(
        tmp_path, base, conversations, lora_rank=2, steps=8, lr=1e-3, eval_every=4
    )
    train_until(3, config, "model.dropout=0.1")
    result = minillama.train(config)
    assert_matches_uninterrupted_run(config, "model.dropout=0.1")

    checkpoint, before = find_last_checkpoint(result.run_dir), load_file(base / "model.safetensors")
    merged, adapters, frozen = (
        load_file(checkpoint / f"{n}.safetensors") for n in ("model", "adapters", "frozen")
    )
    name = "model.layers.1.mlp.up_proj"
    assert_identical(frozen[f"{name}.base.weight"], before[f"{name}.weight"])
    change = 16 * adapters[f"{name}.lora_b"] @ adapters[f"{name}.lora_a"]
    torch.testing.assert_close(merged[f"{name}.weight"], before[f"{name}.weight"] + change)
    assert change.abs().max() > 1e-3
    assert merged[EMBEDDING][:300].equal(before[EMBEDDING][:300]) == has_template
    optimizer_keys = load_file(checkpoint / "optimizer.safetensors").keys()
    assert all("lora" in key or (EMBEDDING in key and not has_template) for key in optimizer_keys)

    ids, reference = torch.arange(20)[None], AutoModelForCausalLM.from_pretrained(result.model_dir)
    torch.testing.assert_close(
        minillama.load(result.run_dir).model(ids), reference(ids).logits, rtol=1e-4, atol=1e-4
    )
    logged = min(entry["val_loss"] for entry in read_log(result.run_dir, required_key="val_loss"))
    assert minillama.evaluate(result.run_dir, split="validation")["loss"] == pytest.approx(
        logged, rel=1e-4
    )


def test_lora_needs_a_base(config):
    with pytest.raises(UserError, match=r"lora_rank.*model\.init"):
        minillama.train(config, ["train.lora_rank=4"])
