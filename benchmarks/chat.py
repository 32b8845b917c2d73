"""Fine-tuning on conversations, against TRL's SFTTrainer. Both get the same ids and targets."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

import minillama
from benchmarks.harness import Benchmark
from benchmarks.worker import Timer
from minillama.config import Config
from minillama.data.batching import IGNORE_INDEX
from minillama.device import select_device
from minillama.formats.locate import find_model
from minillama.training.preparation import prepare_run

_REPETITION_STEPS = 3

type Example = dict[str, list[int]]


def build_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    for index, base in enumerate(args.bases):
        settings = {"model.init": base, "train.task": "chat", "run.device": args.device}
        settings |= {"run.dir": args.temp_directory / f"chat-{index}", "data.validation": 0}
        prepared = prepare_run([args.conversations], settings)
        config, examples = prepared.config, []
        for part in prepared.corpus.parts["train"]:
            assert part.examples
            labels = np.where(part.examples.loss_mask, part.ids.astype(int), IGNORE_INDEX)
            ends = part.examples.sizes[:-1, 0].cumsum()
            for ids, targets in zip(np.split(part.ids, ends), np.split(labels, ends), strict=True):
                examples.append({"input_ids": ids.tolist(), "labels": targets.tolist()})
        time_trl = partial(_time_trl, config, prepared.corpus.tokenizer.vocab_size, examples)
        implementations = {
            "minillama": partial(_time_training, config, 0),
            "minillama, LoRA": partial(_time_training, config, 16),
            "TRL, grouped by length": partial(time_trl, False),
            "TRL, packed and compiled": partial(time_trl, True),
        }
        yield Benchmark(Path(base).name, "targets/s", implementations)


def _time_training(config: Config, lora_rank: int, timer: Timer) -> None:
    token_count = 0

    def record_steps(entry: dict[str, Any]) -> None:
        nonlocal token_count
        if "loss" in entry:
            timer.record_iteration(entry["tokens"] - token_count)
            token_count = entry["tokens"]

    overrides = {"run.dir": f"{config.run.dir}-{lora_rank}", "run.compile": True}
    overrides |= {"train.lora_rank": lora_rank, "train.log_every": _REPETITION_STEPS}
    overrides |= {"train.steps": 10**6, "train.eval_every": 0, "train.checkpoint_minutes": 0}
    minillama.train(config, overrides | {"train.checkpoint_every": 0}, callbacks=[record_steps])


def _time_trl(
    config: Config, vocab_size: int, examples: list[Example], is_packed: bool, timer: Timer
) -> None:
    """Its batches have as many tokens as ours. It gets our malloc settings too."""
    import datasets
    import torch
    import transformers
    import trl

    target_counts: list[int] = []  # of each batch, since the loader runs ahead

    class TimerCallback(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
            if state.global_step % _REPETITION_STEPS == 0:
                timer.record_iteration(sum(target_counts.pop(0) for _ in range(_REPETITION_STEPS)))

    directory, device = find_model(config.model.init), select_device(config.run.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    model.resize_token_embeddings(max(vocab_size, model.config.vocab_size), mean_resizing=False)
    batch_size, seq_len = config.train.sequences_per_rank, config.model.max_seq_len
    if not is_packed:  # the best case of grouping: sorted, with the batches in a random order
        mean_length = np.mean([len(example["labels"]) for example in examples])
        batch_size = round(batch_size * seq_len / mean_length)
        examples = sorted(examples, key=lambda example: len(example["labels"]))
        batches = list(batched(examples[len(examples) % batch_size :], batch_size))
        order = np.random.default_rng(0).permutation(len(batches))
        examples = [example for index in order for example in batches[index]]
    arguments = trl.SFTConfig(
        f"{config.run.dir}-trl",
        per_device_train_batch_size=batch_size,
        train_sampling_strategy="random" if is_packed else "sequential",
        max_length=seq_len,
        packing=is_packed,
        torch_compile=is_packed,
        max_steps=10**6,
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=device.precision == "bf16",
        use_cpu=device.kind == "cpu",
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=10**6,
    )
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list(examples),
        processing_class=transformers.AutoTokenizer.from_pretrained(directory),
        callbacks=[TimerCallback()],
    )
    collate = trainer.data_collator

    def collate_and_count(records: list[Example]) -> Any:
        batch = collate(records)
        target_counts.append(int((batch["labels"] != IGNORE_INDEX).sum()))
        return batch

    trainer.data_collator = collate_and_count
    with device.configure_runtime():
        trainer.train()
