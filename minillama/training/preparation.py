"""A run's config, tokenizer and data, resolved alike for `prepare`, `--dry-run` and `train`.

Nothing here imports torch, except to measure the device for a run of train.minutes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from minillama.atomic import write_json
from minillama.config import LENGTH_KEYS, Config
from minillama.config_loading import (
    ConfigSource,
    Overrides,
    Settings,
    load_config,
    load_run_config,
    read_settings,
)
from minillama.console import deduplicate_messages, log_message
from minillama.data.batching import Mixture
from minillama.data.clean_text import TEXT_VERSION, CleanText, prepare_text
from minillama.data.corpus import (
    Corpus,
    apply_text_edits,
    encode_corpus,
    prepare_counting_tokenizer,
    sample_example_lengths,
)
from minillama.data.datasets import build_training_mixture
from minillama.data.discovery import Source
from minillama.data.earlier_text import find_cached_corpus, has_recorded_files, restore_splits
from minillama.data.saved_run import SavedRun, inherit_splits
from minillama.data.summary import SUMMARY_FILE, summarise_data
from minillama.data.text_edits import TextEdits, can_apply_edits
from minillama.data.tokenization import load_configured_tokenizer
from minillama.data.vocabulary_extension import ExtensibleTokenizer
from minillama.errors import UserError
from minillama.formats.locate import find_checkpoint, find_model, find_run_directory
from minillama.formats.migrations import IncompatibleRecordError
from minillama.formats.model_config import read_model_config, read_record
from minillama.formats.run_files import RECORD_FILE
from minillama.formats.run_paths import find_working_directory, rebase_locations
from minillama.text_paths import DEFAULT_MINUTES, TextSettings
from minillama.tokenizer import Tokenizer
from minillama.training import auto_config
from minillama.training.checkpoints import Checkpoint, find_latest_checkpoint, open_checkpoint
from minillama.training.fine_tuning import choose_fine_tuning_settings, limit_sequence_length
from minillama.training.lineage import (
    inherit_data_settings,
    inherit_init_settings,
    load_init_tokenizer,
)
from minillama.training.resuming import (
    RunMismatchError,
    check_corpus,
    check_settings,
    inherit_recorded_settings,
    refuse_changes,
    resolve_derived_defaults,
)
from minillama.training.run_directory import RunDirectory
from minillama.training.teachers import Teacher, check_teachers, find_teachers


class RunStart(NamedTuple):
    """The state that a run starts from. Rank 0 resolves it, so no other rank reads its files."""

    config: Config
    record: dict[str, Any] | None = None  # the fields of the resumed run's RunRecord
    checkpoint: Checkpoint | None = None
    weights_directory: Path | None = None  # None: initialise new weights
    tokenizer: Tokenizer | None = None
    vocab_size: int = 0  # of those weights
    context: int = 0  # their max_seq_len
    teachers: Sequence[Teacher] = ()
    is_automatic: bool = False  # `prepare_data` is to choose the settings that `config` omits


class PreparedData(NamedTuple):
    corpus: Corpus
    mixture: Mixture
    summary: dict[str, Any]
    text_edits: TextEdits | None  # see RunRecord
    text_version: int
    config: Config  # with the automatic settings


def resolve_start(settings: Settings, read_only: bool) -> RunStart:
    """Resume the run in run.dir, or else the one in run.resume_from, or else start a new one."""
    run = load_run_config(settings)
    directory = RunDirectory(Path(run.dir))
    own_record: dict[str, Any] | None
    record: dict[str, Any] | None
    if checkpoint := find_latest_checkpoint(directory.path, read_only):
        own_record = record = _read_newest_record(checkpoint)
    else:
        own_record = record = _rebase_record(directory.path, directory.read_record())
    if run.resume_from and not checkpoint and not (own_record and own_record["finished"]):
        checkpoint = open_checkpoint(find_checkpoint(run.resume_from))
        record = _read_newest_record(checkpoint, follows_continuation=False)
    if record is None:
        return resolve_new_start(settings)
    same_directory = record is own_record
    config = inherit_recorded_settings(settings, Config(**record["config"]), same_directory)
    if own_record and not same_directory:
        check_settings(config, Config(**own_record["config"]))
    weights_directory = checkpoint.directory if checkpoint else _find_init_directory(config)
    start = RunStart(config, record, checkpoint)
    if not weights_directory and directory.model.exists():  # a later release may train another
        start = start._replace(tokenizer=load_init_tokenizer(directory.model, config))
    return _add_teachers(_add_weights(start, weights_directory), find_teachers(config))


def _read_newest_record(
    checkpoint: Checkpoint, follows_continuation: bool = True
) -> dict[str, Any]:
    """Prefer the run's run.json, which also has the paths, and any later continuation."""
    stored, run = checkpoint.state.run, find_run_directory(checkpoint.directory)
    try:
        record = run and _rebase_record(run, read_record(run / RECORD_FILE))
        is_reread = record and record["text_version"] > stored["text_version"]
        if not record or not (is_reread or record["token_digests"] == stored["token_digests"]):
            return stored
        unchanged = {
            "model": record["config"]["model"] | {"init": stored["config"]["model"]["init"]}
        }
        check_settings(Config(**record["config"] | unchanged), Config(**stored["config"]))
    except IncompatibleRecordError:
        raise
    except UserError:  # run.json is damaged, or is another run's
        return stored
    is_current = len(record["plan"]["continuations"]) >= len(stored["plan"]["continuations"])
    if follows_continuation and is_current:
        return record
    config, plan = record["config"] | {"train": stored["config"]["train"]}, stored["plan"]
    if record["plan"]["continuations"] == plan["continuations"] and record["plan"]["corrections"]:
        plan = record["plan"]  # with the corrections that followed the checkpoint
    return record | {"config": config, "plan": plan, "finished": False}


def _rebase_record(run: Path, record: dict[str, Any] | None) -> dict[str, Any] | None:
    if record is None:
        return None
    origin = find_working_directory(run, record)
    return record | {"config": rebase_locations(record["config"], origin)}


def resolve_new_start(settings: Settings) -> RunStart:
    config = load_config(settings)
    has_length = not config.train.model_fields_set.isdisjoint(LENGTH_KEYS)
    has_default_length = auto_config.is_fine_tuning(config) and config.template
    if isinstance(settings, TextSettings) and not (has_length or has_default_length):
        config = load_config(settings, {"train.minutes": DEFAULT_MINUTES})
    teachers, init_directory = find_teachers(config), _find_init_directory(config)
    contexts = [teacher.context for teacher in teachers]
    if init_directory:
        config = inherit_init_settings(config, init_directory)
        contexts.insert(0, read_model_config(init_directory)["max_seq_len"])
    elif teachers:
        config = inherit_data_settings(config, teachers[0].directory, "train.teacher")
    if contexts:
        config = limit_sequence_length(config, contexts[0], min(contexts) if teachers else None)
    start = RunStart(
        resolve_derived_defaults(config), is_automatic=auto_config.is_automatic(config)
    )
    return _add_teachers(_add_weights(start, init_directory), teachers)


def _find_init_directory(config: Config) -> Path | None:
    return find_model(config.model.init) if config.model.init else None


def _add_weights(start: RunStart, directory: Path | None) -> RunStart:
    if directory is None:
        return start
    tokenizer, shape = load_init_tokenizer(directory, start.config), read_model_config(directory)
    if start.config.tokenizer.extend and not start.checkpoint:
        tokenizer = ExtensibleTokenizer(*tokenizer.get_arguments())
    return start._replace(
        weights_directory=directory,
        tokenizer=tokenizer,
        vocab_size=shape["vocab_size"],
        context=shape["max_seq_len"],
    )


def _add_teachers(start: RunStart, teachers: list[Teacher]) -> RunStart:
    """A new student gets its teacher's tokenizer, and as many rows of embeddings."""
    if start.record and start.record["teacher_checksums"] != [t.checksums for t in teachers]:
        refuse_changes(start.config, ["train.teacher has other weights than when the run began"])
    if not teachers:
        return start
    tokenizer = start.tokenizer or load_configured_tokenizer(start.config) or teachers[0].tokenizer
    check_teachers(teachers, start.config, tokenizer)
    vocab_size = start.vocab_size or teachers[0].shape["vocab_size"]
    return start._replace(teachers=teachers, tokenizer=tokenizer, vocab_size=vocab_size)


def prepare_run(config: ConfigSource, overrides: Overrides = ()) -> PreparedData:
    """Fill the cache with the data that `train` would use. A started run keeps its own summary."""
    settings = read_settings(config, overrides)
    try:
        start = resolve_start(settings, read_only=True)
        prepared = prepare_data(start)
    except RunMismatchError as error:
        log_message(f"warning: preparing for a new run, because {error}")
        start = resolve_new_start(settings)
        prepared = prepare_data(start)
    if not (Path(start.config.run.dir) / RECORD_FILE).exists():
        write_json(Path(start.config.run.dir) / SUMMARY_FILE, prepared.summary)
    return prepared


@deduplicate_messages()
def prepare_data(
    start: RunStart,
    text_edits: TextEdits | None = None,
    measure_flops: Callable[[], float] | None = None,  # by default, of one device
) -> PreparedData:
    """`text_edits` are those that rank 0 has found, since only it can read the base model's run."""
    config, record = start.config, start.record
    tokenizer = start.tokenizer or load_configured_tokenizer(config)
    is_earlier = record and record["text_version"] < TEXT_VERSION
    if record and tokenizer and is_earlier and has_recorded_files(config, record):
        return _prepare_earlier_run(config, record, tokenizer)

    config, text = _choose_data_settings(config) if start.is_automatic else (config, None)
    tokenizer = prepare_counting_tokenizer(config, tokenizer)
    text = text or prepare_text(config, tokenizer, record["file_digests"] if record else {})
    if record:
        text_edits = record["text_edits"]
        if text_edits and not can_apply_edits(text.directory, text_edits):
            text_edits = None  # the text has changed, which check_corpus reports
    elif text_edits is None:
        # What a teacher has trained on reaches its student too.
        directories = filter(
            None, [start.weights_directory, *(t.directory for t in start.teachers)]
        )
        runs = {run.path: run for path in directories for run in SavedRun.find_lineage(path)}
        text_edits = inherit_splits(text, config, runs.values())
    text = apply_text_edits(config, text, text_edits or {})
    is_fine_tuning = bool(start.weights_directory) and auto_config.is_fine_tuning(config)
    may_choose_length = start.is_automatic and config.template and not is_fine_tuning
    if may_choose_length and (lengths := sample_example_lengths(config, text, tokenizer)):
        config = auto_config.choose_example_length(config, lengths)
    corpus = encode_corpus(config, text, tokenizer)
    if record:
        check_corpus(config, corpus, record)
    if start.is_automatic:
        flops = (measure_flops or partial(_measure_flops, config))() if config.train.minutes else 0
        teacher_shapes = [teacher.shape for teacher in start.teachers]
        if (base := start.weights_directory) and is_fine_tuning:
            config = choose_fine_tuning_settings(
                config, corpus, base, start.context, flops, teacher_shapes
            )
        else:
            sizes = corpus.count_tokens("train"), corpus.tokenizer.vocab_size
            config = auto_config.choose_training_settings(config, *sizes, flops, teacher_shapes)
    return _complete_data(config, corpus, text_edits, TEXT_VERSION)


def _choose_data_settings(config: Config) -> tuple[Config, CleanText | None]:
    """Also return the clean text that was measured, unless the choices change it."""
    if config.train.minutes:
        file_sizes = {name: Source(name, config).num_bytes for name in config.sources}
        config = auto_config.limit_sources(config, file_sizes)
    if auto_config.is_fine_tuning(config) and config.train.task in ("pretrain", "translate"):
        return config, None
    text = prepare_text(config)
    chosen = auto_config.choose_data_settings(config, text.count_bytes())
    has_limit = any(source.max_tokens for source in config.sources.values())
    return chosen, None if has_limit or chosen.data != config.data else text


def _measure_flops(config: Config) -> float:
    from minillama.device import select_device

    return select_device(config.run.device, config.run.precision).measure_training_flops()


def _prepare_earlier_run(
    config: Config, record: dict[str, Any], tokenizer: Tokenizer
) -> PreparedData:
    """The files are unchanged, but this release may read them otherwise, or find more."""
    if corpus := find_cached_corpus(config, record, tokenizer):
        return _complete_data(config, corpus, record["text_edits"], record["text_version"])
    text = prepare_text(config, tokenizer, record["file_digests"])
    corpus = encode_corpus(config, text, tokenizer)
    if corpus.compute_digests() == record["token_digests"]:
        return _complete_data(config, corpus, record["text_edits"], TEXT_VERSION)
    text_edits = restore_splits(text, config, record)
    log_message(
        "note: this release reads the run's files otherwise than the one that began it, and the "
        "cache no longer has the earlier text. The run goes on from its checkpoint on the text as "
        "it is now read, so not bit for bit. Its held-out text stays held out."
    )
    corpus = encode_corpus(config, apply_text_edits(config, text, text_edits), tokenizer)
    return _complete_data(config, corpus, text_edits or None, TEXT_VERSION)


def _complete_data(
    config: Config, corpus: Corpus, text_edits: TextEdits | None, text_version: int
) -> PreparedData:
    mixture = build_training_mixture(corpus, config)
    return PreparedData(
        corpus, mixture, summarise_data(corpus, mixture), text_edits, text_version, config
    )
