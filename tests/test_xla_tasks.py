"""Under torch_xla, each small config and each task takes steps, and soon stops compiling."""

import math

import pytest
from support import (
    build_chat_config,
    count_compilations,
    generate_conversations,
    generate_sentences,
    generate_story,
    load_final_weights,
    read_log,
    write_json_lines,
)

import minillama
from minillama.device import BACKENDS

pytestmark = pytest.mark.skipif(
    not BACKENDS["xla"].is_available(), reason=BACKENDS["xla"].requirement
)
STEP_COUNT, MAX_COMPILATIONS = 6, 20


def train_on_xla(config, overrides=()):
    settings = {"run.device": "xla", "train.steps": STEP_COUNT, "train.log_every": 1}
    settings |= {"train.batch_size": 2, "train.eval_every": 0, "samples.prompts": []}
    entries, initial_count = [], count_compilations()
    result = minillama.train(
        config,
        settings | dict(overrides),
        callbacks=[lambda e: "lr" in e and entries.append((e["loss"], count_compilations()))],
    )
    losses, counts = zip(*entries, strict=True)
    assert len(losses) == STEP_COUNT
    assert all(map(math.isfinite, losses))
    assert counts[2] == counts[-1] < initial_count + MAX_COMPILATIONS
    assert all(weight.isfinite().all() for weight in load_final_weights(result.run_dir).values())
    return losses


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """The files that the shipped configs name, relative to the working directory."""
    monkeypatch.chdir(tmp_path)
    files = {"romanian/story.txt": generate_story(0)}
    for language in ("en", "vi"):
        pairs = (f"{r['ko']}\t{r['en']}\n" for r in generate_sentences(300, seed=len(files)))
        files[f"parallel/pairs.ko-{language}.tsv"] = "".join(pairs)
    for name, text in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(text.encode())


@pytest.mark.parametrize(
    ("name", "source"), [("quickstart", "python"), ("books", "books"), ("books-best", "books")]
)
def test_pretraining_config_takes_steps(name, source):
    train_on_xla(name, {f"sources.{source}.files": "data/romanian/story.txt"})


def test_teacher_and_pruned_student_take_steps():
    train_on_xla("romanian")
    train_on_xla("romanian-student")


def test_translator_configs_take_steps():
    train_on_xla("pairs-base", {"model.num_layers": 1})
    train_on_xla("pairs-translate")


@pytest.mark.parametrize("task", ["chat", "lora", "sft"])
def test_fine_tuning_matches_cpu(tmp_path, trained_run, task):
    conversations = generate_conversations(100)
    config = build_chat_config(tmp_path, trained_run, conversations, lora_rank=2 * (task == "lora"))
    config["model"] |= {"max_seq_len": 128, "dropout": 0.0}
    if task == "sft":
        records = [{"prompt": r["en"], "response": r["en"][::-1]} for r in generate_sentences(100)]
        write_json_lines(tmp_path / "records.jsonl", records)
        config["train"]["task"], config["sources"] = "sft", {"a": {"files": "records.jsonl"}}
    overrides = {"run.dir": "cpu", "run.device": "cpu", "train.steps": STEP_COUNT}
    overrides |= {"train.batch_size": 2, "train.log_every": 1}
    losses = train_on_xla(config)
    log = read_log(minillama.train(config, overrides).run_dir, required_key="lr")
    assert losses == pytest.approx([entry["loss"] for entry in log], rel=1e-3)
