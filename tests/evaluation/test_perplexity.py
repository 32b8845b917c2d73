import math

import pytest
import torch
import torch.nn.functional as F
from support import generate_story
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.mark.parametrize(
    "text", ["안녕하세요", "a", generate_story(1, 900) + " [eos] \r\n"], ids=len
)
@torch.no_grad()
def test_eval_text_metrics_match_transformers(trained_run, tmp_path, run_eval, text):
    (tmp_path / "text.txt").write_bytes(text.encode())
    actual = run_eval("--model", trained_run, "--text", tmp_path / "text.txt")
    text = text.replace("\r\n", "\n")
    model = AutoModelForCausalLM.from_pretrained(trained_run / "model")
    tokenizer = AutoTokenizer.from_pretrained(trained_run / "model")
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(text).input_ids])
    nats = sum(
        F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
        for inputs, targets in zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    )
    assert (actual["tokens"], actual["bytes"]) == (len(ids) - 1, len(text.encode()))
    assert actual["loss"] == pytest.approx(nats / actual["tokens"], rel=1e-4)
    assert actual["perplexity"] == pytest.approx(math.exp(actual["loss"]))
    assert actual["bits_per_byte"] == pytest.approx(nats / math.log(2) / actual["bytes"], rel=1e-4)
