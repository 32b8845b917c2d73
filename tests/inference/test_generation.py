import json
import math
import random
import re
from collections import Counter

import pytest
import torch
from support import build_tiny_model, generate_story, run_command

import minillama
from minillama import UserError
from minillama.device import select_device
from minillama.inference.language_model import LanguageModel
from minillama.inference.sampling import Sampler, SamplingOptions
from minillama.tokenizer import Tokenizer

LOGITS = torch.tensor([0.15, 0.45, 0.10, 0.30]).log()


@pytest.fixture(scope="module")
def lm(trained_run):
    return minillama.load(trained_run, device="cpu")


def build_untrained_model(**shape):
    module = build_tiny_model(**{"vocab_size": 300, "tie_embeddings": False} | shape)
    return LanguageModel(
        module, Tokenizer.train([generate_story(0)], 300), select_device("cpu", "fp32")
    )


@pytest.mark.parametrize(
    ("options", "kept_count"),
    [
        ({"top_p": 0.6}, 2),
        ({"top_p": 0.8}, 3),
        ({"top_p": 1e-9}, 1),
        ({"top_p": 0.9999999}, 4),
        ({"top_k": 3}, 3),
        ({"top_k": 0}, 4),
        ({"top_k": 99}, 4),
        ({"min_p": 0.5}, 2),
        ({"min_p": 1}, 1),
        ({"temperature": 0}, 1),
        ({"temperature": 1e-8}, 1),
    ],
)
def test_sampling_filters_keep_expected_tokens(options, kept_count):
    sampler = Sampler(SamplingOptions(**{"temperature": 1} | options), random.Random())
    ids = [int(sampler.sample(LOGITS, percent / 100)) for percent in range(101)]
    assert list(dict.fromkeys(ids)) == [1, 3, 0, 2][:kept_count]


@pytest.mark.parametrize("seed", range(10))
def test_one_row_samples_as_a_batch_does(seed):
    rng = random.Random(seed)
    filters = rng.choice([0, 1, 50]), rng.choice([1, 0.8]), rng.choice([0, 0.05])
    options = SamplingOptions(rng.uniform(0.1, 2), *filters)
    logits = 3 * torch.randn(20, 900, generator=torch.Generator().manual_seed(seed))
    uniforms = [rng.random() for _ in logits]
    expected, _ = options.sample_tokens(
        logits, torch.tensor(uniforms, dtype=torch.float64)[:, None]
    )
    actual = [ids for ids, _ in map(options.sample_tokens, logits, uniforms)]
    assert torch.equal(torch.stack(actual), expected)


def test_samples_follow_temperature_scaled_distribution():
    rng, sampling = random.Random(0), SamplingOptions(temperature=0.5)
    counts = Counter(int(Sampler(sampling, rng).sample(LOGITS, rng.random())) for _ in range(4000))
    weights = LOGITS.exp().square()
    assert [counts[i] / 4000 for i in range(4)] == pytest.approx(
        (weights / weights.sum()).tolist(), abs=0.025
    )


def test_repetition_penalty_lowers_positive_and_negative_logits():
    logits = torch.tensor([2.0, -2.0, 3.0])
    penalized = SamplingOptions(repetition_penalty=2).apply_repetition_penalty(logits, logits < 3)
    assert penalized.tolist() == [1, -4, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": -1},
        {"top_p": 0},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"max_new_tokens": -1},
        {"stop": [""]},
    ],
)
def test_invalid_options_raise_before_generation(lm, options):
    with pytest.raises(UserError, match=next(iter(options))):
        lm.stream("The", **options)


@pytest.mark.parametrize("prompt_length", [0, 15, 16, 17, 100])
@torch.no_grad()
def test_generation_beyond_max_seq_len_matches_uncached_forward(prompt_length):
    lm = build_untrained_model(max_seq_len=16)
    prompt = random.Random(0).choices(range(2, 300), k=prompt_length)
    sampler = Sampler(SamplingOptions(temperature=0), random.Random())
    generated = list(lm.stream_ids(prompt or [lm.tokenizer.eos_id], sampler, 20))
    assert len(generated) == 20
    window = prompt[-16:] or [lm.tokenizer.eos_id]
    for token in generated:  # reference: a full forward pass with no KV cache
        assert token == lm.model(torch.tensor([window]))[0, -1].argmax()
        window = [*window, token] if len(window) < 16 else [*window, token][-12:]


def test_padded_vocabulary_ids_are_never_sampled():
    lm, rng = build_untrained_model(vocab_size=320), random.Random(0)
    sampling = SamplingOptions(temperature=5, top_k=0)
    outputs = lm.generate_batch_ids([[5]] * 10, [Sampler(sampling, rng)] * 10, 30)
    outputs += [lm.stream_ids([5], Sampler(sampling, rng), 30) for _ in range(5)]
    sampled_ids = [token for output in outputs for token in output]
    assert len(sampled_ids) > 100
    assert max(sampled_ids) < 300


def test_generation_stops_at_eos(config, tmp_path):
    for index in range(60):
        (tmp_path / f"{index}.md").write_text("The owl sees the fox.\n")
    overrides = [
        f"sources.story.files={tmp_path}/*.md",
        "sources.story.deduplicate=false",
        "data.validation=0",
        "train.steps=80",
        "train.lr=1e-2",
    ]
    lm = minillama.load(minillama.train(config, overrides).run_dir)
    assert lm.generate(temperature=0) == "The owl sees the fox.\n"


def test_seeded_generation_is_deterministic_and_matches_stream(lm):
    text = lm.generate("The", seed=1, max_new_tokens=80)
    chunks = list(lm.stream("The", seed=1, max_new_tokens=80))
    assert len(chunks) > 50
    assert "".join(chunks) == text != lm.generate("The", seed=2, max_new_tokens=80)
    assert lm.generate("The", max_new_tokens=80) != lm.generate("The", max_new_tokens=80)
    assert lm.generate("The", max_new_tokens=0) == ""


def test_output_is_truncated_before_first_stop_string(lm):
    text, rng = lm.generate("The", seed=1, max_new_tokens=30), random.Random(0)
    for _ in range(20):
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randint(1, 12)]
        stop_strings = [stop, text[-3:] + "never generated"]
        expected = text[: text.index(stop)]
        assert lm.generate("The", seed=1, max_new_tokens=30, stop=stop_strings) == expected
    assert lm.generate("The", seed=1, max_new_tokens=30, stop=text[-3:] + "never") == text


def test_prompt_with_trailing_space_continues_with_word(lm):
    for seed in range(10):
        text = lm.generate("The fox sees ", seed=seed, max_new_tokens=3, min_p=0.1)
        assert re.match(r"the \w", text)


def test_bf16_generation_follows_grammar(trained_run):
    text = minillama.load(trained_run, device="cpu", dtype="bf16").generate(
        "The fox sees", temperature=0
    )
    assert text.startswith(" the ")


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"repetition_penalty": 1.3, "stop": "e"}])
def test_batched_generation_matches_unbatched(options, fixed_shapes):
    lm, rng = build_untrained_model(max_seq_len=24), random.Random(0)
    prompts = ["", "The ", *(generate_story(seed)[: rng.randint(1, 120)] for seed in range(10))]
    options = options | {"max_new_tokens": 30}
    expected = [next(lm.complete([p], n, seed=7, **options)).text for n, p in enumerate(prompts)]
    assert expected[0] == lm.generate(prompts[0], seed=7, **options)
    lm.device.fixed_shapes = fixed_shapes
    assert lm.generate(prompts, seed=7, **options) == expected
    assert len(set(expected)) > 6


@pytest.mark.parametrize("sentence_count", [60, 3000])
def test_long_prompt_uses_its_last_tokens_and_logs_warning(lm, capsys, sentence_count):
    prompt = generate_story(3, sentence_count) + "The fox"
    sampler = Sampler(SamplingOptions(temperature=0), random.Random())
    ids = list(lm.stream_ids(lm.tokenizer.encode(prompt), sampler, 8))
    options = {"temperature": 0, "max_new_tokens": 8}
    assert "".join(lm.stream(prompt, **options)) == lm.tokenizer.decode(ids)
    assert "the prompt was truncated to the last 32 tokens" in capsys.readouterr().err
    assert lm.generate(["The", prompt, prompt], **options)[1] == lm.tokenizer.decode(ids)
    (warning,) = capsys.readouterr().err.splitlines()
    assert re.search("2 of 3 prompts were truncated.*Prompts: 2, 3$", warning)


def test_prompt_that_exactly_fills_context_logs_no_warning(lm, capsys):
    assert len(lm.tokenizer.encode("x" * 32)) == 32
    lm.generate(["x" * 32, "x" * 32 + " "], max_new_tokens=1)
    assert not capsys.readouterr().err


def test_only_tail_of_long_line_in_prompts_file_is_encoded(
    trained_run, tmp_path, capsys, monkeypatch
):
    def check_length(encode):
        def encode_short_text(tokenizer, text, *args):
            assert len(repr(text)) < 10_000
            return encode(tokenizer, text, *args)

        return encode_short_text

    for name in ("encode", "encode_batch"):
        monkeypatch.setattr(Tokenizer, name, check_length(getattr(Tokenizer, name)))
    prompt = "The fox sees the owl. " * 100_000
    (tmp_path / "prompts.txt").write_text(prompt)
    args = ["--model", trained_run, "--prompts", tmp_path / "prompts.txt", "--top-k", 2]
    captured = run_command(capsys, "generate", *args, "--min-p", 0.5, "--max-new-tokens", 3)
    assert json.loads(captured.out)["prompt"] == prompt
    assert json.loads(captured.out)["text"].startswith("The")
    assert "truncated to the last 32 tokens" in captured.err
