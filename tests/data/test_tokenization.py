import random
from collections import Counter

import numpy as np
import pytest
from data.helpers import prepare_with_overrides
from support import generate_random_text, generate_story, write_llama2_style_tokenizer
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from minillama.config_loading import load_config
from minillama.data import tokenization
from minillama.data.datasets import build_training_mixture
from minillama.data.tokenization import sample_balanced_text
from minillama.tokenizer import Tokenizer


@pytest.mark.parametrize("kind", ["qwen35", "gpt-2", "llama2"])
def test_fragmented_encoding_matches_whole_document_encoding(
    config, text_file, tmp_path, monkeypatch, kind
):
    rng = random.Random(0)
    text = (
        "".join(generate_story(seed, 40) + generate_random_text(rng, 200) for seed in range(20))
        + "end\n"
    )
    text_file.write_bytes(text.encode())
    if kind == "llama2":
        tokenizer = Tokenizer.from_file(
            write_llama2_style_tokenizer(tmp_path / "t.json", generate_story(0))
        )
    else:
        tokenizer = Tokenizer.train([text], 500, kind)
    monkeypatch.setattr(tokenization, "BATCH_CHARS", 777)
    monkeypatch.setattr(tokenization, "_FRAGMENT_CHARS", 200)
    corpus = prepare_with_overrides(config, "data.validation=0", tokenizer=tokenizer)
    assert isinstance(corpus.parts["train"][0].ids, np.memmap)
    assert corpus.parts["train"][0].ids.tolist() == [tokenizer.eos_id, *tokenizer.encode(text)]
    assert corpus.count_tokens("validation") == 0


def test_token_ids_do_not_overflow_16_bits(config, text_file):
    ids = [32_768, 65_535, 65_536, 70_000]
    backend = Backend(models.WordLevel({"[eos]": 0} | {f"w{i}": i for i in range(1, 70_001)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    text_file.write_text(" ".join(f"w{i}" for i in ids))
    corpus = prepare_with_overrides(
        config, "data.validation=0", tokenizer=Tokenizer(backend.to_str())
    )
    assert corpus.parts["train"][0].ids.tolist() == [0, *ids]
    batch = build_training_mixture(corpus, load_config(config, ["model.max_seq_len=4"])).get_batch(
        0, 9
    )
    assert set(batch.inputs.flat) == {0, *ids}


def test_tokenizer_sample_is_bounded_and_balanced(tmp_path):
    files = {}
    for language, count in {"a": 20_000, "b": 2000, "c": 50}.items():
        files[language] = [tmp_path / language]
        files[language][0].write_text("".join(f"\0{language}{n:08}" for n in range(count)))
    sample = list(sample_balanced_text(files, 62_000))
    assert Counter(text[0] for text in sample) == pytest.approx(
        {"a": 3000, "b": 3000, "c": 200}, abs=1
    )
    assert int(max(text for text in sample if text[0] == "a")[1:]) > 19_900
