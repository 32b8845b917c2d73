"""Initialise the embeddings from an SVD of bigram statistics, which a short run is slow to learn.

Each token is described by how much likelier than chance every other token is to follow it, and to
precede it. The top singular vectors of that matrix, found in about a second, become the embedding.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minillama.architecture import get_architecture
from minillama.console import log_message
from minillama.data.batching import IGNORE_INDEX, Mixture
from minillama.modeling import TextGenerationModel
from minillama.training.alignment import estimate_translations
from minillama.training.circuits import add_circuits, count_match_channels

_MAX_COUNTED_TOKENS = 1 << 21
_MAX_LOSS_RATIO = 1.5
_EMBEDDING_NORM = 5.6  # large, or the first updates would overwrite the statistics
_MATRIX_GAIN = 0.35  # the standard deviation, times sqrt(hidden_dim)
_TRANSLATION_GAIN = 0.6  # of a token's translations, relative to its own vector
_FINAL_NORM_GAIN, _NEGATIVE_GAIN_FRACTION = 0.2, 0.45


@torch.no_grad()
def initialize_from_bigrams(
    model: TextGenerationModel, mixture: Mixture, is_translation: bool = False
) -> None:
    """Set a new model's weights from the first sequences that it will train on."""
    if get_architecture(model).is_llama:
        reserved_dim = count_match_channels(model.config) + 1
        token_counts = _set_weights(model, mixture, is_translation, reserved_dim)
        return add_circuits(model, _EMBEDDING_NORM, token_counts)
    # The scales were tuned for a Llama. Under another final norm they can inflate the logits.
    inputs, targets = map(torch.from_numpy, mixture.get_batch(0, 2)[:2])
    random_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_loss = F.cross_entropy(model.eval()(inputs).mT, targets, ignore_index=IGNORE_INDEX)
    _set_weights(model, mixture, is_translation)
    loss = F.cross_entropy(model(inputs).mT, targets, ignore_index=IGNORE_INDEX)
    if loss > _MAX_LOSS_RATIO * random_loss:
        log_message(
            f'note: train.first_weights = "bigrams" gives this architecture a loss of {loss:.1f}, '
            f"so it starts from random weights, at {random_loss:.1f}"
        )
        model.load_state_dict(random_weights)


def _set_weights(
    model: TextGenerationModel, mixture: Mixture, is_translation: bool, reserved_dim: int = 0
) -> Tensor:
    """Leave the last `reserved_dim` channels empty. Return each token's count as a target."""
    embedding = model.model.embed_tokens.weight
    vocab_size, hidden_dim = embedding.shape
    sequence_count = min(mixture.sequences_per_epoch, -(-_MAX_COUNTED_TOKENS // model.max_seq_len))
    inputs, targets, _ = batch = mixture.get_batch(0, sequence_count)
    loss_mask = targets != IGNORE_INDEX
    feature_dim = hidden_dim - reserved_dim
    vectors = compute_token_vectors(inputs[loss_mask], targets[loss_mask], vocab_size, feature_dim)
    if is_translation:
        translations = estimate_translations(batch, vocab_size)
        for _ in range(2):  # the second hop returns to the token's language, and reaches a third
            vectors = F.normalize(vectors)
            vectors += _TRANSLATION_GAIN * F.normalize(translations @ vectors)
    # Spread the few large components over all channels, since AdamW and RMSNorm act by channel.
    rotation = nn.init.orthogonal_(torch.empty(vectors.size(1), feature_dim))
    # Some of the random initialisation remains, to distinguish tokens that were never counted.
    embedding.mul_(0.4)[:, :feature_dim] += _EMBEDDING_NORM * F.normalize(vectors @ rotation)
    if isinstance(model.lm_head, nn.Linear) and model.lm_head.weight.shape == embedding.shape:
        model.lm_head.weight.copy_(embedding)
    for name, module in model.model.layers.named_modules():
        if name.endswith(("o_proj", "down_proj")) and isinstance(module, nn.Linear):
            module.weight.zero_()  # so that each block starts as the identity
        elif isinstance(module, nn.Linear):
            module.weight.normal_(std=_MATRIX_GAIN * hidden_dim**-0.5)
    # Through a tied head, gains of one sign would make each token predict itself.
    if (gains := getattr(model.model.norm, "weight", None)) is not None:
        gains.fill_(_FINAL_NORM_GAIN)[: int(_NEGATIVE_GAIN_FRACTION * hidden_dim)] *= -1
    return torch.from_numpy(np.bincount(targets[loss_mask], minlength=vocab_size))


def compute_token_vectors(
    inputs: np.ndarray, targets: np.ndarray, vocab_size: int, rank: int
) -> Tensor:
    """Return (vocab_size, up to `rank`), similar for tokens that have similar neighbours."""
    bigrams, counts = map(
        torch.from_numpy, np.unique(inputs * vocab_size + targets, return_counts=True)
    )
    first, second = bigrams // vocab_size, bigrams % vocab_size
    unigram_counts = torch.from_numpy(np.bincount(inputs, minlength=vocab_size) + 1).float()
    unigram_probs = unigram_counts / unigram_counts.sum()
    smoothed_pmi = torch.log1p(counts / (unigram_counts[first] * unigram_probs[second]))

    weight = unigram_probs**0.25  # frequent tokens weigh more, but far less than proportionally
    values = smoothed_pmi * weight[first] * weight[second]
    indices = torch.cat(
        [torch.stack([first, second]), torch.stack([second, first + vocab_size])], 1
    )
    shape = (vocab_size, 2 * vocab_size)
    matrix = torch.sparse_coo_tensor(indices, values.repeat(2), shape, check_invariants=False)
    left_vectors, singular_values, _ = torch.svd_lowrank(matrix.coalesce(), q=min(rank, vocab_size))
    vectors = left_vectors * singular_values.sqrt() / weight[:, None]
    return vectors - unigram_probs @ vectors
