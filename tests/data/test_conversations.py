"""From records of conversations to examples and their loss masks."""

import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    ROOT,
    build_chat_config,
    generate_conversations,
    generate_story,
    prepare_sources,
    run_command,
    write_config,
    write_json_lines,
)
from transformers import AutoTokenizer

from minillama import UserError
from minillama.data.tokenization import read_documents
from minillama.messages import Message, split_messages
from minillama.training.preparation import prepare_run

SYSTEM, TURNS = "Be brief.", [("Add.\n\n1 + 1", "2"), ("And 2 + 2?", "    return 4")]
EXPECTED = [Message("system", SYSTEM)] + [
    message for q, a in TURNS for message in (Message("user", q), Message("assistant", a, True))
]
OPENAI = [{"role": m.role, "content": m.content} for m in EXPECTED]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}[m.role], "value": m.content}
    for m in EXPECTED[1:]
]
RECORDS = {
    "openai": {"messages": OPENAI, "id": 7},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in OPENAI]
    },
    "unanswered": {"messages": [*OPENAI, {"role": "user", "content": "Thanks."}]},
    "bare": OPENAI,
    "sharegpt": {"system": SYSTEM, "conversations": SHAREGPT},
    "alpaca": {
        "system": SYSTEM,
        "history": TURNS[:1],
        "instruction": TURNS[1][0],
        "input": "",
        "output": TURNS[1][1],
    },
    "completion": {"prompt": OPENAI[:-1], "completion": OPENAI[-1:]},
}


def prepare_conversations(directory, path, *overrides, **source):
    settings = {"sources": {"chat": {"files": str(path), **source}}, "train": {"task": "chat"}}
    settings |= {"run": {"dir": str(directory / "run")}, "data": {"validation": 0}}
    return prepare_run(settings, ["tokenizer.vocab_size=258", "train.lr=1e-3", *overrides]).corpus


def read_conversations(corpus, split="train"):
    return [split_messages(t) for part in corpus.parts[split] for t in read_documents(part.text)]


def list_examples(part):
    ends = part.examples.sizes[:-1, 0].cumsum()
    return list(zip(np.split(part.ids, ends), np.split(part.examples.loss_mask, ends), strict=True))


def test_every_layout_gives_the_same_conversation_in_one_file(tmp_path):
    path = write_json_lines(tmp_path / "mixed.jsonl", RECORDS.values())
    corpus = prepare_conversations(tmp_path, path, deduplicate=False)
    assert read_conversations(corpus) == [EXPECTED] * len(RECORDS)


def test_containers_give_the_same_conversation(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    (directory / "array.json").write_text(json.dumps([RECORDS["sharegpt"]], indent=2))
    (directory / "one.json").write_text(json.dumps(RECORDS["openai"], indent=2))
    (directory / "keyed.json").write_text(json.dumps({"data": [RECORDS["alpaca"]]}))
    pq.write_table(pa.Table.from_pylist([RECORDS["openai"]]), directory / "table.parquet")
    with (directory / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(OPENAI)]])
    corpus = prepare_conversations(tmp_path, directory, deduplicate=False)
    assert read_conversations(corpus) == [EXPECTED] * 5


def test_columns_name_a_list_or_a_pair(tmp_path):
    record = {"log": {"turns": OPENAI}, "q": "Hi", "a": 1.50, "instruction": "Add.", "input": "1"}
    path = write_json_lines(tmp_path / "own.jsonl", [record | {"output": "2"}])
    cases = [
        (["log.turns"], None),
        (["q", "a"], ["Hi", "1.5"]),
        (["prompt", "response"], ["Add.\n\n1", "2"]),
    ]
    for columns, texts in cases:
        (messages,) = read_conversations(prepare_conversations(tmp_path, path, columns=columns))
        assert [m.content for m in messages] == (texts or [m.content for m in EXPECTED])


def test_shipped_cases_are_read_and_pretraining_names_the_task(tmp_path):
    directory = ROOT / "tests" / "cases" / "chat-messages"
    counts = prepare_conversations(tmp_path, directory).counts[0]
    assert (counts["train"], counts["removed"]["duplicate"]) == (30, 30)
    with pytest.raises(UserError, match=r'train\.task="chat"'):
        prepare_sources(tmp_path, {"chat": {"files": str(directory / "chat.jsonl")}})


def test_unsupported_and_incomplete_records_are_counted_and_not_trained(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    unsupported = [[*OPENAI, m] for m in (call, image, {"from": "observation", "value": "4"})]
    incomplete = [OPENAI[:2], [], [OPENAI[1], {"role": "assistant", "content": " "}]]
    records = [{"messages": messages} for messages in [OPENAI, *unsupported, *incomplete]]
    corpus = prepare_conversations(tmp_path, write_json_lines(tmp_path / "a.jsonl", records))
    removed = corpus.counts[0]["removed"]
    assert (removed["unsupported_role"], removed["empty"]) == (3, 3)
    assert read_conversations(corpus) == [EXPECTED]
    path = write_json_lines(tmp_path / "b.jsonl", [*records, {"messages": [{"content": "Hi"}]}])
    with pytest.raises(UserError, match=r"line 8: expected role and content"):
        prepare_conversations(tmp_path, path)


def test_only_replies_of_nonzero_weight_are_targets_and_cuts_are_at_turns(tmp_path):
    unweighted = [OPENAI[1], OPENAI[2] | {"weight": 0}, *OPENAI[3:]]
    long_reply = [{"role": "user", "content": "More."}, {"role": "assistant", "content": "x" * 99}]
    records = [OPENAI, unweighted, [*OPENAI, *long_reply], [OPENAI[0], *long_reply]]
    path = write_json_lines(tmp_path / "a.jsonl", records)
    corpus = prepare_conversations(tmp_path, path, "model.max_seq_len=128")
    tokenizer, (part,) = corpus.tokenizer, corpus.parts["train"]
    replies = [[*tokenizer.encode(reply), tokenizer.vocab["<|im_end|>"]] for _, reply in TURNS]
    targets = [ids[mask].tolist() for ids, mask in list_examples(part)]
    assert targets == [replies[0] + replies[1], replies[1], replies[0] + replies[1]]
    (counts,) = corpus.example_counts
    assert (counts["cut_at_a_turn"], counts["over_the_context"]) == (1, 1)


def test_conversations_that_share_an_opening_question_share_a_split(tmp_path):
    conversations = generate_conversations(200)
    variants = [[OPENAI[0], m[0], {"role": "assistant", "content": "No."}] for m in conversations]
    path = write_json_lines(tmp_path / "a.jsonl", conversations + variants)
    corpus = prepare_conversations(tmp_path, path, "data.validation=0.2")
    training, held_out = (
        [
            next(m.content for m in messages if m.role == "user")
            for messages in read_conversations(corpus, split)
        ]
        for split in ("train", "validation")
    )
    assert set(training).isdisjoint(held_out)
    assert len(held_out) == 2 * len(set(held_out)) > 40


def test_training_ids_match_transformers_and_show_marks_every_reply(chat_run, tmp_path, capsys):
    conversations = generate_conversations(12, seed=5)
    config = build_chat_config(tmp_path, chat_run / "model", conversations) | {
        "data": {"validation": 0}
    }
    (part,) = prepare_run(config).corpus.parts["train"]
    reference = AutoTokenizer.from_pretrained(chat_run / "model")
    for (ids, _), messages in zip(list_examples(part), conversations, strict=True):
        assert (
            ids.tolist() == reference.apply_chat_template(messages)["input_ids"][:-1]
        )  # a newline
    output = run_command(
        capsys, "prepare", "--config", write_config(config, tmp_path / "a.toml"), "--show", 9
    ).out
    for message in (m for messages in conversations for m in messages):
        assert (f"⟦{message['content']}⟨<|im_end|>⟩⟧" in output) == (message["role"] == "assistant")


def test_template_that_rewrites_turns_or_has_no_end_token(chat_run, tmp_path):
    base = shutil.copytree(chat_run / "model", tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role + ':' + m.content + '\\n' }}{% endfor %}"
        "{{ 'assistant:' * add_generation_prompt }}"
    )
    config = build_chat_config(tmp_path, base, [OPENAI, OPENAI[1:]]) | {"data": {"validation": 0}}
    corpus = prepare_run(config).corpus
    examples, tokenizer = list_examples(corpus.parts["train"][0]), corpus.tokenizer
    assert [tokenizer.decode(ids[mask].tolist()) for ids, mask in examples] == [a for _, a in TURNS]
    assert [ids[-1] for ids, _ in examples] == [tokenizer.eos_id] * 2
    assert tokenizer.decode(examples[1][0].tolist()).startswith(
        "user:Add.\n\n1 + 1\nassistant:2\nuser:"
    )
    assert corpus.example_counts[0]["rejected_by_template"] == 1


def test_blank_columns_of_another_layout_are_ignored(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    (directory / "a.csv").write_text(
        "messages,prompt,response,instruction,input,output,system_prompt\n"
        ",p, r,,,,\n,,,i,x,o,s\n,,,,y,z,\n"
    )
    (directory / "b.json").write_text(json.dumps(OPENAI, indent=2))
    conversations = read_conversations(prepare_conversations(tmp_path, directory))
    texts = [[message.content for message in messages] for messages in conversations[:3]]
    assert (texts, conversations[3:]) == (
        [["p", "r"], ["s", "i\n\nx", "o"], ["y", "z"]],
        [EXPECTED],
    )


def test_long_shared_system_prompt_is_no_copy_of_held_out_text(tmp_path):
    conversations, system = (
        generate_conversations(150),
        {"role": "system", "content": generate_story(0, 90)},
    )
    conversations[:6] = [[system, *messages] for messages in conversations[:6]]
    conversations[6:] = [
        [*m[:1], m[1] | {"content": generate_story(n, 20)}]
        for n, m in enumerate(conversations[6:], 1)
    ]
    conversations[6:30] = [[system, *messages[:1], OPENAI[2]] for messages in conversations[6:30]]
    path = write_json_lines(tmp_path / "a.jsonl", conversations)
    corpus = prepare_conversations(tmp_path, path, "data.validation=0.2", "model.max_seq_len=4096")
    assert any(
        messages[0].role == "system" for messages in read_conversations(corpus, "validation")
    )
    assert sum(messages[0].role == "system" for messages in read_conversations(corpus)) > 15


def test_one_opening_question_for_all_is_explained(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [OPENAI + m for m in generate_conversations(9)])
    with pytest.raises(UserError, match="same first question"):
        prepare_conversations(tmp_path, path, "data.validation=0.01")
