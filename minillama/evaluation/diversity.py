"""How varied a model's samples are: distinct n-grams, and self-BLEU."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from minillama.inference.language_model import LanguageModel
from minillama.inference.requests import GenerationOptions
from minillama.inference.sampling import Sampler

_SAMPLE_COUNT, _MAX_NEW_TOKENS = 64, 96  # constant, because every measure depends on them
_MAX_ORDER = 4


def measure_diversity(model: LanguageModel, prompts: Sequence[list[int]]) -> dict[str, Any]:
    """Continue `prompts` with `generate`'s default sampler, and compare the samples' words."""
    options = GenerationOptions(seed=0)
    prompts = [prompts[index % len(prompts)] for index in range(_SAMPLE_COUNT)]
    samplers = [Sampler(options, options.create_rng(index)) for index in range(_SAMPLE_COUNT)]
    all_ids = model.generate_batch_ids(prompts, samplers, _MAX_NEW_TOKENS)
    words = [model.tokenizer.decode(ids).split() for ids in all_ids]
    # Text with few spaces, such as Chinese or a molecule, is compared by its characters.
    has_words = sum(len(word) for sample in words for word in sample) < 12 * sum(map(len, words))
    has_words = has_words and sum(map(len, words)) >= _MAX_ORDER * _SAMPLE_COUNT
    samples = words if has_words else [list("".join(sample)) for sample in words]
    return {
        "sampler": options.describe_sampler(),
        "samples": _SAMPLE_COUNT,
        "unit": "word" if has_words else "character",
        **{f"distinct_{order}": compute_distinct_share(samples, order) for order in (1, 2, 3)},
        "self_bleu": compute_self_bleu(samples),
    }


def _count_ngrams(sample: Sequence[Hashable], order: int) -> Counter[Hashable]:
    return Counter(zip(*(sample[start:] for start in range(order)), strict=False))


def compute_distinct_share(samples: Sequence[Sequence[Hashable]], order: int) -> float | None:
    counts = Counter[Hashable]()
    for sample in samples:
        counts.update(_count_ngrams(sample, order))
    return len(counts) / counts.total() if counts else None


def compute_self_bleu(samples: Sequence[Sequence[Hashable]]) -> float | None:
    """Return corpus BLEU, from 0 to 100, with all the other samples as each one's references."""
    precisions = []
    for order in range(1, _MAX_ORDER + 1):
        counts_by_ngram: dict[Hashable, list[int]] = {}
        for sample in samples:
            for ngram, count in _count_ngrams(sample, order).items():
                counts_by_ngram.setdefault(ngram, [0]).append(count)
        if not (total := sum(map(sum, counts_by_ngram.values()))):
            return None
        # Only the sample that has an n-gram most often is clipped: to the next highest count.
        clipped = sum(counts[-1] - counts[-2] for counts in map(sorted, counts_by_ngram.values()))
        precisions.append(1 - clipped / total)
    lengths = list(map(len, samples))
    reference_length = sum(
        min(lengths[:index] + lengths[index + 1 :], key=lambda n: (abs(n - length), n))
        for index, length in enumerate(lengths)
    )
    brevity_penalty = min(1, math.exp(1 - reference_length / sum(lengths)))
    return 100 * brevity_penalty * math.prod(precisions) ** (1 / _MAX_ORDER)
