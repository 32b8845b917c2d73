"""Before a run relies on a device, check on a tiny model that it trains as the CPU does in fp32."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from minillama import __version__, modeling
from minillama.architecture import build_probe, build_probe_configs
from minillama.atomic import compute_digest
from minillama.cache import get_kernel_directory
from minillama.config import TrainConfig
from minillama.console import log_message
from minillama.data.batching import Batch
from minillama.device import Cpu, Device
from minillama.distributed import SINGLE_PROCESS, ProcessGroup
from minillama.errors import UserError, is_out_of_memory
from minillama.training.trainer import StepInput, Trainer

_STEP_COUNT = 4  # one in eager mode, then a graph's capture and its replays
_SHAPE = {"num_layers": 2, "num_heads": 2, "hidden_dim": 64, "ffn_dim": 64, "max_seq_len": 64}
_TOLERANCES = {"fp32": 0.01, "fp16": 0.03, "bf16": 0.05}  # relative; that of fp32 allows TF32


def verify_device(
    device: Device,
    settings: TrainConfig,
    added_arguments: Mapping[str, Any],
    group: ProcessGroup = SINGLE_PROCESS,
) -> Device:
    """Return `device`, or its fastest fallback that passes on every rank. A pass is remembered."""
    if (device.kind, device.precision, device.captures_graphs) == ("cpu", "fp32", False):
        return device  # the reference itself

    def find_variant() -> int:
        key: list[object] = [
            __version__,
            device.describe_compile_target(),
            inspect.getsource(modeling),
        ]
        key += [settings.optimizer, settings.activation_checkpointing, repr(added_arguments)]
        marker = get_kernel_directory() / "verified-devices" / compute_digest(key)
        with suppress(OSError):
            if marker.exists():
                return 0
        for index, variant in enumerate(list_variants(device)):
            if fault := find_fault(variant, settings, added_arguments):
                log_message(f"note: not using {describe_variant(variant)}, because {fault}")
                continue
            if index == 0:
                with suppress(OSError):  # without a writable cache, each run checks again
                    marker.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()
            return index
        raise UserError(
            f"{device.kind} does not train a test model correctly: {fault}\n"
            "Set run.device=cpu. For a bug report, run: minillama doctor"
        )

    return _get_variant(device, max(group.gather(find_variant)))


def _get_variant(device: Device, index: int) -> Device:
    return next(islice(list_variants(device), index, None))


def list_variants(device: Device) -> Iterator[Device]:
    """Yield `device`, and then copies that give up one more optimisation each.

    Take only those that are needed: on a TPU, creating the fp32 copy affects the whole process.
    """
    yield device
    if device.captures_graphs:
        device = copy.copy(device)
        device.captures_graphs = False
        yield device
    if device.precision != "fp32":
        device = copy.copy(device)
        device.set_precision("fp32")
        yield device
    if device.fused_adamw:
        device = copy.copy(device)
        device.fused_adamw = False
        yield device


def describe_variant(device: Device) -> str:
    options = {"CUDA graphs": device.captures_graphs, "fused AdamW": device.fused_adamw}
    names = " and ".join(name for name, is_used in options.items() if is_used)
    return f"{device.kind} in {device.precision}{f' with {names}' if names else ''}"


def find_fault(
    device: Device, settings: TrainConfig, added_arguments: Mapping[str, Any]
) -> str | None:
    """Return how `device` trains a tiny model wrongly, or None."""
    train = partial(_train_probe, settings, added_arguments)
    try:
        expected = train(Cpu("fp32"))
    except Exception:  # an edited model may need its configured shape
        return "no test model can be built" if device.captures_graphs else None
    try:
        error = _measure_error(train(device), expected)
        # Each device has its own random numbers, so an edit that draws some cannot be compared.
        is_close = error <= _TOLERANCES[device.precision]
        if not is_close and np.array_equal(train(Cpu("fp32"), first_seed=_STEP_COUNT), expected):
            return f"its losses or gradients differ from the CPU's in fp32 by {error:.1%}"
        if device.captures_graphs:
            eager_device = _get_variant(device, 1)
            error = _measure_error(train(device, dropout=0.1), train(eager_device, dropout=0.1))
            if not error <= _TOLERANCES[device.precision]:
                return f"with dropout, its results differ from those of eager mode by {error:.1%}"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"a test model fails with {error!r:.300}"
    return None


def build_probe_trainer(
    settings: TrainConfig, added_arguments: Mapping[str, Any], device: Device, dropout: float = 0
) -> tuple[Trainer, Batch]:
    """Return a tiny model's trainer, and a batch of packed examples."""
    config: dict[str, Any] = (
        build_probe_configs(max_seq_len=1)["long"] | _SHAPE | {"dropout": dropout}
    )
    kept = settings.model_dump(include={"optimizer", "activation_checkpointing"})
    trainer = Trainer(build_probe({**config, **added_arguments}), TrainConfig(**kept), device)
    trainer.loss_scaler.scale = 1.0
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=(2, 2, 64))
    return trainer, Batch(ids[0], ids[1], np.arange(64) // np.array([[24], [40]]))


def _train_probe(
    settings: TrainConfig,
    added_arguments: Mapping[str, Any],
    device: Device,
    dropout: float = 0,
    first_seed: int = 0,
) -> np.ndarray:
    """Return each step's loss and gradient norm. A batch repeats, so a wrong update shows too."""
    with device.preserve_rng():
        trainer, packed = build_probe_trainer(settings, added_arguments, device, dropout)
        steps = [
            StepInput(batch, 1e-3 * (index + 1), first_seed + index)
            for index, batch in enumerate([packed] * _STEP_COUNT + [packed._replace(segments=None)])
        ]
        return np.array([(result.loss, result.grad_norm) for result in trainer.train(steps)])


def _measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual / expected - 1).max())
