"""What the report reads from a run directory, of any release, finished or in progress."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open

from minillama.config import Config
from minillama.console import log_message
from minillama.data.summary import SUMMARY_FILE
from minillama.errors import UserError
from minillama.formats.locate import list_checkpoints
from minillama.formats.model_config import read_json_object, read_record
from minillama.formats.run_files import (
    METRICS_FILE,
    RECORD_FILE,
    SAMPLES_FILE,
    SCORES_FILE,
    read_log,
)

type Axis = Literal["step", "tokens", "elapsed_seconds"]


class RunHistory:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.record = path, name, read_record(path / RECORD_FILE)
        self.summary, self.scores = (
            read_json_object(file) if file.exists() else {}
            for file in (path / SUMMARY_FILE, path / SCORES_FILE)
        )
        self.parameters: int | None = None
        self.architecture: str | None = None
        model_state = self._read_saved_model()

        entries = read_log(path / METRICS_FILE)
        _fill_token_counts(entries)
        last = entries[-1] if entries else {"step": 0, "tokens": 0}
        self.step, self.tokens = last["step"], last.get("tokens")
        # A run that an older release started has no record of its first steps' duration.
        is_timed = all("elapsed_seconds" in entry for entry in entries)
        self.elapsed_seconds = last.get("elapsed_seconds") if is_timed else None
        # model/ may be from a step that a continuation has removed from the log.
        validations = [e for e in (*entries, model_state) if e.get("val_bits_per_byte") is not None]
        self.best = min(validations, key=lambda entry: entry["val_bits_per_byte"], default={})
        keys = set[str]().union(*entries) - {"val_loss_by_source"}
        keys -= set() if is_timed else {"elapsed_seconds"}
        self._columns = {key: _build_column(entries, key) for key in keys}

    @property
    def state(self) -> str:
        if not self.record["finished"]:
            return "not finished"
        is_early = self.record["config"]["train"]["patience"] and (
            self.step < self.record["plan"]["steps"]
        )
        return "stopped early" if is_early else "finished"

    def get_series(self, key: str, axis: Axis = "step") -> np.ndarray:
        """Return the points (n, 2) at which both `axis` and the metric `key` were logged."""
        if not {key, axis} <= self._columns.keys():
            return np.zeros((0, 2))
        points = np.stack([self._columns[axis], self._columns[key]], axis=1)
        return points[np.isfinite(points).all(axis=1)]

    def read_public_samples(self) -> list[dict[str, Any]]:
        """Return the samples, except those of held-out prompts, which fine-tuning uses by default.

        samples.prompts can change on resume, so each entry is checked.
        """
        samples = read_log(self.path / SAMPLES_FILE)
        config = Config.model_validate(self.record["config"])
        if (template := config.template) is None:
            return samples
        prompts = {
            template.format_prompt(prompt, *template.directions[:1])
            for prompt in config.samples.prompts or ()
        }
        return [sample for sample in samples if sample["prompt"] in prompts]

    def _read_saved_model(self) -> dict[str, Any]:
        """Set `parameters` and `architecture`, and return the training state of a saved model."""
        for directory in (self.path / "model", *reversed(list_checkpoints(self.path))):
            # The user may have deleted the weights, and training prunes checkpoints at any time.
            with suppress(OSError, SafetensorError, UserError):
                config = read_json_object(directory / "config.json")
                with safe_open(directory / "model.safetensors", "numpy") as file:
                    shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
                self.parameters, self.architecture = sum(map(math.prod, shapes)), "llama"
                if config.get("model_type") != "llama":
                    digest = hashlib.sha256((directory / "modeling.py").read_bytes()).hexdigest()
                    self.architecture = f"edited-{digest[:6]}"
                return config.get("training_state", {})
        return {}


def read_runs(directories: Sequence[str | os.PathLike[str]]) -> list[RunHistory]:
    """Read each run once. Other entries that `runs/*` matches are skipped, with a note."""
    paths = [Path(directory).expanduser() for directory in directories]
    others = [path for path in paths if not (path / RECORD_FILE).is_file()]
    for path in others:
        if not path.exists() or len(others) == len(paths):
            raise UserError(f"{path} is not a run that has started training: no {RECORD_FILE}")
    if others:
        log_message(f"note: skipping {', '.join(map(str, others))}: no {RECORD_FILE}")
    runs = {path.resolve(): path for path in paths if path not in others}
    return list(map(RunHistory, runs.values(), _name_runs(list(runs))))


def _name_runs(paths: Sequence[Path]) -> list[str]:
    """Return the directory names. Equal names get the nearest ancestor that distinguishes them."""
    paths_by_name, names, home = defaultdict(list), {}, Path.home().resolve()
    for path in paths:
        paths_by_name[path.name].append(path)
    for name, duplicates in paths_by_name.items():
        ancestors = [["~" if p == home else p.name for p in path.parents] for path in duplicates]
        prefixes = next(
            (level for level in zip(*ancestors, strict=False) if len(set(level)) == len(level)),
            tuple(map(str, range(1, len(duplicates) + 1))),
        )
        for path, prefix in zip(duplicates, prefixes, strict=True):
            names[path] = f"{prefix}/{name}" if len(duplicates) > 1 else name
    return [names[path] for path in paths]


def _fill_token_counts(entries: Sequence[dict[str, Any]]) -> None:
    """Estimate `tokens` for the validation entries of older releases, which lack it."""
    reference = next((entry for entry in entries if entry.get("tokens")), None)
    for entry in entries:
        if entry.get("tokens"):
            reference = entry
        elif reference and "tokens" not in entry:
            entry["tokens"] = reference["tokens"] * entry["step"] // reference["step"]


def _build_column(entries: Iterable[dict[str, Any]], key: str) -> np.ndarray:
    values = (entry.get(key) for entry in entries)
    return np.array([value if type(value) in (int, float) else np.nan for value in values], float)
