"""The inference kernels and int8, compared with the plain model."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    SHARED_DATA_DIRECTORY,
    build_tiny_model,
    compute_relative_error,
    generate_story,
    needs_real_text,
    run_command,
)
from torch.testing import assert_close

import minillama
from minillama.evaluation.evaluate import evaluate
from minillama.kernels import linear
from minillama.kernels.linear import Int8Linear, compute_linear, use_packed_weights
from minillama.kernels.replacement import optimize_for_inference
from minillama.modeling import KVCache


@pytest.mark.parametrize("shape", [(1, 1, 300), (1, 300), (2, 3, 300)])
@pytest.mark.parametrize("out_features", [512, 301, 7])
@torch.no_grad()
def test_compute_linear_matches_functional_linear(shape, out_features):
    torch.manual_seed(0)
    weight = torch.randn(out_features, 300)
    inputs = [torch.randn(shape), torch.randn(7, 5, 300), torch.randn(9, 2, 300)[:, 0]]
    inputs += [torch.randn(3, 600)[1:2, ::2], torch.randn(3, 300)[2:]]
    for x in inputs:
        weight.data.neg_()  # the packed copy must follow this change
        assert_close(compute_linear(x, weight), F.linear(x, weight), rtol=1e-4, atol=1e-3)
        with use_packed_weights():
            for _ in range(2):
                assert_close(compute_linear(x, weight), F.linear(x, weight), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_low_precision_linear_error_is_bounded(seed, monkeypatch):
    monkeypatch.setattr(linear, "_UPCAST_CHUNK_SIZE", 5000)
    monkeypatch.setattr(linear, "_MAX_SMALL_WEIGHTS", 2000)
    monkeypatch.setattr(linear, "_MIN_MULTIPLIES_FOR_INTEGERS", 200_000)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    in_features, out_features = rng.choice([32, 50, 96, 320]), rng.randint(20, 300)
    x = torch.randn(rng.choice([1, 1, 3]), rng.choice([1, 2, 11]), in_features)
    weight = torch.randn(out_features, in_features) * torch.rand(out_features, 1)
    weight *= 10 ** rng.uniform(-2, 1)
    weight[0] = 0
    expected, layer = F.linear(x, weight), Int8Linear(weight)
    assert ((layer.weight - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    assert compute_relative_error(layer(x), expected) < 0.02  # activations may have 7 bits
    assert compute_relative_error(layer(x), F.linear(x, layer.weight)) < 0.02
    monkeypatch.setattr(linear, "_MIN_MULTIPLIES_FOR_INTEGERS", float("inf"))
    assert compute_relative_error(layer(x), expected) < 0.015
    assert compute_relative_error(layer(x), F.linear(x, layer.weight)) < 0.005
    assert compute_relative_error(compute_linear(x.half(), weight.half()), expected) < 0.002
    assert compute_relative_error(compute_linear(x.bfloat16(), weight.bfloat16()), expected) < 0.015


@pytest.mark.parametrize("in_features", [48, 512])
@torch.no_grad()
def test_int8_activations_survive_outliers_and_extreme_values(in_features, monkeypatch):
    monkeypatch.setattr(linear, "_MAX_SMALL_WEIGHTS", 0)
    monkeypatch.setattr(linear, "_MIN_MULTIPLIES_FOR_INTEGERS", 0)
    torch.manual_seed(0)
    weight, x = torch.randn(40, in_features), torch.randn(30, in_features)
    weight[:, 0], x[::2, 0] = 0, 200  # the outlier itself contributes nothing
    weight[0, 1:], x[1], x[3] = 1, 1, 0  # the largest products, which 8 bits would saturate
    layer = Int8Linear(weight)
    errors = (layer(x) - F.linear(x, layer.weight)).abs()
    assert errors.max() < 0.08 * in_features**0.5
    assert torch.allclose(layer(x)[:12], layer(x[:12]), atol=1e-3)  # rows are independent
    other = Int8Linear(torch.randn_like(weight))
    layer.load_state_dict(other.state_dict())
    assert layer(x).equal(other(x))
    x[5, 3] = torch.nan
    assert layer(x).isnan().any(1).nonzero().tolist() == [[5]]


@torch.no_grad()
def test_linear_kernels_accept_zero_tokens_and_autocast():
    weight = torch.randn(512, 512)
    assert Int8Linear(weight)(torch.randn(0, 512)).shape == (0, 512)
    assert compute_linear(torch.randn(0, 512).half(), weight.half()).shape == (0, 512)
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_linear(torch.randn(9, 512), weight).dtype == torch.bfloat16


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 0.02)])
@torch.no_grad()
def test_replaced_linear_keeps_bias(int8, tolerance):
    model = build_tiny_model(tie_embeddings=False)
    model.lm_head = torch.nn.Linear(64, 50)
    x = torch.randn(3, 64)
    expected = model.lm_head(x)
    optimize_for_inference(model, torch.device("cpu"), torch.float32, int8)
    assert compute_relative_error(model.lm_head(x), expected) < tolerance


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("num_kv_heads", [8, 2, 1])
@torch.no_grad()
def test_optimized_model_matches_plain_weights_and_logits(tied, num_kv_heads):
    plain = build_tiny_model(tie_embeddings=tied, num_kv_heads=num_kv_heads, norm_eps=0.1)
    optimized, ids = copy.deepcopy(plain), torch.randint(50, (3, 20))
    optimize_for_inference(optimized, torch.device("cpu"), torch.float32)
    for get_leaf in (lambda m: m.lm_head, lambda m: m.model.norm):
        assert type(get_leaf(optimized)).__base__ is type(get_leaf(plain))
    assert_close(optimized.state_dict(), plain.state_dict())
    for options in [{}, {"segments": ids.sort().values // 20}, {"mask": torch.randn(20, 20)}]:
        assert_close(optimized(ids, **options), plain(ids, **options), rtol=1e-4, atol=1e-4)


def measure_fp32_and_int8_perplexity(model, text):
    return [
        evaluate(model, text=str(text), dtype=dtype)["perplexity"] for dtype in ("fp32", "int8")
    ]


def test_int8_quantises_block_weights_and_keeps_perplexity(trained_run, text_file, capsys):
    fp32, int8 = measure_fp32_and_int8_perplexity(trained_run, text_file)
    assert int8 != fp32
    assert int8 == pytest.approx(fp32, rel=0.01)
    tensors = minillama.load(trained_run, dtype="int8").model.model.layers.state_dict().values()
    assert {tensor.dtype for tensor in tensors if tensor.ndim == 2} == {torch.int8}
    options = ["--model", trained_run, "--dtype", "int8", "--temperature", 0]
    output = run_command(capsys, "generate", "The fox sees", *options).out
    assert output.startswith("The fox sees the ")


@torch.no_grad()
def test_int8_keeps_loss_when_decoding_single_tokens(trained_run):
    losses = []
    for dtype in ("fp32", "int8"):
        loaded = minillama.load(trained_run, device="cpu", dtype=dtype)
        ids = torch.tensor(loaded.tokenizer.encode(generate_story(1, 60)))
        logits = []
        for window in ids[:-1].split(32):
            cache = KVCache(32)
            logits += [loaded.model(token.view(1, 1), cache=cache)[0] for token in window]
        losses.append(F.cross_entropy(torch.cat(logits), ids[1:]).item())
    assert losses[1] == pytest.approx(losses[0], abs=0.01)


def test_uninitialised_cache_entries_are_never_read(trained_run, monkeypatch):
    loaded, prompts = minillama.load(trained_run), ["The", "The fox sees the", "The owl"]
    expected = loaded.generate(prompts, seed=0, max_new_tokens=40)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, shape: x.new_full(shape, math.nan))
    assert loaded.generate(prompts, seed=0, max_new_tokens=40) == expected
    assert loaded.generate(prompts[0], seed=0, max_new_tokens=40) == expected[0]


@pytest.mark.slow
@needs_real_text
def test_int8_keeps_perplexity_of_published_model(smollm, tmp_path):
    text = (SHARED_DATA_DIRECTORY / "heldout" / "time_machine.txt").read_bytes()[:5000]
    (tmp_path / "text.txt").write_bytes(text)
    fp32, int8 = measure_fp32_and_int8_perplexity(smollm, tmp_path / "text.txt")
    assert int8 == pytest.approx(fp32, rel=0.01)
