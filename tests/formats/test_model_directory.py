import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import build_tiny_model, generate_story, write_llama2_style_tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import minillama
from minillama import UserError
from minillama.formats.model_directory import load_model, save_model
from minillama.tokenizer import Tokenizer


@pytest.fixture
def model_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run / "model", tmp_path / "model")


@pytest.mark.parametrize(("kv_heads", "tied"), [(4, True), (2, False), (1, True)])
def test_saved_model_matches_transformers_logits(tmp_path, kv_heads, tied):
    # Non-default values, to detect a setting that transformers ignores.
    model = build_tiny_model(
        vocab_size=300,
        num_kv_heads=kv_heads,
        tie_embeddings=tied,
        rope_theta=500_000.0,
        norm_eps=1e-3,
    )
    save_model(tmp_path, model, Tokenizer.train([generate_story(0)], 300), {})
    reference, loading_info = AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert type(reference).__name__ == "LlamaForCausalLM"
    assert not any(loading_info.values())
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) != tied
    ids = torch.randint(300, (2, 64))
    assert_close(model(ids), reference(ids).logits, rtol=1e-4, atol=1e-4)
    assert_close(load_model(tmp_path)[0](ids), model(ids))

    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["torch_dtype"]) == (500_000, "float32")  # transformers 4


@pytest.mark.parametrize("imported", [False, True])
def test_saved_tokenizer_matches_transformers_ids(tmp_path, imported):
    if imported:
        tokenizer = Tokenizer.from_file(
            write_llama2_style_tokenizer(tmp_path / "reference.json", generate_story(0))
        )
    else:
        tokenizer = Tokenizer.train([generate_story(0)], 300)
    save_model(tmp_path, build_tiny_model(vocab_size=tokenizer.vocab_size), tokenizer, {})
    reference = AutoTokenizer.from_pretrained(tmp_path)
    for text in ["a [eos] b </s>", "The  owl , 고양이 🦙\n"]:
        ids = reference(text).input_ids
        assert ids == tokenizer.encode(text) == load_model(tmp_path)[1].encode(text)
        assert reference.eos_token_id == tokenizer.eos_id not in ids
        assert reference.decode(ids) == text


@pytest.mark.parametrize("prompt", ["The fox", "The "])
def test_greedy_text_matches_transformers(model_directory, prompt):
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    ids = AutoModelForCausalLM.from_pretrained(model_directory).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=20
    )
    actual = minillama.load(model_directory, device="cpu").generate(
        prompt, max_new_tokens=20, temperature=0
    )
    assert prompt + actual == tokenizer.decode(ids[0])


def test_start_token_is_declared_and_is_not_added_to_prompts(model_directory):
    tokenizer = load_model(model_directory)[1]
    reference = AutoTokenizer.from_pretrained(model_directory)
    assert [reference.bos_token_id] == tokenizer.empty_prompt
    assert reference("The fox").input_ids == tokenizer.encode("The fox")


def test_load_rejects_different_tokenizer_of_same_size(model_directory):
    vocab_size = load_model(model_directory)[1].vocab_size
    other_tokenizer = Tokenizer.train([generate_story(0).upper()], vocab_size)
    assert other_tokenizer.vocab_size == vocab_size
    (model_directory / "tokenizer.json").write_bytes(other_tokenizer.definition.encode())
    with pytest.raises(UserError, match="not the tokenizer that these weights were trained with"):
        minillama.load(model_directory)


def test_tokenizer_fingerprint_ignores_json_formatting(model_directory):
    path = model_directory / "tokenizer.json"
    fingerprint = load_model(model_directory)[1].fingerprint
    path.write_text(
        json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True), newline="\r\n"
    )
    assert load_model(model_directory)[1].fingerprint == fingerprint


def test_load_rejects_missing_tensor(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model_directory / "incomplete")
    (model_directory / "incomplete").replace(model_directory / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.norm\.weight"):
        minillama.load(model_directory)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_load_names_truncated_file(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:100])
    with pytest.raises(UserError, match=name.split(".")[0]):
        minillama.load(model_directory)


def test_load_rejects_newer_format_version(model_directory):
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | {"format_version": 999}))
    with pytest.raises(UserError, match="Upgrade"):
        minillama.load(model_directory)
