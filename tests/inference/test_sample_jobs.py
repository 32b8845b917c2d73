"""Bulk generation: continuous batching, seeds, records, and continuing an interrupted job."""

import json
import random
from itertools import count, islice

import pytest
import torch
from support import generate_story, run_command, write_json_lines

import minillama
from minillama.inference.sampling import find_top_k


@pytest.fixture(scope="module")
def model(trained_run):
    return minillama.load(trained_run, device="cpu")


@pytest.fixture
def generate(trained_run, capsys):
    arguments = ["generate", "--model", trained_run, "--max-new-tokens", 6]
    return lambda *rest, status=0: run_command(capsys, *arguments, *rest, status=status)


def test_sequences_that_join_leave_and_slide_get_the_text_of_one_stream(model, monkeypatch):
    monkeypatch.setattr("minillama.inference.batch_decoding._MAX_BATCH_SIZE", 5)
    rng, options = random.Random(0), {"seed": 3, "max_new_tokens": 40, "stop": ["\n\n", "owl sees"]}
    prompts = [generate_story(n % 9, 9)[: rng.choice([0, 3, 4, 30, 200])] for n in range(24)]
    expected = [next(model.complete([prompt], n, **options)) for n, prompt in enumerate(prompts)]
    batch_sizes = []
    with model.model.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0]))):
        assert list(model.complete(prompts, **options)) == expected
    assert {completion.finish_reason for completion in expected} == {"stop", "length"}
    assert all((c.completion_tokens == 40) >= (c.finish_reason == "length") for c in expected)
    assert batch_sizes.count(5) > len(batch_sizes) / 2


def test_seeds_share_no_samples_and_prompts_are_streamed(model, monkeypatch):
    monkeypatch.setattr("minillama.inference.language_model._PROMPTS_PER_CHUNK", 16)
    first, second = (
        {
            c.text
            for c in islice(model.complete(("The" for _ in count()), seed=s, max_new_tokens=30), 40)
        }
        for s in (0, 1)
    )
    assert len(first | second) == 80


@pytest.mark.parametrize("vocab_size", [50, 801, 4096, 20_011])
def test_top_k_matches_torch(vocab_size):
    logits = torch.randn(7, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0, -1], logits[1, :40], logits[2, 3:] = 9, logits[1, :40] + 9, logits[2, 3:] - 9
    for k in (1, 2, 50):
        assert list(map(torch.Tensor.tolist, find_top_k(logits, k))) == [
            x.tolist() for x in logits.topk(k)
        ]


def test_records_keep_their_fields_and_order(generate, model, tmp_path):
    records = [{"id": 1, "prompt": "The fox", "tags": ["é"]}, {"prompt": "The owl\n"}]
    path = write_json_lines(tmp_path / "prompts.jsonl", records)
    lines = generate("--prompts", path, "--num-samples", 2, "--seed", 5).out.splitlines()
    inputs = [record for record in records for _ in range(2)]
    texts = model.generate([record["prompt"] for record in inputs], seed=5, max_new_tokens=6)
    for number, (output, record) in enumerate(zip(map(json.loads, lines), inputs, strict=True)):
        counts = {
            "prompt_tokens": len(model.tokenizer.encode(record["prompt"])),
            "completion_tokens": 6,
        }
        added = {"text": texts[number], "finish_reason": "length", "sample": number, **counts}
        assert output == record | added | {"job": output["job"]}
    for invalid, message in [
        ({"text": "a"}, 'in "prompt"'),
        ({"prompt": "", "text": "a"}, "'text'"),
    ]:
        captured = generate("--prompts", write_json_lines(path, [*records, invalid]), status=2)
        assert ("line 3" in captured.err, message in captured.err, captured.out) == (True, True, "")


def test_same_command_continues_from_any_byte(generate, tmp_path):
    path = tmp_path / "samples.jsonl"
    arguments = ["The", "--output", path, "--num-samples"]
    generate(*arguments, 6)
    whole = path.read_bytes()
    first_size = whole.index(b"\n") + 1  # the first line has the seed
    for size in [first_size, first_size + 3, len(whole) // 2, len(whole) - 1, len(whole)]:
        path.write_bytes(whole[:size])
        generate(*arguments, 6)
        assert path.read_bytes() == whole
    generate(*arguments, 9)
    assert (path.read_bytes().startswith(whole), path.read_bytes().count(b"\n")) == (True, 9)


def test_another_job_or_file_is_not_changed(generate, tmp_path):
    path = tmp_path / "samples.jsonl"
    generate("The", "--output", path, "--num-samples", 3, "--seed", 1)
    before = path.read_bytes()
    for change in (["A"], ["The", "--seed", 2], ["The", "--top-k", 9], ["The", "--num-samples", 2]):
        assert (
            "--overwrite" in generate("--output", path, "--num-samples", 3, *change, status=2).err
        )
    generate("--output", path, "--overwrite", "--field", "a=b", status=2)
    assert path.read_bytes() == before
    path.write_bytes(b"notes")
    generate("--output", path, status=2)
    assert path.read_bytes() == b"notes"
    generate("--output", path, "--overwrite")
    assert json.loads(path.read_bytes())["sample"] == 0


def test_complete_takes_one_prompt_and_refuses_other_types(model):
    options = {"seed": 0, "max_new_tokens": 3}
    assert list(model.complete("The", **options)) == list(model.complete(["The"], **options))
    with pytest.raises(minillama.UserError, match="must be a string"):
        list(model.complete([None]))


def test_a_json_file_and_a_lower_sample_count_are_refused(generate, tmp_path):
    (tmp_path / "prompts.json").write_text('["The"]')
    assert ".jsonl" in generate("--prompts", tmp_path / "prompts.json", status=2).err
    arguments = ["The", "--output", tmp_path / "samples.jsonl", "--num-samples"]
    generate(*arguments, 3)
    assert "more than the 2 samples" in generate(*arguments, 2, status=2).err
