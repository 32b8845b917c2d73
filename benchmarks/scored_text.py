"""Set text aside before any trainer sees it, and time a whole command that trains on the rest."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import minillama
from minillama.config_loading import load_config
from minillama.data.clean_text import prepare_text
from minillama.data.splitting import get_text_path
from minillama.data.tokenization import read_documents
from minillama.evaluation.text_file import score_text_file

ROOT = Path(__file__).parent.parent
_MAX_SCORED_BYTES = 200_000


class SplitText(NamedTuple):
    training_directory: Path
    scored_file: Path


class Result(NamedTuple):
    bits_per_byte: float
    seconds: float
    config_file: Path


def set_text_aside(paths: Sequence[str], directory: Path, max_bytes: float | None) -> SplitText:
    """Write the clean text of `paths` as plain files: up to `max_bytes` of it to train on, and
    passages from all over it to score.
    """

    def split_text(fraction: float) -> list[list[str]]:
        overrides = {"data.validation": fraction, "data.cache_dir": directory / "cache"}
        text = prepare_text(load_config(paths, overrides))
        files = [get_text_path(text.directory, 0, 0, split) for split in ("train", "validation")]
        return [list(read_documents(file)) for file in files]

    total_bytes = sum(len(document.encode()) for document in split_text(0)[0])
    training, scored = split_text(min(0.1, _MAX_SCORED_BYTES / total_bytes))
    split = SplitText(directory / "training", directory / "scored.txt")
    split.training_directory.mkdir()
    split.scored_file.write_text("".join(scored), encoding="utf-8", newline="")
    remaining_bytes = int(max_bytes or total_bytes)
    for index, document in enumerate(training):
        if text := document.encode()[: max(0, remaining_bytes)].decode(errors="ignore"):
            (split.training_directory / f"{index:06}.txt").write_bytes(text.encode())
        remaining_bytes -= len(document.encode())
    return split


def measure_command(arguments: Sequence[object], text: SplitText, checkout: Path = ROOT) -> Result:
    """Time `train.py` of `checkout` from start to exit, and score its model with today's code."""
    directory = Path(tempfile.mkdtemp(dir=text.scored_file.parent))
    command = [sys.executable, "train.py", *map(str, arguments), f"run.dir={directory / 'run'}"]
    command.append(f"data.cache_dir={directory / 'cache'}")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(directory / "compiled")}
    start = time.monotonic()
    process = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    seconds = time.monotonic() - start
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr[-2000:]}")
    score = score_text_file(minillama.load(directory / "run" / "model"), text.scored_file)
    return Result(score.get_metrics()["bits_per_byte"], seconds, directory / "run" / "config.toml")
