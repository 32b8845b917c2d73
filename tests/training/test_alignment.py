import numpy as np
import pytest
import torch

from minillama.data.batching import IGNORE_INDEX, Batch
from minillama.training import alignment

WORD_COUNT, SEQ_LEN = 100, 64


def build_parallel_batch(seed):
    """Word n translates to word n + WORD_COUNT, in a shuffled order. Each row has two examples."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(300):
        inputs, targets, segments = [], [], []
        for segment in (1, 2):
            source = rng.integers(1, WORD_COUNT, rng.integers(2, 12))
            target = rng.permutation(source + WORD_COUNT)
            inputs += [*source, 0, *target[:-1]]
            targets += [IGNORE_INDEX] * len(source) + [*target]
            segments += [segment] * (2 * len(source))
        padding = SEQ_LEN - len(inputs)
        rows.append(
            [inputs + [0] * padding, targets + [IGNORE_INDEX] * padding, segments + [0] * padding]
        )
    return Batch(*np.array(rows).transpose(1, 0, 2))


@pytest.mark.parametrize("max_links", [1 << 23, 20_000])
@pytest.mark.parametrize("seed", range(2))
def test_each_word_is_aligned_with_its_translation(seed, max_links, monkeypatch):
    monkeypatch.setattr(alignment, "_MAX_LINKS", max_links)
    weights = alignment.estimate_translations(build_parallel_batch(seed), 2 * WORD_COUNT).to_dense()
    assert weights[1:WORD_COUNT].argmax(1).equal(torch.arange(WORD_COUNT + 1, 2 * WORD_COUNT))
    assert not weights[0].any()  # padding is in no prompt
    assert not weights[WORD_COUNT:].any()


def test_empty_prompts_give_no_translations():
    ids = np.arange(8).reshape(2, 4)
    assert not alignment.estimate_translations(Batch(ids, ids, ids * 0 + 1), 8).to_dense().any()
