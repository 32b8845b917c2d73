"""Upgrade the run record in run.json or state.json from any released format to the current one.

To add or rename a setting, append a line with the next format version to a table below. A `table`
is a dotted path in the record, in which `*` matches every source. Values here are literals that
reproduce the older format's behaviour: they must not follow the defaults in config.py.
"""

__lazy_modules__ = ["minillama.config"]  # building its schema would delay `generate`

from copy import copy
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from minillama.config import Config
from minillama.errors import UserError

ADDED_KEYS: list[tuple[int, str, str, Any]] = [  # format version, table, key, value before it
    (2, "config.train", "schedule", "cosine"),
    (2, "config.train", "decay_fraction", 0.7),
    (3, "config.train", "first_weights", "random"),
    (3, "config.train", "embedding_factor", 1.0),
    (3, "config.train", "momentum", 0.95),
    (5, "config.tokenizer", "min_occurrences", 0),
    (5, "config.sources.*", "dataset", None),
    (5, "config.sources.*", "subset", None),
    (5, "config.sources.*", "split", None),
    (5, "config.sources.*", "share", None),
    (5, "config.sources.*", "max_tokens", None),
    (5, "config.sources.*", "document_separator", ""),
    (5, "config.sources.*", "unescape_html", False),
    (5, "config.sources.*", "append_input", False),
    (5, "config.sources.*", "template_fields", []),
    (5, "config.data", "strict_splits", False),
    (5, "config.data", "near_duplicate_threshold", None),
    (5, "config.train", "snapshot_steps", []),
    (5, "plan", "eval_steps", []),
    (5, "plan", "continuations", []),
    (5, "", "working_directory", None),
    (5, "", "text_version", 0),
    (5, "", "text_key", None),
    (5, "", "text_edits", None),
    (5, "", "validation_digest", None),
    (5, "", "base_model", {}),
    (6, "config.train", "max_epochs", 0.0),
    (6, "config.train", "timing", None),
    (6, "config.train", "split_batch", False),
    (6, "config.train", "token_noise", 0.0),
    (6, "config.train", "token_split", 0.0),
    (6, "config.train", "clean_fraction", 0.1),
    (6, "config.train", "softmax_samples", 0),
    (6, "plan", "corrections", []),
    (7, "config.sources.*", "conversations", False),
    (7, "config.tokenizer", "extend", False),
    (7, "config.model", "prune", False),
    (7, "config.train", "lora_rank", 0),
    (7, "config.train", "teacher", []),
    (7, "config.train", "teacher_weight", 1.0),
    (7, "", "teacher_checksums", []),
]
RENAMED_KEYS: list[tuple[int, str, str, str]] = [  # format version, table, old key, new key
    (4, "plan", "rows_per_step", "global_batch_size"),
]
FORMAT_VERSION = max(version for version, *_ in ADDED_KEYS + RENAMED_KEYS)


class IncompatibleRecordError(UserError):
    """The file is intact, but has a format or a setting that this version does not support."""


def upgrade_record(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Upgrade the contents of the run.json or state.json at `path` in place, and return them."""
    record = stored.get("run", stored)  # state.json nests the run record
    version = record.get("format_version")
    if not isinstance(version, int) or "config" not in record:
        raise UserError(f"{path} was not written by minillama: it lacks format_version or config")
    for added_in, table_path, key, value in ADDED_KEYS:
        for table in _find_tables(record, table_path) if version < added_in else []:
            table.setdefault(key, copy(value))
    if version < 4:
        _fill_derived_defaults(record["config"])
    rename_keys(record, version)
    stored["format_version"] = record["format_version"] = FORMAT_VERSION
    try:
        Config.model_validate(record["config"])
    except ValidationError as error:
        keys = [".".join(map(str, problem["loc"])) or problem["msg"] for problem in error.errors()]
        raise IncompatibleRecordError(
            f"{path} has settings that this version of minillama does not support: "
            f"{', '.join(keys)}. Use the version that wrote it, or a later one."
        ) from None
    return stored


def rename_keys(record: dict[str, Any], version: int = 0) -> None:
    """Apply the renames that followed format `version`, in place."""
    for renamed_in, table_path, old_key, new_key in RENAMED_KEYS:
        for table in _find_tables(record, table_path):
            if version < renamed_in and old_key in table:
                table[new_key] = table.pop(old_key)


def _find_tables(record: dict[str, Any], table_path: str) -> list[dict[str, Any]]:
    tables = [record]
    for part in filter(None, table_path.split(".")):
        tables = [
            value
            for table in tables
            for key, value in table.items()
            if part in (key, "*") and isinstance(value, dict)
        ]
    return tables


def _fill_derived_defaults(config: dict[str, Any]) -> None:
    """Formats 1 to 3 stored null for three settings, and derived their values by these rules."""
    data, train = config["data"], config["train"]
    sources = [source for _, source in sorted(config["sources"].items())]
    languages = [language for source in sources for language in source["languages"]]
    data["pivot"] = data["pivot"] or max(languages, key=languages.count, default=None)
    if data["test"] is None:
        data["test"] = data["validation"] if languages else 0.0
    if train["template"] is None:
        train["template"] = {
            "sft": "{prompt}\n",
            "translate": "{source}\n{source_language}-{target_language}\n",
        }.get(train["task"])
