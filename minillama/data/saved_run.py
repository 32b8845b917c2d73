"""The text that a saved run held out and trained on, and what later runs inherit of it."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from minillama.cache import DEFAULT_DIRECTORY_NAME
from minillama.config import Config
from minillama.console import log_message
from minillama.data.clean_text import TEXT_VERSION, CleanText, prepare_recorded_text
from minillama.data.corpus import apply_text_edits
from minillama.data.earlier_text import find_cached_corpus
from minillama.data.text_edits import (
    HELD_OUT_SPLITS,
    TextEdits,
    count_edited_bytes,
    keep_earlier_splits,
    list_text_files,
    merge_edits,
)
from minillama.errors import UserError
from minillama.formats.locate import find_model, find_run_directory
from minillama.formats.model_config import load_tokenizer, read_record
from minillama.formats.run_files import RECORD_FILE
from minillama.formats.run_paths import HELD_OUT_DIRECTORY, find_working_directory


class SavedRun:
    def __init__(self, path: Path) -> None:
        self.path, self.record = path.resolve(), read_record(path / RECORD_FILE)
        self.name = str(path)
        self.config = Config.model_validate(self.record["config"])
        self.working_directory = find_working_directory(self.path, self.record)

    @classmethod
    def find_lineage(cls, model_directory: Path) -> list[Self]:
        """Return the run that saved a model, then the one that it started from, and so on."""
        runs: list[Self] = []
        path: Path | None = find_run_directory(model_directory) or model_directory
        while path and (path / RECORD_FILE).exists():
            if path.resolve() in [run.path for run in runs]:
                break
            runs.append(run := cls(path))
            init = run.config.model.init and run.working_directory / run.config.model.init
            path = (find_run_directory(init) or init) if init else None
        return runs

    def has_same_text(self, other: Self) -> bool:
        keys = ("text_key", "text_edits")
        return all(self.record[key] == other.record[key] is not None for key in keys)

    @property
    def located_config(self) -> Config:
        """The config, with the run directory and the cache that the run has now."""
        cache_dir = self.config.data.cache_dir or self.path.parent / DEFAULT_DIRECTORY_NAME
        data = self.config.data.model_copy(
            update={"cache_dir": str(self.working_directory / cache_dir)}
        )
        run = self.config.run.model_copy(update={"dir": str(self.path)})
        return self.config.model_copy(update={"data": data, "run": run})

    @cached_property
    def text_directory(self) -> Path:
        """All splits: from the cache, or else from the source files, which must be unchanged."""
        config = self.located_config
        if self.record["text_version"] < TEXT_VERSION:
            tokenizer = load_tokenizer(find_model(self.path))
            if corpus := find_cached_corpus(config, self.record, tokenizer):
                return corpus.text.directory
        with contextlib.chdir(self.working_directory):
            try:
                text = prepare_recorded_text(
                    config, self.record["text_key"], self.record["file_digests"]
                )
            except UserError as error:
                raise UserError(f"the text of {self.name} is not available: {error}") from None
        return apply_text_edits(config, text, self.record["text_edits"] or {}).directory

    @property
    def held_out_directory(self) -> Path:
        """Runs of format 4 and earlier kept no copy."""
        saved = self.path / HELD_OUT_DIRECTORY
        return saved if saved.is_dir() else self.text_directory

    def list_files(self, splits: Sequence[str]) -> list[Path]:
        """Return no files, with a warning, if the text can no longer be found."""
        try:
            directory = self.text_directory if "train" in splits else self.held_out_directory
        except (UserError, OSError) as error:
            if "train" in splits:
                log_message(f"warning: cannot check what {self.name} has trained on: {error}")
            return []
        return list_text_files(directory, splits)


def inherit_splits(text: CleanText, config: Config, base_runs: Iterable[SavedRun]) -> TextEdits:
    """Return the edits after which no score includes text that one of `base_runs` trained on, and
    what they held out is still held out.
    """
    runs = [r for r in base_runs if r.record["text_key"] != text.key or r.record["text_edits"]]
    if not runs:
        return {}
    held_out = {
        split: [path for run in runs for path in run.list_files([split])]
        for split in HELD_OUT_SPLITS
    }
    trained = {run.name: run.list_files(["train"]) for run in runs}
    deletions, removed = keep_earlier_splits(text.directory, config, held_out, trained)
    if deleted := merge_edits(deletions.values()):
        own_files = list_text_files(text.directory, HELD_OUT_SPLITS)
        share = count_edited_bytes(deleted) / sum(path.stat().st_size for path in own_files)
        has_moves = any(split for edits in removed.values() for *_, split in edits)
        outcome = "it is left out" if share < 1 or has_moves else "this run has no held-out score"
        log_message(
            f"note: {' or '.join(filter(deletions.get, deletions))} has trained on {share:.1%} of "
            f"the text that this run would hold out, so {outcome}"
        )
    if removed:
        log_message(
            f"note: {count_edited_bytes(removed):,} bytes are kept out of training, because "
            "model.init held them out. To train on all text, set data.validation=0."
        )
    return merge_edits([deleted, removed])
