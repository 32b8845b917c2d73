import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    SHARED_DATA_DIRECTORY,
    assert_identical,
    build_tiny_model,
    dry_run,
    find_last_checkpoint,
    generate_story,
    load_final_weights,
    needs_real_text,
    read_log,
    write_llama2_style_tokenizer,
)
from transformers import AutoModelForCausalLM

import minillama
from minillama import UserError
from minillama.config_loading import load_config
from minillama.data.corpus import prepare_corpus
from minillama.data.datasets import EvalSplit, build_eval_sequences
from minillama.device import select_device
from minillama.evaluation.perplexity import score_model
from minillama.tokenizer import Tokenizer


def test_train_reduces_loss_and_writes_run_directory(trained_run):
    steps = read_log(trained_run, required_key="loss")
    assert [entry["step"] for entry in steps] == list(range(1, 201))
    assert steps[-1].keys() == {
        "step",
        "loss",
        "lr",
        "grad_norm",
        "tokens",
        "tokens_per_second",
        "elapsed_seconds",
    }
    assert steps[-1]["tokens"] == 200 * 4 * 32
    assert steps[0]["loss"] == pytest.approx(math.log(320), rel=0.05)
    assert read_log(trained_run, required_key="val_loss")[-1]["val_loss"] < 1.5
    assert [(s["step"], s["prompt"]) for s in read_log(trained_run, "samples.jsonl")] == [
        (200, "The")
    ]
    assert {path.name for path in (trained_run / "model").iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "modeling.py",
        "README.md",
    }
    assert load_config(trained_run / "config.toml").train.lr == 1e-2


def test_validation_metrics_match_transformers(trained_run):
    corpus = prepare_corpus(load_config(trained_run / "config.toml"))
    ids = torch.tensor(corpus.parts["validation"][0].ids.tolist())
    model = AutoModelForCausalLM.from_pretrained(trained_run / "model")
    total_nll, target_count = 0, 0
    for start in range(0, len(ids) - 1, 32):
        window = ids[start : start + 33]
        log_probs = model(window[None, :-1]).logits[0].log_softmax(-1)
        for position, target in enumerate(window[1:]):
            if target != corpus.tokenizer.eos_id:
                total_nll -= log_probs[position, target].item()
                target_count += 1
    num_bytes = len(corpus.tokenizer.decode(ids.tolist()).encode())
    entry = read_log(trained_run, required_key="val_loss")[-1]
    assert (entry.pop("tokens"), entry.pop("elapsed_seconds") > 0) == (200 * 4 * 32, True)
    assert entry.pop("val_loss_by_source") == {"story": entry["val_loss"]}
    assert entry == pytest.approx(
        {
            "step": 200,
            "val_loss": total_nll / target_count,
            "val_perplexity": math.exp(total_nll / target_count),
            "val_bits_per_byte": total_nll / math.log(2) / num_bytes,
        },
        rel=1e-5,
    )


def test_uniform_model_bits_per_byte_is_log2_vocab_size():
    tokenizer, model = Tokenizer.train(["a"], 258), build_tiny_model(vocab_size=258)
    torch.nn.init.zeros_(model.lm_head.weight)
    sequences = build_eval_sequences(
        np.array([tokenizer.eos_id, *tokenizer.encode("안녕하세요")]), 4, tokenizer
    )
    assert sequences.num_targets == 15
    result = tuple(
        score_model(model, EvalSplit(sequences, 15), select_device("cpu", "fp32"), 3)
        .get_metrics()
        .values()
    )
    assert result == pytest.approx((math.log(258), 258, math.log2(258)))


def test_model_directory_has_best_weights(config, text_file):
    text_file.write_bytes(generate_story(0, 60).encode())  # few enough sentences to memorise
    result = minillama.train(
        config,
        [
            "train.steps=300",
            "train.lr=1e-2",
            "train.eval_every=30",
            "train.checkpoint_every=30",
            "train.keep_checkpoints=10",
        ],
    )
    best = min(
        read_log(result.run_dir, required_key="val_loss"), key=lambda entry: entry["val_loss"]
    )
    assert result.best["step"] == best["step"] < 300
    saved = result.run_dir / "checkpoints" / f"step-{best['step']}" / "model.safetensors"
    assert (result.model_dir / "model.safetensors").read_bytes() == saved.read_bytes()


def test_model_directory_has_last_weights_without_validation(config):
    result = minillama.train(config, ["data.validation=0", "train.checkpoint_every=5"])
    assert_identical(
        load_file(result.model_dir / "model.safetensors"), load_final_weights(result.run_dir)
    )
    assert not read_log(result.run_dir, required_key="val_loss")


def test_evaluation_and_sampling_do_not_change_weights(config, tmp_path):
    config["model"]["dropout"] = 0.2
    baseline = minillama.train(config)
    with_evaluation = minillama.train(
        config,
        [
            f"run.dir={tmp_path / 'with_evaluation'}",
            "train.eval_every=2",
            "train.checkpoint_every=3",
            "train.activation_checkpointing=true",
        ],
    )
    assert_identical(
        load_final_weights(baseline.run_dir), load_final_weights(with_evaluation.run_dir)
    )
    assert baseline.best == with_evaluation.best
    assert [entry["step"] for entry in read_log(with_evaluation.run_dir, "samples.jsonl")] == [
        3,
        6,
        9,
        12,
    ]
    for name, change in [("seed", "run.seed=1"), ("dropout", "model.dropout=0")]:
        other = minillama.train(config, [f"run.dir={tmp_path / name}", change])
        assert other.best["val_loss"] != baseline.best["val_loss"]


def test_lr_schedule_counts_optimizer_steps(config, tmp_path):
    single_batch = read_log(minillama.train(config).run_dir, required_key="lr")
    overrides = [
        f"run.dir={tmp_path / 'accumulated'}",
        "train.batch_size=1",
        "train.accumulation=4",
    ]
    accumulated = read_log(minillama.train(config, overrides).run_dir, required_key="lr")
    assert [entry["lr"] for entry in accumulated] == [entry["lr"] for entry in single_batch]
    assert [e["loss"] for e in accumulated] == pytest.approx(
        [e["loss"] for e in single_batch], rel=1e-5
    )


def test_epochs_count_windows_and_long_warmup_is_shortened(config, capsys):
    tokens = prepare_corpus(load_config(config)).count_tokens("train")
    result = minillama.train(
        config, ["train.epochs=0.5", "data.stride=64", "train.warmup_steps=999"]
    )
    assert result.steps == math.ceil(tokens // 64 * 0.5 / 4)
    assert "train.warmup_steps = 999 does not fit" in capsys.readouterr().err
    assert max(entry["lr"] for entry in read_log(result.run_dir, required_key="lr")) == 1e-3


def test_minutes_calibration_runs_once_without_side_effects(config, tmp_path, capsys):
    by_minutes = minillama.train(config, ["train.minutes=0.01"])
    repeated = minillama.train(by_minutes.run_dir, [f"run.dir={tmp_path / 'repeated'}"])
    assert_identical(load_final_weights(by_minutes.run_dir), load_final_weights(repeated.run_dir))
    assert minillama.train(config, ["train.minutes=0.01"]) == by_minutes
    assert capsys.readouterr().err.count("timing a few steps") == 1


def test_dry_run_describes_run_and_creates_no_directory(config):
    tokens = prepare_corpus(load_config(config)).count_tokens("train")
    text = dry_run(config, ["train.steps=1000"])
    parameters = 320 * 32 + 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64 + 2 * 32)
    for expected in [
        f"{parameters:,}",
        f"{tokens:,} to train on",
        "1,000 of 128",
        f"seen {128_000 / tokens:.2f} times",
        "lr 1.0000e-03",
    ]:
        assert expected in text
    assert not Path(config["run"]["dir"]).exists()


def test_auto_compile_applies_only_to_long_runs(config):
    assert "not compiled" in dry_run(config)
    assert ", compiled" in dry_run(config, ["train.steps=10_000_000"])


def test_train_with_tokenizer_path(config, tmp_path):
    path = write_llama2_style_tokenizer(tmp_path / "tokenizer.json", generate_story(0))
    result = minillama.train(config, [f"tokenizer.path={path}"])
    assert minillama.load(result.run_dir).tokenizer.vocab == Tokenizer.from_file(path).vocab


def test_callbacks_receive_every_log_entry(config):
    entries = []
    run = minillama.train(config, callbacks=[entries.append]).run_dir
    assert entries == read_log(run) + read_log(run, "samples.jsonl")


def test_diverged_run_raises_and_saves_only_finite_weights(config):
    with pytest.raises(UserError, match=r"diverged.*train\.lr"):
        minillama.train(
            config,
            ["train.lr=1e30", "train.steps=100", "train.checkpoint_every=1", "train.eval_every=1"],
        )
    saved = list(Path(config["run"]["dir"]).glob("**/*.safetensors"))
    assert saved
    assert all(tensor.isfinite().all() for path in saved for tensor in load_file(path).values())


@needs_real_text
@pytest.mark.slow
def test_gutenberg_recipe_matches_published_sizes(tmp_path):
    overrides = [
        f"sources.books.files={SHARED_DATA_DIRECTORY / 'gutenberg'}",
        f"run.dir={tmp_path / 'run'}",
        "data.validation=0",
    ]
    plan_fields = dict(
        line.split(maxsplit=1)
        for line in dry_run("gutenberg", overrides).split("\n\n")[-1].splitlines()
    )
    assert plan_fields["parameters"] == "86,151,936"
    assert int(plan_fields["tokens"].split()[0].replace(",", "")) == pytest.approx(2.72e6, rel=0.02)


@pytest.mark.slow
@needs_real_text
def test_gutenberg_recipe_trains(tmp_path):
    overrides = [
        f"sources.books.files={SHARED_DATA_DIRECTORY / 'gutenberg'}",
        f"run.dir={tmp_path / 'run'}",
        "train.steps=3",
        "train.batch_size=1",
        "train.accumulation=2",
        "train.eval_tokens=1024",
        "samples.max_new_tokens=4",
    ]
    result = minillama.train("gutenberg", overrides)
    assert find_last_checkpoint(result.run_dir).name == "step-3"
    assert result.best["val_loss"] < math.log(10_000) - 0.5


def test_validation_loss_is_reported_per_source(config, tmp_path):
    noise = tmp_path / "noise.txt"
    noise.write_text(random.Random(0).randbytes(9000).hex(" "))
    run = minillama.train(
        config, [f"sources.noise.files={noise}", "train.steps=60", "train.lr=1e-2"]
    ).run_dir
    entry = read_log(run, required_key="val_loss")[-1]
    losses = entry["val_loss_by_source"]
    assert losses.keys() == {"noise", "story"}
    assert min(losses.values()) < entry["val_loss"] < max(losses.values())
    assert (run / "data-summary.json").exists()


def test_invalid_shape_is_refused_before_reading_data(config):
    with pytest.raises(UserError, match="must be divisible by num_heads"):
        minillama.train(config, ["model.num_heads=7", "sources.story.files=absent.txt"])


RECIPE_DATA = {
    "tf3": [
        f"sources.fables.files={SHARED_DATA_DIRECTORY / 'romanian/fables'}",
        "sources.fables.min_scores={}",
        f"sources.novels.files={SHARED_DATA_DIRECTORY / 'romanian/novels'}",
        "sources.novels.language=ro",
    ],
    "dmtllm-base": [
        f"sources.ko_{x}.files={SHARED_DATA_DIRECTORY}/parallel/*/*.ko-{x}.tsv"
        for x in ("en", "vi")
    ],
}


@pytest.mark.slow
@needs_real_text
@pytest.mark.parametrize(
    ("name", "parameters"), [("tf3", "58,536,448"), ("dmtllm-base", "47,784,448")]
)
def test_recipe_matches_parameter_count_and_trains(tmp_path, capsys, name, parameters):
    short_run = [
        "train.steps=2",
        "train.batch_size=1",
        "train.accumulation=1",
        "train.eval_tokens=1024",
    ]
    result = minillama.train(
        name,
        [*RECIPE_DATA[name], *short_run, f"run.dir={tmp_path / 'run'}", "samples.max_new_tokens=2"],
    )
    assert parameters in capsys.readouterr().err
    assert result.best["val_loss"] < read_log(result.run_dir, required_key="loss")[0]["loss"] + 0.5
    if name == "dmtllm-base":
        base = [f"model.init={result.run_dir / 'checkpoints/step-2'}", "samples.max_new_tokens=2"]
        overrides = [*RECIPE_DATA[name], *short_run, *base, f"run.dir={tmp_path / 'tuned'}"]
        tuned = minillama.train("dmtllm-translate", overrides)
        assert parameters in capsys.readouterr().err
        assert tuned.best["val_loss"] < math.log(48_000)
        assert len(read_log(tuned.run_dir, required_key="val_loss")[0]["val_loss_by_source"]) == 4
