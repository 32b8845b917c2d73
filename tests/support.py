"""Shared test helpers: tiny models, synthetic corpora, configs and run inspection."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.torch import load_file
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import minillama
from minillama import Interrupted
from minillama.cli import main
from minillama.config_loading import load_config, read_settings
from minillama.data.corpus import prepare_corpus
from minillama.modeling import TextGenerationModel
from minillama.training.dry_run import describe_run
from minillama.training.trainer import StepInput

ROOT = Path(__file__).parent.parent
SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"
SMOLLM_REPO_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_real_text = pytest.mark.usefixtures("real_text")


def generate_story(seed, sentence_count=1500):
    """Return synthetic text from a grammar that a tiny model learns in seconds."""
    rng = random.Random(seed)
    nouns = ["fox", "baker", "river", "lantern", "sailor", "owl", "garden", "café", "고양이"]
    verbs = ["sees", "follows", "paints", "forgets", "greets"]
    endings = [". "] * 4 + [".\n", ".\n\n"]
    body = "".join(
        f"The {rng.choice(nouns)} {rng.choice(verbs)} the {rng.choice(nouns)}{rng.choice(endings)}"
        for _ in range(sentence_count)
    )
    return body.rstrip() + "\n"


def generate_random_text(rng, max_fragments=30):
    fragments = [
        "the",
        "fox",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        ".",
        "'s",
        "42",
        "한국어",
        "Việt",
        "ភាសាខ្មែរ",
        "हिन्दी",
        "🦙",
        "👩‍👩‍👧",
        "[eos]",
        "[pad]",
        "</s>",
        "\ufffd",
        "m²",
        "ㅋㅋ",
    ]
    return "".join(rng.choices(fragments, k=rng.randint(1, max_fragments)))


def build_tiny_config(run_dir, files):
    return {
        "run": {"dir": str(run_dir), "device": "cpu", "precision": "fp32"},
        "model": {
            "num_layers": 2,
            "num_heads": 4,
            "num_kv_heads": 2,
            "hidden_dim": 32,
            "ffn_dim": 64,
            "max_seq_len": 32,
        },
        "tokenizer": {"vocab_size": 320},
        "sources": {"story": {"files": str(files)}},
        "data": {"validation": 0.1},
        "train": {"steps": 12, "batch_size": 4, "lr": 1e-3, "warmup_steps": 2, "log_every": 1},
        "samples": {"prompts": ["The"], "max_new_tokens": 4},
    }


def build_sources_config(directory, sources, *overrides):
    """Return a config that defaults to no validation split and a byte tokenizer with no merges."""
    data = {"validation": 0, "cache_dir": str(directory / "cache")}
    return load_config(
        {"sources": sources, "data": data, "tokenizer": {"vocab_size": 258, "sample_mb": 0.1}},
        overrides,
    )


def prepare_sources(directory, sources, *overrides):
    return prepare_corpus(build_sources_config(directory, sources, *overrides))


def decode_documents(corpus, name=None, split="train"):
    """Decode the documents of the corpus part `name` (default: all parts) from token files."""
    texts = []
    for part in corpus.parts[split]:
        if name in (None, part.name):
            documents = np.split(part.ids, np.flatnonzero(part.ids == corpus.tokenizer.eos_id)[1:])
            texts += [corpus.tokenizer.decode(ids.tolist()) for ids in documents]
    return texts


def build_tiny_model(**overrides):
    """Return a model in eval mode, with weights large enough that each affects the logits."""
    shape = {
        "vocab_size": 50,
        "num_layers": 2,
        "num_heads": 8,
        "num_kv_heads": 2,
        "hidden_dim": 64,
        "ffn_dim": 96,
        "max_seq_len": 64,
    }
    torch.manual_seed(0)
    model = TextGenerationModel(**shape | overrides)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.2)
    return model.eval()


def write_llama2_style_tokenizer(path, text):
    """Write a tokenizer.json with metaspace, byte fallback, a BOS prefix and truncation."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.train_from_iterator(
        [text],
        trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"], show_progress=False),
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(8)
    definition = json.loads(backend.to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    definition["model"]["byte_fallback"] = True
    path.write_text(json.dumps(definition))
    return path


def write_config(config, path):
    path.write_bytes(tomli_w.dumps(config).encode())
    return str(path)


def dry_run(config, overrides=()):
    """Return the plan that --dry-run prints, without measuring the estimates that follow it."""
    with closing(describe_run(read_settings(config, overrides), time.monotonic())) as sections:
        return next(sections)


def run_script(script, *args, **options):
    command = [sys.executable, str(ROOT / script), *map(str, args)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)


def read_log(run_dir, name="metrics.jsonl", required_key="step"):
    entries = map(json.loads, (Path(run_dir) / name).read_text().splitlines())
    return [entry for entry in entries if required_key in entry]


def find_last_checkpoint(run_dir):
    return max(Path(run_dir).glob("checkpoints/step-*[0-9]"), key=lambda p: p.stat().st_mtime_ns)


def load_final_weights(run_dir):
    return load_file(find_last_checkpoint(run_dir) / "model.safetensors")


def compute_relative_error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


def take_step(trainer, batch, learning_rate=1e-3):
    return next(trainer.train([StepInput(batch, learning_rate, seed=0)]))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def train_until(step, config, *overrides):
    def send_sigint(entry):
        if entry["step"] == step and "loss" in entry:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted, match=f"stopped at step {step} "):
        minillama.train(config, overrides, callbacks=[send_sigint])


def assert_matches_uninterrupted_run(config, *overrides):
    run_dir = Path(config["run"]["dir"])
    reference = minillama.train(config, [*overrides, f"run.dir={run_dir}-reference"]).run_dir
    assert_identical(load_final_weights(run_dir), load_final_weights(reference))
    best_weights, logs = [], []
    for directory in (run_dir, reference):
        best_weights.append((directory / "model" / "model.safetensors").read_bytes())
        logs.append(
            [
                entry | {"tokens_per_second": None, "elapsed_seconds": None}
                for entry in read_log(directory)
            ]
        )
    assert best_weights[0] == best_weights[1]
    assert logs[0] == logs[1]


def snapshot_files(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("[!.]*") if path.is_file()}


LEXICON = {  # English, Korean, Vietnamese
    "fox": ("여우", "cáo"),
    "river": ("강", "sông"),
    "owl": ("올빼미", "cú"),
    "garden": ("정원", "vườn"),
    "red": ("빨간", "đỏ"),
    "small": ("작은", "nhỏ"),
    "sees": ("본다", "thấy"),
    "paints": ("그린다", "vẽ"),
    "baker": ("제빵사", "thợ"),
}


def generate_sentences(count, seed=0):
    """Return `count` unique word-for-word parallel sentences, as dicts keyed by language."""
    rng, targets = random.Random(seed), {}
    while len(targets) < count:
        words = rng.sample(list(LEXICON), rng.randint(2, 4))
        targets[" ".join(words)] = [" ".join(LEXICON[word][i] for word in words) for i in (0, 1)]
    return [{"en": en, "ko": ko, "vi": vi} for en, (ko, vi) in targets.items()]


def build_pairs_config(directory, count=1500):
    """Write ko-en and ko-vi pairs to `directory`, and return a config that pretrains on them."""
    config = build_tiny_config(directory / "runs" / "base", "")
    config["sources"], config["samples"] = {}, {"max_new_tokens": 4}
    config["data"] = {"validation": 0.03}
    config["model"] |= {"max_seq_len": 64, "hidden_dim": 64}
    config["tokenizer"]["vocab_size"] = 400
    for language in ("en", "vi"):
        path = directory / f"ko-{language}.tsv"
        path.write_bytes(
            "".join(f"{s['ko']}\t{s[language]}\n" for s in generate_sentences(count)).encode()
        )
        config["sources"][language] = {"files": str(path), "languages": ["ko", language]}
    return config


def build_fine_tuning_config(base_config, **train):
    """Return a config that fine-tunes the run of `base_config` on the same sentence pairs."""
    base_run_dir = Path(base_config["run"]["dir"])
    return {
        "run": base_config["run"] | {"dir": str(base_run_dir.with_name("tuned"))},
        "model": {"init": str(base_run_dir)},
        "sources": base_config["sources"],
        "train": base_config["train"] | {"task": "translate"} | train,
        "samples": {"max_new_tokens": 8},
    }


def generate_conversations(count, seed=0):
    """Return lists of messages, in which the assistant translates each of the user's sentences."""
    sentences = iter(generate_sentences(3 * count, seed))
    return [
        [
            {"role": role, "content": sentence[language]}
            for sentence in islice(sentences, 1 + index % 3)
            for role, language in [("user", "en"), ("assistant", "vi")]
        ]
        for index in range(count)
    ]


def write_json_lines(path, records):
    path.write_bytes("".join(f"{json.dumps(record)}\n" for record in records).encode())
    return path


def build_chat_config(directory, base, conversations, **train):
    path = write_json_lines(directory / "chat.jsonl", ({"messages": m} for m in conversations))
    return {
        "run": {"dir": str(directory / "chat"), "device": "cpu", "precision": "fp32"},
        "model": {"init": str(base)},
        "sources": {"chat": {"files": str(path)}},
        "train": {"task": "chat", "log_every": 1} | train,
        "samples": {"max_new_tokens": 8},
    }


def run_command(capsys, *args, status=0):
    """Run a CLI command in-process, assert its exit status, and return its captured output."""
    capsys.readouterr()
    exit_status = main(list(map(str, args)))
    captured = capsys.readouterr()
    assert exit_status == status, captured.err
    return captured


def skip_or_fail_in_ci(reason):
    """Skip a test whose optional resource is missing, or fail it if MINILLAMA_CI is set."""
    (pytest.fail if os.environ.get("MINILLAMA_CI") else pytest.skip)(reason)


def count_compilations():
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile") or 0
