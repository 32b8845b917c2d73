"""Lay out the result of `compare_runs` as tables, for the terminal and for the report."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from tabulate import tabulate

from minillama.console import escape_control_characters

type Row = dict[str, str]  # by column header

_SCORE_COLUMN = "best bits per byte"
_MAX_SETTING_COLUMNS = 4
_MAX_LIST_ITEMS = 4
_LEFT_ALIGNED_COLUMNS = ("run", "setting", "state", "mean of", _SCORE_COLUMN)


def format_comparison(comparison: Mapping[str, Any]) -> str:
    tables = render_comparison_tables(comparison, "plain")
    return "\n\n".join([*tables, *build_comparison_notes(comparison)])


def render_comparison_tables(
    comparison: Mapping[str, Any], table_format: Literal["plain", "html"]
) -> Iterator[str]:
    for rows in _build_tables(comparison):
        headers = list(rows[0])
        yield tabulate(
            [
                list(map(escape_control_characters, row))
                for row in [headers, *map(dict.values, rows)]
            ],
            headers=() if table_format == "plain" else "firstrow",
            tablefmt=table_format,
            disable_numparse=True,
            colalign=["left" if name in _LEFT_ALIGNED_COLUMNS else "right" for name in headers],
        )


def build_comparison_notes(comparison: Mapping[str, Any]) -> Iterator[str]:
    if any(len(group["runs"]) > 1 for group in comparison["groups"]):
        yield "Runs that differ only in their seed are shown as mean ± sample standard deviation."
    if not comparison["comparable"]:
        yield (
            "Scores with different letters under held-out text are not comparable. To score the "
            "runs on the same text: minillama eval --model RUN RUN --text FILE"
        )


def format_group_name(group: Mapping[str, Any]) -> str:
    first, *others = group["runs"]
    return f"{first} +{len(others)}" if others else first


def _build_tables(comparison: Mapping[str, Any]) -> Iterator[list[Row]]:
    """Yield the groups, best first; their settings, if many; and the members of the means."""
    groups, runs = comparison["groups"], {row["run"]: row for row in comparison["runs"]}
    keys = list(groups[0]["settings"])
    is_transposed = len(keys) > max(_MAX_SETTING_COLUMNS, len(groups))
    rows = []
    for group in groups:
        first = runs[group["runs"][0]]
        results = _format_run(first) if len(group["runs"]) == 1 else _format_means(group, runs)
        # The score comes first, so that it stays in view in a wide table.
        row = {"run": format_group_name(group), _SCORE_COLUMN: results[_SCORE_COLUMN]}
        if not comparison["comparable"]:
            row["held-out text"] = group["held_out_text"] or "-"
        if not is_transposed:
            row |= {key: _format_setting(group["settings"][key]) for key in keys}
        if "run.seed" in comparison["settings"]:
            row["seeds"] = ",".join(map(str, group["seeds"]))
        rows.append(row | {"parameters": _format_number(group["parameters"])} | results)
    yield rows
    if is_transposed:
        # The trailing space keeps a run that is named "setting" from replacing the first column.
        yield [
            {"setting": key}
            | {f"{format_group_name(g)} ": _format_setting(g["settings"][key]) for g in groups}
            for key in keys
        ]
    members = [
        {"mean of": format_group_name(group), "run": name, "seed": str(runs[name]["seed"])}
        | _format_run(runs[name])
        for group in groups
        if len(group["runs"]) > 1
        for name in group["runs"]
    ]
    if members:
        yield members


def _format_run(run: Mapping[str, Any]) -> Row:
    is_complete = run["steps"] == run["planned_steps"]
    return {
        "state": run["state"],
        "steps": f"{run['steps']:,}" + ("" if is_complete else f" of {run['planned_steps']:,}"),
        "tokens": _format_number(run["tokens"]),
        "elapsed": _format_duration(run["elapsed_seconds"]),
        _SCORE_COLUMN: _format_number(run["best_bits_per_byte"], 4),
        "best step": _format_number(run["best_step"]),
    }


def _format_means(group: Mapping[str, Any], runs: Mapping[str, Mapping[str, Any]]) -> Row:
    score = group["best_bits_per_byte"]
    spread = "" if score["std"] is None else f" ± {score['std']:.4f}"
    return {
        "state": ", ".join(sorted({runs[name]["state"] for name in group["runs"]})),
        "steps": _format_number(group["steps"]["mean"]),
        "tokens": _format_number(group["tokens"]["mean"]),
        "elapsed": _format_duration(group["elapsed_seconds"]["mean"]),
        _SCORE_COLUMN: _format_number(score["mean"], 4) + spread,
        "best step": "-",
    }


def _format_number(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    divisor, unit = choose_time_unit(seconds)
    return f"{seconds / divisor:,.1f} {unit}"


def choose_time_unit(seconds: float) -> tuple[int, str]:
    """Return the unit in which to display `seconds`: its length in seconds, and its symbol."""
    return (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")


def _format_setting(value: Any) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, list):
        items: Sequence[str] = list(map(_format_setting, value))
        if len(items) > _MAX_LIST_ITEMS:
            items = [items[0], f"({len(items) - 2:,} more)", items[-1]]
        return ", ".join(items)
    if isinstance(value, str) and value.isprintable() and value == value.strip():
        return value
    return json.dumps(value, ensure_ascii=False)
