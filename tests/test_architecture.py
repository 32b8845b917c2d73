"""The fingerprint of the plain model, and of edits that are easy to miss."""

import pytest
import torch
import torch.nn.functional as F
from support import build_tiny_model

from minillama import modeling
from minillama.architecture import (
    LLAMA_FINGERPRINT,
    build_probe_ids,
    build_probes,
    fingerprints_match,
    measure_architecture,
    project_logits,
)
from minillama.formats.model_config import TRANSFORMERS_NAMES
from minillama.kernels.chunked_loss import supports_chunked_loss
from minillama.modeling import AttentionKernel, Block, RMSNorm, TextGenerationModel


@torch.no_grad()
def compute_transformers_fingerprint():
    from transformers import LlamaConfig, LlamaForCausalLM

    fingerprint = {}
    for name, probe in build_probes({"max_seq_len": 8192}).items():
        config = probe.config
        settings = {theirs: config[ours] for ours, theirs in TRANSFORMERS_NAMES.items()}
        reference = LlamaForCausalLM(LlamaConfig(**settings)).eval()
        reference.load_state_dict(probe.state_dict(), strict=False)
        logits = reference(build_probe_ids(config)).logits[0]
        fingerprint[name] = [reference.num_parameters(), *project_logits(logits)]
    return fingerprint


def measure_tiny_architecture(**changes):
    return measure_architecture(build_tiny_model().config | changes)


def test_llama_fingerprint_matches_transformers():
    expected = compute_transformers_fingerprint()
    assert list(map(len, expected.values())) == list(map(len, LLAMA_FINGERPRINT.values()))
    assert fingerprints_match(expected, LLAMA_FINGERPRINT)


@pytest.mark.parametrize(
    "changes",
    [{}, {"max_seq_len": 1}, {"max_seq_len": 700}, {"max_seq_len": 10**6}, {"dropout": 0.5}],
)
def test_plain_model_is_llama_for_any_config(changes):
    assert measure_tiny_architecture(**changes).is_llama


def test_measure_architecture_preserves_random_state():
    config = build_tiny_model().config
    state = torch.get_rng_state()
    measure_architecture(config)
    assert torch.get_rng_state().equal(state)


def test_plain_model_is_llama_under_any_global_settings():
    config = build_tiny_model().config
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
            assert measure_architecture(config).is_llama
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)


def test_equivalent_refactoring_is_llama(monkeypatch):
    def compute_attention(self, q, k, v, mask):
        k, v = (t.double().repeat_interleave(q.size(1) // k.size(1), 1) for t in (k, v))
        scores = q.double() @ k.mT / q.size(-1) ** 0.5 + modeling.create_causal_mask(q.size(2))
        return (scores.softmax(-1) @ v).float()

    monkeypatch.setattr(AttentionKernel, "forward", compute_attention)
    monkeypatch.setattr(
        RMSNorm, "forward", lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight, self.eps)
    )
    assert measure_tiny_architecture(max_seq_len=1024).is_llama


@pytest.mark.parametrize("cap", [15, 50, 500])
def test_logit_cap_changes_fingerprint_and_disables_chunked_loss(monkeypatch, cap):
    forward = TextGenerationModel.forward
    monkeypatch.setattr(
        TextGenerationModel, "forward", lambda *a, **k: cap * (forward(*a, **k) / cap).tanh()
    )
    architecture = measure_tiny_architecture()
    assert not architecture.is_llama
    assert not supports_chunked_loss(build_tiny_model())
    assert architecture.supports_cache


@pytest.mark.parametrize(
    ("window", "max_seq_len"), [(4, 16), (250, 256), (1024, 1100), (2000, 2048)]
)
def test_sliding_window_changes_fingerprint(monkeypatch, window, max_seq_len):
    forward = AttentionKernel.forward

    def apply_window(self, q, k, v, mask):
        distance = torch.arange(k.size(2))[-q.size(2) :, None] - torch.arange(k.size(2))
        window_mask = (distance >= 0) & (distance < window)
        return forward(self, q, k, v, window_mask if mask is None else mask & window_mask)

    monkeypatch.setattr(AttentionKernel, "forward", apply_window)
    architecture = measure_tiny_architecture(max_seq_len=max_seq_len)
    assert not architecture.is_llama
    assert architecture.supports_cache
    assert not architecture.supports_fixed_shapes  # this edit takes the queries to be the last keys


@pytest.mark.parametrize(("name", "limit"), [("q_proj", 8), ("v_proj", 8), ("up_proj", 30)])
def test_activation_clamp_changes_fingerprint(monkeypatch, name, limit):
    initialize = TextGenerationModel.reset_parameters

    def add_clamps(model):
        initialize(model)
        for path, module in model.named_modules():
            if path.endswith(name):
                module.register_forward_hook(lambda _, __, output: output.clamp(-limit, limit))

    monkeypatch.setattr(TextGenerationModel, "reset_parameters", add_clamps)
    assert not measure_tiny_architecture().is_llama


def test_partial_rope_changes_fingerprint(monkeypatch):
    apply_rope = modeling.apply_rope

    def apply_partial_rope(x, cos, sin):
        is_rotated = torch.arange(cos.size(-1)) % (cos.size(-1) // 2) < 16
        return apply_rope(x, cos.where(is_rotated, 1), sin.where(is_rotated, 0))

    monkeypatch.setattr(modeling, "apply_rope", apply_partial_rope)
    assert not measure_tiny_architecture().is_llama


def test_edit_that_needs_real_shape_has_repeatable_fingerprint(monkeypatch):
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda *args: forward(*args) * torch.linspace(1, 2, 64))
    first, second = measure_tiny_architecture(), measure_tiny_architecture()
    assert not first.is_llama
    assert first.supports_cache
    assert fingerprints_match(first.fingerprint, second.fingerprint)
