"""Estimate which tokens translate each other, with IBM Model 1 (Brown et al., 1993).

A new translator's embeddings start from it, so that a word is near its translations.
"""

import numpy as np
import torch
from torch import Tensor

from minillama.data.batching import IGNORE_INDEX, Batch

_MAX_LINKS = 1 << 24  # pairs of a source and a target token: seconds, and about a gigabyte
_ITERATIONS = 4
_SMOOTHING = 3  # without it, a rare token takes on every word of its few sentences
_FREQUENT_SHARE = 0.001  # tokens such as punctuation align with anything, so they are discounted


def estimate_translations(batch: Batch, vocab_size: int) -> Tensor:
    """Return sparse (vocab_size, vocab_size) weights, from a prompt's token to a target's."""
    sources, targets, target_indices = _link_tokens(batch)
    keys, entry_indices = np.unique(
        sources * vocab_size + targets[target_indices], return_inverse=True
    )
    rows, columns = np.divmod(keys, vocab_size)
    probs = np.ones(len(keys))  # of a column's token, given its row's
    for _ in range(_ITERATIONS):  # expectation-maximisation
        posteriors = probs[entry_indices]
        posteriors /= np.bincount(target_indices, posteriors)[target_indices]
        counts = np.bincount(entry_indices, posteriors)
        probs = counts / (np.bincount(rows, counts)[rows] + _SMOOTHING)
    shares = np.bincount(targets)[columns] / len(targets)
    weights = torch.from_numpy(probs / (1 + shares / _FREQUENT_SHARE)).float()
    indices, shape = torch.from_numpy(np.stack([rows, columns])), (vocab_size, vocab_size)
    return torch.sparse_coo_tensor(indices, weights, shape, check_invariants=False)


def _link_tokens(batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Link each target to each token of its example's prompt.

    Return each link's prompt token, the target tokens, and each link's index into those.
    """
    inputs, targets, segments = batch
    assert segments is not None
    examples = segments + (segments.shape[1] + 1) * np.arange(len(segments))[:, None]
    is_target = targets != IGNORE_INDEX
    is_prompt = ~is_target & (segments > 0)  # segment 0 is padding
    starts = examples[is_prompt].searchsorted(examples[is_target])
    lengths = examples[is_prompt].searchsorted(examples[is_target], side="right") - starts
    lengths[lengths.cumsum() > _MAX_LINKS] = 0
    target_indices = np.arange(len(lengths)).repeat(lengths)
    offsets = np.arange(len(target_indices)) - (lengths.cumsum() - lengths)[target_indices]
    return inputs[is_prompt][starts[target_indices] + offsets], targets[is_target], target_indices
