"""Fine-tuning, batch translation and perplexity evaluation, on real sentence pairs."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import minillama
from benchmarks.harness import Benchmark
from benchmarks.pretraining import time_training
from benchmarks.worker import Timer
from minillama.data.batching import IGNORE_INDEX
from minillama.device import select_device
from minillama.evaluation.evaluate import score_split
from minillama.evaluation.perplexity import build_text_split
from minillama.evaluation.results import sample_evenly
from minillama.formats.locate import find_model
from minillama.formats.model_config import read_template
from minillama.inference.translation import Translator
from minillama.text_files import read_lines

LINE_COUNT, _EXAMPLE_COUNT = 1000, 2000
_TRAIN_BATCH_SIZE, _BASELINE_BATCH_SIZE = 24, 64

type Pairs = list[list[str]]


def load_inputs(args: Namespace, pair_count: int) -> tuple[Path, Pairs, tuple[str, str]]:
    """Return the translator's directory, evenly sampled pairs, and their direction."""
    model_directory, lines = find_model(args.translator), read_lines(args.pairs)
    template = read_template(model_directory)
    assert template is not None
    pairs = [lines[index].split("\t") for index in sample_evenly(len(lines), pair_count)]
    return model_directory, pairs, template.directions[0]


def build_fine_tuning_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    model_directory, pairs, direction = load_inputs(args, _EXAMPLE_COUNT)
    config = {
        "run": {"dir": args.temp_directory / "tuned", "device": args.device},
        "model": {"init": model_directory},
        "sources": {"pairs": {"files": args.pairs, "languages": list(direction)}},
        "train": {
            "task": "translate",
            "directions": "-".join(direction),
            "batch_size": _TRAIN_BATCH_SIZE,
        },
    }
    implementations = {
        "minillama": partial(time_training, config, []),
        "Trainer": partial(
            _time_transformers_trainer,
            model_directory,
            pairs,
            direction,
            args.device,
            args.temp_directory,
        ),
    }
    yield Benchmark("fine-tune", "targets/s", implementations)


def build_translation_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    model_directory, pairs, direction = load_inputs(args, LINE_COUNT)
    for beams in (1, 4):
        common_args = (
            model_directory,
            [source for source, _ in pairs],
            direction,
            beams,
            args.device,
        )
        implementations = {
            "minillama": partial(_time_translation, *common_args),
            "transformers": partial(_time_transformers_translation, *common_args),
        }
        strategy = "greedy" if beams == 1 else f"{beams} beams"
        yield Benchmark(f"translate {len(pairs):,} lines, {strategy}", "s", implementations)


def build_scoring_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    model_directory, pairs, _ = load_inputs(args, LINE_COUNT)
    common_args = (model_directory, "\n".join(source for source, _ in pairs), args.device)
    implementations = {
        "minillama": partial(_time_scoring, *common_args),
        "transformers": partial(_time_transformers_scoring, *common_args),
    }
    yield Benchmark(f"score {len(pairs):,} lines", "s", implementations)


def _time_transformers_trainer(
    model_directory: Path,
    pairs: Pairs,
    direction: tuple[str, str],
    device_name: str,
    temp_directory: Path,
    timer: Timer,
) -> None:
    """Time whole epochs of length-grouped batches, with minillama's mean tokens per batch."""
    import transformers

    loaded, examples = minillama.load(model_directory, device="cpu"), []
    assert loaded.template is not None
    for source, target in pairs:
        (prompt,) = loaded.tokenizer.encode_prompts(
            [loaded.template.format_prompt(source, direction)]
        )
        ids = [*loaded.tokenizer.encode(target), loaded.tokenizer.eos_id]
        if len(prompt + ids) <= loaded.model.max_seq_len:
            examples.append(
                {"input_ids": prompt + ids, "labels": [IGNORE_INDEX] * len(prompt) + ids}
            )
    token_count = sum(len(example["labels"]) for example in examples)
    target_count = token_count - sum(example["labels"].count(IGNORE_INDEX) for example in examples)

    class TimerCallback(transformers.TrainerCallback):
        def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
            timer.record_iteration(target_count)

    device = select_device(device_name)
    model, tokenizer = _load_transformers_model(model_directory, device_name)
    tokenizer.padding_side, model.config.use_cache = "right", False
    arguments = transformers.TrainingArguments(
        str(temp_directory / "trainer"),
        per_device_train_batch_size=round(
            _TRAIN_BATCH_SIZE * loaded.model.max_seq_len * len(examples) / token_count
        ),
        train_sampling_strategy="group_by_length",
        num_train_epochs=1000,
        optim="adamw_torch_fused",
        bf16=device.precision == "bf16",
        use_cpu=device.kind == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    transformers.Trainer(model, arguments, collator, examples, callbacks=[TimerCallback()]).train()


def _load_transformers_model(model_directory: Path, device: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_directory).to(select_device(device).torch)
    return model, AutoTokenizer.from_pretrained(model_directory)


def _time_translation(
    model_directory: Path,
    lines: list[str],
    direction: tuple[str, str],
    beams: int,
    device: str,
    timer: Timer,
) -> None:
    model = minillama.load(model_directory, device=device)
    model.translate(lines[:10], *direction, beams=beams)
    timer.record_iteration(0)
    timer.repeat_call(lambda: model.translate(lines, *direction, beams=beams))


def _time_transformers_translation(
    model_directory: Path,
    lines: list[str],
    direction: tuple[str, str],
    beams: int,
    device: str,
    timer: Timer,
) -> None:
    """Time length-sorted batches, with minillama's output length limits."""
    loaded = minillama.load(model_directory, device="cpu")
    model, tokenizer = _load_transformers_model(model_directory, device)
    assert loaded.template is not None
    translator = Translator(loaded.model, loaded.tokenizer, loaded.device, loaded.template)

    def translate_lines(lines: list[str]) -> None:
        prompts = {line: translator.template.format_prompt(line, direction) for line in lines}
        ids = dict(zip(prompts, tokenizer(list(prompts.values())).input_ids, strict=True))
        sorted_lines = sorted(lines, key=lambda line: len(ids[line]))
        for start in range(0, len(lines), _BASELINE_BATCH_SIZE):
            batch = sorted_lines[start : start + _BASELINE_BATCH_SIZE]
            inputs = tokenizer([prompts[line] for line in batch], return_tensors="pt", padding=True)
            output_ids = model.generate(
                **inputs.to(model.device),
                max_new_tokens=max(translator.get_token_limit(line, ids[line]) for line in batch),
                num_beams=beams,
                early_stopping=beams > 1,
            )
            tokenizer.batch_decode(output_ids[:, inputs.input_ids.size(1) :])

    translate_lines(lines[:10])
    timer.record_iteration(0)
    timer.repeat_call(partial(translate_lines, lines))


def _time_scoring(model_directory: Path, text: str, device: str, timer: Timer) -> None:
    model = minillama.load(model_directory, device=device)
    seq_len = model.model.max_seq_len
    timer.repeat_call(lambda: score_split(model, build_text_split(text, model.tokenizer, seq_len)))


def _time_transformers_scoring(model_directory: Path, text: str, device: str, timer: Timer) -> None:
    model, tokenizer = _load_transformers_model(model_directory, device)
    seq_len = model.config.max_position_embeddings

    @torch.inference_mode()
    def score_lines() -> None:
        ids = tokenizer(text, return_tensors="pt").input_ids[0].to(model.device)
        for batch in ids[: len(ids) // seq_len * seq_len].view(-1, seq_len).split(16):
            model(batch, labels=batch, use_cache=False).loss.item()

    timer.repeat_call(score_lines)
