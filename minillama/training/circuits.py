"""Initialise a plain Llama with circuits that it would otherwise spend its first steps learning.

The last channel of the embedding is constant, and serves as the biases that a Llama lacks. The
channels before it start empty, and the first block writes the previous token there. With it, one
head of the second block is an induction head (Olsson et al., arXiv 2209.11895): it predicts what
followed an earlier copy of the current token. Training is free to change all of this.
"""

from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from minillama.modeling import apply_rope

_CONSTANT_SHARE = 0.5  # the constant channel, relative to the norm of a token's features
_ATTENDED_DISTANCES = (1, 2, 1, 3)  # by head of the first block
_POSITION_SCORE, _MATCH_SCORE = 12.0, 12.0  # the attention scores of the intended keys
_COPY_GAIN = 0.6
_MAX_MATCH_FREQUENCY = 0.006  # radians a token: RoPE hardly turns these channels within a context
_MAX_MATCH_SHARE = 0.3  # of hidden_dim


def count_match_channels(config: dict[str, Any]) -> int:
    """Return the number of channels that hold the previous token."""
    head_dim = config["hidden_dim"] // config["num_heads"]
    frequencies = config["rope_theta"] ** (-torch.arange(0, head_dim, 2) / head_dim)
    pair_count = int((frequencies < _MAX_MATCH_FREQUENCY).sum()) if config["num_layers"] > 1 else 0
    return 2 * min(pair_count, int(_MAX_MATCH_SHARE * config["hidden_dim"] / 2))


def add_circuits(model: Any, feature_norm: float, token_counts: Tensor) -> None:
    """Each embedding has `feature_norm` in all but its last count_match_channels + 1 channels."""
    embedding = model.model.embed_tokens.weight
    embedding[:, -1] = _CONSTANT_SHARE * feature_norm
    rms = feature_norm * ((1 + _CONSTANT_SHARE**2) / embedding.size(1)) ** 0.5
    constant = _CONSTANT_SHARE * feature_norm / rms  # after an RMSNorm
    if not model.config["tie_embeddings"]:  # the unigram distribution
        log_counts = token_counts.log1p()
        mean = log_counts @ (token_counts / token_counts.sum())
        model.lm_head.weight[:, -1], model.model.norm.weight[-1] = (log_counts - mean) / constant, 1
    _add_position_heads(model, constant)
    if match_dim := count_match_channels(model.config):
        _add_induction_head(model, match_dim, feature_norm, rms)


def _add_position_heads(model: Any, constant: float) -> None:
    """A query is the key as RoPE turns it `distance` tokens earlier, so the two align there."""
    attention = model.model.layers[0].self_attn
    head_dim = attention.head_dim
    key, frequency_count = torch.zeros(head_dim), head_dim // 8 + 1  # the fastest frequencies
    key[:frequency_count] = (_POSITION_SCORE * head_dim**0.5 / frequency_count) ** 0.5 / constant
    attention.k_proj.weight[:, -1] = key.repeat(model.config["num_kv_heads"])
    queries = attention.q_proj.weight[:, -1].view(-1, head_dim)
    for query, distance in zip(queries, cycle(_ATTENDED_DISTANCES)):
        position = min(distance, model.max_seq_len - 1)
        query.copy_(apply_rope(key, model.rope_cos[position], -model.rope_sin[position]))


def _add_induction_head(model: Any, match_dim: int, feature_norm: float, rms: float) -> None:
    first, second = (block.self_attn for block in model.model.layers[:2])
    head_dim, hidden_dim = first.head_dim, model.config["hidden_dim"]
    feature_dim = hidden_dim - match_dim - 1

    def sample_projection(dim: int) -> Tensor:  # (dim, hidden_dim), of the features alone
        matrix = nn.init.orthogonal_(torch.empty(dim, feature_dim))
        return nn.functional.pad(matrix, (0, match_dim + 1))

    # The first block's first head writes a signature of the previous token to the empty channels.
    signature, previous = sample_projection(match_dim), torch.eye(hidden_dim)[feature_dim:-1]
    first.v_proj.weight[:match_dim] = signature
    first.o_proj.weight[:, :match_dim] = rms * previous.T

    # The second block's compares it with the current token's, in RoPE's slowest channels.
    signature_square = feature_norm**2 * match_dim / feature_dim
    match_product = signature_square / (rms**2 + signature_square / hidden_dim)  # after an RMSNorm
    scale = (_MATCH_SCORE * head_dim**0.5 / match_product) ** 0.5
    slow_channels = torch.arange(head_dim).view(2, -1)[:, -match_dim // 2 :].flatten()
    second.q_proj.weight[slow_channels] = scale * signature
    second.k_proj.weight[slow_channels] = scale * previous

    # It copies the token that it finds, with the signs that the last norm is going to undo.
    copied = sample_projection(head_dim) * _COPY_GAIN**0.5
    second.v_proj.weight[:head_dim] = copied
    second.o_proj.weight[:, :head_dim] = (copied * model.model.norm.weight.sign()).T
