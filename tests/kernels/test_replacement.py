"""A loaded model is an ordinary module, and an edited leaf module is never replaced."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import assert_identical, build_tiny_model
from torch.testing import assert_close

import minillama
from minillama.formats.model_directory import load_model
from minillama.kernels.attention import BlockedAttention, DecodeAttention, replace_attention
from minillama.kernels.replacement import optimize_for_inference
from minillama.modeling import AttentionKernel, RMSNorm, TextGenerationModel, TiedHead

IDS = torch.arange(100, 120)[None]


def test_loaded_model_has_saved_state_dict_and_plain_gradients(trained_run):
    model, plain = (
        minillama.load(trained_run, device="cpu").model,
        load_model(trained_run / "model")[0],
    )
    assert type(model) is TextGenerationModel
    assert_identical(
        dict(model.state_dict()), load_file(trained_run / "model" / "model.safetensors")
    )
    gradients = [
        torch.autograd.grad(m.train()(IDS).square().mean(), list(m.parameters()))
        for m in (model, plain)
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_loaded_model_converts_copies_and_stays_tied(trained_run):
    model = minillama.load(trained_run, device="cpu").model
    expected = model(IDS)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.lm_head.weight is clone.model.embed_tokens.weight
        assert_close(clone.to(torch.float64)(IDS).float(), expected, rtol=1e-4, atol=1e-4)
        assert clone.to("meta").lm_head.weight.is_meta
    assert_identical(model(IDS), expected)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_forward_hooks_run_during_generation(trained_run, dtype):
    loaded, shapes = minillama.load(trained_run, dtype=dtype), []
    q_proj = loaded.model.model.layers[1].self_attn.q_proj
    q_proj.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape)))
    loaded.generate("The", temperature=0, max_new_tokens=5)
    assert shapes == [(1, 1, 32)] * 5


@pytest.mark.parametrize(
    ("leaf", "forward"),
    [
        (RMSNorm, lambda self, x: F.rms_norm(x, x.shape[-1:], 1 + self.weight, self.eps)),
        (RMSNorm, lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight, 2 * self.eps)),
        (TiedHead, lambda self, x: F.linear(x, self.weight).clamp(-30, 30)),
    ],
)
@pytest.mark.parametrize("int8", [False, True])
def test_edited_leaf_is_not_replaced(monkeypatch, leaf, forward, int8):
    monkeypatch.setattr(leaf, "forward", forward)
    model = build_tiny_model()
    optimize_for_inference(model, torch.device("cpu"), torch.float32, int8)
    assert type(model.model.norm if leaf is RMSNorm else model.lm_head) is leaf


@pytest.mark.parametrize(("kernel", "query_count"), [(BlockedAttention, 64), (DecodeAttention, 1)])
def test_attention_kernel_is_replaced_only_if_unedited(monkeypatch, kernel, query_count):
    forward = AttentionKernel.forward

    def scale_queries(self, q, k, v, mask):
        return forward(self, 1.01 * q, k, v, mask)

    def add_parameter(self, q, k, v, mask, window=None):
        return forward(self, q, k, v, mask)

    def scale_gradient(self, q, k, v, mask):
        return forward(self, q, k, v.detach().lerp(v, 0.5), mask)

    for edit in (forward, scale_queries, add_parameter, scale_gradient):
        monkeypatch.setattr(AttentionKernel, "forward", edit)
        model = build_tiny_model().train()
        replace_attention(model, kernel, query_count)
        expected = kernel if edit is forward else AttentionKernel
        assert {type(block.self_attn.kernel) for block in model.model.layers} == {expected}
