"""From a RunStart to its data, its precision and its model, for `train` and `--dry-run`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from minillama.config import Config, get_added_arguments
from minillama.config_loading import add_argument_defaults
from minillama.data.batching import Mixture
from minillama.data.corpus import Corpus
from minillama.device import Device, select_device
from minillama.distributed import ProcessGroup
from minillama.errors import UserError, is_out_of_memory
from minillama.formats.model_directory import load_initial_model, load_model
from minillama.formats.weight_headers import EMBEDDING
from minillama.modeling import TextGenerationModel, validate_heads
from minillama.training.auto_config import choose_model_shape
from minillama.training.initialization import initialize_from_bigrams
from minillama.training.lineage import WEIGHT_SHAPE_KEYS
from minillama.training.lora import add_adapters, restore_adapters
from minillama.training.new_tokens import initialize_new_tokens
from minillama.training.plan import SavedPlan
from minillama.training.preparation import PreparedData, RunStart, prepare_data
from minillama.training.pruning import prune_model
from minillama.training.run_record import RunRecord
from minillama.training.steps import StepBuilder
from minillama.training.trainer import Trainer


def validate_model_arguments(start: RunStart) -> RunStart:
    """These checks need torch. They precede data preparation, which can take hours."""
    config = add_argument_defaults(start.config)
    model = config.model
    if start.is_automatic:  # any size shows whether the given keys leave a valid shape
        model = model.model_copy(update=choose_model_shape(model, block_parameters=1))
    for name, argument in get_added_arguments().items():
        if argument.default is argument.empty and name not in model.added_arguments:
            raise UserError(f"model.{name}: required, as TextGenerationModel gives it no default")
    try:
        validate_heads(model.hidden_dim, model.num_heads, model.num_kv_heads)
    except ValueError as error:
        raise UserError(f"model: {error}") from None
    return start._replace(config=config)


def read_saved_plan(start: RunStart, world_size: int) -> SavedPlan | None:
    """Return a resumed run's plan. Refuse a config that changes its global batch size."""
    if start.record is None:
        return None
    record = RunRecord.model_validate(start.record)
    record.check_global_batch_size(start.config, world_size)
    state = start.checkpoint and start.checkpoint.state
    progress = (state.step, state.elapsed_seconds or 0) if state else (0, 0)
    return SavedPlan(record.plan, record.config.train, *progress)


def restore_precision(device: Device, config: Config, saved: SavedPlan | None) -> Device:
    """Apply an inherited run.precision, or what "auto" resolved to on this kind of device."""
    if saved is None:
        return device
    precision: str = config.run.precision
    same_device = precision == "auto" and saved.plan.device == device.kind
    if same_device and saved.plan.precision in device.get_native_precisions():
        precision = saved.plan.precision
    return device if precision == device.precision else select_device(config.run.device, precision)


def prepare_on_all_ranks(
    start: RunStart, device: Device, group: ProcessGroup
) -> tuple[RunStart, PreparedData]:
    """Prepare on each node's local rank 0. The other ranks then read the result from the cache."""
    prepared: list[PreparedData] = []
    text_edits = None
    # Only rank 0 can read the base model's run, and only one rank's speed may choose the settings.
    if start.is_automatic or ((start.weights_directory or start.teachers) and not start.record):
        measure_flops = partial(device.measure_training_flops, group.size)
        group.run_on_main(lambda: prepared.append(prepare_data(start, None, measure_flops)))
        text_edits, config = group.run_on_main(lambda: (prepared[0].text_edits, prepared[0].config))
        start = start._replace(config=config, is_automatic=False)

    def prepare_digests() -> list[str]:
        if not prepared:
            prepared.append(prepare_data(start, text_edits))
        return list(map(prepared[0].corpus.compute_digest, start.config.sources))

    group.gather(prepare_digests if group.is_local_main else list)
    digests = group.gather(prepare_digests)
    if mismatched := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise UserError(
            f"rank {mismatched[0]} has different data from rank 0: give every node the same files"
        )
    return start, prepared[0]


def build_model(
    start: RunStart, corpus: Corpus, mixture: Mixture, group: ProcessGroup
) -> TextGenerationModel:
    """Load or initialise the weights on rank 0. The Trainer broadcasts them to the other ranks."""
    arguments, loaded = start.config.model.arguments, []
    changes = {key: value for key, value in arguments.items() if key not in WEIGHT_SHAPE_KEYS}

    def load_base(directory: Path) -> TextGenerationModel:
        assert start.tokenizer
        base = load_initial_model(directory, **changes)
        initialize_new_tokens(base, start.tokenizer, corpus.tokenizer)
        return prune_model(base, arguments, mixture) if start.config.model.prune else base

    with torch.random.fork_rng(devices=[]):
        # The CPU's generator gives the same initial weights on every device.
        torch.default_generator.manual_seed(start.config.run.seed)
        if (directory := start.weights_directory) and start.checkpoint:
            group.run_on_main(lambda: loaded.append(load_model(directory, **changes)[0]))
        elif directory:
            group.run_on_main(lambda: loaded.append(load_base(directory)))
        vocab_size = max(start.vocab_size, corpus.tokenizer.vocab_size)
        model = loaded[0] if loaded else TextGenerationModel(vocab_size=vocab_size, **arguments)
        if not directory and start.config.train.first_weights == "bigrams" and group.is_main:
            initialize_from_bigrams(model, mixture, start.config.train.task == "translate")
        if rank := start.config.train.lora_rank:
            add_adapters(model, rank, group.run_on_main(lambda: _has_new_tokens(start, corpus)))
            if start.checkpoint:
                group.run_on_main(partial(restore_adapters, start.checkpoint.directory, model))
        return model


def load_teachers(start: RunStart, group: ProcessGroup) -> list[TextGenerationModel]:
    """As `build_model`. Their RoPE tables need only the training length."""
    teachers, seq_len = [], start.config.model.max_seq_len

    def load_teacher(directory: Path) -> dict[str, Any]:
        teachers.append(load_model(directory, max_seq_len=seq_len)[0])
        return teachers[-1].config

    with torch.random.fork_rng(devices=[]):
        for teacher in start.teachers:
            arguments = group.run_on_main(partial(load_teacher, teacher.directory))
            teachers += [] if group.is_main else [TextGenerationModel(**arguments)]
    return teachers


def start_trainer(
    start: RunStart, data: PreparedData, global_batch_size: int, device: Device, group: ProcessGroup
) -> StepBuilder:
    """Return the builder of the run's steps, which has its trainer."""
    start, corpus, mixture = start._replace(config=data.config), data.corpus, data.mixture
    model, teachers = build_model(start, corpus, mixture, group), load_teachers(start, group)
    trainer = Trainer(model, data.config.train, device, group, teachers)
    return StepBuilder(data.config, corpus, mixture, global_batch_size, trainer)


def _has_new_tokens(start: RunStart, corpus: Corpus) -> bool:
    """Whether the run has added tokens, or has given them a meaning by a new chat template."""
    if start.checkpoint:
        return start.checkpoint.has_optimizer_state(EMBEDDING)
    assert start.tokenizer
    base, tokenizer = start.tokenizer, corpus.tokenizer
    return (base.vocab_size, base.chat_template) != (tokenizer.vocab_size, tokenizer.chat_template)


@contextmanager
def explain_out_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        train, per_rank = config.train, config.train.sequences_per_rank
        if sizes := [size for size in range(1, train.batch_size // 2 + 1) if per_rank % size == 0]:
            overrides = f"train.batch_size={sizes[-1]} train.accumulation={per_rank // sizes[-1]}"
        elif not train.activation_checkpointing:
            overrides = "train.activation_checkpointing=true"
        else:
            raise UserError(
                "out of memory at train.batch_size = 1. Lower model.max_seq_len or the model size."
            ) from None
        raise UserError(
            f"out of memory. To continue with the same global batch size, add: {overrides}"
        ) from None
