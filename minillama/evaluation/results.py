"""Evaluation results as tables, which `eval` prints and saves in the run directory."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from minillama.atomic import write_json
from minillama.console import format_table, log_message
from minillama.formats.locate import find_run_directory
from minillama.formats.model_config import read_json_object
from minillama.formats.run_files import SCORES_FILE

type Table = list[dict[str, Any]]

MIN_MATCH_LENGTH = 8  # tokens in the shortest match that the memorisation search finds; 2^n
_GENERATED_KINDS = ("translation", "responses")
_SCORE_KEY_FIELDS = ("step", "data", "part", "bytes", "direction", "lines", "beams")


def save_scores(result: dict[str, Any], model_directory: Path, is_full_split: bool) -> None:
    """Add `result` to the run's scores.json, replacing earlier scores of the same evaluation.

    The model card is updated only if `is_full_split`: all held-out pairs, in every direction.
    """
    from minillama.formats.card import add_translation_scores  # `report` does not import torch

    if not (run_directory := find_run_directory(model_directory)):
        return
    path = run_directory / SCORES_FILE
    scores = read_json_object(path) if path.exists() else {}
    for kind, table in build_result_tables(result).items():
        # The saved rows get their keys again, as older releases wrote the keys differently.
        if rows := [*scores.get(kind, {}).values(), *table]:
            scores[kind] = {
                _build_score_key(row): {k: v for k, v in row.items() if k != "model"}
                for row in rows
            }
    try:
        write_json(path, scores)
        is_run_model = model_directory.absolute() == run_directory / "model"
        if is_run_model and is_full_split and "translation" in result:
            add_translation_scores(model_directory / "README.md", result["translation"])
    except OSError as error:
        log_message(f"note: cannot save the scores for the report: {error}")


def _build_score_key(row: dict[str, Any]) -> str:
    return ", ".join(f"{field}={row[field]}" for field in _SCORE_KEY_FIELDS if field in row)


def build_result_tables(result: dict[str, Any]) -> dict[str, Table]:
    """Return one model's tables: loss, translation, responses, memorisation and diversity."""
    model = {key: result[key] for key in ("model", "step", "megabytes") if key in result}
    columns = ("data", "loss", "perplexity", "bits_per_byte", "tokens", "bytes")
    loss = [model | {key: result[key] for key in columns}] if "loss" in result else []
    if len(result.get("parts", ())) > 1:
        total = {"all": {key: result[key] for key in columns}} if "loss" in result else {}
        parts = total | result["parts"]
        loss = [model | {"data": result["data"], "part": n, **part} for n, part in parts.items()]
    generated = {
        kind: [
            model | {key: value for key, value in row.items() if key != "examples"}
            for row in result.get(kind, ())
        ]
        for kind in _GENERATED_KINDS
    }
    metrics = result.get("memorisation")
    memorisation = [model | _build_memorisation_row(metrics)] if metrics else []
    diversity = [model | result["diversity"]] if "diversity" in result else []
    return {"loss": loss, **generated, "memorisation": memorisation, "diversity": diversity}


def _build_memorisation_row(metrics: dict[str, Any]) -> dict[str, Any]:
    shares: dict[str, Any] = {
        key: None if metrics[key] is None else f"{metrics[key]:.1%}"
        for key in ("novel", "unique", "copied")
        if key in metrics
    }
    if "samples" in metrics:
        return {
            "sampler": "temperature 1",
            **{key: metrics[key] for key in ("samples", "unfinished")},
            **shares,
        }
    longest_span = metrics["longest_span"]
    longest_span = f"under {MIN_MATCH_LENGTH}" if longest_span == 0 else longest_span
    return {
        "sampler": "greedy",
        "written": metrics["tokens"],
        **shares,
        "longest_span": longest_span,
    }


def extract_signatures(table: Table) -> tuple[Table, list[str]]:
    """Return `table` without sacrebleu's signature columns, and the distinct signatures."""
    directions: dict[str, dict[str, None]] = {}
    for row in table:
        for key, metric in (("bleu_signature", "BLEU"), ("chrf_signature", "chrF")):
            if key in row:
                directions.setdefault(f"{metric} {row[key]}", {})[row["direction"]] = None
    return (
        [{key: value for key, value in row.items() if "signature" not in key} for row in table],
        [f"{signature} ({', '.join(names)})" for signature, names in sorted(directions.items())],
    )


def sample_evenly(population_size: int, sample_size: int) -> list[int]:
    """Return up to `sample_size` evenly spaced indices in range(`population_size`)."""
    sample_size = min(population_size, sample_size)
    return [index * population_size // sample_size for index in range(sample_size)]


def format_results(results: Sequence[dict[str, Any]]) -> str:
    notes = [f"{result['model']}: {result['note']}" for result in results if result.get("note")]
    examples = [text for kind in _GENERATED_KINDS for text in _format_examples(results, kind)]
    return "\n\n".join([*_format_tables(results), *notes, *examples])


def _format_tables(results: Sequence[dict[str, Any]]) -> Iterator[str]:
    tables_by_model = list(map(build_result_tables, results))
    for kind in tables_by_model[0]:
        groups: dict[object, Table] = {}  # makes the models' scores on the same data adjacent
        for row in (row for tables in tables_by_model for row in tables[kind]):
            groups.setdefault(tuple(map(row.get, ("data", "part", "direction"))), []).append(row)
        if groups:
            table, signatures = extract_signatures(
                [row for rows in groups.values() for row in rows]
            )
            yield "\n".join([format_table(table), *signatures])


def _format_examples(all_results: Sequence[dict[str, Any]], kind: str) -> Iterator[str]:
    """Yield each example's source or prompt, its reference and every model's output."""
    results = [result for result in all_results if result.get(kind)]
    input_key, title_key = ("source", "direction") if kind == "translation" else ("prompt", "data")
    labels = [input_key, "reference", *(result["model"] for result in results)]
    width = max(map(len, labels))
    for scores in zip(*(result[kind] for result in results), strict=True):
        for examples in zip(*(score["examples"] for score in scores), strict=True):
            texts = [examples[0][input_key], examples[0]["reference"]]
            texts += [example["output"] for example in examples]
            lines = (
                f"{label:<{width}}  {text}".replace("\n", "\n" + " " * (width + 2))
                for label, text in zip(labels, texts, strict=True)
            )
            yield "\n".join([f"--- {scores[0][title_key]} ---", *lines])
