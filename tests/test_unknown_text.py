import math
import random

import pytest
import tokenizers
from support import build_tiny_model, train_until
from tokenizers import models, pre_tokenizers

import minillama
from minillama import UserError, unknown_text
from minillama.formats.model_directory import save_model
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import prepare_run

VOCAB = {symbol: index for index, symbol in enumerate(["[eos]", "a", "b", "[UNK]"])}
SCORES = [(symbol, -1.0) for symbol in VOCAB]
MODELS = {
    "word-level": lambda: models.WordLevel(VOCAB, "[UNK]"),
    "word-piece": lambda: models.WordPiece(VOCAB, unk_token="[UNK]"),
    "unigram": lambda: models.Unigram(SCORES, 3),
    "bpe": lambda: models.BPE(VOCAB, [], unk_token="[UNK]"),
    "bpe-omitting": lambda: models.BPE(VOCAB, []),
    "byte-level-omitting": lambda: models.BPE(VOCAB | {"Ġ": 4, "Ċ": 5, "Ð": 6}, []),  # Ð: half of ж
}
FAILING_MODELS = {
    "word-level-failing": lambda: models.WordLevel(VOCAB),
    "unigram-failing": lambda: models.Unigram(SCORES),
    "bpe-failing": lambda: models.BPE(VOCAB, [], unk_token="<missing>"),
}


def write_tokenizer(path, kind):
    backend = tokenizers.Tokenizer((MODELS | FAILING_MODELS)[kind]())
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if kind.startswith("byte-level"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.save(str(path / "tokenizer.json"))
    return str(path / "tokenizer.json")


def generate_text(**unknown_counts):
    words = random.Random(0).choices("ab", k=2000)
    words += [symbol for symbol, count in unknown_counts.items() for _ in range(count)]
    random.Random(1).shuffle(words)
    return " ".join(words).encode()


@pytest.mark.parametrize("kind", [*MODELS, *FAILING_MODELS])
def test_common_unknown_symbols_are_refused_by_name(config, text_file, tmp_path, kind):
    text_file.write_bytes(generate_text(x=100, ж=300))
    config["tokenizer"] = {"path": write_tokenizer(tmp_path, kind)}
    with pytest.raises(UserError, match=r"no token for.* 'ж' \(300\), 'x' \(100\)"):
        minillama.train(config, ["data.validation=0"])


@pytest.mark.parametrize("kind", MODELS)
def test_rare_unknown_symbols_are_counted(config, text_file, tmp_path, capsys, kind):
    text_file.write_bytes(generate_text(ж=3))
    config["tokenizer"] = {"path": write_tokenizer(tmp_path, kind)}
    assert prepare_run(config, ["data.validation=0"]).summary["languages"][0]["unknown"] == 3
    assert "note: the tokenizer has no token for 6 bytes" in capsys.readouterr().err


@pytest.mark.parametrize("kind", MODELS)
def test_scores_include_cost_of_unknown_text(tmp_path, capsys, kind):
    write_tokenizer(tmp_path, kind)
    save_model(tmp_path / "m", build_tiny_model(), Tokenizer.from_file(tmp_path), {})
    (path := tmp_path / "text.txt").write_bytes("a ж b".encode())
    scores = minillama.evaluate(tmp_path / "m", text=str(path))
    bits = scores["loss"] * scores["tokens"] / math.log(2) + 24
    assert scores["bits_per_byte"] == pytest.approx(bits / 6)
    model = minillama.load(tmp_path / "m")
    score = model.score("a ж b")
    assert score.log_likelihood == pytest.approx(sum(score.log_probs))
    assert score.log_likelihood == pytest.approx(-bits * math.log(2))
    if "omitting" not in kind:
        assert list(map(str.strip, score.tokens)) == ["a", "ж", "b"]
    if kind == "word-level":
        assert "".join(score.tokens) == "a ж b"
        assert "".join(model.score("ж b").tokens) == "ж b"
    assert model.score("x").log_likelihood <= -16 * math.log(2)
    path.write_bytes(generate_text(ж=300))
    with pytest.raises(UserError, match=r"text\.txt.*'ж' \(300\)"):
        minillama.evaluate(tmp_path / "m", text=str(path))
    capsys.readouterr()
    model.tokenizer.encode_prompts(["a ж"])
    model.generate("ж", max_new_tokens=0)
    assert capsys.readouterr().err.count("no token for 'ж'") == 1


def test_run_begun_with_common_unknown_symbols_resumes(config, text_file, tmp_path, capsys):
    text_file.write_bytes(generate_text(x=300))
    config["tokenizer"] = {"path": write_tokenizer(tmp_path, "word-level")}
    config["train"]["steps"] = 3
    with pytest.MonkeyPatch.context() as patch:  # as earlier releases did
        patch.setattr(unknown_text, "is_rare", lambda *_: True)
        train_until(1, config)
    assert minillama.train(config).steps == 3
    assert "warning: the tokenizer has no token for 2" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["word-level", "bpe-omitting"])
def test_held_out_scores_include_cost_of_unknown_text(config, text_file, tmp_path, kind):
    text_file.write_bytes(" ".join(random.Random(2).choices("ab", k=2000)).encode())
    (tmp_path / "held-out.txt").write_bytes(held_out := generate_text(ж=2) + b"\n")
    config["sources"]["story"]["validation_files"] = str(tmp_path / "held-out.txt")
    config["tokenizer"] = {"path": write_tokenizer(tmp_path, kind)}
    result = minillama.train(config, ["train.steps=2", "data.validation=0"])
    scores = minillama.evaluate(result.run_dir, memorisation=False)
    expected = (scores["loss"] * scores["tokens"] / math.log(2) + 48) / len(held_out)
    assert scores["bits_per_byte"] == pytest.approx(expected)
    assert result.best["val_bits_per_byte"] == pytest.approx(expected)
