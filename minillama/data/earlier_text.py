"""The text of a run that an earlier release began, which this one may read otherwise."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from minillama.cache import ensure_cached
from minillama.config import Config
from minillama.config_sources import READING_KEYS
from minillama.data.clean_text import CleanText, prepare_recorded_text
from minillama.data.corpus import Corpus, apply_text_edits, encode_corpus
from minillama.data.discovery import Source
from minillama.data.input_file import InputFile
from minillama.data.splitting import SPLITS
from minillama.data.summary import SUMMARY_FILE
from minillama.data.text_edits import (
    HELD_OUT_SPLITS,
    TextEdits,
    keep_earlier_splits,
    list_text_files,
    merge_edits,
)
from minillama.errors import UserError
from minillama.formats.model_config import read_json_object
from minillama.formats.run_paths import HELD_OUT_DIRECTORY
from minillama.tokenizer import Tokenizer


def has_recorded_files(config: Config, record: Mapping[str, Any]) -> bool:
    """Whether the user has left the files as they were, though this release may find others."""
    if not record["file_digests"] or _has_other_reading_settings(config, record):
        return False
    for name in config.sources:
        recorded, current = record["file_digests"][name], {}
        with suppress(UserError):  # this release may refuse them
            current = Source(name, config, recorded).digests
        old_digests, new_digests = set(recorded.values()), set(current.values())
        for path in (Path(file) for file, digest in recorded.items() if digest not in new_digests):
            file = InputFile(str(path), path, "text")
            if not path.is_file() or file.compute_digest() != recorded[str(path)]:
                return False
        # The earlier release would also have found a file of the same kind as one that it did.
        kinds = {(Path(file).parent, Path(file).suffix) for file in recorded}
        others = [Path(file) for file, digest in current.items() if digest not in old_digests]
        old_order = [digest for digest in recorded.values() if digest in new_digests]
        new_order = [digest for digest in current.values() if digest in old_digests]
        if old_order != new_order or any((path.parent, path.suffix) in kinds for path in others):
            return False
    return True


def _has_other_reading_settings(config: Config, record: Mapping[str, Any]) -> bool:
    """They may differ only if this release refuses the files under the recorded ones."""
    sources = {
        name: source.model_copy(
            update={key: record["config"]["sources"][name][key] for key in READING_KEYS}
        )
        for name, source in config.sources.items()
    }
    if all(
        sources[name].model_dump() == source.model_dump() for name, source in config.sources.items()
    ):
        return False
    with suppress(UserError):
        prepare_recorded_text(
            config.model_copy(update={"sources": sources}), None, record["file_digests"]
        )
        return True
    return False


def find_cached_corpus(
    config: Config, record: Mapping[str, Any], tokenizer: Tokenizer
) -> Corpus | None:
    """Return the corpus that the run was trained on, if the cache still has its clean text."""
    for key, directory in _list_candidates(config, record):
        with suppress(UserError, OSError, ValueError):  # the entry is missing or damaged
            copy_text = partial(shutil.copytree, directory)
            entry = ensure_cached(config.cache_dir / "text", key, copy_text)
            text = CleanText(entry, key, record["file_digests"])
            text = apply_text_edits(config, text, record["text_edits"] or {})
            corpus = encode_corpus(config, text, tokenizer)
            if corpus.compute_digests() == record["token_digests"]:
                return corpus
    return None


def restore_splits(text: CleanText, config: Config, record: Mapping[str, Any]) -> TextEdits:
    """Return the edits that give `text`, read by this release, the splits that the run had."""
    saved = Path(config.run.dir) / HELD_OUT_DIRECTORY
    if saved.is_dir():
        earlier = prepare_recorded_text(config, None, record["file_digests"]).directory
    else:
        saved = earlier = _reread_splits(config, record)
    held_out = {split: list_text_files(saved, [split]) for split in HELD_OUT_SPLITS}
    trained = {config.run.dir: list_text_files(earlier, SPLITS)}
    deletions, removals = keep_earlier_splits(text.directory, config, held_out, trained, True)
    return merge_edits([*deletions.values(), removals])


def _reread_splits(config: Config, record: Mapping[str, Any]) -> Path:
    """Record hashes are stable, but a pair of a misread table was hashed by another column."""
    languages = {code for source in config.sources.values() for code in source.languages}
    summary = Path(config.run.dir) / SUMMARY_FILE
    if not (languages and summary.exists()):
        return prepare_recorded_text(config, None, record["file_digests"]).directory

    def count_held_out(counts: list[dict[str, Any]]) -> np.ndarray:
        return np.array([[side[split] for split in HELD_OUT_SPLITS] for side in counts])

    expected = count_held_out(read_json_object(summary)["records"])
    for pivot in sorted(languages, key=lambda code: (code != config.data.pivot, code)):
        data = config.data.model_copy(update={"pivot": pivot})
        text = prepare_recorded_text(
            config.model_copy(update={"data": data}), None, record["file_digests"]
        )
        actual = count_held_out(json.loads((text.directory / "counts.json").read_bytes()))
        if (abs(actual - expected) <= 1 + expected // 50).all():  # as for a header that was a pair
            return text.directory
    raise UserError(
        f"an earlier release misread the columns of {config.run.dir}'s files. Without its cache "
        "the held-out pairs cannot be identified. Set run.dir to a new directory for a new run."
    )


def _list_candidates(config: Config, record: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Releases up to 0.4.0 recorded no key. Their entry has the counts of the run's summary."""
    directory, summary = config.cache_dir / "text", Path(config.run.dir) / SUMMARY_FILE
    if key := record["text_key"]:
        yield key, directory / key
        return
    for path in sorted(directory.glob("*/counts.json")):
        is_match = not path.parent.with_suffix(".manifest").exists()
        with suppress(OSError, ValueError, KeyError):
            counts = json.loads(path.read_bytes())
            is_match &= counts == json.loads(summary.read_bytes())["records"]
        if is_match:
            yield path.parent.name, path.parent
