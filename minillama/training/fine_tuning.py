"""The rules that choose what a fine-tuning config leaves out, from its examples and its base.

docs/fine-tuning.md says where the constants were fitted.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minillama.config import LENGTH_KEYS, Config
from minillama.data.corpus import Corpus
from minillama.formats.weight_headers import list_weight_files, open_safetensors
from minillama.training.auto_config import (
    choose_batch,
    choose_batch_tokens,
    choose_peak_rate,
    clamp,
    count_block_parameters,
    count_timed_tokens,
    fill_tables,
    is_fine_tuning,
    replace_defaults,
    round_digits,
)

_MIN_SEQ_LEN, _MAX_SEQ_LEN = 256, 2048  # longer sequences cost every token more attention
_MIN_CHAT_LIMIT = 1024  # a base with a shorter context learns the later positions
_MAX_EPOCHS, _MAX_TIMED_EPOCHS = 4.0, 10.0
_LORA_RATE_FACTOR, _MAX_LORA_RATE = 10, 3e-3


def limit_sequence_length(config: Config, context: int, teacher_context: int | None) -> Config:
    """Set the length above which an example is cut or dropped. `context` is the base's."""
    limit = max(context, _MIN_CHAT_LIMIT) if config.train.task == "chat" else context
    limit = min(limit, teacher_context or limit, _MAX_SEQ_LEN)
    if is_fine_tuning(config):
        return replace_defaults(config, "model", {"max_seq_len": limit})
    return fill_tables(config, model={"max_seq_len": min(limit, 2 * _MIN_SEQ_LEN)})  # a student


def choose_fine_tuning_settings(
    config: Config,
    corpus: Corpus,
    base_directory: Path,
    context: int,
    device_flops: float,
    teacher_shapes: Sequence[Mapping[str, Any]] = (),
) -> Config:
    config = fill_tables(config, model={"max_seq_len": _choose_length(config, corpus, context)})
    model, train, text_tokens = config.model, config.train, corpus.count_tokens("train")
    parameters = count_block_parameters(model.model_dump())
    # A small base has more to learn and less to forget, and its epochs are cheap.
    epochs = round_digits(clamp((7e12 / parameters / text_tokens) ** 0.5, 1, _MAX_EPOCHS))
    if train.model_fields_set.isdisjoint(LENGTH_KEYS):
        train = train.model_copy(update={"epochs": float(epochs), "steps": None})
        config = config.model_copy(update={"train": train})
    tokens = (train.epochs or epochs) * text_tokens
    if train.minutes:
        config = fill_tables(config, train={"max_epochs": _MAX_TIMED_EPOCHS})
        vocab_size = corpus.tokenizer.vocab_size
        timed_tokens = count_timed_tokens(config, vocab_size, device_flops, teacher_shapes)
        tokens = min(timed_tokens, _MAX_TIMED_EPOCHS * text_tokens)
    config = fill_tables(config, train=choose_batch(config, choose_batch_tokens(tokens), 1))
    if "lr" in train.model_fields_set:
        return config
    # Adam's step does not depend on the weights' scale, which differs tenfold between models.
    lr = _measure_weight_scale(base_directory) * 5e-4 * max(1, text_tokens / parameters) ** 0.5
    lr *= (1e8 / parameters) ** (0.9 if parameters < 1e8 else 0.3)
    factor = _LORA_RATE_FACTOR if train.lora_rank else 1
    lr = min(lr, choose_peak_rate(model.hidden_dim))  # no more than a new model takes
    lora_lr = min(lr * factor, max(lr, _MAX_LORA_RATE))
    settings = {"lr": round_digits(lora_lr), "embedding_factor": round_digits(lr / lora_lr)}
    return fill_tables(config, train=settings)


def _choose_length(config: Config, corpus: Corpus, context: int) -> int:
    """Return a length that every example fits in, as it did in model.max_seq_len."""
    parts = [part for parts in corpus.parts.values() for part in parts]
    longest = max((int(p.examples.sizes[:, 0].max()) for p in parts if p.examples), default=0)
    shortest = min(context, _MIN_SEQ_LEN if longest else 2 * _MIN_SEQ_LEN)
    if "batch_size" in config.train.model_fields_set and context <= _MAX_SEQ_LEN:
        shortest = context  # the batch was sized for it
    if not longest:
        return max(1, min(shortest, config.model.max_seq_len, corpus.count_tokens("train") - 1))
    return min(config.model.max_seq_len, max(shortest, 64 * math.ceil(longest / 64)))


def _measure_weight_scale(directory: Path) -> float:
    """Return the median RMS of a few of the blocks' matrices. This imports torch."""
    scales = []
    with open_safetensors(list_weight_files(directory)[0], "pt") as file:
        names = sorted(n for n in file.keys() if len(file.get_slice(n).get_shape()) == 2)  # noqa: SIM118
        names = [name for name in names if ".layers." in name] or names
        for name in names[:: max(1, len(names) // 15)]:
            scales.append(file.get_tensor(name).double().square().mean().sqrt().item())
    return sorted(scales)[len(scales) // 2]
