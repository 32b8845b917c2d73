"""Llama model directories written by transformers, and models on the Hugging Face Hub."""

import json
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    SMOLLM_REPO_ID,
    build_pairs_config,
    generate_story,
    read_log,
    run_command,
    write_config,
    write_llama2_style_tokenizer,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import minillama
from minillama import UserError, sentencepiece_model
from minillama.config import TokenizerConfig
from minillama.formats.model_config import load_tokenizer
from minillama.inference.sampling import Sampler, SamplingOptions
from minillama.training.preparation import prepare_run

LOGIT_TOLERANCE = 1e-3  # 30 layers accumulate sums in a different order from transformers


def save_llama(directory, dtype=torch.float32, **overrides):
    """Save a sharded Llama with transformers, with a tokenizer that prepends <s>."""
    directory.mkdir()
    path = write_llama2_style_tokenizer(directory.with_name("reference.json"), generate_story(0))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(path), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(directory)
    config = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    config |= {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 64}
    config |= {"vocab_size": len(tokenizer), "rope_theta": 500_000.0, "rms_norm_eps": 1e-3}
    config |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | overrides))
    model.to(dtype).save_pretrained(directory, max_shard_size="100KB")
    return directory


def update_json(path, **overrides):
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


@torch.no_grad()
def assert_matches_transformers(name, prompt, atol=1e-4):
    model = minillama.load(name, device="cpu")
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    assert model.tokenizer.encode_prompts([prompt]) == inputs.input_ids.tolist()
    torch.testing.assert_close(
        model.model(inputs.input_ids), reference(**inputs).logits, rtol=1e-4, atol=atol
    )
    ids = reference.generate(**inputs, max_new_tokens=20, do_sample=False)[0].tolist()
    greedy = SamplingOptions(temperature=0)
    sampler = Sampler(greedy, random.Random())
    generated = list(model.stream_ids(inputs.input_ids[0].tolist(), sampler, 20))
    assert generated == [
        t for t in ids[inputs.input_ids.size(1) :] if t not in model.tokenizer.stop_ids
    ]
    return model, generated


@pytest.mark.parametrize(("dtype", "tied"), [(torch.float32, False), (torch.bfloat16, True)])
def test_sharded_llama_matches_transformers_logits_and_tokens(tmp_path, dtype, tied):
    directory = save_llama(tmp_path / "llama", dtype, tie_word_embeddings=tied)
    assert len(list(directory.glob("*.safetensors"))) > 1
    model, _ = assert_matches_transformers(directory, "The fox sees the owl. The baker greets the")
    assert model.tokenizer.prefix == [0]


def test_generation_stops_at_any_eos_id(tmp_path):
    directory = save_llama(tmp_path / "llama")
    _, generated = assert_matches_transformers(directory, "The fox")
    update_json(directory / "generation_config.json", eos_token_id=[1, generated[5]])
    assert len(assert_matches_transformers(directory, "The fox")[1]) == generated.index(
        generated[5]
    )


def test_load_reads_transformers_4_config_layout(tmp_path):
    directory = save_llama(tmp_path / "llama")
    update_json(
        directory / "config.json", rope_parameters=None, rope_scaling=None, rope_theta=1234.0
    )
    update_json(
        directory / "tokenizer_config.json", eos_token={"content": "</s>", "__type": "AddedToken"}
    )
    model = minillama.load(directory)
    assert (model.model.config["rope_theta"], model.tokenizer.eos_id) == (1234, 1)


def test_load_tokenizer_from_sentencepiece_model_prepends_bos(tmp_path):
    import sentencepiece

    model = sentencepiece_model.train(
        iter(generate_story(0).split("\n")), TokenizerConfig(vocab_size=320)
    )
    (tmp_path / "tokenizer.model").write_bytes(model)
    (tmp_path / "config.json").write_text('{"eos_token_id": 3}')
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert load_tokenizer(tmp_path).encode_prompts(["The 🦙"]) == reference.encode(
        ["The 🦙"], add_bos=True
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "RoPE scaling = 'llama3'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE scaling = 'linear'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"head_dim": 16}, "head_dim"),
        ({"model_type": "qwen2"}, "qwen2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
    ],
)
def test_load_rejects_unsupported_config_and_names_the_key(
    trained_run, tmp_path, overrides, message
):
    directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    update_json(directory / "config.json", **overrides)
    with pytest.raises(UserError, match=message):
        minillama.load(directory)


def test_load_never_executes_code_or_unpickles_weights(trained_run, tmp_path):
    directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    (directory / "modeling.py").write_text("raise SystemExit('executed')")
    assert minillama.load(directory).generate("The", max_new_tokens=3)
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled weights"):
        minillama.load(directory)


@pytest.mark.parametrize("task", ["pretrain", "translate"])
def test_training_from_external_model_preserves_tokenizer(tmp_path, capsys, task):
    directory = save_llama(
        tmp_path / "llama", torch.bfloat16, vocab_size=384, max_position_embeddings=128
    )
    config = build_pairs_config(tmp_path, 300) | {
        "model": {"init": str(directory)},
        "tokenizer": {},
    }
    config["train"]["task"] = task
    result = minillama.train(config)
    losses = read_log(result.run_dir, required_key="loss")
    assert losses[-1]["loss"] < losses[0]["loss"]
    assert (result.model_dir / "tokenizer.json").read_bytes() == (
        directory / "tokenizer.json"
    ).read_bytes()
    assert AutoTokenizer.from_pretrained(result.model_dir)("fox").input_ids[0] == 0
    output = run_command(
        capsys, "prepare", "--config", write_config(config, tmp_path / "c"), "--show", 2
    )
    assert ("⟨</s>⟩⟨<s>⟩" if task == "pretrain" else "⟨</s>⟩⟧\n\n⟨<s>⟩") in output.out
    assert prepare_run(config).corpus.tokenizer.prefix == [0]


@pytest.mark.slow
def test_smollm2_matches_transformers_and_fine_tunes(smollm, tmp_path):
    model, generated = assert_matches_transformers(
        SMOLLM_REPO_ID, "The capital of France is", LOGIT_TOLERANCE
    )
    text = model.generate("The capital of France is", temperature=0, max_new_tokens=20)
    assert text == AutoTokenizer.from_pretrained(SMOLLM_REPO_ID).decode(generated)
    assert "Paris" in text

    records = [{"prompt": "Who paints the garden?", "response": "The owl, at 3 o'clock."}]
    (tmp_path / "records.json").write_text(json.dumps(records))
    config = {
        "run": {"dir": str(tmp_path / "run")},
        "model": {"init": SMOLLM_REPO_ID, "max_seq_len": 32},
        "sources": {"records": {"files": str(tmp_path / "records.json")}},
        "data": {"validation": 0},
        "train": {"task": "sft", "steps": 10, "batch_size": 1, "lr": 2e-4, "warmup_steps": 0},
    }
    model_dir = minillama.train(config).model_dir
    assert (
        minillama.load(model_dir).generate(records[0]["prompt"], temperature=0)
        == records[0]["response"]
    )
    assert_matches_transformers(model_dir, "Who paints the garden?\n", LOGIT_TOLERANCE)


def test_tokenizer_that_appends_eos_matches_transformers_after_training(tmp_path):
    directory = save_llama(tmp_path / "llama")
    definition = json.loads((directory / "tokenizer.json").read_bytes())
    processor = definition["post_processor"]
    processor["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    processor["special_tokens"]["</s>"] = {"id": "</s>", "ids": [1], "tokens": ["</s>"]}
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    config = build_pairs_config(tmp_path, 100) | {
        "model": {"init": str(directory)},
        "tokenizer": {},
    }
    assert_matches_transformers(minillama.train(config, ["train.steps=1"]).model_dir, "The fox")
