"""What a fine-tuning config leaves out follows from its examples and its base."""

import json

import pytest
from support import (
    build_chat_config,
    build_tiny_model,
    generate_conversations,
    generate_sentences,
    generate_story,
    read_log,
    run_command,
    train_until,
    write_json_lines,
)

import minillama
from minillama.formats.model_directory import save_model
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import prepare_run


def save_base(directory, scale=1.0, **shape):
    model = build_tiny_model(vocab_size=300, **shape)
    for weight in model.model.layers.parameters():
        weight.data *= scale
    save_model(directory, model, Tokenizer.train([generate_story(0)], 300), {})
    return directory


def choose_settings(directory, base, count=100, **train):
    return prepare_run(
        build_chat_config(directory, base, generate_conversations(count), **train)
    ).config


def test_rate_follows_the_base_and_length_follows_the_data(tmp_path):
    small = choose_settings(tmp_path, save_base(tmp_path / "small", 0.1)).train
    scaled = choose_settings(tmp_path, save_base(tmp_path / "scaled", 0.01)).train
    assert small.lr == pytest.approx(10 * scaled.lr)
    base = save_base(tmp_path / "large", 0.1, hidden_dim=512, ffn_dim=1024, num_layers=4)
    large, more_data = (choose_settings(tmp_path, base, count).train for count in (100, 1100))
    assert large.lr < small.lr / 5
    assert more_data.epochs < large.epochs <= small.epochs
    assert more_data.batch_size > large.batch_size
    given = choose_settings(tmp_path, base, lr=0.5, steps=7, batch_size=5).train
    assert (given.lr, given.steps, given.epochs, given.batch_size) == (0.5, 7, None, 5)
    assert choose_settings(tmp_path, base, lora_rank=8).train.lr == pytest.approx(
        10 * large.lr, rel=0.1
    )


@pytest.mark.parametrize("overrides", [[], ["model.max_seq_len=160"]])
def test_short_sequences_keep_the_context_of_the_base(overrides, tmp_path):
    base = save_base(tmp_path / "base", max_seq_len=4096)
    config = build_chat_config(tmp_path, base, generate_conversations(40), steps=3)
    train_until(2, config, *overrides)
    result = minillama.train(config)
    recorded = json.loads((result.run_dir / "run.json").read_text())["config"]["model"]
    assert recorded["max_seq_len"] == (160 if overrides else 256)
    for directory in (result.model_dir, result.run_dir / "checkpoints/step-3"):
        assert minillama.load(directory).model.max_seq_len == 4096


def test_base_with_a_short_context_learns_whole_conversations(
    trained_run, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path = write_json_lines(tmp_path / "talk.jsonl", generate_conversations(40))
    run_command(capsys, "train", path, "train.task=chat", f"model.init={trained_run}")
    (counts,) = json.loads((tmp_path / "runs/talk/data-summary.json").read_text())["examples"]
    assert counts["over_the_context"] == counts["cut_at_a_turn"] == 0
    losses = [entry["val_loss"] for entry in read_log("runs/talk", required_key="val_loss")]
    assert min(losses) < losses[0] / 2
    assert len(minillama.load().chat("red fox", seed=0)) < 200  # it ends its turn


def test_one_command_trains_a_translator_from_pairs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{sentence['ko']}\t{sentence['en']}\n" for sentence in generate_sentences(1500)]
    (tmp_path / "pairs.tsv").write_bytes(
        "".join([*lines, f"{'여우 ' * 200}\t{'fox ' * 200}"]).encode()
    )
    run_command(capsys, "train", "pairs.tsv", "--languages", "ko,en", "train.epochs=4")
    assert all(row["chrf"] > 40 for row in minillama.evaluate()["translation"])
    summary = json.loads((tmp_path / "runs/pairs/data-summary.json").read_text())
    assert [counts["over_the_context"] for counts in summary["examples"]] == [1, 1]
    assert (
        "two codes" in run_command(capsys, "train", "pairs.tsv", "--languages", "ko", status=2).err
    )
