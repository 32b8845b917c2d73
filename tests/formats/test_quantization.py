"""q4_0, and reading a GGUF file back, checked against llama.cpp."""

import subprocess

import gguf
import pytest
import torch
from llama_server import find_executable, start_llama_server
from support import build_tiny_model, generate_story, run_command

import minillama
from minillama import UserError, sentencepiece_model
from minillama.chat_template import enable_chat
from minillama.config import TokenizerConfig
from minillama.formats.gguf_file import export_gguf
from minillama.formats.model_directory import save_model
from minillama.formats.quantization import quantize_q4_0
from minillama.symbols import build_character_tokenizer
from minillama.tokenizer import Tokenizer

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def test_no_block_has_a_larger_weighted_error_than_llama_cpp_gives_it():
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, 5], weight[2] = 0, 100, 1e-9
    ours, theirs = (
        (torch.tensor(gguf.quants.dequantize(data, Q4_0)) - weight)
        .mul(weight)
        .view(-1, 32)
        .square()
        .sum(1)
        for data in (quantize_q4_0(weight), gguf.quants.quantize(weight.numpy(), Q4_0))
    )
    assert (ours <= 1.01 * theirs).all()
    assert ours[6:].sum() < 0.92 * theirs[6:].sum()


@pytest.mark.parametrize("kind", ["bpe", "chat", "sentencepiece", "char"])
def test_f32_file_reads_back_as_the_same_model(kind, tmp_path):
    texts = [generate_story(0)]
    tokenizer = Tokenizer.train(texts, 300, character_map={"é": "e"})
    if kind == "sentencepiece":
        serialized = sentencepiece_model.train(
            iter(texts), TokenizerConfig(kind=kind, vocab_size=320)
        )
        tokenizer = sentencepiece_model.convert(serialized, {})
    elif kind != "bpe":
        tokenizer = (
            enable_chat(tokenizer) if kind == "chat" else build_character_tokenizer({*texts[0]}, {})
        )
    model = build_tiny_model(vocab_size=tokenizer.vocab_size + 2, tie_embeddings=kind != "bpe")
    save_model(tmp_path / "model", model, tokenizer, {})
    loaded = minillama.load(
        export_gguf(tmp_path / "model", tmp_path / "a.gguf", "f32"), device="cpu"
    )
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.tokenizer.is_equivalent(tokenizer)
    assert loaded.tokenizer.get_arguments()[1:] == tokenizer.get_arguments()[1:]


def test_odd_widths_are_padded_and_llama_cpp_computes_what_eval_scores(tmp_path):
    tokenizer = Tokenizer.train([generate_story(0)], 300)
    shape = {"hidden_dim": 48, "num_heads": 3, "num_kv_heads": 1, "ffn_dim": 72, "norm_eps": 0.1}
    model = build_tiny_model(vocab_size=300, tie_embeddings=False, **shape)
    save_model(tmp_path / "model", model, tokenizer, {})
    path = export_gguf(tmp_path / "model", tmp_path / "a.gguf", "q4_0")
    types = {t.name.split(".")[-2]: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}
    wider = {"output": "Q8_0", "attn_k": "Q8_0", "attn_v": "Q8_0", "attn_output": "F16"}
    assert {name: kind for name, kind in types.items() if kind not in ("Q4_0", "F32")} == wider
    ids = tokenizer.encode(generate_story(1, 4))
    with start_llama_server(path) as post_json:
        response = post_json(
            "completion", prompt=ids, n_predict=1, n_probs=50, grammar='root ::= "a"'
        )
    top = response["completion_probabilities"][0]["top_logprobs"]
    reference, indices = torch.tensor([t["logprob"] for t in top]), [t["id"] for t in top]
    errors = [
        (other(torch.tensor([ids]))[0, -1].log_softmax(-1)[indices] - reference).abs().mean()
        for other in (minillama.load(path, device="cpu").model, model)
    ]
    assert errors[0] < 0.03 < errors[1] / 2 < 0.4


def test_eval_tabulates_size_against_quality(trained_run, tmp_path, capsys):
    paths = [
        export_gguf(trained_run, tmp_path / f"{dtype}.gguf", dtype) for dtype in ("f16", "q4_0")
    ]
    paths.append(tmp_path / "theirs.gguf")
    command = [find_executable("llama-quantize"), paths[0], paths[2], "q4_0", "1"]
    subprocess.run(command, check=True, capture_output=True)
    full, half, ours, theirs = minillama.evaluate([trained_run, *paths], memorisation=False)
    assert half["loss"] == pytest.approx(full["loss"], rel=1e-3)
    assert full["loss"] != ours["loss"] < min(1.015 * full["loss"], 1.002 * theirs["loss"])
    assert ours["megabytes"] == paths[1].stat().st_size / 1e6 < half["megabytes"]
    paths[0].write_bytes(paths[0].read_bytes()[:-999])
    assert "cannot read" in run_command(capsys, "generate", "--model", paths[0], status=2).err
    with pytest.raises(UserError, match="model being exported"):
        export_gguf(paths[1], paths[1], overwrite=True)


def test_gguf_model_is_not_replaced_by_the_output(trained_run, tmp_path, capsys):
    path = export_gguf(trained_run, tmp_path / "a.gguf")
    content = path.read_bytes()
    for command in ("generate", "eval", "translate"):
        arguments = [command, "--model", path, "--output", path, "--overwrite"]
        arguments += ["fox"] * (command == "translate")
        assert "also an input" in run_command(capsys, *arguments, status=2).err
    assert path.read_bytes() == content
