"""Statistics of the prepared data, and the tables and preview that `prepare` prints."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from minillama.console import format_table
from minillama.data.batching import IGNORE_INDEX, Mixture, PackedSequences
from minillama.data.corpus import Corpus
from minillama.data.datasets import count_pass_targets
from minillama.data.splitting import SPLITS
from minillama.tokenizer import Tokenizer

SUMMARY_FILE = "data-summary.json"


def summarise_data(corpus: Corpus, mixture: Mixture) -> dict[str, Any]:
    totals: dict[str, Counter[str]] = {}
    for parts in corpus.parts.values():
        for part in parts:
            stats = {key: part.stats[key] for key in ("tokens", "words", "bytes", "unknown")}
            totals.setdefault(part.language, Counter()).update(stats)
    languages = [
        {
            "language": language,
            "tokens": total["tokens"],
            "tokens_per_word": total["tokens"] / max(1, total["words"]),
            "bytes_per_token": total["bytes"] / max(1, total["tokens"]),
            "unknown": total["unknown"],
        }
        for language, total in totals.items()
    ]
    sequence_stats, parts = [], corpus.parts["train"]
    target_counts = list(map(count_pass_targets, parts, mixture.sources))
    pass_counts = [
        quota / sum(mixture.quotas) * mixture.sequences_per_epoch / source.num_sequences
        for quota, source in zip(mixture.quotas, mixture.sources, strict=True)
    ]
    for part, source, target_count, pass_count in zip(
        parts, mixture.sources, target_counts, pass_counts, strict=True
    ):
        stats = {
            "source": part.name,
            "rows": source.num_sequences,
            "targets": target_count,
            "share": target_count * pass_count / math.sumprod(target_counts, pass_counts),
            "passes_per_epoch": pass_count,
        }
        if isinstance(source, PackedSequences):
            stats["fill"] = source.packing.num_ids / (source.num_sequences * source.seq_len)
            if not part.examples:
                stats["cut_mid_sentence"] = source.packing.forced_cuts
        sequence_stats.append(stats)
    return {
        "records": corpus.counts,
        "examples": corpus.example_counts,
        "languages": languages,
        "rows": sequence_stats,
        "files": corpus.text.files,
    }


def build_summary_tables(
    summary: dict[str, Any], has_file_names: bool = False
) -> Iterator[list[dict[str, Any]]]:
    """Yield the tables to display, omitting the removal counts that are zero everywhere."""
    sides = summary["records"]
    reasons = [key for key in sides[0]["removed"] if any(side["removed"][key] for side in sides)]
    last_columns = list(SPLITS)
    if any(side["held_out_lines_removed"] for side in sides):
        last_columns.append("held_out_lines_removed")
    yield [
        {key: side[key] for key in ("source", "language", "read")}
        | {reason: side["removed"][reason] for reason in reasons}
        | {key: side[key] for key in last_columns}
        | {key: count for key, count in side.get("changes", {}).items() if count}
        for side in sides
    ]
    if summary["examples"]:
        yield summary["examples"]
    yield summary["languages"]
    yield [
        {
            "sequences" if key == "rows" else key: f"{x:.1%}" if key in ("share", "fill") else x
            for key, x in stats.items()
        }
        for stats in summary["rows"]
    ]
    if files := summary.get("files"):  # releases before 0.5.0 did not record them
        rows, counts = list(_build_file_rows(files)), Counter[str]()
        for row in rows:
            counts[row["status"]] += row["files"]
        yield rows if has_file_names else [{"files": n, "status": s} for s, n in counts.items()]


def _build_file_rows(files: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for source, description in files.items():
        limit = ", up to max_tokens" if description["is_limited"] else ""
        for file_format, count in description["read"].items():
            yield {"source": source, "files": count, "status": f"read as {file_format}{limit}"}
        for reason, group in description["skipped"].items():
            count, status = group["count"], f"skipped: {reason}"
            names = ", ".join(group["examples"] + ["..."] * (count > len(group["examples"])))
            yield {"source": source, "files": count, "status": status, "names": names}


def format_summary(summary: dict[str, Any]) -> str:
    return "\n\n".join(map(format_table, build_summary_tables(summary, has_file_names=True)))


def format_preview(mixture: Mixture, tokenizer: Tokenizer, count: int) -> str:
    """Return the first `count` training sequences as text, up to an epoch of them."""
    batch = mixture.get_batch(0, min(count, mixture.sequences_per_epoch))
    has_prompts = getattr(mixture.sources[0], "loss_mask", None) is not None
    sections = ["The loss is computed only on tokens ⟦in these brackets⟧."] if has_prompts else []
    for index, (inputs, targets) in enumerate(zip(batch.inputs, batch.targets, strict=True)):
        loss_mask = targets != IGNORE_INDEX
        length = int(loss_mask.nonzero()[0].max()) + 1
        if has_prompts and batch.segments is not None:
            ends = np.flatnonzero(np.diff(batch.segments[index, :length])) + 1
            examples = (np.split(ids[:length], ends) for ids in (inputs, targets))
            text = "\n\n".join(map(partial(_format_example, tokenizer), *examples))
        else:
            text = _format_ids(inputs[:length].tolist(), tokenizer)
        counts = f"{loss_mask.sum():,} targets, {len(inputs) - length:,} padding tokens"
        sections.append(f"--- sequence {index + 1}: {counts} ---\n{text}")
    return "\n\n".join(sections)


def _format_example(tokenizer: Tokenizer, inputs: np.ndarray, targets: np.ndarray) -> str:
    ids, is_target = np.append(inputs, targets[-1]), np.append(False, targets != IGNORE_INDEX)
    spans = np.split(
        ids, np.flatnonzero(np.diff(is_target)) + 1
    )  # prompts and targets, alternating
    texts = [_format_ids(span.tolist(), tokenizer) for span in spans]
    return "".join(f"⟦{text}⟧" if index % 2 else text for index, text in enumerate(texts))


def _format_ids(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    tokens = [tokenizer.eos_token, *tokenizer.special_tokens]
    labels = {tokenizer.vocab[token]: f"⟨{token}⟩" for token in tokens}
    return "".join(
        "".join(map(labels.__getitem__, group)) if is_special else tokenizer.decode(list(group))
        for is_special, group in groupby(ids, key=labels.__contains__)
    )
