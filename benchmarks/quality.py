"""Time to quality: the time minillama takes to reach Trainer's final validation bits per byte.

    python -m benchmarks.quality --config books sources.books.files='my/*.txt'

transformers' Trainer uses the config's model shape, tokenizer and data, with AdamW and a cosine
schedule, at each learning rate in `--rates`. minillama then trains with the config on increasing
token budgets, until it matches the best of those runs. Each run is a new process with an empty
compiler cache, timed until its model is saved. Tokenization is not timed. Use an idle machine.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import minillama
from benchmarks.harness import start_process
from benchmarks.pretraining import build_transformers_model
from minillama.cli.arguments import add_config_arguments, parse_config_arguments
from minillama.config import Config
from minillama.config_loading import load_config
from minillama.data.datasets import build_eval_splits
from minillama.device import select_device
from minillama.evaluation.perplexity import score_model, sum_scores
from minillama.formats.model_directory import load_weights
from minillama.modeling import TextGenerationModel
from minillama.training.preparation import RunStart, prepare_data, prepare_run

_BASELINE_BATCH_SIZE = 16
_BUDGET_GROWTH_FACTOR = 1.15


def _train_transformers(
    compiled: bool, config: Config, token_count: float, lr: float, run_directory: Path
) -> None:
    import transformers

    corpus, mixture, *_ = prepare_data(RunStart(config))
    steps = round(token_count / _BASELINE_BATCH_SIZE / config.model.max_seq_len)

    class SequenceDataset:
        def __len__(self) -> int:
            return steps * _BASELINE_BATCH_SIZE

        def __getitem__(self, index: int) -> dict[str, Any]:
            (ids,) = mixture.get_batch(index, 1).inputs
            return {"input_ids": ids, "labels": ids}

    shape = config.model.model_dump() | {"vocab_size": corpus.tokenizer.vocab_size}
    device = select_device(config.run.device)
    transformers.set_seed(config.run.seed)
    model = build_transformers_model(shape)
    arguments = transformers.TrainingArguments(
        str(run_directory),
        max_steps=steps,
        per_device_train_batch_size=_BASELINE_BATCH_SIZE,
        train_sampling_strategy="sequential",  # the sequences are already shuffled
        optim="adamw_torch_fused",
        learning_rate=lr,
        adam_beta2=0.95,
        weight_decay=0.1,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 20,
        bf16=device.precision == "bf16",
        use_cpu=device.kind == "cpu",
        torch_compile=compiled,
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, train_dataset=SequenceDataset()).train()
    model.save_pretrained(run_directory / "model")


def _train_minillama(config: Config, token_count: float, lr: float, run_directory: Path) -> None:
    steps = round(token_count / config.train.sequences_per_rank / config.model.max_seq_len)
    overrides = [f"run.dir={run_directory}", f"train.steps={steps}", f"train.lr={lr}"]
    # Trainer does not evaluate, save checkpoints or generate samples during training.
    overrides += ["train.eval_every=0", "train.checkpoint_every=0", "samples.prompts=[]"]
    minillama.train(config.model_dump(exclude_unset=True), overrides)


def measure_run(
    train: Callable[..., None], config: Config, token_count: float, lr: float
) -> tuple[float, float]:
    """Return a run's final validation bits per byte, and its duration in seconds."""
    corpus = prepare_data(RunStart(config)).corpus
    with tempfile.TemporaryDirectory() as temp_directory:
        run_directory = Path(temp_directory, "run")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(temp_directory, "compiled"))
        start = time.monotonic()
        process = start_process(train, config, token_count, lr, run_directory)
        process.join()
        seconds = time.monotonic() - start
        if process.exitcode:
            sys.exit(f"the training process exited with code {process.exitcode}")
        shape = config.model.arguments
        model = TextGenerationModel(vocab_size=corpus.tokenizer.vocab_size, **shape).eval()
        model.load_state_dict(load_weights(run_directory / "model")[0])
    splits = build_eval_splits(corpus.parts["validation"], corpus.tokenizer, config)
    device = select_device("cpu", "fp32")
    scores = sum_scores(
        score_model(model, split, device, _BASELINE_BATCH_SIZE) for split in splits.values()
    )
    return scores.get_metrics()["bits_per_byte"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quality",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add_config_arguments(parser)
    add = parser.add_argument
    add("--tokens", type=float, default=9e6, help="token budget of Trainer (default: 9e6)")
    add("--rates", type=float, nargs="+", default=[7.5e-4, 1.5e-3, 3e-3], help="its learning rates")
    add("--share", type=float, default=0.36, help="our first budget over --tokens (default: 0.36)")
    add("--eager", action="store_true", help="do not compile Trainer's model")
    args = parser.parse_intermixed_args()
    source, overrides = parse_config_arguments(args)
    cache_dir = load_config(source, overrides).cache_dir.absolute()
    config = prepare_run(source, [*overrides, f"data.cache_dir={cache_dir}"]).config

    print("| trainer | learning rate | tokens | bits per byte | seconds |\n|---|---|---|---|---|")

    def report_run(
        name: str, train: Callable[..., None], token_count: float, lr: float
    ) -> tuple[float, float]:
        bpb, seconds = measure_run(train, config, token_count, lr)
        row = f"| {name} | {lr:g} | {token_count / 1e6:.2f}M | {bpb:.4f} | {seconds:.0f} |"
        print(row, flush=True)  # a run takes minutes, so each row is printed when it is ready
        return bpb, seconds

    baseline = partial(_train_transformers, not args.eager)
    target_bpb, baseline_seconds = min(
        report_run("Trainer", baseline, args.tokens, lr) for lr in args.rates
    )
    token_count = args.share * args.tokens
    while token_count <= args.tokens:
        bpb, seconds = report_run("minillama", _train_minillama, token_count, config.train.lr)
        if bpb <= target_bpb:
            speedup = baseline_seconds / seconds
            print(
                f"\nminillama reaches {target_bpb:.4f} bits per byte with a {speedup:.2f}x speedup."
            )
            return
        token_count *= _BUDGET_GROWTH_FACTOR
    print(f"\nminillama does not reach {target_bpb:.4f} bits per byte in {args.tokens:g} tokens.")


if __name__ == "__main__":
    main()
