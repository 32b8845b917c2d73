import pytest
import sacrebleu
from support import generate_story

import minillama
from minillama.evaluation.diversity import compute_distinct_share, compute_self_bleu
from minillama.evaluation.results import format_results


@pytest.mark.parametrize("seed", range(3))
def test_self_bleu_matches_sacrebleu(seed):
    texts = [" ".join(generate_story(10 * seed + n, 2 + n).split()) for n in range(7)]
    references = [texts[shift:] + texts[:shift] for shift in range(1, len(texts))]
    expected = sacrebleu.corpus_bleu(texts, references, tokenize="none", smooth_method="none")
    assert compute_self_bleu([text.split() for text in texts]) == pytest.approx(expected.score)


def test_distinct_share_counts_ngrams_within_samples():
    assert [compute_distinct_share(["abab", "ba"], n) for n in (1, 2, 5)] == [2 / 6, 2 / 4, None]


def test_eval_names_its_samplers(trained_run):
    result = minillama.evaluate(trained_run)
    assert result["diversity"]["sampler"] == "temperature 0.8, top_k 50"
    assert format_results([result]).count("sampler") == 2
    assert 0 < result["diversity"]["distinct_1"] < result["diversity"]["distinct_3"] < 1
