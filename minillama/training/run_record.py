"""The schema of run.json: the resolved settings and the data digests that identify a run."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from minillama.config import Config
from minillama.console import log_message
from minillama.data.clean_text import TEXT_VERSION
from minillama.data.corpus import Corpus
from minillama.data.text_edits import TextEdits
from minillama.formats.migrations import FORMAT_VERSION
from minillama.training.plan import Plan
from minillama.training.resuming import refuse_changes


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    config: Config
    plan: Plan
    token_digests: dict[str, str]  # by source
    file_digests: dict[str, dict[str, str]]  # by source, then by file name
    started_in: str  # the working directory, relative to the run directory
    working_directory: str | None  # the same, as an absolute path
    text_version: int = TEXT_VERSION  # of the readers that gave the text
    text_key: str | None  # of the clean text in the cache
    text_edits: TextEdits | None  # made for model.init; None: of a release that made none
    validation_digest: str | None  # equal for runs whose validation scores are comparable
    base_model: dict[str, Any]  # for the model card
    teacher_checksums: list[list[int]]  # of each teacher's weight files
    finished: bool = False

    @classmethod
    def create(cls, config: Config, plan: Plan, corpus: Corpus, **fields: Any) -> Self:
        try:
            started_in = os.path.relpath(Path.cwd(), Path(config.run.dir).resolve())
        except ValueError:  # on different Windows drives
            started_in = str(Path.cwd())
        return cls(
            # The plan has the totals from now on.
            config=config.model_copy(
                update={"train": config.train.model_copy(update={"timing": None})}
            ),
            plan=plan,
            token_digests=corpus.compute_digests(),
            file_digests=corpus.text.file_digests,
            started_in=started_in,
            working_directory=str(Path.cwd()),
            text_key=corpus.text.key,
            **fields,
        )

    def check_global_batch_size(self, config: Config, world_size: int) -> None:
        """Refuse a config that changes the global batch size. The number of ranks never does."""
        recorded, per_rank = self.plan.global_batch_size, config.train.sequences_per_rank
        requested = config.train.compute_global_batch_size(world_size)
        if requested == recorded:
            return
        if per_rank != self.config.train.sequences_per_rank or recorded < world_size:
            change = f"was {recorded}, and is now {requested}"
            refuse_changes(config, [f"train.batch_size x train.accumulation x ranks {change}"])
        log_message(
            f"note: the run keeps its global batch size of {recorded:,} on any number of ranks"
        )
