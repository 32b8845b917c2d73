"""Invalid sizes, types and settings in a model directory's JSON files."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import build_tiny_model, generate_story, run_command
from transformers import AutoModelForCausalLM

import minillama
from minillama import UserError
from minillama.formats.model_config import (
    load_tokenizer,
    read_json_object,
    read_model_config,
    read_template,
)
from minillama.formats.model_directory import load_model, save_model
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer

INDEX_FILE = "model.safetensors.index.json"
SETTINGS_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", INDEX_FILE]
LONG_TEXT = "x" * 10_000


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    splitting = {"validation": 0.1, "test": 0.0, "pivot": None, "character_map": {"a": "b"}}
    metadata = {
        "prompt_template": {"task": "sft", "text": "{prompt}\n"},
        "training_data": {"splitting": splitting},
    }
    model, tokenizer = build_tiny_model(vocab_size=300), Tokenizer.train([generate_story(0)], 300)
    save_model(directory, model, tokenizer, {"step": 1}, metadata)
    (directory / "model.safetensors").rename(directory / "model-1.safetensors")
    weight_map = {"model.norm.weight": "model-1.safetensors"}
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    return directory


@pytest.fixture
def directory(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "model")


def update_json(path, **overrides):
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def assert_refused(directory, message):
    with pytest.raises(UserError, match=message) as raised:
        load_model(directory)
    assert len(str(raised.value).replace(str(directory), "")) < 400


@pytest.fixture
def forbid_allocation(monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail("a model was built")

    monkeypatch.setattr(TextGenerationModel, "__init__", fail)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_position_embeddings": 20_000_000}, "max_position_embeddings = 20000000.*1048576"),
        ({"num_hidden_layers": 1_000_000}, "num_hidden_layers = 1000000.*4096"),
        ({"num_hidden_layers": 2000}, "num_hidden_layers is 2,000, but they have 2 layers"),
        ({"num_hidden_layers": 1}, "num_hidden_layers is 1, but they have 2 layers"),
        ({"vocab_size": 10**9}, r"embed_tokens.*\(300, 64\).*vocab_size"),
        ({"hidden_size": 2**30}, "hidden_size"),
        ({"intermediate_size": 10**9}, "intermediate_size"),
        ({"num_key_value_heads": 10**9}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"tie_word_embeddings": False}, "no lm_head.weight"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps = nan"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"rope_scaling": "linear"}, "rope_scaling = 'linear'"),
        ({"training_state": []}, r"training_state = \[\]: should be a valid dictionary$"),
        ({"training_data": {"splitting": {"validation": "1%"}}}, "splitting.validation = '1%'"),
        ({"eos_token_id": "1"}, "config.json has eos_token_id = '1'"),
        ({"is_causal": False}, "is_causal = False"),
        ({"is_causal": None}, "is_causal = None"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = 'sliding_"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        ({"attention_chunk_size": 8}, "attention_chunk_size = 8"),
        ({"kv_sharing_modes": ["store", "reuse"]}, "kv_sharing_modes"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ({"rope_parameters": {"hidden_act": "silu"}, "hidden_act": "gelu"}, "hidden_act"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
    ],
)
def test_invalid_config_is_refused_before_allocation(
    directory, forbid_allocation, overrides, message
):
    update_json(directory / "config.json", **overrides)
    assert_refused(directory, message)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_seq_len": 20_000_000}, "model_config.max_seq_len = 20000000"),
        ({"max_seq_len": 2**20, "num_heads": 1}, "model_config.max_seq_len.*at most 262,144"),
        ({"num_layers": 1_000_000}, "model_config.num_layers = 1000000"),
        ({"ffn_dim": 10**9}, "model_config gives about .* parameters"),
        ({"hidden_dim": "64"}, "model_config.hidden_dim = '64'"),
    ],
)
def test_invalid_edited_config_is_refused_before_allocation(
    directory, forbid_allocation, overrides, message
):
    arguments = read_model_config(directory) | overrides
    update_json(directory / "config.json", model_type="minillama", model_config=arguments)
    assert_refused(directory, message)


@torch.no_grad()
def test_settings_of_a_plain_llama_load_and_match_transformers(tmp_path):
    tokenizer = Tokenizer.train([generate_story(0)], 300)
    save_model(tmp_path, build_tiny_model(vocab_size=300), tokenizer, {})
    settings = {"hidden_act": "swish", "is_causal": True, "per_layer_config": {}}
    settings |= {"layer_types": ["full_attention"] * 2, "sliding_window": 8}
    update_json(tmp_path / "config.json", **settings, max_position_embeddings=131_072)
    model, ids = load_model(tmp_path)[0], torch.arange(2, 32)[None]
    assert model.max_seq_len == 131_072
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    cache = reference(ids[:, :-1]).past_key_values  # which would apply the window
    expected = reference(ids[:, -1:], None, None, cache).logits
    torch.testing.assert_close(model(ids)[:, -1:], expected, rtol=1e-4, atol=1e-4)


def test_unexpected_and_integer_tensors_give_short_errors(directory):
    path = directory / "model-1.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {f"extra.{index}": torch.zeros(1) for index in range(500)}, path)
    assert_refused(directory, "Unexpected.*extra")
    save_file(weights | {"model.norm.weight": torch.ones(64, dtype=torch.int8)}, path)
    assert_refused(directory, "model.norm.weight has dtype I8")
    path.unlink()
    assert_refused(directory, f"{INDEX_FILE} lists .*model-1.safetensors")


def list_keys(node):
    """Return (container, key) for every value in a JSON document."""
    keys = node if isinstance(node, dict) else range(len(node) if isinstance(node, list) else 0)
    return [pair for key in keys for pair in [(node, key), *list_keys(node[key])]]


@pytest.mark.parametrize("name", SETTINGS_FILES)
def test_value_of_any_type_is_accepted_or_gives_short_error(directory, name):
    values = [None, True, -1, 0, 1.5, 10**400, "", "\0", "\ud800", LONG_TEXT, [], [[1]]]
    values += [[LONG_TEXT], {}, {LONG_TEXT: [1]}, {"content": 1}]
    rng, messages = random.Random(0), []
    document = json.loads((directory / name).read_text())
    pairs = list_keys(document)
    for container, key in pairs:
        original = container[key]
        for container[key] in rng.sample(values, min(len(values), 200 // len(pairs))):
            (directory / name).write_text(json.dumps(document))
            try:
                for read_directory in (read_model_config, read_template, load_tokenizer):
                    read_directory(directory)
            except UserError as error:
                messages.append(str(error).replace(str(directory), ""))
        container[key] = original
    assert 0 < max(map(len, messages)) < 400


@pytest.mark.parametrize("depth", [500, 200_000])
@pytest.mark.parametrize("name", [*SETTINGS_FILES, "tokenizer.json"])
def test_deeply_nested_json_gives_short_error(directory, capsys, name, depth):
    (directory / name).write_text(f'{{"model": {"[" * depth}{"]" * depth}}}')
    message = run_command(capsys, "generate", "--model", directory, status=2).err
    assert name.removesuffix(".json") in message
    assert len(message.replace(str(directory), "")) < 300


def test_read_json_object_separates_io_errors_from_invalid_content(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"run\.json"):
        read_json_object(tmp_path / "run.json")
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(UserError, match=r"run\.json"):
        read_json_object(tmp_path / "run.json")


def test_tokenizer_json_with_bom_loads_and_one_that_panics_is_refused(directory):
    path, fingerprint = directory / "tokenizer.json", load_tokenizer(directory).fingerprint
    definition = json.loads(path.read_bytes())
    path.write_text(json.dumps(definition), "utf-8-sig")
    assert load_tokenizer(directory).fingerprint == fingerprint
    definition["model"]["continuing_subword_prefix"] = "longer than any merge"
    path.write_text(json.dumps(definition))
    assert_refused(directory, "cannot load the tokenizer")


def test_unknown_eos_token_is_named(directory):
    update_json(directory / "tokenizer_config.json", eos_token="<end>")
    with pytest.raises(UserError, match="eos_token '<end>' is not in the vocabulary"):
        minillama.load(directory)
