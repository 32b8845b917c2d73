import math
import random

import pytest
import torch
from support import assert_identical, build_tiny_model
from torch.testing import assert_close

from minillama.kernels.attention import BlockedAttention
from minillama.modeling import (
    Attention,
    AttentionKernel,
    KVCache,
    RMSNorm,
    build_rope_tables,
    create_causal_mask,
)


def compute_reference_attention(x, wq, wk, wv, wo, num_heads, num_kv_heads, theta):
    """One sequence (seq_len, hidden_dim), by head and position, with RoPE as complex numbers."""
    size = x.size(1) // num_heads

    def project_head(weight, head):
        return x @ weight[head * size : (head + 1) * size].T

    def apply_complex_rope(vectors):
        angles = [[t / theta ** (2 * i / size) for i in range(size // 2)] for t in range(len(x))]
        pairs = torch.complex(vectors[:, : size // 2], vectors[:, size // 2 :])
        pairs = pairs * torch.exp(1j * torch.tensor(angles, dtype=torch.float64))
        return torch.cat([pairs.real, pairs.imag], dim=1)

    outputs = []
    for head in range(num_heads):
        kv_head = head // (num_heads // num_kv_heads)
        q, k = (
            apply_complex_rope(project_head(wq, head)),
            apply_complex_rope(project_head(wk, kv_head)),
        )
        v, head_outputs = project_head(wv, kv_head), []
        for t in range(len(x)):
            exp_scores = torch.exp(k[: t + 1] @ q[t] / math.sqrt(size))
            head_outputs.append(exp_scores @ v[: t + 1] / exp_scores.sum())
        outputs.append(torch.stack(head_outputs))
    return torch.cat(outputs, dim=1) @ wo.T


@pytest.mark.parametrize("num_kv_heads", [8, 4, 2, 1])
@pytest.mark.parametrize(
    ("kernel", "seq_len"), [(AttentionKernel, 1), (AttentionKernel, 19), (BlockedAttention, 140)]
)
def test_attention_and_gradients_match_float64_reference(num_kv_heads, kernel, seq_len):
    torch.manual_seed(num_kv_heads)
    attention = Attention(64, 8, num_kv_heads)
    attention.kernel = kernel()
    for weight in attention.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    x, output_grad = torch.randn(2, seq_len, 64, requires_grad=True), torch.randn(2, seq_len, 64)
    output = attention(x, *build_rope_tables(seq_len, 8, 500.0))
    inputs = [x, *attention.parameters()]

    x64, *weights = inputs64 = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = torch.stack(
        [
            compute_reference_attention(sequence, *weights, 8, num_kv_heads, 500.0)
            for sequence in x64
        ]
    )
    assert_close(output.double(), expected, rtol=1e-4, atol=1e-4)
    gradients = [gradient.double() for gradient in torch.autograd.grad(output, inputs, output_grad)]
    expected_gradients = torch.autograd.grad(expected, inputs64, output_grad.double())
    assert_close(gradients, expected_gradients, rtol=1e-4, atol=3e-4)


def test_causal_mask_matches_default_attention():
    assert create_causal_mask(2).tolist() == [[0, -math.inf], [0, 0]]
    model, ids = build_tiny_model(), torch.randint(50, (2, 9))
    assert_close(model(ids, create_causal_mask(9)), model(ids))
    assert not torch.allclose(model(ids, torch.zeros(9, 9))[:, 0], model(ids)[:, 0])


def test_rope_tables_match_float64_at_late_positions():
    cos, sin = build_rope_tables(8192, 8, 10_000.0)
    angles = [8191 / 10_000 ** (i / 4) for i in range(4)]
    assert cos[-1, 4:].tolist() == pytest.approx([math.cos(angle) for angle in angles], abs=1e-7)
    assert sin[-1, 4:].tolist() == pytest.approx([math.sin(angle) for angle in angles], abs=1e-7)


def test_rope_tables_distinguish_late_positions_in_bf16():
    with torch.autocast("cpu", torch.bfloat16):
        built_under_autocast = build_tiny_model(max_seq_len=300)
    for model in (built_under_autocast, build_tiny_model(max_seq_len=300).bfloat16()):
        expected = [math.cos(256), math.cos(257)]
        assert model.rope_cos[256:258, 0].tolist() == pytest.approx(expected, abs=4e-3)
        with torch.autocast("cpu", torch.bfloat16):
            assert model(torch.randint(50, (1, 300))).isfinite().all()


def test_rms_norm_does_not_overflow_fp16():
    normalized = RMSNorm(16, 1e-5).half()(torch.full((16,), 300.0, dtype=torch.float16))
    assert normalized.tolist() == [1.0] * 16


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_kv_cache_chunked_prefill_matches_full_forward(fixed_shapes):
    model, ids, rng = build_tiny_model(), torch.randint(50, (2, 12)), random.Random(0)
    cache = KVCache(20, fixed_shapes)
    for split_indices in [
        [5, 6, 10],
        *(sorted(rng.sample(range(1, 12), rng.randint(0, 11))) for _ in range(10)),
    ]:
        cache.length = 0
        with torch.no_grad():
            pieces = [model(part, cache=cache) for part in ids.tensor_split(split_indices, dim=1)]
        assert_close(torch.cat(pieces, dim=1), model(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fixed_shapes", [False, True])
@torch.no_grad()
def test_left_padded_batch_matches_single_sequences(fixed_shapes):
    model, ids, lengths = build_tiny_model(), torch.randint(50, (3, 18)), [1, 5, 17]
    segments = (torch.arange(18) >= 17 - torch.tensor(lengths)[:, None]).long()
    cache = KVCache(32, fixed_shapes)
    prompts = model(ids[:, :17], segments=segments[:, :17], cache=cache)
    logits = torch.cat([prompts, model(ids[:, 17:], segments=segments, cache=cache)], dim=1)
    assert logits.isfinite().all()
    for index, length in enumerate(lengths):
        expected = model(ids[index : index + 1, -length - 1 :])[0]
        assert_close(logits[index, -length - 1 :], expected, rtol=1e-4, atol=1e-4)


def test_segments_isolate_packed_examples():
    model, rng = build_tiny_model(), random.Random(0)
    for _ in range(10):
        lengths = [rng.randint(1, 15) for _ in range(4)]
        ids = torch.randint(50, (1, sum(lengths)))
        segments = torch.tensor([1, 2, 3, 0]).repeat_interleave(torch.tensor(lengths))[None]
        expected = torch.cat([model(example) for example in ids.split(lengths, dim=1)], dim=1)
        assert_close(model(ids, segments=segments), expected, rtol=1e-4, atol=1e-4)


def test_dropout_acts_only_in_training():
    model, ids = build_tiny_model(dropout=0.5), torch.randint(50, (1, 8))
    assert_identical(model(ids), build_tiny_model()(ids))
    assert not torch.equal(model.train()(ids), model(ids))


@torch.no_grad()
def test_fixed_shape_decode_step_traces_to_one_graph():
    model, ids, cache, graphs = (
        build_tiny_model(),
        torch.randint(50, (1, 12)),
        KVCache(16, True),
        [],
    )
    step = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    logits = [model(ids[:, :3], cache=cache)]
    logits += [step(ids[:, index : index + 1].clone(), cache=cache) for index in range(3, 12)]
    assert (len(graphs), cache.length) == (1, 12)
    assert_close(torch.cat(logits, dim=1), model(ids), rtol=1e-4, atol=1e-4)


def test_output_indices_select_logits():
    model, ids, indices = build_tiny_model(), torch.randint(50, (2, 9)), torch.tensor([8, 2])
    assert_close(model(ids, output_indices=indices), model(ids)[:, indices])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"num_heads": 6}, "hidden_dim .* must be divisible by num_heads"),
        ({"num_kv_heads": 3}, "must be divisible by num_kv_heads"),
        ({"hidden_dim": 24}, "must be even"),
        ({"num_layers": 0}, "num_layers must be positive"),
    ],
)
def test_invalid_config_raises(shape, message):
    with pytest.raises(ValueError, match=message):
        build_tiny_model(**shape)


def test_invalid_inputs_raise():
    model, ids, cache = (
        build_tiny_model(max_seq_len=16),
        torch.zeros(2, 10, dtype=torch.long),
        KVCache(16),
    )
    model(ids, cache=cache)
    for message, call in {
        "20 tokens exceed the context": lambda: model(ids.repeat(1, 2)),
        "max_seq_len = 16": lambda: model(ids, cache=cache),
        "the cache has batch size 2": lambda: model(ids[:1, :1], cache=cache),
        "capacity of 4": lambda: model(ids, cache=KVCache(4)),
        r"\(batch, seq_len\)": lambda: model(ids[0]),
        "not empty": lambda: model(ids[:, :0]),
        "segments must be": lambda: model(ids, segments=ids[:1]),
        "pass segments=": lambda: model(ids[:, :2], torch.ones(2, 2, dtype=torch.long)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_forward_accepts_embeddings():
    model, ids = build_tiny_model(), torch.randint(50, (2, 9))
    embeddings = model.model.embed_tokens(ids).detach().requires_grad_()
    assert_close(model(embeddings), model(ids))
    assert torch.autograd.grad(model(embeddings).sum(), embeddings)[0].abs().min() > 0
    with pytest.raises(ValueError, match=r"embeddings must be \(batch, seq_len, 64\)"):
        model(ids.float())
