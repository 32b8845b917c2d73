import pytest
import torch
from support import build_tiny_model
from torch.testing import assert_close

from minillama.kernels.attention import (
    BlockedAttention,
    DecodeAttention,
    FlexAttention,
    replace_attention,
)
from minillama.modeling import AttentionKernel


@pytest.mark.parametrize("seq_len", [200, 2100])  # the longer is recomputed in the backward pass
def test_blocked_attention_and_gradients_match_stock_kernel_under_mask(seq_len):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, seq_len, 8, requires_grad=True) for heads in (4, 2, 2)]
    segments = torch.randint(0, 4, (2, seq_len)).sort().values
    mask = (segments[:, :, None] == segments[:, None]).tril()[:, None]
    outputs = BlockedAttention()(*inputs, mask), AttentionKernel()(*inputs, mask)
    assert_close(*outputs)
    output_grad = torch.randn_like(outputs[0])
    assert_close(*(torch.autograd.grad(output, inputs, output_grad) for output in outputs))


@pytest.mark.parametrize(
    ("kernel", "query_count"), [(BlockedAttention, 9), (FlexAttention, 9), (DecodeAttention, 1)]
)
def test_kernels_accept_bias_for_each_head(kernel, query_count):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 4, query_count, 8), torch.randn(2, 2, 2, 9, 8)
    bias = torch.randn(1, 4, query_count, 9)
    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5 + bias
    assert_close(kernel()(q, k, v, bias), scores.softmax(-1) @ v.repeat_interleave(2, 1))


@pytest.mark.slow
def test_compiled_flex_attention_matches_stock_kernel():
    """On a CPU, flex_attention has only a forward pass."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 200, 48) for heads in (4, 2, 2))
    segments = torch.randint(0, 4, (2, 200)).sort().values
    mask = (segments[:, :, None] == segments[:, None]).tril()[:, None]
    with torch.no_grad():
        actual = torch.compile(FlexAttention(), dynamic=False, fullgraph=True)(q, k, v, mask)
    assert_close(actual, AttentionKernel()(q, k, v, mask), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_edited", [False, True])
def test_flex_attention_replaces_only_the_unedited_kernel(monkeypatch, is_edited):
    if is_edited:
        forward = AttentionKernel.forward
        monkeypatch.setattr(
            AttentionKernel, "forward", lambda self, q, k, v, mask: forward(self, 2 * q, k, v, mask)
        )
    model = build_tiny_model().train()
    replace_attention(model, FlexAttention, model.max_seq_len)
    assert isinstance(model.model.layers[0].self_attn.kernel, FlexAttention) != is_edited


@pytest.mark.parametrize("edit", ["visible prefix", "hidden first token"])
def test_blocked_attention_defers_to_stock_kernel_under_an_edited_mask(edit):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 4, 70, 8), torch.randn(2, 1, 2, 70, 8)
    mask = torch.ones(1, 1, 70, 70).bool().tril()
    mask[..., : 50 if edit == "visible prefix" else 1] = edit == "visible prefix"
    assert_close(BlockedAttention()(q, k, v, mask), AttentionKernel()(q, k, v, mask))
