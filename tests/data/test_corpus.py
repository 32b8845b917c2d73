import pytest
from data.helpers import prepare_with_overrides
from support import decode_documents, prepare_sources

from minillama import UserError


def test_empty_training_split_error_lists_removal_reasons(write_records, tmp_path):
    source = {"files": write_records("a.txt", ["a", "b"]), "document": "line", "min_chars": 5}
    with pytest.raises(UserError, match="of 2 read, 2 too_short"):
        prepare_sources(tmp_path, {"s": source})


def test_validation_text_excluded_from_training_and_tokenizer(config, text_file):
    # Each paragraph is one passage, which repeats a unique word.
    words = [f"{a}{b}{a}{b}" for a in "abcdef" for b in "uvwxyz"]
    text_file.write_text("".join(f" {word}" * 420 + "\n\n" for word in words) + "end " * 1200)
    corpus = prepare_with_overrides(config, "data.validation=0.3", "tokenizer.vocab_size=2000")
    validation_words = {
        word for word in words if word in "".join(decode_documents(corpus, split="validation"))
    }
    training_text = corpus.tokenizer.decode(corpus.parts["train"][0].ids.tolist())
    assert 0 < len(validation_words) < len(words)
    for word in words:
        assert (
            (word in training_text)
            == (len(corpus.tokenizer.encode(f" {word}")) == 1)
            == (word not in validation_words)
        )


def test_small_corpus_reduces_vocab_size_and_logs_note(config, capsys):
    size = prepare_with_overrides(config, "tokenizer.vocab_size=5000").tokenizer.vocab_size
    assert size < 500
    assert f"the vocabulary has {size} tokens" in capsys.readouterr().err


def test_blank_files_raise_error(config, text_file):
    text_file.write_text(" \n\n")
    with pytest.raises(UserError, match="contain no text"):
        prepare_with_overrides(config)
