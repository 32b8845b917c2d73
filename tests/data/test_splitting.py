import random
import unicodedata
from hashlib import blake2b

import pytest
from data.helpers import generate_pairs, prepare_with_overrides
from support import (
    SHARED_DATA_DIRECTORY,
    decode_documents,
    generate_story,
    needs_real_text,
    prepare_sources,
)

from minillama.data import deduplication
from minillama.data.splitting import SPLITS


@pytest.mark.parametrize("document", ["line", "file"])
def test_sentence_has_same_split_in_every_source(write_records, tmp_path, document):
    numbers = range(600)
    monolingual = [side for pair in generate_pairs("en", numbers) for side in pair]
    sources = {
        "ko_en": {
            "files": write_records("a.tsv", generate_pairs("en", numbers)),
            "languages": ["ko", "en"],
        },
        "vi_ko": {
            "files": write_records("b.tsv", [pair[::-1] for pair in generate_pairs("vi", numbers)]),
            "languages": ["vi", "ko"],
        },
        "mono": {
            "files": write_records(
                "c.txt", [unicodedata.normalize("NFD", line) for line in monolingual]
            ),
            "document": document,
        },
    }
    corpus = prepare_sources(tmp_path, sources, "data.validation=0.1")
    training_lines = {line for text in decode_documents(corpus) for line in text.split("\n")}
    for split in ("validation", "test"):
        english, vietnamese = (
            {text.split()[-1] for text in decode_documents(corpus, name, split)}
            for name in ("ko_en/en", "vi_ko/vi")
        )
        assert 30 < len(english) < 90
        assert english == vietnamese or (split == "validation" and english < vietnamese)
        assert not training_lines & {
            side
            for language in ("en", "vi")
            for pair in generate_pairs(language, english)
            for side in pair
        }
    assert len(training_lines) > 1000


def test_pair_split_independent_of_file_names_order_seed_and_other_sources(
    write_records, tmp_path, monkeypatch
):
    monkeypatch.setattr(deduplication, "_KEYS_PER_PARTITION", 100)
    rng, test_sets = random.Random(0), []
    records = [
        (f"한국어 {rng.randrange(300)}", f"English {rng.randrange(600)}") for _ in range(800)
    ]
    for trial in range(5):
        rng.shuffle(records)
        split_index = rng.randrange(1, len(records))
        sources = {
            "s": {
                "files": [
                    write_records(f"{trial}a.tsv", records[:split_index]),
                    write_records(f"{trial}b.tsv", records[split_index:]),
                ],
                "languages": ["ko", "en"],
            }
        }
        if trial % 2:
            sources["t"] = {
                "files": write_records("t.tsv", generate_pairs("vi", range(50))),
                "languages": ["ko", "vi"],
            }
        corpus = prepare_sources(tmp_path, sources, "data.validation=0.05", f"run.seed={trial}")
        texts = [text for split in SPLITS for text in decode_documents(corpus, split=split)]
        assert (
            len(texts)
            == len(set(texts))
            == sum(counts[split] for counts in corpus.counts for split in SPLITS)
        )
        for counts in corpus.counts:
            kept_count = sum(counts[split] for split in SPLITS)
            assert counts["read"] == sum(counts["removed"].values()) + kept_count
        assert corpus.counts[0]["read"] == 800
        test_sets.append(
            {side: sorted(decode_documents(corpus, f"s/{side}", "test")) for side in ("ko", "en")}
        )
    assert all(test_set == test_sets[0] for test_set in test_sets)


def test_split_hash_is_stable(write_records, tmp_path):
    """A different hash would move earlier models' training text into their test splits."""
    lines = [f"sentence {n}" for n in range(300)]
    uniform = {
        line: int.from_bytes(blake2b(line.encode(), digest_size=8).digest(), "little") / 2**64
        for line in lines
    }
    corpus = prepare_sources(
        tmp_path,
        {"s": {"files": write_records("a.txt", lines), "document": "line"}},
        "data.validation=0.1",
        "data.test=0.2",
    )
    assert decode_documents(corpus, "s", "validation") == [
        line for line in lines if uniform[line] < 0.1
    ]
    assert decode_documents(corpus, "s", "test") == [line for line in lines if uniform[line] >= 0.8]


@pytest.mark.parametrize("document", ["line", "file"])
def test_small_corpus_has_nonempty_train_and_validation_splits(write_records, tmp_path, document):
    rng = random.Random(0)
    for trial in range(12):
        lines = [
            f"line {trial} {n * rng.randrange(2)} of a small corpus"
            for n in range(rng.randint(8, 30))
        ] + ["last"]
        source = {"files": write_records("a.txt", lines), "document": document}
        corpus = prepare_sources(
            tmp_path, {"s": source}, f"data.validation={rng.choice([0.001, 0.5, 0.99])}"
        )
        assert corpus.count_tokens("train") and corpus.count_tokens("validation")


@pytest.mark.parametrize("sentence_count", [20, 1500])
def test_passage_split_independent_of_file_names_order_and_seed(config, tmp_path, sentence_count):
    def get_validation_texts(directory, seeds, run_seed):
        directory.mkdir()
        for index, seed in enumerate(seeds):
            (directory / f"{index}.txt").write_bytes(generate_story(seed, sentence_count).encode())
        corpus = prepare_with_overrides(
            config, f"sources.story.files={directory}", f"run.seed={run_seed}"
        )
        return sorted(decode_documents(corpus, split="validation"))

    assert (
        get_validation_texts(tmp_path / "a", [1, 2, 3], 0)
        == get_validation_texts(tmp_path / "b", [3, 1, 2], 5)
        != [""]
    )


@needs_real_text
@pytest.mark.slow
def test_real_books_validation_fraction_near_one_percent(config):
    corpus = prepare_with_overrides(
        config, f"sources.story.files={SHARED_DATA_DIRECTORY / 'gutenberg'}", "data.validation=0.01"
    )
    assert 0.005 < corpus.count_tokens("validation") / corpus.count_tokens("train") < 0.02
