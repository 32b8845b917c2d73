"""The rules that choose what a new model's config leaves out, from its text and its length.

Every rule is a function of the tokens that the run trains on, and of the epochs that they make.
docs/automatic.md says where the constants were fitted, and benchmarks/sweep.py checks them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minillama.config import Config, ModelConfig, Table
from minillama.console import log_message

_PREPARED_BYTES_PER_MINUTE = 20e6  # two cores prepare this much in about a quarter of the time
_VALIDATION_BYTES = 32_000
_TRAINING_TIME_SHARE = 0.8  # of train.minutes; the rest is preparing, compiling and validating
_TOKENS_PER_PARAMETER = 12  # of the blocks
_MAX_MICRO_BATCH_ACTIVATIONS = 2**26  # tokens x hidden_dim x num_layers: about 2.5 GB in bf16
_WIDTHS = (32, 64, 96, 144, 192, 256, 320, 384, 512, 640, 768, 1024, 1280)
_SOFTMAX_SAMPLES = 256
_MAX_EXAMPLE_LENGTH, _KEPT_EXAMPLE_SHARE = 1024, 0.995
_MAX_EPOCHS = 200.0  # no regularisation that we tried gains from more


def is_automatic(config: Config) -> bool:
    """An `lr` with no `optimizer` is AdamW's: a new model then keeps the schema's defaults, except
    that it is sized for `minutes`. With model.init, the rules are those of fine_tuning.py.
    """
    return bool(is_fine_tuning(config) or config.train.minutes or not _is_conventional(config))


def is_fine_tuning(config: Config) -> bool:
    """A pruned model has so much to learn again that it pretrains as a new one does."""
    return bool(config.model.init) and not (config.model.prune and config.train.task == "pretrain")


def _is_conventional(config: Config) -> bool:
    return config.train.model_fields_set & {"lr", "optimizer"} == {"lr"}


def limit_sources(config: Config, file_sizes: Mapping[str, int]) -> Config:
    """Read no more text than can be prepared in a part of train.minutes."""
    sizes = {name: size for name, size in file_sizes.items() if not config.sources[name].max_tokens}
    max_bytes = _PREPARED_BYTES_PER_MINUTE * max(0.25, config.train.minutes or math.inf)
    if _is_conventional(config) or sum(sizes.values()) <= max_bytes:
        return config
    sources = dict(config.sources)
    for name, size in sizes.items():
        if size > (limit := max_bytes / len(sizes)):
            sources[name] = sources[name].model_copy(update={"max_tokens": int(limit / 4)})
            log_message(
                f"note: only the first {int(limit / 4):,} tokens of sources.{name} are read, to "
                f"fit train.minutes. To read more, set sources.{name}.max_tokens."
            )
    return config.model_copy(update={"sources": sources})


def choose_data_settings(config: Config, text_bytes: int) -> Config:
    data, tokenizer = {}, {}
    # The splits of pairs must not depend on the task, as a translator is tested on them.
    is_open = is_fine_tuning(config) or not _is_conventional(config)
    if is_open and not any(s.languages for s in config.sources.values()):
        data["validation"] = round(clamp(_VALIDATION_BYTES / max(1, text_bytes), 0.01, 0.05), 2)
    has_tokenizer = config.model.init or config.train.teacher or config.tokenizer.path
    if not has_tokenizer and config.tokenizer.kind != "char":
        # Rows of an embedding cost almost nothing, and longer tokens save steps.
        max_size = 4096 if _is_conventional(config) else 32768  # a full softmax is slow
        timed_size = 32768 * max(0.25, config.train.minutes or 1)  # validation takes a full one
        size = clamp(min(8 * text_bytes**0.5, text_bytes / 64, timed_size), 512, max_size)
        tokenizer["vocab_size"] = 256 * round(size / 256)
    if config.template and not (config.model.init or _is_conventional(config)):
        config = replace_defaults(config, "model", {"max_seq_len": _MAX_EXAMPLE_LENGTH})
    # The size is only an upper bound, so a text that does not reach it needs no note.
    return replace_defaults(fill_tables(config, data=data), "tokenizer", tokenizer)


def choose_example_length(config: Config, lengths: Sequence[int]) -> Config:
    """Every token pays for the attention of the longest example, so the longest few are dropped."""
    if _is_conventional(config):
        return fill_tables(config, model={"max_seq_len": config.model.max_seq_len})
    seq_len = max(256, 64 * math.ceil(np.quantile(lengths, _KEPT_EXAMPLE_SHARE) / 64))
    return fill_tables(config, model={"max_seq_len": seq_len})


def choose_training_settings(
    config: Config,
    text_tokens: int,
    vocab_size: int,
    device_flops: float,
    teacher_shapes: Sequence[Mapping[str, Any]] = (),
) -> Config:
    """Find the token count whose settings take the run's length. Only `minutes` uses a speed."""

    def count_tokens(chosen: Config) -> float:
        if chosen.train.minutes:
            tokens = count_timed_tokens(chosen, vocab_size, device_flops, teacher_shapes)
            return min(tokens, (chosen.train.max_epochs or math.inf) * text_tokens)
        if chosen.train.epochs:
            stride = chosen.data.stride or chosen.model.max_seq_len
            return chosen.train.epochs * text_tokens * chosen.model.max_seq_len / stride
        return (chosen.train.steps or 0) * _count_batch_tokens(chosen)

    tokens = 2.0**10
    while count_tokens(chosen := _apply_rules(config, tokens, text_tokens, vocab_size)) > tokens:
        tokens *= 2**0.125
    # Shapes are discrete, so the chosen one may take fewer tokens than the rules assumed.
    shape = chosen.model.model_dump(include={"hidden_dim", "num_layers", "max_seq_len"})
    config = fill_tables(config, model=shape)
    return _apply_rules(config, count_tokens(chosen), text_tokens, vocab_size)


def count_timed_tokens(
    config: Config,
    vocab_size: int,
    device_flops: float,
    teacher_shapes: Sequence[Mapping[str, Any]] = (),
) -> float:
    flops = device_flops * 60 * (config.train.minutes or 0) * _TRAINING_TIME_SHARE
    sizes = vocab_size, config.train.softmax_samples
    teacher_flops = sum(_count_forward_flops(config, shape, *sizes) for shape in teacher_shapes)
    return flops / (estimate_token_flops(config, *sizes) + teacher_flops)


def _apply_rules(config: Config, tokens: float, text_tokens: int, vocab_size: int) -> Config:
    """Choose the model, then the batch, then the optimizer: each depends on those before it."""
    seq_len = clamp(min(256 * (tokens / 3e6) ** 0.25, text_tokens / 64), 32, 2048)
    shape = choose_model_shape(config.model, tokens / _TOKENS_PER_PARAMETER)
    shape["max_seq_len"] = max(1, min(2 ** round(math.log2(seq_len)), text_tokens // 4))
    config = fill_tables(config, model=shape)
    if _is_conventional(config):
        return config
    # A larger vocabulary makes the optimizer's step slower, which favours fewer steps.
    batch_tokens = choose_batch_tokens(tokens) * (vocab_size / 20_000) ** 0.3
    batch_tokens *= 0.6 if config.train.task == "translate" else 1
    if config.train.minutes:  # with fewer tokens, Muon's matmuls take over half of a step
        batch_tokens = max(batch_tokens, 4 * config.model.hidden_dim)
    config = fill_tables(config, train=choose_batch(config, batch_tokens, multiple=4))
    steps = tokens / _count_batch_tokens(config)
    config = _choose_optimizer(config, steps, vocab_size)
    return _choose_regularisation(config, steps, tokens / text_tokens)


def choose_batch_tokens(tokens: float) -> float:
    return 4096 * (tokens / 3e6) ** 0.4


def choose_peak_rate(hidden_dim: int) -> float:
    return 1e-2 * (96 / hidden_dim) ** 0.5


def _choose_optimizer(config: Config, steps: float, vocab_size: int) -> Config:
    model, train = config.model, config.train
    lr = choose_peak_rate(model.hidden_dim) / max(1, steps / 1000) ** 0.25
    lr *= clamp(_count_batch_tokens(config) / 4096, 0.1, 2) ** 0.3
    lr /= 2 if "optimizer" in train.model_fields_set and train.optimizer == "adamw" else 1
    sample_count = _SOFTMAX_SAMPLES * max(1, model.hidden_dim // 128)
    sample_count *= 2 if train.task == "translate" else 1  # as its prompts take no logits
    is_sampled = vocab_size > 3 * (sample_count + model.max_seq_len)
    settings = {
        "first_weights": "bigrams",
        "optimizer": "muon",
        "lr": round_digits(lr),
        "embedding_factor": 1.5,
        "momentum": 0.9 if steps > 3000 else 0.85,
        "betas": [0.9 if steps > 3000 else 0.8, 0.995],
        "schedule": "wsd",
        "warmup_steps": int(min(steps / 10, clamp(steps / 100, 10, 500))),
        "softmax_samples": sample_count * is_sampled,
        "log_every": 50 if is_sampled and steps > 100 else 10,  # each entry takes a full softmax
    }
    # A large rope_theta leaves slow channels for the induction head of circuits.py.
    return fill_tables(config, model={"rope_theta": 500_000.0}, train=settings)


def _choose_regularisation(config: Config, steps: float, epochs: float) -> Config:
    repetition = math.log10(max(1, epochs))  # 0 while the text lasts, and 1 at ten epochs
    model = {
        "tie_embeddings": epochs > 4,
        "dropout": round(clamp(0.1 * (repetition - 0.8), 0.0, 0.3), 2),
    }
    # lr x steps x weight_decay is the number of the decay's time constants in the run.
    weight_decay = 1.3 * epochs**0.5 / (config.train.lr * steps)
    train = {
        "weight_decay": round_digits(clamp(weight_decay, 0.05, 1.5)),
        "token_split": round(clamp(0.25 * (repetition - 0.25), 0.0, 0.2), 2),
        "token_noise": round(clamp(0.16 * (repetition - 0.5), 0.0, 0.3), 2),
        "clean_fraction": round_digits(min(0.1, 1 / epochs)),  # clean epochs are memorised
        "max_epochs": _MAX_EPOCHS,
    }
    return fill_tables(config, model=model, train=train)


def choose_model_shape(model: ModelConfig, block_parameters: float) -> dict[str, Any]:
    """Return the shape that is nearest to `block_parameters`, and has `model`'s explicit keys."""
    given = model.model_dump(exclude_unset=True)
    head_multiple = 2 * given.get("num_heads", given.get("num_kv_heads", 1))  # RoPE needs pairs

    def build_shape(width: int) -> dict[str, Any]:
        width = given.get("hidden_dim", head_multiple * math.ceil(width / head_multiple))
        head_dim = min(width / 2, 48) if width < 256 else 64
        counts = [n for n in _list_divisors(width // 2) if n % given.get("num_kv_heads", 1) == 0]
        heads = given.get("num_heads") or _find_nearest(counts or [1], width / head_dim)
        return {
            "hidden_dim": width,
            "num_layers": max(2, round(width / 52)),
            "ffn_dim": ModelConfig(hidden_dim=width).ffn_dim,
            "num_heads": heads,
            "num_kv_heads": _find_nearest(_list_divisors(heads), heads / 4),
        } | given

    def measure_error(shape: dict[str, Any]) -> float:
        return abs(math.log(count_block_parameters(shape) / block_parameters))

    return min(map(build_shape, _WIDTHS), key=measure_error)


def choose_batch(config: Config, batch_tokens: float, multiple: int) -> dict[str, Any]:
    """The chosen size is that of all ranks together, so that it does not depend on their number."""
    model, train = config.model, config.train
    if "batch_size" in train.model_fields_set:
        return {}
    size = multiple * max(1, round(batch_tokens / model.max_seq_len / multiple))
    sequence_activations = model.max_seq_len * model.hidden_dim * model.num_layers
    accumulation = math.ceil(size / max(1, _MAX_MICRO_BATCH_ACTIVATIONS // sequence_activations))
    if "accumulation" in train.model_fields_set:
        accumulation = train.accumulation
    batch_size = math.ceil(size / accumulation)
    return {"batch_size": batch_size, "accumulation": accumulation, "split_batch": True}


def estimate_token_flops(config: Config, vocab_size: int, sample_count: int) -> float:
    """Return the cost of training on a token, with memory traffic counted as the FLOPs it takes."""
    model = config.model
    parameters = count_block_parameters(model.model_dump())
    matmuls = 3 * _count_forward_flops(config, model.model_dump(), vocab_size, sample_count)
    muon = 25 * model.hidden_dim * parameters * (config.train.optimizer == "muon")
    update = 100 * (parameters + vocab_size * model.hidden_dim * (2 - model.tie_embeddings))
    return matmuls + (muon + update) / _count_batch_tokens(config)


def _count_forward_flops(
    config: Config, shape: Mapping[str, Any], vocab_size: int, sample_count: int
) -> float:
    seq_len = config.model.max_seq_len
    head_rows = sample_count + seq_len if sample_count else vocab_size
    attention = shape["num_layers"] * seq_len
    return 2 * (count_block_parameters(shape) + shape["hidden_dim"] * (head_rows + attention))


def count_block_parameters(shape: Mapping[str, Any]) -> float:
    attention_width = 2 * shape["hidden_dim"] * (1 + shape["num_kv_heads"] / shape["num_heads"])
    return shape["num_layers"] * shape["hidden_dim"] * (attention_width + 3 * shape["ffn_dim"])


def _count_batch_tokens(config: Config) -> int:
    return config.train.sequences_per_rank * config.model.max_seq_len


def fill_tables(config: Config, **values_by_table: Mapping[str, Any]) -> Config:
    """Set the keys that have no explicit or chosen value."""
    tables: dict[str, Table] = {}
    for name, values in values_by_table.items():
        table = getattr(config, name)
        omitted = {key: value for key, value in values.items() if key not in table.model_fields_set}
        tables[name] = table.model_copy(update=omitted)
    return config.model_copy(update=tables)


def replace_defaults(config: Config, table: str, values: Mapping[str, Any]) -> Config:
    """As `fill_tables`, but the keys still count as omitted."""
    chosen = fill_tables(config, **{table: values})
    given_keys = getattr(config, table).model_fields_set
    getattr(chosen, table).model_fields_set.intersection_update(given_keys)
    return chosen


def _list_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _find_nearest(values: list[int], target: float) -> int:
    return min(values, key=lambda value: abs(math.log(value / target)))


def clamp(value: float, low: float, high: float) -> float:
    return min(high, max(low, value))


def round_digits(value: float) -> float:
    return float(f"{value:.2g}")
