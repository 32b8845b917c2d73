"""sources.NAME.share, measured in real batches."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from support import build_sources_config

from minillama import UserError
from minillama.data.batching import FractionalMixture, SlidingWindows
from minillama.data.summary import format_summary
from minillama.training.preparation import RunStart, prepare_data
from minillama.training.validation import Validation


def generate_records(letters, count, length):
    rng = random.Random(letters)
    return ["".join(rng.choices(letters, k=length)) for _ in range(count)]


def prepare(tmp_path, sources, *overrides):
    config = build_sources_config(tmp_path, sources, "model.max_seq_len=64", *overrides)
    return config, prepare_data(RunStart(config))


def measure_shares(prepared, alphabets, sequence_count=1500):
    """Attribute the targets of each sequence to the alphabet that its text uses."""
    counts = Counter()
    for targets in prepared.mixture.get_batch(0, sequence_count).targets:
        text = prepared.corpus.tokenizer.decode(targets[targets >= 0].tolist())
        counts[next(letters for letters in alphabets if text[0] in letters)] += (targets >= 0).sum()
    return [counts[letters] / counts.total() for letters in alphabets]


@pytest.fixture
def sources(write_records):
    shapes = {"ab": (30, 35), "cd": (400, 15), "ef": (100, 15)}  # 35 fills half of a sequence
    return {
        letters: {
            "files": write_records(f"{letters}.txt", generate_records(letters, *shape)),
            "document": "line",
        }
        for letters, shape in shapes.items()
    }


@pytest.mark.parametrize(
    "override", ["data.packing=stream", "data.packing=documents", "data.stride=16"]
)
def test_share_sets_the_fraction_of_targets(tmp_path, sources, override):
    sources["ab"]["share"], sources["ef"]["weight"] = 0.7, 2
    _, prepared = prepare(tmp_path, sources, override)
    expected = pytest.approx([0.7, 0.2, 0.1], abs=0.005)
    assert measure_shares(prepared, sources) == expected
    rows = prepared.summary["rows"]
    assert [row["share"] for row in rows] == expected
    epoch_target_count = 30 * 36 + 400 * 16 + 2 * 100 * 16
    expected_passes = 0.7 * epoch_target_count / (30 * 36)
    assert rows[0]["passes_per_epoch"] == pytest.approx(expected_passes, rel=0.1)
    assert "passes per epoch" in format_summary(prepared.summary)


def test_share_counts_only_the_responses_of_examples(tmp_path, write_records):
    sources = {}
    for letters, prompt_length, response_length in [("ab", 40, 4), ("cd", 12, 45)]:
        prompts = generate_records(f"xyz{letters}", 100, prompt_length)
        responses = generate_records(letters, 100, response_length)
        lines = map(
            json.dumps,
            [{"prompt": p, "response": r} for p, r in zip(prompts, responses, strict=True)],
        )
        sources[letters] = {"files": write_records(f"{letters}.jsonl", lines), "share": 0.5}
    _, prepared = prepare(tmp_path, sources, "train.task=sft")
    assert measure_shares(prepared, sources) == pytest.approx([0.5, 0.5], abs=0.02)


def test_parallel_source_divides_its_share_and_validation_follows(tmp_path, sources, write_records):
    pairs = zip(generate_records("gh", 200, 39), generate_records("ij", 200, 19), strict=True)
    parallel = {"files": write_records("p.tsv", pairs), "languages": ["g", "i"], "share": 0.6}
    sources = {"cd": sources["cd"] | {"share": 0.4}, "pairs": parallel}
    config, prepared = prepare(tmp_path, sources, "data.validation=0.1")
    expected = pytest.approx([0.4, 0.4, 0.2], abs=0.005)
    assert measure_shares(prepared, ["cd", "gh", "ij"]) == expected
    validation = Validation(config, prepared.corpus)
    assert list(validation.shares.values()) == expected

    sources["cd"]["share"], parallel["share"] = 0.5, 0.5
    config, other = prepare(tmp_path, sources, "data.validation=0.1")
    assert other.corpus.text.key == prepared.corpus.text.key
    assert (
        Validation(config, other.corpus).compute_text_digest() != validation.compute_text_digest()
    )


def test_fractional_mixture_has_exact_proportions_and_complete_passes():
    rng = random.Random(0)
    for _ in range(30):
        sizes = [rng.randint(1, 9) for _ in range(rng.randint(1, 4))]
        weights = [10 ** rng.uniform(-2, 0.5) for _ in sizes]
        sources = [SlidingWindows(np.arange(n) + 10 * i, 1, 1, -1) for i, n in enumerate(sizes)]
        mixture = FractionalMixture(sources, weights, False, 0)
        total = 20 * mixture.sequences_per_epoch
        counts = np.bincount(mixture.get_batch(0, total).inputs.ravel(), minlength=40)
        for index, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
            own_counts = counts[10 * index :][:size]
            assert abs(own_counts.sum() - total * size * weight / np.dot(sizes, weights)) < 2
            assert np.ptp(own_counts) <= 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([{"share": 0.7}, {"share": 0.7}], r"shares of s0, s1 sum to 1\.4, not 1"),
        ([{"share": 0.5}], r"sum to 0\.5, not 1"),
        ([{"share": 1}, {}], "leaves no share for s1"),
        ([{"share": 0.5, "weight": 2}, {}], "share or weight, not both"),
        ([{"share": 30}, {}], "less than or equal to 1"),
        ([{}, {"share": 0.5}], r"sources\.s1 has no training text left for a share of 0\.5"),
        ([{"share": 0.25}, {}], r"sources\.s1 has no training text left for a share of 0\.75"),
    ],
)
def test_impossible_shares_are_refused(tmp_path, sources, settings, message):
    duplicates = {f"s{index}": sources["ab"] | keys for index, keys in enumerate(settings)}
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, duplicates)


def test_rounded_shares_are_normalised(tmp_path, sources):
    _, prepared = prepare(tmp_path, {name: s | {"share": 0.33} for name, s in sources.items()})
    assert [row["share"] for row in prepared.summary["rows"]] == pytest.approx([1 / 3] * 3)
