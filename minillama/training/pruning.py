"""Cut a smaller Llama out of a trained one, ranking its parts by activations, as Minitron does."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minillama.architecture import get_architecture
from minillama.data.batching import Mixture
from minillama.errors import UserError
from minillama.modeling import RMSNorm, TextGenerationModel

_CALIBRATION_TOKENS, _BATCH_TOKENS = 16_384, 2048
_READERS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")  # of the residual stream


@torch.no_grad()
def prune_model(
    base: TextGenerationModel, arguments: Mapping[str, Any], mixture: Mixture
) -> TextGenerationModel:
    """Return a model of `arguments`, whose weights are the most important ones of `base`."""
    if not get_architecture(base).is_llama:
        raise UserError("model.prune needs a plain Llama, and modeling.py has been edited")
    model = TextGenerationModel(**{**base.config, **arguments})
    config, statistics = model.config, _measure_activations(base.eval(), mixture)
    # An input channel matters as much as it contributes to the outputs.
    scores = {
        module: statistics[module] * module.weight.square().sum(0)
        for module in base.model.layers.modules()
        if isinstance(module, nn.Linear)
    }
    head_scores = statistics[base.lm_head] * base.lm_head.weight.var(0)
    channel_scores = 2 * base.config["num_layers"] * head_scores / head_scores.sum()
    for name, module in base.named_modules():
        if name.endswith(_READERS):
            channel_scores += scores[module] / scores[module].sum().clamp(min=1e-30)
    channels = _select_top(channel_scores, config["hidden_dim"])

    def copy_norm(target: Any, source: Any) -> None:
        # The kept channels have another RMS, by which the norm will now divide.
        squares = statistics[source]
        target.weight.copy_(
            source.weight[channels] * (squares[channels].mean() / squares.mean()).sqrt()
        )

    def copy_matrix(target: Any, source: Any, rows: Tensor | slice, columns: Tensor) -> None:
        target.weight.copy_(source.weight[rows][:, columns])

    layer_scores = torch.stack([statistics[block] for block in base.model.layers])
    for new, index in zip(
        model.model.layers, _select_top(layer_scores, config["num_layers"]), strict=True
    ):
        block: Any = new
        old: Any = base.model.layers[index]
        queries, keys = _select_heads(scores[old.self_attn.o_proj], base.config, config)
        neurons = _select_top(scores[old.mlp.down_proj], config["ffn_dim"])
        for name, rows, columns in [
            ("self_attn.q_proj", queries, channels),
            ("self_attn.k_proj", keys, channels),
            ("self_attn.v_proj", keys, channels),
            ("self_attn.o_proj", channels, queries),
            ("mlp.gate_proj", neurons, channels),
            ("mlp.up_proj", neurons, channels),
            ("mlp.down_proj", channels, neurons),
        ]:
            copy_matrix(block.get_submodule(name), old.get_submodule(name), rows, columns)
        copy_norm(block.input_layernorm, old.input_layernorm)
        copy_norm(block.post_attention_layernorm, old.post_attention_layernorm)
    copy_norm(model.model.norm, base.model.norm)
    copy_matrix(model.model.embed_tokens, base.model.embed_tokens, slice(None), channels)
    copy_matrix(model.lm_head, base.lm_head, slice(None), channels)
    return model


def _measure_activations(model: TextGenerationModel, mixture: Mixture) -> dict[nn.Module, Tensor]:
    """Sum, over some training text: each channel's squared input, for a matrix or a norm; and for a
    block, the cosine distance between its input and its output.
    """
    totals: dict[nn.Module, Tensor] = defaultdict(lambda: torch.zeros(()))

    def add_squares(key: nn.Module, x: Tensor) -> None:
        totals[key] = totals[key] + x[is_text].square().sum(0)

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        x = inputs[0]
        if isinstance(module, RMSNorm):  # a few tokens have far larger activations than the rest
            add_squares(module, F.normalize(x, dim=-1))
        elif isinstance(module, nn.Linear):
            add_squares(module, x)
        else:
            totals[module] = (
                totals[module] + (1 - F.cosine_similarity(x, output, -1))[is_text].sum()
            )

    with ExitStack() as stack:
        for module in model.model.modules():
            if isinstance(module, RMSNorm | nn.Linear) or module in model.model.layers:
                stack.enter_context(module.register_forward_hook(record_input))
        size = max(1, _BATCH_TOKENS // model.max_seq_len)
        for step in range(max(1, _CALIBRATION_TOKENS // size // model.max_seq_len)):
            batch = mixture.get_batch(step, size)
            segments = None if batch.segments is None else torch.from_numpy(batch.segments)
            has_target = torch.from_numpy(batch.targets >= 0)
            is_text = has_target.flip(1).cumsum(1).flip(1) > 0  # not the padding at the end
            add_squares(
                model.lm_head,
                model.hidden_states(torch.from_numpy(batch.inputs), segments=segments),
            )
    return totals


def _select_heads(
    scores: Tensor,  # (hidden_dim,): of o_proj's inputs
    old: Mapping[str, Any],
    new: Mapping[str, Any],
) -> tuple[Tensor, Tensor]:
    """Return the queries' and the keys' channels: of the best KV groups and their best heads."""
    head_dim, group_size = (
        old["hidden_dim"] // old["num_heads"],
        old["num_heads"] // old["num_kv_heads"],
    )
    head_scores = scores.view(old["num_kv_heads"], group_size, head_dim).sum(-1)
    members = _select_top(head_scores, new["num_heads"] // new["num_kv_heads"])
    groups = _select_top(head_scores.gather(1, members).sum(1), new["num_kv_heads"])
    heads = (groups[:, None] * group_size + members[groups]).flatten()
    offsets = torch.arange(head_dim)
    return (heads[:, None] * head_dim + offsets).flatten(), (
        groups[:, None] * head_dim + offsets
    ).flatten()


def _select_top(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores, in their original order."""
    return scores.argsort(descending=True, stable=True)[..., :count].sort().values
