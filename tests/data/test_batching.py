import random
from collections import Counter

import numpy as np
import pytest

from minillama.data.batching import Mixture, PackedSequences, SlidingWindows, permute_index
from minillama.data.packing import Packing
from minillama.distributed import ProcessGroup


def build_window_mixture(ids, length, stride, seed=0):
    return Mixture([SlidingWindows(ids, length, stride, eos_id=-1)], [1], False, seed)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 101, 1000])
def test_permute_index_is_a_permutation(count):
    assert sorted(permute_index(index, count, 7) for index in range(count)) == list(range(count))


def test_windows_are_disjoint_and_reshuffled_each_epoch():
    mixture, orders, shifts = build_window_mixture(np.arange(1013), 10, 10), set(), set()
    assert mixture.sequences_per_epoch == 101
    for epoch in range(4):
        batch = mixture.get_batch(epoch, 101)
        assert (batch.targets == (batch.inputs + 1) % 1013).all()
        assert len(set(batch.targets.flat)) == 1010
        assert (np.diff(batch.inputs[:, 0]) != 10).mean() > 0.9
        orders.add(tuple(np.diff(batch.inputs[:, 0]) % 1013))
        shifts.add(frozenset(batch.inputs[:, 0]))
    assert len(orders) == len(shifts) == 4


def test_sequences_depend_on_seed_but_not_batch_size():
    rng = random.Random(0)
    for _ in range(20):
        shape = np.arange(rng.randint(200, 400)), rng.randint(1, 20), rng.randint(1, 30)
        mixture = build_window_mixture(*shape)
        small_batches = np.concatenate([mixture.get_batch(step, 4).inputs for step in (3, 4, 5)])
        assert (small_batches == mixture.get_batch(1, 12).inputs).all()
        assert (small_batches != build_window_mixture(*shape, seed=2).get_batch(1, 12).inputs).any()
        starts = np.sort(mixture.get_batch(0, mixture.sequences_per_epoch).inputs[:, 0])
        assert (np.diff(starts) != shape[2]).sum() <= 1  # where the stream wraps around


def test_source_weight_sets_passes_per_epoch():
    sources = [SlidingWindows(np.arange(100) + 100 * n, 1, 1, -1) for n in range(3)]
    mixture = Mixture(sources, [0.5, 1, 3], False, 0)
    assert mixture.sequences_per_epoch == 450
    token_counts = Counter(mixture.get_batch(0, 900).inputs.flat)
    assert token_counts == {token: (1, 2, 6)[token // 100] for token in range(300)}


def test_rank_shards_are_disjoint_and_reshuffled_each_epoch():
    mixture = Mixture(
        [SlidingWindows(np.arange(101), 1, 1, eos_id=-1)], [1.0], with_segments=False, seed=0
    )
    group, epochs = ProcessGroup(), []
    for epoch in range(2):
        sequences = []
        for group.rank, group.size in ((0, 3), (1, 3), (2, 3)):
            sequences += mixture.get_batch(epoch, 101, group.get_shard(101)).inputs.ravel().tolist()
        assert sorted(sequences) == list(range(101))
        epochs.append(sequences)
    assert epochs[0] != epochs[1]


def test_batch_order_matches_release_0_3_0():
    """A different order would change the data of a resumed run."""
    lengths = np.arange(40) % 5 + 1
    packing = Packing.from_spans([(lengths.cumsum() - lengths, lengths)], 6)
    sources = [
        SlidingWindows(np.arange(100), 6, 6, eos_id=0),
        PackedSequences(np.arange(120) + 100, 6, packing, pad_id=0),
    ]
    mixture = Mixture(sources, [1, 0.5], with_segments=True, seed=7)
    first_ids = [mixture.get_batch(step, 4).inputs[:, 0].tolist() for step in (0, 1, 1000)]
    assert first_ids == [[7, 73, 215, 67], [140, 181, 166, 170], [215, 94, 58, 82]]
    assert mixture.get_batch(0, 4).inputs[2].tolist() == [215, 216, 217, 218, 219, 205]
