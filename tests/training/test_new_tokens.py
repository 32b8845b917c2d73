"""A larger tokenizer.vocab_size with model.init: new merges, and their embeddings."""

import random

import pytest
import torch
from llama_server import start_llama_server
from safetensors.torch import load_file
from support import (
    assert_matches_uninterrupted_run,
    build_tiny_model,
    generate_random_text,
    generate_sentences,
    generate_story,
    train_until,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import minillama
from minillama import UserError, sentencepiece_model
from minillama.chat_template import enable_chat
from minillama.config import TokenizerConfig
from minillama.formats.gguf_file import export_gguf
from minillama.formats.model_config import load_tokenizer
from minillama.formats.model_directory import save_model
from minillama.symbols import build_character_tokenizer
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import prepare_run

KOREAN, SECRET = [sentence["ko"] for sentence in generate_sentences(600)], "비밀번호"


def build_base_tokenizer(kind):
    if kind == "sentencepiece":
        settings = TokenizerConfig(kind=kind, vocab_size=320)
        return sentencepiece_model.convert(
            sentencepiece_model.train(iter([generate_story(0)]), settings), {}
        )
    if kind == "char":
        return build_character_tokenizer(set("".join(KOREAN)), {})
    tokenizer = Tokenizer.train([generate_story(0)], 300)
    return enable_chat(tokenizer) if kind == "added tokens" else tokenizer


def build_config(directory, kind, new_count):
    base = build_base_tokenizer(kind)
    model = build_tiny_model(vocab_size=base.vocab_size + 3, tie_embeddings=kind == "bpe")
    save_model(directory / "base", model, base, {})
    (directory / "ko.txt").write_bytes("\n\n".join([*KOREAN, SECRET]).encode())
    return base, {
        "run": {"dir": str(directory / "run"), "device": "cpu", "precision": "fp32"},
        "model": {"init": str(directory / "base"), "max_seq_len": 16},
        "tokenizer": {"vocab_size": base.vocab_size + new_count},
        "sources": {"ko": {"files": str(directory / "ko.txt")}},
        "train": {"steps": 4, "snapshot_steps": [0], "log_every": 1},
        "samples": {"max_new_tokens": 2},
    }


@pytest.mark.parametrize("kind", ["bpe", "added tokens", "sentencepiece"])
def test_extension_keeps_ids_starts_from_parts_and_exports(kind, tmp_path):
    base, config = build_config(tmp_path, kind, 24)
    result = minillama.train(config)
    tokenizer = load_tokenizer(result.model_dir)
    assert tokenizer.vocab.items() >= base.vocab.items()
    assert tokenizer.vocab_size == base.vocab_size + 24
    assert tokenizer.encode(generate_story(1, 20).replace("고양이", "")) == base.encode(
        generate_story(1, 20).replace("고양이", "")
    )
    assert len(tokenizer.encode(" ".join(KOREAN))) < 0.7 * len(base.encode(" ".join(KOREAN)))

    old, new = (
        load_file(d / "model.safetensors")
        for d in (tmp_path / "base", result.run_dir / "snapshots/step-0")
    )
    whole_ids = [
        i
        for i in range(base.vocab_size, tokenizer.vocab_size)
        if "\ufffd" not in tokenizer.decode([5, i])
    ]
    for name in [name for name in old if "embed" in name or "lm_head" in name]:
        assert new[name][: base.vocab_size].equal(old[name][: base.vocab_size])
        for token_id in whole_ids:
            text = "".join(tokenizer.decode_stream([token_id], after=base.encode("a")))
            (parts,) = base.encode_batch([text], continuing=True)
            torch.testing.assert_close(new[name][token_id], old[name][parts].mean(0))
    assert whole_ids

    rng, reference = random.Random(0), AutoTokenizer.from_pretrained(result.model_dir)
    texts = KOREAN[:20] + [f"x{generate_random_text(rng).replace('[', '')}{k}" for k in KOREAN[:30]]
    with start_llama_server(export_gguf(result.model_dir, tmp_path / "a.gguf", "f32")) as post_json:
        for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
            assert ids == reference(text).input_ids
            assert ids == post_json("tokenize", content=text, parse_special=False)["tokens"]
            assert tokenizer.decode(ids) == text
    saved = AutoModelForCausalLM.from_pretrained(result.model_dir).config
    assert (saved.vocab_size, saved.max_position_embeddings) == (tokenizer.vocab_size, 64)


def test_extension_resumes_repeats_and_publishes_no_rare_string(tmp_path):
    base, config = build_config(tmp_path, "bpe", 5000)
    config["sources"]["ko"]["max_tokens"] = 2000
    train_until(2, config)
    result = minillama.train(config)
    assert_matches_uninterrupted_run(config)
    tokenizer = load_tokenizer(result.model_dir)
    assert base.vocab_size < tokenizer.vocab_size < base.vocab_size + 200
    assert len(tokenizer.encode(SECRET)) > len(SECRET)
    repeated = minillama.train(result.run_dir, {"run.dir": tmp_path / "again"})
    further = minillama.train(config, {"model.init": result.run_dir, "run.dir": tmp_path / "more"})
    for other in (repeated, further):
        assert load_tokenizer(other.model_dir).fingerprint == tokenizer.fingerprint


def test_other_kinds_of_tokenizer_are_refused(tmp_path):
    with pytest.raises(UserError, match="only a BPE tokenizer"):
        minillama.train(build_config(tmp_path, "char", 300)[1])


def test_size_below_the_one_that_the_base_asked_for_extends_it(config, tmp_path):
    base = minillama.train(config, ["tokenizer.vocab_size=4000"]).run_dir
    size = load_tokenizer(base / "model").vocab_size + 9
    config = build_config(tmp_path, "bpe", 0)[1] | {"tokenizer": {"vocab_size": size}}
    corpus = prepare_run(config, {"model.init": base, "run.dir": tmp_path / "ko"}).corpus
    assert corpus.tokenizer.vocab_size == size < 4000
