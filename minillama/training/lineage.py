"""What a run inherits from model.init, and the training metadata that its own model saves."""

from collections import Counter
from pathlib import Path
from typing import Any

from minillama.chat_template import enable_chat
from minillama.config import Config, TokenizerConfig
from minillama.config_loading import load_config
from minillama.console import log_message
from minillama.data.corpus import Corpus
from minillama.data.saved_run import SavedRun
from minillama.data.splitting import SPLITS, get_pivot_language
from minillama.data.tokenization import load_configured_tokenizer
from minillama.errors import UserError
from minillama.formats.locate import find_run_directory
from minillama.formats.model_config import load_tokenizer, read_json_object, read_model_config
from minillama.tokenizer import Tokenizer
from minillama.training.pruned_shape import PRUNED_KEYS, resolve_pruned_shape

WEIGHT_SHAPE_KEYS = {*PRUNED_KEYS, "tie_embeddings"}
_KEYS_FIXED_BY_INIT = {*WEIGHT_SHAPE_KEYS, "rope_theta", "norm_eps"}
EXTENSION_KEYS = {"vocab_size", "min_occurrences", "sample_mb"}  # of [tokenizer]
# These [data] keys determine the splits. Other values would hold out the base's training data.
_SPLIT_KEYS = {"pivot", "character_map", "validation", "test"}


def load_init_tokenizer(model_directory: Path, config: Config) -> Tokenizer:
    tokenizer, path = load_tokenizer(model_directory), config.tokenizer.path
    configured = load_configured_tokenizer(config) if path and Path(path).exists() else None
    if configured and not (
        configured.is_equivalent(tokenizer) or enable_chat(configured).is_equivalent(tokenizer)
    ):
        raise UserError(
            f"tokenizer.path: {path} is not the tokenizer that {model_directory} was trained with. "
            "Restore the original, or start a new run from scratch."
        )
    return tokenizer


def inherit_init_settings(config: Config, init_directory: Path) -> Config:
    """Fill in the model's arguments and the split settings from the base model."""
    settings = config.model_dump(exclude_unset=True)
    explicit, base_arguments = settings["model"], read_model_config(init_directory)
    if config.model.prune:
        base_arguments |= resolve_pruned_shape(explicit, base_arguments)
    for key in sorted(explicit.keys() & _KEYS_FIXED_BY_INIT):
        if explicit[key] != base_arguments[key]:
            hint = ", unless model.prune = true" * (key in PRUNED_KEYS)
            raise UserError(
                f"model.{key} is {explicit[key]}, but model.init has {base_arguments[key]}. "
                f"Omit the key: the shape comes from model.init{hint}."
            )
    del base_arguments["vocab_size"], base_arguments["max_seq_len"]
    config = load_config(settings | {"model": base_arguments | explicit})
    return inherit_data_settings(config, init_directory, "model.init")


def inherit_data_settings(config: Config, directory: Path, key: str) -> Config:
    """Take the tokenizer and the splits of the model in `directory`, which `key` names."""
    metadata = read_json_object(directory / "config.json").get("training_data", {})
    base_splits = metadata.get("splitting", {})  # empty unless minillama trained the base
    languages = [code for source in config.sources.values() for code in source.languages]
    keys = _SPLIT_KEYS if base_splits.get("pivot") in languages else {"character_map"}
    settings = config.model_dump(exclude_unset=True)
    inherited = {name: base_splits[name] for name in base_splits.keys() & keys}
    config = load_config(settings | {"data": inherited | settings.get("data", {})})
    if base_splits and not find_run_directory(directory):
        _warn_of_split_leakage(config, base_splits, key)
    return _resolve_tokenizer_settings(config, directory, key)


def _resolve_tokenizer_settings(config: Config, init_directory: Path, source: str) -> Config:
    """A larger vocab_size extends the base model's tokenizer. Refuse any other setting for training
    one, unless the base's was trained with it.
    """
    settings = config.tokenizer.model_dump(exclude_unset=True, exclude={"path", "eos_token"})
    if not settings or config.tokenizer.path:  # with a path, these keys do not apply
        return config
    vocab_size = load_tokenizer(init_directory).vocab_size
    actual = TokenizerConfig().model_copy(update={"vocab_size": vocab_size})
    for run in reversed(SavedRun.find_lineage(init_directory)):
        if run.config.tokenizer.extend:
            actual = actual.model_copy(
                update=run.config.tokenizer.model_dump(include=EXTENSION_KEYS)
            )
        elif not (run.config.model.init or run.config.tokenizer.path):  # it trained the tokenizer
            actual = run.config.tokenizer
    can_extend = not config.train.teacher
    # The base's own config may ask for more tokens than its text gave.
    extend = can_extend and vocab_size < settings.get("vocab_size", 0) != actual.vocab_size
    for key in sorted(settings.keys() - (EXTENSION_KEYS if extend else set())):
        value = getattr(config.tokenizer, key)
        if value != getattr(actual, key) and (key, value) != ("vocab_size", vocab_size):
            hint = f" To add tokens, set it above {vocab_size:,}."
            raise UserError(
                f"tokenizer.{key} is {settings[key]}, but the tokenizer comes from {source}, "
                f"with {vocab_size:,} tokens. Omit the key."
                f"{hint * (can_extend and key == 'vocab_size')}"
            )
    tokenizer = config.tokenizer.model_copy(update={"extend": extend})
    return config.model_copy(update={"tokenizer": tokenizer})


def _warn_of_split_leakage(config: Config, base_splits: dict[str, Any], key: str) -> None:
    """Outside its run directory, a model has only its settings to tell what it has trained on."""
    if (
        get_pivot_language(config) not in (None, base_splits.get("pivot"))
        or config.data.validation > base_splits["validation"]
        or config.test_fraction > base_splits["test"]
    ):
        log_message(
            f"warning: {key} did not hold out this run's validation and test splits. If it was "
            "trained on any of their text, the metrics will be inflated. To have that text left "
            f"out, set {key} to the model's run directory."
        )


def build_model_metadata(config: Config, corpus: Corpus) -> dict[str, Any]:
    """Return the training metadata for config.json. It contains no user text and no paths."""
    totals: dict[str, Counter[str]] = {}
    for entry in corpus.counts:
        counts = {key: entry[key] for key in ("read", *SPLITS)}
        totals.setdefault(entry["language"], Counter()).update(counts)
    splitting = config.data.model_dump(include=_SPLIT_KEYS) | {
        "pivot": get_pivot_language(config),
        "test": config.test_fraction,
    }
    data = {
        "counts": [{"language": language, **counts} for language, counts in totals.items()],
        "splitting": splitting,
    }
    template = {"prompt_template": config.template.model_dump()} if config.template else {}
    return template | {"training_data": data}
