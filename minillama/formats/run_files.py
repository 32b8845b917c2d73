"""A run's record and log files, which can be read during training."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
SCORES_FILE = "scores.json"


def read_log(path: Path) -> list[dict[str, Any]]:
    return [entry for entry, _ in iterate_log_entries(path)]


def iterate_log_entries(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each entry and its size in bytes, stopping at a truncated or incomplete line."""
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            return
        if line.endswith(b"\n"):
            yield entry, len(line)
