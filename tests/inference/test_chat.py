"""Chatting, checked against transformers and llama.cpp."""

import io
import json
import random
import signal
import subprocess
import sys

import pytest
import torch
from llama_server import start_llama_server
from support import SMOLLM_REPO_ID, generate_conversations, run_command, write_json_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import minillama
from minillama import UserError, console
from minillama.formats.gguf_file import export_gguf
from minillama.inference.generation import PrefixCache
from minillama.inference.requests import build_chat_options
from minillama.inference.sampling import Sampler, SamplingOptions

CONVERSATIONS = generate_conversations(12, seed=2)
PROMPTS = [messages[:-1] for messages in CONVERSATIONS]


@pytest.fixture(scope="module")
def model(chat_run):
    return minillama.load(chat_run, device="cpu")


def assert_chats_alike(directory, prompts, path, max_new_tokens=24):
    model = minillama.load(directory, device="cpu")
    replies = model.chat(prompts, temperature=0, max_new_tokens=max_new_tokens)
    reference = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    with start_llama_server(export_gguf(directory, path, "f32")) as post_json:
        for messages, reply in zip(prompts, replies, strict=True):
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            ids = reference.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
            assert reply == tokenizer.decode(
                ids[0, inputs.input_ids.size(1) :], skip_special_tokens=True
            )
            response = post_json(
                "v1/chat/completions", messages=messages, temperature=0, max_tokens=max_new_tokens
            )
            assert reply == response["choices"][0]["message"]["content"]
    return replies


def test_greedy_replies_are_equal_in_three_programs(chat_run, tmp_path):
    replies = assert_chats_alike(chat_run / "model", PROMPTS, tmp_path / "chat.gguf")
    expected = [messages[-1]["content"] for messages in CONVERSATIONS]
    assert sum(map(str.__eq__, replies, expected)) >= 6


@pytest.mark.slow
def test_published_model_chats_alike(smollm, tmp_path):
    prompts = [[{"role": "user", "content": "What is the capital of France?"}]]
    (reply,) = assert_chats_alike(SMOLLM_REPO_ID, prompts, tmp_path / "a.gguf", 12)
    assert "Paris" in reply


def test_batch_generate_and_single_conversations_agree(model):
    options = {"temperature": 0, "max_new_tokens": 20}
    assert model.chat(PROMPTS, **options) == [model.chat(m, **options) for m in PROMPTS]
    text = PROMPTS[0][0]["content"]
    assert (
        model.generate(text, **options)
        == model.chat(text, **options)
        == model.chat(PROMPTS[0], **options)
    )
    assert model.generate(text, raw=True, **options) != model.chat(text, **options)


def test_conversation_feeds_only_new_tokens_and_drops_the_oldest_turns(model):
    options, lengths = {"temperature": 0, "max_new_tokens": 12}, []
    conversation, context = model.start_chat("red owl", **options), model.model.max_seq_len
    for messages in PROMPTS:
        history = [*conversation.messages, messages[0]]
        with model.model.register_forward_pre_hook(lambda _, args: lengths.append(args[0].size(1))):
            reply = conversation.send(messages[0]["content"])
        assert reply == model.chat(history, **options)
        ids = model._build_chat_request(history, build_chat_options(options)).prompt_ids
        text = model.tokenizer.decode(ids)
        assert text.startswith("system\nred owl\nuser\n")
        assert text.endswith(f"user\n{messages[0]['content']}\nassistant\n")
        assert len(ids) <= context - 12
    assert text.count("user") < len(PROMPTS) == len(conversation.messages) // 2
    first, second, *_ = (length for length in lengths if length > 1)
    assert second < first  # though its prompt contains the first


def test_prefix_cache_gives_the_ids_of_a_new_cache(model):
    rng, cache, prompt = random.Random(0), PrefixCache(), [5]

    def generate(cache, count):
        sampler = Sampler(SamplingOptions(temperature=3), random.Random(1))
        ids = model.stream_ids(prompt, sampler, 20, cache)
        return [token for _, token in zip(range(count), ids, strict=False)]  # may be abandoned

    for _ in range(60):
        prompt = prompt[: rng.randint(1, len(prompt))] + rng.choices(
            range(5, 300), k=rng.choice([0, 1, 9, 99])
        )
        count = rng.randint(0, 20)
        ids = generate(cache, count)
        assert ids == generate(None, count)
        prompt += ids


def test_invalid_input_is_refused(model, trained_run):
    for messages in ([], [{"role": "user"}], [{"role": "<|im_end|>", "content": ""}], 3):
        with pytest.raises(UserError, match="messages"):
            model.chat(messages)
    with pytest.raises(UserError, match="no room for a reply"):
        model.chat("fox " * 10**6)
    with pytest.raises(UserError, match=r"no chat template.*train\.task=chat"):
        minillama.load(trained_run).start_chat()


def test_piped_chat_prints_only_replies(model, chat_run):
    lines = [messages[0]["content"] for messages in PROMPTS[:3]]
    conversation = model.start_chat(temperature=0)
    arguments = ["chat", "--model", chat_run, "--temperature", 0]
    command = [sys.executable, "-m", "minillama", *map(str, arguments)]
    process = subprocess.run(
        command, input="\ufeff" + "\r\n".join(lines), capture_output=True, encoding="utf-8"
    )
    assert (process.stdout.splitlines(), process.stderr) == (
        list(map(conversation.send, lines)),
        "",
    )


def test_interrupt_ends_the_reply_and_not_the_chat(chat_run, capsys, monkeypatch):
    print_result, calls = console.print_result, []

    def interrupt_once(*args, **kwargs):
        print_result(*args, **kwargs)
        calls.append(args)
        if len(calls) == 1:
            signal.raise_signal(signal.SIGINT)

    def run_chat(*options):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(b"red fox sees owl\nsmall river\n"))
        )
        return run_command(
            capsys, "chat", "--model", chat_run, "--temperature", 0, *options
        ).out.splitlines()

    whole = [json.loads(line)["text"] for line in run_chat("--json")]
    monkeypatch.setattr(console, "print_result", interrupt_once)
    first, second = run_chat()
    assert whole[0].startswith(first)
    assert first != whole[0]
    assert second


def test_eval_compares_exact_match_of_base_and_tuned(chat_run, translator_runs, capsys):
    base, tuned = (
        r["responses"][0] for r in minillama.evaluate([translator_runs[0], chat_run], show=999)
    )
    matches = [example["output"] == example["reference"] for example in tuned["examples"]]
    assert tuned["exact_match"] == sum(matches) / tuned["lines"] > 0.5 > base["exact_match"]
    assert minillama.evaluate(chat_run)["responses"][0]["exact_match"] == tuned["exact_match"]
    output = run_command(capsys, "eval", "--model", translator_runs[0], chat_run, "--show", 1).out
    assert "exact match" in output
    assert tuned["examples"][0]["output"] in output.partition("reference")[2]


def test_eval_reads_plain_text_and_conversations_for_a_chat_run(chat_run, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"red fox")
    assert minillama.evaluate(chat_run, text=str(tmp_path / "a.txt"))["bytes"] == 7
    path = write_json_lines(tmp_path / "a.jsonl", CONVERSATIONS[:2])
    expected = sum(len(m["content"].encode()) for m in CONVERSATIONS[0] + CONVERSATIONS[1])
    assert minillama.evaluate(chat_run, text=str(path))["bytes"] == expected


def test_memorisation_finds_the_replies_of_the_training_conversations(chat_run):
    assert minillama.evaluate(chat_run, memorisation=True)["memorisation"]["novel"] < 0.2
