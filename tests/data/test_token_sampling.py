import numpy as np
import pytest
from support import generate_story

from minillama.data.batching import IGNORE_INDEX, Batch
from minillama.data.token_sampling import TokenSampler, compute_inclusion_probs
from minillama.tokenizer import Tokenizer

ALL = slice(0, 6)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([generate_story(0)], 320)


@pytest.fixture(scope="module")
def ids(tokenizer):
    return np.array(tokenizer.encode(generate_story(1)))


@pytest.fixture
def sampler(tokenizer, ids):
    return TokenSampler([ids], tokenizer, tokenizer.vocab_size, seed=0)


@pytest.fixture
def batch(ids):
    windows = ids[: 6 * 41].reshape(6, 41)
    return Batch(windows[:, :-1], windows[:, 1:])


@pytest.mark.parametrize("seed", range(20))
def test_inclusion_probs_sum_to_count_and_are_proportional_below_one(seed):
    rng = np.random.default_rng(seed)
    proposal, count = rng.pareto(0.7, 300) + 1, int(rng.integers(1, 300))
    probs = compute_inclusion_probs(proposal, count)
    assert probs.sum() == pytest.approx(count)
    ratios = (probs / proposal)[probs < 1]
    assert ratios == pytest.approx(ratios[0])


def test_candidates_estimate_softmax_denominator_without_bias(sampler, batch, tokenizer):
    exp_logits = np.random.default_rng(0).exponential(size=tokenizer.vocab_size)
    draws = [sampler.draw_candidates(batch, 120, step, ALL) for step in range(400)]
    estimates = [(exp_logits[ids] * np.exp(log_weights)).sum(1) for ids, log_weights, _ in draws]
    assert np.mean(estimates) == pytest.approx(exp_logits.sum(), rel=0.02)
    assert (draws[0].ids[:, :40] == batch.targets).all()


def test_each_language_is_sampled_for_its_own_sequences_without_bias():
    rng = np.random.default_rng(0)
    parts = [rng.integers(1, 100, 5000), rng.integers(100, 200, 5000)]
    sampler = TokenSampler(parts, None, 200, 0, [np.ones(5000, bool)] * 2)
    batch = Batch(*[np.array([part[:10] for part in parts])] * 2)
    draws = [sampler.draw_candidates(batch, 40, step, slice(0, 2)) for step in range(400)]
    shares = np.mean([draw.ids[:, 10:] >= 100 for draw in draws], axis=(0, 2))
    assert shares[0] < 0.1 < 0.9 < shares[1]
    exp_logits = rng.exponential(size=200)
    estimates = [(exp_logits[ids] * np.exp(log_weights)).sum(1) for ids, log_weights, _ in draws]
    assert np.mean(estimates, 0) == pytest.approx(exp_logits.sum(), rel=0.06)


@pytest.mark.parametrize("step", range(10))
def test_split_tokens_keeps_text_and_next_token_alignment(sampler, batch, tokenizer, step):
    inputs, targets, _ = sampler.split_tokens(batch, 0.5, step, ALL)
    assert (inputs[:, 1:] == targets[:, :-1]).all()
    assert (inputs[:, 0] == batch.inputs[:, 0]).all()
    for actual, original in zip(targets.tolist(), batch.targets.tolist(), strict=True):
        text, original_text = tokenizer.decode(actual), tokenizer.decode(original)
        assert original_text.startswith(text.rstrip("\ufffd"))
        assert len(text) < len(original_text)


def test_split_tokens_keeps_segments_and_ignored_targets(sampler, batch, tokenizer):
    segments = np.tile(np.repeat([1, 2, 0], [8, 6, 26]), (6, 1))
    batch = Batch(batch.inputs, np.where(segments, batch.targets, IGNORE_INDEX), segments)
    result = sampler.split_tokens(batch, 0.9, 0, ALL)
    assert result.num_targets > batch.num_targets
    assert ((result.targets == IGNORE_INDEX) == (result.segments == 0)).all()
    for row in range(6):
        for segment in (1, 2):
            actual, expected = (b.targets[row, b.segments[row] == segment] for b in (result, batch))
            assert tokenizer.decode(actual.tolist()) == tokenizer.decode(expected.tolist())


def test_replace_tokens_changes_only_inputs_by_unigram_distribution(sampler, batch, ids):
    batch = batch._replace(inputs=np.full_like(batch.inputs, -1))
    results = [sampler.replace_tokens(batch, 0.25, step, ALL) for step in range(200)]
    assert all((result.targets == batch.targets).all() for result in results)
    inputs = np.stack([result.inputs for result in results])
    assert (inputs >= 0).mean() == pytest.approx(0.25, abs=0.01)
    actual, expected = (np.bincount(x, minlength=320) / len(x) for x in (inputs[inputs >= 0], ids))
    assert actual == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    ("method", "amount"), [("split_tokens", 0.3), ("replace_tokens", 0.3), ("draw_candidates", 50)]
)
def test_shard_gets_its_rows_of_global_batch(sampler, batch, method, amount):
    draw, shard = getattr(sampler, method), slice(2, 5)
    part = draw(Batch(batch.inputs[shard], batch.targets[shard]), amount, 7, shard)
    whole = draw(batch, amount, 7, ALL)
    assert all((part[index] == whole[index][shard]).all() for index in (0, 1))
    assert (draw(batch, amount, 8, ALL)[0] != whole[0]).any()
