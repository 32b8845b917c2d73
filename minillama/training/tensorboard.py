"""Mirror a run's settings and log entries to TensorBoard."""

import json
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minillama.atomic import atomic_write, compute_digest
from minillama.errors import import_extra
from minillama.evaluation.public_settings import flatten_settings, redact_setting

_HPARAMS_FILE = "events.out.tfevents.0.hparams"  # TensorBoard reads event files in name order


@contextmanager
def open_tensorboard_log(
    directory: Path, step: int, settings: Mapping[str, Any] | None = None
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a callback. Events that an earlier process logged after `step` are purged.

    `settings` is `config.model_dump()`. `step` is -1 to purge step 0 too.
    """
    module = import_extra("torch.utils.tensorboard", "tensorboard")
    with module.SummaryWriter(directory, purge_step=step + 1, flush_secs=10) as writer:
        if settings:
            public = {
                key: redact_setting(key, value)
                for key, value in flatten_settings(settings).items()
                if value is not None
            }
            _write_hparams(directory, public)
            text = "\n".join(f"{key} = {_format_json(value)}" for key, value in public.items())
            writer.add_text("settings", _format_literal_block(text), max(0, step))
        sample_numbers: dict[str, int] = {}

        def log_entry(entry: dict[str, Any]) -> None:
            if "text" in entry:
                number = sample_numbers.setdefault(entry["prompt"], len(sample_numbers) + 1)
                text = _format_literal_block(entry["prompt"] + entry["text"])
                writer.add_text(f"sample/{number}", text, entry["step"])
            by_source = {f"val_loss/{k}": v for k, v in entry.get("val_loss_by_source", {}).items()}
            for name, value in (entry | by_source).items():
                if isinstance(value, float):
                    writer.add_scalar(name, value, entry["step"])

        yield log_entry


def _write_hparams(directory: Path, settings: Mapping[str, Any]) -> None:
    """Replace the run's hyperparameters. The HParams tab shows them with every scalar's last value.

    They have their own event file, because TensorBoard keeps the first that it reads for a run, and
    a resumed run's may differ. SummaryWriter.add_hparams would also create a second run.
    """
    events, hparams, records = (
        import_extra(f"tensorboard.{name}", "tensorboard")
        for name in (
            "compat.proto.event_pb2",
            "plugins.hparams.summary_v2",
            "summary.writer.record_writer",
        )
    )
    values = {k: _format_json(v) if isinstance(v, list | dict) else v for k, v in settings.items()}
    run_directory = directory.resolve().parent
    # TensorBoard merges the runs that have the same trial_id.
    trial_id = f"{run_directory.name}-{compute_digest(str(run_directory))[:4]}"
    event = events.Event(wall_time=time.time(), summary=hparams.hparams_pb(values, trial_id))
    with atomic_write(directory / _HPARAMS_FILE) as path, path.open("wb") as file:
        records.RecordWriter(file).write(event.SerializeToString())


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_literal_block(text: str) -> str:
    """TensorBoard renders Markdown, in which an indented block is literal text."""
    return textwrap.indent("\n".join(text.splitlines()), "    ")
