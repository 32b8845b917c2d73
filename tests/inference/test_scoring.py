import json
import random
import unicodedata

import pytest
import torch
import transformers
from support import (
    assert_identical,
    build_tiny_model,
    generate_random_text,
    generate_story,
    write_llama2_style_tokenizer,
)

import minillama
from minillama import UserError
from minillama.device import select_device
from minillama.inference import scoring
from minillama.inference.language_model import LanguageModel
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer

TEXTS = [
    "The fox sees the owl.",
    "a",
    generate_story(1, 20),  # several contexts
    "고양이 🦙 sees",
    *(generate_story(2)[:length] for length in range(70, 130, 12)),  # about one context
]


@pytest.fixture(scope="module")
def lm(trained_run):
    return minillama.load(trained_run, device="cpu")


@pytest.fixture(scope="module")
def foreign_model(tmp_path_factory):
    """A Llama that transformers saved, whose tokenizer prepends <s>."""
    directory = tmp_path_factory.mktemp("foreign")
    path = write_llama2_style_tokenizer(directory / "source.json", generate_story(0))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(path), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(directory)
    config = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 33}
    config |= {"vocab_size": len(tokenizer) + 6, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**config, bos_token_id=0, eos_token_id=1)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return directory


@torch.no_grad()
def assert_matches_transformers(directory, texts, start_token, stride=None, atol=1e-4):
    model = minillama.load(directory, device="cpu")
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    context = reference.config.max_position_embeddings
    results = model.score(texts, stride=stride), model.embed(texts, stride=stride)
    results = zip(texts, *results, model.embed(texts, pooling="last"), strict=True)
    for text, score, mean_embedding, last_embedding in results:
        start_id = tokenizer.convert_tokens_to_ids(start_token)
        ids = torch.tensor([start_id, *tokenizer(text, add_special_tokens=False).input_ids])
        states = {}  # by position, from the first window that contains it
        for start in range(0, len(ids), stride or context // 2):
            hidden = reference.model(ids[None, start : start + context]).last_hidden_state[0]
            states = dict(enumerate(hidden, start)) | states
        hidden = torch.stack([states[position] for position in range(len(ids))])
        expected = reference.lm_head(hidden[:-1]).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert score.ids == ids[1:].tolist()
        assert "".join(score.tokens) == text
        assert len(score.tokens) == len(score.ids)
        assert score.log_probs == pytest.approx(expected.tolist(), abs=atol)
        assert score.log_likelihood == pytest.approx(expected.sum().item(), rel=atol)
        torch.testing.assert_close(mean_embedding, hidden[1:].mean(0), rtol=atol, atol=atol)
        last_state = reference.model(ids[None, -context:]).last_hidden_state[0, -1]
        torch.testing.assert_close(last_embedding, last_state, rtol=atol, atol=atol)


@pytest.mark.parametrize("stride", [None, 11, 32])
def test_scores_and_embeddings_match_transformers(trained_run, stride):
    assert_matches_transformers(trained_run / "model", TEXTS, "[eos]", stride)


def test_foreign_model_matches_transformers_after_its_bos(foreign_model):
    assert_matches_transformers(foreign_model, TEXTS, "<s>")


def test_declared_bos_is_used_if_tokenizer_does_not_prepend_it(foreign_model, tmp_path):
    for path in foreign_model.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    definition = json.loads((tmp_path / "tokenizer.json").read_bytes()) | {"post_processor": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert not minillama.load(tmp_path).tokenizer.prefix
    assert_matches_transformers(tmp_path, TEXTS[:2], "<s>")


@pytest.mark.slow
def test_smollm_matches_transformers(smollm):
    texts = ["The keys to the cabinet are here.", "고양이 🦙"]
    assert_matches_transformers(smollm, texts, "<|im_start|>", atol=1e-3)


@pytest.mark.parametrize("mode", ["plain", "fixed_shapes", "hook", "hook_and_fixed_shapes"])
def test_batched_results_match_unbatched(trained_run, lm, mode, monkeypatch):
    rng = random.Random(0)
    texts = ["", *(generate_random_text(rng, 15) for _ in range(12))]
    expected_scores, expected_embeddings = list(map(lm.score, texts)), list(map(lm.embed, texts))
    model = minillama.load(trained_run, device="cpu")
    model.device.fixed_shapes, model.device.loss_chunk_size = "fixed_shapes" in mode, 64
    if "hook" in mode:
        model.model.register_forward_hook(lambda *_: None)
        monkeypatch.setattr(scoring, "_MAX_LOGITS_WITHOUT_CHUNKING", 20 * 320)
    for text, actual, expected in zip(texts, model.score(texts), expected_scores, strict=True):
        assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-4)
        assert "".join(actual.tokens) == unicodedata.normalize("NFC", text)
    expected_embeddings = torch.stack(expected_embeddings)
    torch.testing.assert_close(model.embed(texts), expected_embeddings, rtol=0, atol=1e-4)


def test_empty_inputs(lm):
    assert lm.score([]) == []
    assert lm.score("") == scoring.TextScore(0.0, [], [], [])
    assert lm.embed([]).shape == (0, 32)
    assert_identical(lm.embed(""), lm.embed("", pooling="last"))


def test_text_that_is_encoded_in_fragments_has_same_score(lm, monkeypatch):
    text = generate_story(3, 400)
    expected = lm.score(text)
    monkeypatch.setattr(scoring, "_MAX_CHARS_PER_ENCODE", 100)
    assert lm.score(["The", text, "The"])[1] == expected


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8"])
def test_low_precision_results_are_close_to_fp32(trained_run, lm, dtype):
    model = minillama.load(trained_run, device="cpu", dtype=dtype)
    for actual, expected in zip(model.score(TEXTS), lm.score(TEXTS), strict=True):
        assert actual.log_likelihood == pytest.approx(expected.log_likelihood, rel=0.03)
    torch.testing.assert_close(model.embed(TEXTS), lm.embed(TEXTS), rtol=0.05, atol=0.1)


def test_model_in_training_mode_is_scored_without_dropout_and_restored(lm):
    network = build_tiny_model(vocab_size=320, dropout=0.5)
    model = LanguageModel(network, lm.tokenizer, select_device("cpu", "fp32"))
    expected = model.score(TEXTS)
    network.train().model.layers[0].eval()
    modes, rng_state = [module.training for module in network.modules()], torch.get_rng_state()
    assert model.score(TEXTS) == expected
    embeddings = model.embed(TEXTS)
    assert [module.training for module in network.modules()] == modes
    assert_identical(torch.get_rng_state(), rng_state)
    network.lm_head(embeddings).sum().backward()  # a probe can be trained on them
    assert network.lm_head.weight.grad.any()


@pytest.mark.parametrize("has_logit_cap", [False, True])
def test_logits_per_call_do_not_grow_with_vocabulary(has_logit_cap, monkeypatch):
    def record_size(logits, targets):
        sizes.append(logits.numel())
        return select_log_probs(logits, targets)

    sizes, select_log_probs, forward = [], scoring._select_log_probs, TextGenerationModel.forward
    monkeypatch.setattr(scoring, "_select_log_probs", record_size)
    monkeypatch.setattr(scoring, "_MAX_LOGITS_WITHOUT_CHUNKING", 1 << 18)
    if has_logit_cap:
        monkeypatch.setattr(
            TextGenerationModel, "forward", lambda *args, **kwargs: forward(*args, **kwargs).tanh()
        )
    network, device = build_tiny_model(vocab_size=40_000), select_device("cpu", "fp32")
    device.loss_chunk_size = 16
    score = LanguageModel(network, Tokenizer.train(["a"], 258), device).score("x" * 60)
    assert max(sizes) <= 1 << 18
    ids = torch.tensor([1, *score.ids])
    expected = network(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert score.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", None]}, r"texts\[1\] must be a string"),
        ({"texts": "a\ud800"}, "not UTF-8 text, at character 1"),
        ({"texts": "a", "stride": 0}, "stride must be an integer from 1 to 32"),
        ({"texts": [], "stride": 33}, "stride must be an integer from 1 to 32"),
        ({"texts": "a", "pooling": "max"}, "pooling must be mean or last"),
    ],
)
def test_invalid_arguments_raise(lm, arguments, message):
    for method in [lm.embed] if "pooling" in arguments else [lm.embed, lm.score]:
        with pytest.raises(UserError, match=message):
            method(**arguments)


def test_non_finite_results_raise(trained_run):
    model = minillama.load(trained_run, device="cpu")
    model.model.model.norm.weight.data.fill_(torch.nan)
    for method in (model.score, model.embed):
        with pytest.raises(UserError, match="not finite"):
            method("The fox")
