"""A run's held-out split, without the text that any of the models being compared has trained on."""

from collections.abc import Sequence
from pathlib import Path

from minillama.console import log_message
from minillama.data.corpus import Part, encode_splits
from minillama.data.overlap import TextIndex
from minillama.data.saved_run import SavedRun
from minillama.data.text_edits import (
    TextEdits,
    count_edited_bytes,
    find_edits,
    list_text_files,
    merge_edits,
    write_edited_text,
)
from minillama.formats.model_config import read_model_config
from minillama.tokenizer import Tokenizer


class HeldOutSplit:
    def __init__(
        self,
        run: SavedRun,
        split: str | None,  # None: test, or validation if there is no test split
        model_directories: Sequence[Path],
        temporary_directory: Path,
    ) -> None:
        self.run, self._temporary_directory = run, temporary_directory
        # Examples longer than the context are dropped, so every model gets the same context.
        lengths = [read_model_config(directory)["max_seq_len"] for directory in model_directories]
        model = {"max_seq_len": min(run.config.model.max_seq_len, *lengths)}
        self.config = run.config.model_copy(
            update={
                "model": run.config.model.model_copy(update=model),
                "data": run.config.data.model_copy(update={"cache_dir": str(temporary_directory)}),
            }
        )
        sizes = {
            name: sum(
                path.stat().st_size for path in list_text_files(run.held_out_directory, [name])
            )
            for name in ([split] if split else ["test", "validation"])
        }
        self.split = next(filter(sizes.get, sizes), "")
        self._byte_count = sizes.get(self.split, 0)
        self._excluded_models: dict[Path, str] = {}  # to the run that has trained on all of it
        self._edits = self._find_trained_text(model_directories) if self.split else {}

    @property
    def is_whole(self) -> bool:
        return not self._edits

    def _find_trained_text(self, model_directories: Sequence[Path]) -> TextEdits:
        """The models that have a score share one text, so that their scores are comparable."""
        run, text_directory = self.run, self.run.held_out_directory
        index = TextIndex.build(list_text_files(text_directory, [self.split]))
        # A run has already left out what its base models trained on, unless it predates format 5.
        checked = [run] if run.record["text_edits"] is None else SavedRun.find_lineage(run.path)
        edits_by_run: dict[Path, TextEdits] = {other.path: {} for other in checked}
        all_edits: TextEdits = {}
        for directory in model_directories:
            edits, names = all_edits, []
            for other in SavedRun.find_lineage(directory):
                if other.path not in edits_by_run and not other.has_same_text(run):
                    found = index.select_found(other.list_files(["train"]))
                    edits_by_run[other.path] = find_edits(
                        text_directory, self.config, self.split, found
                    )
                if edits_by_run.get(other.path):
                    edits = merge_edits([edits, edits_by_run[other.path]])
                    names.append(other.name)
            if count_edited_bytes(edits) == self._byte_count:
                self._excluded_models[directory] = " or ".join(names)
            elif edits != all_edits:
                log_message(
                    f"note: {count_edited_bytes(edits) / self._byte_count:.1%} of the {self.split} "
                    f"split is left out of every score, because {' or '.join(names)} trained on it"
                )
                all_edits = edits
        return all_edits

    def encode_parts(self, model_directory: Path, tokenizer: Tokenizer) -> list[Part]:
        if model_directory in self._excluded_models:
            return []
        text_directory = self._temporary_directory / "held-out"
        if not text_directory.exists():
            write_edited_text(text_directory, self.run.held_out_directory, self._edits)
        parts = encode_splits(text_directory, tokenizer, self.config, [self.split])[self.split]
        return [part for part in parts if len(part.ids)]

    def explain_missing_score(self, model_directory: Path) -> str:
        name = f"the {self.split} split of {self.run.name}"
        if trained_runs := self._excluded_models.get(model_directory):
            return f"no held-out score: {trained_runs} has trained on all that is left of {name}"
        return f"no held-out score: no example in {name} fits in the context"
