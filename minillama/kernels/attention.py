"""Attention kernels that are faster than the stock one, for decoding or for training."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minillama.kernels.linear import materialize
from minillama.kernels.replacement import replace_leaves, sample_normal
from minillama.modeling import AttentionKernel, TextGenerationModel

_MAX_SEQ_LEN_TO_SAVE_PROBS = 2048  # their memory is quadratic, so longer sequences recompute them
_MIN_FLEX_HEAD_DIM = 16


def replace_attention(
    model: TextGenerationModel, kernel: type[AttentionKernel], query_count: int
) -> None:
    """Use `kernel` if it matches the model's own for the last `query_count` tokens of a context."""
    kv_len, head_dim = model.max_seq_len, model.config["hidden_dim"] // model.config["num_heads"]

    def build_examples(_: AttentionKernel) -> list[tuple[Tensor | None, ...]]:
        q = 3 * sample_normal(1, 2, query_count, head_dim)  # large scores expose a cap on them
        k, v = sample_normal(2, 1, 1, kv_len, head_dim)
        causal_mask = torch.ones(1, 1, query_count, kv_len).bool().tril(kv_len - query_count)
        return [(q, k, v, None), (q, k, v, causal_mask)]

    replace_leaves(model, kernel, build_examples)


def _is_shared_boolean_mask(mask: Tensor | None) -> bool:
    """An edit may pass another kind, such as a bias for each head, which needs the stock kernel."""
    return mask is None or (mask.dtype == torch.bool and mask.ndim == 4 and mask.size(1) == 1)


def _is_causal(mask: Tensor | None) -> bool:
    """A graph cannot branch on values, so compiled gradients are compared with eager ones."""
    if mask is None or torch.compiler.is_compiling():
        return True
    return bool(mask.diagonal(0, -2, -1).all() and not mask.triu(1).any())


class DecodeAttention(AttentionKernel):
    """For one token: elementwise products and sums, which fuse, in place of tiny matmuls."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if not _is_shared_boolean_mask(mask):
            return super().forward(q, k.to(q.dtype), v.to(q.dtype), mask)
        scaled_q = materialize(q * q.size(-1) ** -0.5)  # or RoPE is recomputed for each key
        grouped_q = scaled_q.unflatten(1, (k.size(1), -1))  # (batch, kv_heads, group, 1, head_dim)
        scores = (grouped_q * k[:, :, None]).sum(-1)
        scores = scores if mask is None else scores.where(mask, -math.inf)
        exp_scores = materialize((scores - scores.amax(-1, keepdim=True)).exp())[..., None]
        return ((exp_scores * v[:, :, None]).sum(-2) / exp_scores.sum(-2)).view(q.shape)


class BlockedAttention(AttentionKernel):
    """For training on a CPU, under a causal mask, which may hide earlier tokens too."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        is_supported = self.training and q.size(2) == k.size(2) and _is_shared_boolean_mask(mask)
        if not (is_supported and _is_causal(mask)):
            return super().forward(q, k, v, mask)
        num_kv_heads, seq_len, head_dim = k.shape[1:]
        q = (q * head_dim**-0.5).unflatten(1, (num_kv_heads, -1)).transpose(2, 3)
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, a QK-norm returns fp32
        if seq_len > _MAX_SEQ_LEN_TO_SAVE_PROBS:
            output = checkpoint(_BlockedAttention.apply, q, k, v, mask, use_reentrant=False)
        else:
            output = _BlockedAttention.apply(q, k, v, mask)
        return output.transpose(2, 3).flatten(1, 2)


class _BlockedAttention(torch.autograd.Function):
    """Each block of queries skips the keys after it, which saves nearly half of the arithmetic.

    q and the output are (batch, kv_heads, seq_len, group, head_dim).
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        seq_len, query_shape = q.size(2), (-1, q.size(3))
        block_size = max(32, seq_len // 16)
        if torch.compiler.is_compiling():  # each block adds to the compile time
            block_size = 128 if seq_len < 1024 else max(256, seq_len // 8)
        positions = torch.arange(seq_len, device=q.device)
        outputs, saved = [], []
        for start in range(0, seq_len, block_size):
            end = min(seq_len, start + block_size)
            if mask is None:
                block_mask = positions[start:end, None, None] >= positions[:end]
            else:
                block_mask = mask[:, :, start:end, None, :end]
            queries = q[:, :, start:end].flatten(2, 3)
            scores = (queries @ k[:, :, :end].mT).unflatten(2, query_shape).float()
            scores += torch.where(block_mask, 0.0, -math.inf)
            probs = scores.softmax(-1).to(v.dtype).flatten(2, 3)
            outputs.append((probs @ v[:, :, :end]).unflatten(2, query_shape))
            saved += [queries, probs]
        output = torch.cat(outputs, dim=2)
        ctx.save_for_backward(k, v, output, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        k, v, output, *saved = ctx.saved_tensors
        query_shape = (-1, grad.size(3))
        # The softmax gradient needs sum(probs * probs_grad) over the keys. This equal sum is over
        # the channels, of which there are fewer.
        means = (grad.float() * output).sum(-1, keepdim=True)
        q_grads, start = [], 0
        k_grad, v_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for queries, probs in zip(saved[::2], saved[1::2], strict=True):
            end = probs.size(-1)
            block_grad, mean = (part[:, :, start:end].flatten(2, 3) for part in (grad, means))
            probs_grad = (block_grad @ v[:, :, :end].mT).float()
            scores_grad = probs_grad.sub_(mean).mul_(probs).to(k.dtype)
            q_grads.append((scores_grad @ k[:, :, :end]).unflatten(2, query_shape))
            k_grad[:, :, :end].add_(scores_grad.mT @ queries)
            v_grad[:, :, :end].add_(probs.mT @ block_grad)
            start = end
        return torch.cat(q_grads, dim=2), k_grad.to(k.dtype), v_grad.to(v.dtype), None


class FlexAttention(AttentionKernel):
    """For compiled training on CUDA. Under a mask, the stock kernel computes every score. This one
    skips the blocks that the mask hides, which for packed examples are most of them.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None or not (self.training and _is_shared_boolean_mask(mask)):
            return super().forward(q, k, v, mask)
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, a QK-norm returns fp32
        if not torch.compiler.is_compiling() or q.size(-1) < _MIN_FLEX_HEAD_DIM:
            # Not the base class's forward, so that the parity check detects an edit to it.
            return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        batch, _, seq_len, _ = q.shape
        dense_mask = mask[:, 0].expand(batch, -1, -1)
        block_mask = create_block_mask(
            lambda b, _, i, j: dense_mask[b, i, j], batch, None, seq_len, seq_len, q.device
        )
        output: Any = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)
        return output
