import random
import re

import pytest
import torch
from support import (
    assert_matches_uninterrupted_run,
    build_tiny_model,
    decode_documents,
    train_until,
)
from transformers import AutoTokenizer

import minillama
from minillama import UserError
from minillama.config_loading import load_config
from minillama.data import tokenization
from minillama.formats.model_directory import save_model
from minillama.training.preparation import prepare_run

MOVES = [f"{piece}{file}{rank}" for piece in ("", "N") for file in "abcd" for rank in "1234"]
MOVES += ["O-O", "O-O-O", "Na1+"]
SMILES = ["C", "Cl", "Br", "c", "N", "O", "[nH]", "[S]", "[C@@H]", "(", ")", "=", "#", "1", "%10"]
CODONS = [a + b + c for a in "ACGT" for b in "ACGT" for c in "ACGT"]
CASES = {"chess": (MOVES, " "), "smiles": (SMILES, ""), "codons": (CODONS, "")}


def generate_lines(symbols, separator, seed=0, count=150):
    rng = random.Random(seed)
    return "".join(separator.join(rng.choices(symbols, k=12)) + "\n" for _ in range(count))


@pytest.fixture
def write_case(config, text_file, tmp_path):
    def write_case(symbols, separator):
        text_file.write_bytes(generate_lines(symbols, separator).encode())
        (path := tmp_path / "vocab.txt").write_bytes("\n".join(symbols).encode())
        config["tokenizer"], config["samples"] = {"path": str(path)}, {"max_new_tokens": 2}
        return path

    return write_case


@pytest.mark.slow
@pytest.mark.parametrize("case", ["char", "chess"])
def test_run_resumes_generates_scores_and_evaluates(config, write_case, tmp_path, case):
    write_case(MOVES, " ")
    if case == "char":
        config["tokenizer"] = {"kind": "char"}
    config["train"]["steps"] = 4
    train_until(2, config)
    run = minillama.train(config).run_dir
    assert_matches_uninterrupted_run(config)
    model, text = minillama.load(run, device="cpu"), "a1 Na1+\nO-O b2\n"
    expected = list(text) if case == "char" else ["a1", " Na1+", "\n", "O-O", " b2", "\n"]
    assert model.score(text).tokens == expected
    generated = model.generate("a1", seed=0, max_new_tokens=30)
    assert generated
    assert set(generated) <= set(" \n".join(MOVES))
    assert case == "char" or set(f"a1{generated}".split()) <= set(MOVES)
    (tmp_path / "test.txt").write_bytes(text.encode())
    scores = minillama.evaluate(run, text=str(tmp_path / "test.txt"))
    assert scores["tokens"] == len(expected)
    assert scores["loss"] == pytest.approx(-model.score(text).log_likelihood / len(expected))
    assert minillama.evaluate(run, memorisation=False)["bits_per_byte"] > 0


@pytest.mark.parametrize("case", ["char", *CASES])
def test_symbols_round_trip_and_match_transformers(config, write_case, tmp_path, case):
    symbols, separator = CASES.get(case) or (list("aé 한🦙[eos]"), "")
    write_case(symbols, separator)
    if case == "char":
        config["tokenizer"] = {"kind": "char"}
    tokenizer = prepare_run(config).corpus.tokenizer
    assert tokenizer.vocab_size == len(set(symbols)) + (5 if case in ("smiles", "codons") else 4)
    pattern = "|".join(map(re.escape, sorted([*symbols, "\n"], key=len, reverse=True)))
    texts = [generate_lines(symbols, separator, seed, 3) for seed in range(20)]
    for text in texts:
        ids = tokenizer.encode(text)
        assert ids == [tokenizer.vocab[symbol] for symbol in re.findall(pattern, text)]
        assert tokenizer.decode(ids) == "".join(tokenizer.decode_stream(ids)) == text
    texts += ["[eos] [pad] жж  C a1\t?"]
    assert not {tokenizer.eos_id, tokenizer.pad_id} & set(tokenizer.encode(texts[-1]))
    with torch.random.fork_rng():
        model = build_tiny_model(vocab_size=tokenizer.vocab_size)
    save_model(tmp_path / "model", model, tokenizer, {})
    reference = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert reference(texts).input_ids == tokenizer.encode_batch(texts)
    assert reference.decode(tokenizer.encode(texts[0])) == texts[0]


def test_char_vocabulary_has_held_out_and_template_characters(config, text_file, tmp_path, capsys):
    (tmp_path / "held-out.txt").write_bytes("zoë\n".encode())
    text_file.write_bytes("".join(map(chr, range(0x4E00, 0x5000))).encode())
    config["tokenizer"]["kind"] = "char"
    config["sources"]["story"]["validation_files"] = str(tmp_path / "held-out.txt")
    assert decode_documents(prepare_run(config).corpus, split="validation") == ["zoë\n"]
    assert "vocabulary has 519; tokenizer.vocab_size does not limit" in capsys.readouterr().err
    (tmp_path / "pairs.tsv").write_bytes(b"ab\tba\n")
    config["sources"] = {"s": {"files": str(tmp_path / "pairs.tsv"), "languages": ["en", "ro"]}}
    settings = load_config(config, ["train.task=translate", "model.init=base"])
    assert set("en-ro\n") <= tokenization.train_character_tokenizer(settings, []).vocab.keys()


@pytest.mark.parametrize(
    "content", ["\ufeffCl\r\nC\r\n#\r\n", "Cl  \n\n\tC\nCl\n#\n\n", "Cl\rC\r#", "Cl\nC\n#\n \n"]
)
def test_symbol_list_is_read_as_editors_save_it(config, write_case, content):
    write_case(["Cl", "C", "#"], "").write_bytes(content.encode())
    assert prepare_run(config).corpus.tokenizer.encode("ClC#") == [0, 1, 2]


def test_symbol_list_keeps_its_own_special_tokens(config, write_case):
    write_case(["A", "B"], "").write_bytes(b"[PAD]\n<unk>\n</s>\nA\nB\nEND\n")
    tokenizer = prepare_run(config).corpus.tokenizer
    assert (tokenizer.pad_id, tokenizer.unknown_id, tokenizer.eos_id) == (0, 1, 2)
    assert prepare_run(config, ["tokenizer.eos_token=END"]).corpus.tokenizer.eos_id == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n\n", "lists no symbols"), (b"a\nb 12", "line 2"), ("a".encode("utf-16"), "UTF-8")],
)
def test_invalid_symbol_list_is_refused(config, write_case, content, message):
    write_case(["a"], "").write_bytes(content)
    with pytest.raises(UserError, match=rf"(?s)vocab\.txt.*{message}"):
        prepare_run(config)


def test_space_is_a_token_if_words_join_symbols(config, write_case, text_file):
    write_case(["C", "Cl", "O"], "")
    text_file.write_bytes(text := generate_lines(["C", "CCl", "OC"], " ").encode())
    assert decode_documents(prepare_run(config, ["data.validation=0"]).corpus) == [text.decode()]


def test_long_sequence_keeps_its_reading_frame(config, write_case, text_file, monkeypatch):
    write_case(CODONS, "")
    codons = random.Random(0).choices(CODONS, k=3000)
    text_file.write_bytes("".join([*codons, "\n"]).encode())
    monkeypatch.setattr(tokenization, "BATCH_CHARS", 1000)
    monkeypatch.setattr(tokenization, "_FRAGMENT_CHARS", 200)
    corpus = prepare_run(config, ["data.validation=0"]).corpus
    expected = list(map(CODONS.index, codons))
    assert corpus.parts["train"][0].ids[1:-1].tolist() == expected
    assert tokenization.encode_document("".join(codons), corpus.tokenizer)[0].tolist() == expected


def test_resume_refuses_changed_symbol_list(config, write_case):
    path = write_case(MOVES, " ")
    train_until(1, config)
    path.write_text("\n".join(reversed(MOVES)))
    with pytest.raises(UserError, match="is not the tokenizer"):
        minillama.train(config)


@pytest.mark.parametrize(
    ("case", "reason"), [("chess", "whole words"), ("codons", "overlap"), ("smiles", None)]
)
def test_unsupported_gguf_export_is_reported_before_training(
    config, write_case, capsys, case, reason
):
    write_case(*CASES[case])
    prepare_run(config)
    messages = capsys.readouterr().err
    assert re.search(f"exported to GGUF.*{reason}", messages) if reason else "GGUF" not in messages
