"""Compare runs: the settings that differ, the groups of seeds, and which scores are comparable."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from minillama.atomic import compute_digest
from minillama.evaluation.public_settings import flatten_settings, redact_setting
from minillama.evaluation.run_history import RunHistory

type Settings = dict[str, Any]  # by dotted key

_AVERAGED_KEYS = ("steps", "tokens", "elapsed_seconds", "best_bits_per_byte")
_SEED_KEY = "run.seed"


def compare_runs(runs: Sequence[RunHistory]) -> dict[str, Any]:
    """Return what `report --json` prints. docs/evaluation.md describes its keys."""
    settings, held_out_labels = _find_differing_settings(runs), _label_held_out_texts(runs)
    rows = list(map(_describe_run, runs, settings, held_out_labels))
    return {
        "settings": list(settings[0]),
        "comparable": len(set(held_out_labels) - {None}) <= 1,
        "runs": rows,
        "groups": sorted(map(_describe_group, _group_by_seed(rows)), key=_get_sort_key),
    }


def _describe_run(run: RunHistory, settings: Settings, held_out_text: str | None) -> dict[str, Any]:
    return {
        "run": run.name,
        "settings": settings,
        "seed": run.record["config"]["run"]["seed"],
        "state": run.state,
        "held_out_text": held_out_text,
        "parameters": run.parameters,
        "steps": run.step,
        "planned_steps": run.record["plan"]["steps"],
        "tokens": run.tokens,
        "elapsed_seconds": run.elapsed_seconds,
        "best_bits_per_byte": run.best.get("val_bits_per_byte"),
        "best_step": run.best.get("step"),
    }


def _group_by_seed(rows: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Group the finished runs that differ only in their seed. Any other run is its own group."""
    groups, repeat_counts = defaultdict(list), defaultdict[str, int](int)
    for row in rows:
        unfinished_name = row["run"] if row["state"] == "not finished" else None
        settings = row["settings"] | {_SEED_KEY: None}
        key = json.dumps([settings, row["held_out_text"], row["parameters"], unfinished_name])
        # A repeated seed is not an independent sample, and would understate the spread.
        repeat_counts[seed_key := f"{key}{row['seed']}"] += 1
        groups[key, repeat_counts[seed_key]].append(row)
    return list(groups.values())


def _describe_group(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    group = {
        "runs": [row["run"] for row in rows],
        "seeds": [row["seed"] for row in rows],
        "settings": {key: value for key, value in rows[0]["settings"].items() if key != _SEED_KEY},
        "held_out_text": rows[0]["held_out_text"],
        "parameters": rows[0]["parameters"],
    }
    for key in _AVERAGED_KEYS:
        values = [row[key] for row in rows]
        is_known = None not in values
        group[key] = {
            "mean": statistics.mean(values) if is_known else None,
            "std": statistics.stdev(values) if is_known and len(values) > 1 else None,
        }
    return group


def _get_sort_key(group: dict[str, Any]) -> tuple[Any, ...]:
    label, score = group["held_out_text"] or "", group["best_bits_per_byte"]["mean"]
    return score is None, len(label), label, score or 0


def _find_differing_settings(runs: Sequence[RunHistory]) -> list[Settings]:
    """Return, for each run, its redacted values of the settings that differ between `runs`."""
    warmups = {run.record["config"]["train"]["warmup_steps"] for run in runs}
    all_settings = [_get_effective_settings(run, resolve_warmup=len(warmups) > 1) for run in runs]
    differing: list[Settings] = [{} for _ in runs]
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        values = [settings.get(key) for settings in all_settings]
        identities = list(map(compute_digest, values))
        if key.startswith("sources.") and key.endswith(".files"):  # by content, not by location
            identities = [_get_source_digest(run, key[8:-6]) for run in runs]
        elif key.startswith(("sources.", "tokenizer.", "architecture")) and key != "tokenizer.path":
            # A run that lacks a whole table differs in one setting, and not in each of its keys.
            present = {
                compute_digest(settings[key]) for settings in all_settings if key in settings
            }
            if len(present) == 1:
                continue
        if len(set(identities)) > 1:
            for settings, value in zip(
                differing, _redact_values(key, values, identities), strict=True
            ):
                settings[key] = value
    return differing


def _get_effective_settings(run: RunHistory, resolve_warmup: bool) -> Settings:
    settings, plan = flatten_settings(run.record["config"]), run.record["plan"]
    settings |= {f"run.{key}": plan[key] for key in ("device", "precision", "compile")}
    # Under train.minutes, the step counts come from a clock, and so differ between equal runs.
    is_timed = settings["train.minutes"] is not None
    if resolve_warmup and not is_timed:
        settings["train.warmup_steps"] = plan["warmup_steps"]
    previous_steps = [item["previous_steps"] for item in plan.get("continuations") or ()]
    settings["continued_from"] = (bool(previous_steps) if is_timed else previous_steps) or None
    sequences_per_rank = settings["train.batch_size"] * settings["train.accumulation"]
    settings["ranks"] = round(plan["global_batch_size"] / sequences_per_rank)
    if run.architecture:
        settings["architecture"] = run.architecture
    if settings["model.init"] or settings["tokenizer.path"]:  # no tokenizer was trained
        unused = {key for key in settings if key.startswith("tokenizer.")} - {"tokenizer.path"}
        settings = {key: value for key, value in settings.items() if key not in unused}
    return settings


def _redact_values(key: str, values: Sequence[Any], identities: Sequence[str]) -> list[Any]:
    """Return redacted `values` that are equal exactly where their `identities` are."""
    redacted, counts = {}, defaultdict[str, int](int)
    for identity, value in zip(identities, values, strict=True):
        if identity not in redacted:
            value = redact_setting(key, value)
            counts[text := json.dumps(value)] += 1
            if counts[text] > 1:  # another location, or other contents, under the same name
                marker = f"#{counts[text]}"
                value = [*value, marker] if isinstance(value, list) else f"{value} {marker}"
            redacted[identity] = value
    return [redacted[identity] for identity in identities]


def _get_source_digest(run: RunHistory, source: str) -> str:
    return compute_digest(sorted(run.record["file_digests"].get(source, {}).values()))


def _label_held_out_texts(runs: Sequence[RunHistory]) -> list[str | None]:
    """Return A, B, ... for each distinct held-out text, and None for a run without a score."""
    split_keys = list(map(_build_split_key, runs))
    digests = [run.record.get("validation_digest") for run in runs]
    digest_by_split = {key: d for key, d in zip(split_keys, digests, strict=True) if d}
    indices: dict[str, int] = {}
    labels: list[str | None] = []
    for run, digest, key in zip(runs, digests, split_keys, strict=True):
        if not run.best:
            labels.append(None)
            continue
        index = indices.setdefault(digest or digest_by_split.get(key, key), len(indices))
        labels.append(f"{chr(ord('A') + index % 26)}{index // 26 or ''}")
    return labels


def _build_split_key(run: RunHistory) -> str:
    """Return a stand-in for validation_digest, which older releases did not record.

    Equal keys imply equal validation text. Unequal keys do not imply different text.
    """
    config = run.record["config"]
    data, train, sources = config["data"], config["train"], config["sources"]
    key: list[Any] = [data[name] for name in ("validation", "test", "pivot", "character_map")]
    for name, source in sorted(sources.items()):
        reading = {k: v for k, v in source.items() if k != "weight" and not k.endswith("files")}
        explicit_splits = [source["validation_files"], source["test_files"]]
        key.append([_get_source_digest(run, name), reading, explicit_splits])
    # The tokenizer decides which documents are sampled, and which examples fit in the context.
    is_subset = train["task"] != "pretrain" or _may_exceed_eval_tokens(run)
    if is_subset:
        key += [run.record["token_digests"], train["eval_tokens"]]
    # Older releases pooled all parts, and scored text that model.init had trained on.
    part_count = sum(len(source["languages"]) or 1 for source in sources.values())
    if is_subset or config["model"]["init"] or part_count > 1:
        key.append(bool(run.record.get("validation_digest")))
    return compute_digest(key)


def _may_exceed_eval_tokens(run: RunHistory) -> bool:
    """Return False only if the validation split is well within train.eval_tokens."""
    if not run.summary:
        return True
    config = run.record["config"]
    token_count = sum(language["tokens"] for language in run.summary["languages"])
    has_files = any(source["validation_files"] for source in config["sources"].values())
    max_fraction = 1 if has_files else 2 * config["data"]["validation"]
    return token_count * max_fraction > config["train"]["eval_tokens"]
