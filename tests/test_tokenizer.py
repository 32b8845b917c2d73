import random
import unicodedata

import pytest
import tokenizers
from support import generate_random_text, generate_story, write_llama2_style_tokenizer

from minillama import UserError
from minillama.tokenizer import SPLIT_PATTERNS, Tokenizer


@pytest.fixture(params=["qwen35", "gpt-2", "llama2"])
def tokenizer(request, tmp_path):
    ascii_text = generate_story(0).encode("ascii", "ignore").decode()
    if request.param == "llama2":
        return Tokenizer.from_file(write_llama2_style_tokenizer(tmp_path / "t.json", ascii_text))
    return Tokenizer.train([ascii_text, "[eos] [pad]" * 500], 320, request.param)


def test_unseen_text_round_trips_without_special_tokens(tokenizer):
    rng = random.Random(0)
    for text in ["a [eos] b", *(generate_random_text(rng) for _ in range(200))]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert not {tokenizer.eos_id, tokenizer.pad_id} & set(ids)


def test_decode_stream_concatenates_to_original_text(tokenizer):
    rng = random.Random(1)
    for _ in range(200):
        prompt, text = generate_random_text(rng, 3), generate_random_text(rng)
        (ids,) = tokenizer.encode_batch([text], continuing=True)
        pieces = list(tokenizer.decode_stream(ids, after=tokenizer.encode(prompt)))
        assert "".join(pieces) == text


def test_decode_stream_yields_each_character_when_complete(tokenizer):
    assert list(tokenizer.decode_stream(tokenizer.encode("안녕🦙"))) == ["안", "녕", "🦙"]


def test_decode_stream_matches_decode_for_random_ids():
    tokenizer, rng = Tokenizer.train([generate_story(0)], 320), random.Random(2)
    for _ in range(300):
        ids = rng.choices(range(tokenizer.vocab_size), k=20)
        assert "".join(tokenizer.decode_stream(ids)) == tokenizer.decode(ids)


def test_nfc_and_nfd_encode_to_same_ids():
    tokenizer, text = Tokenizer.train([generate_story(0)], 320), "한국어 Việt"
    assert tokenizer.encode(unicodedata.normalize("NFD", text)) == tokenizer.encode(text)


@pytest.mark.parametrize("word", ["ភាសាខ្មែរ", "हिन्दी"])
def test_pre_tokenizer_keeps_combining_marks_in_words(word):
    assert len(Tokenizer.train([word] * 10, 400).encode(word)) == 1


def test_split_patterns_match_reference_implementations():
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    assert SPLIT_PATTERNS["qwen35"] == PRETOKENIZE_REGEX
    splitter = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(SPLIT_PATTERNS["gpt-2"]), "isolated"
    )
    built_in = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = generate_random_text(random.Random(0), 2000)
    spans = [[span for _, span in split.pre_tokenize_str(text)] for split in (splitter, built_in)]
    assert spans[0] == spans[1]


def test_external_tokenizer_eos_token_is_found_or_added(tmp_path):
    path = write_llama2_style_tokenizer(tmp_path / "tokenizer.json", generate_story(0))
    assert Tokenizer.from_file(tmp_path).eos_token == "</s>"
    assert Tokenizer.from_file(path, "<s>").eos_id == 0
    with pytest.raises(UserError, match="has no token '<end>'"):
        Tokenizer.from_file(path, "<end>")
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, [])).save(str(path))
    assert Tokenizer.from_file(path).eos_id == 2


def test_invalid_tokenizer_file_error_reports_path(text_file):
    with pytest.raises(UserError, match=r"cannot load .*story\.txt"):
        Tokenizer.from_file(text_file)
