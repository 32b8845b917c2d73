"""The HTML report on one or more runs: self-contained, with no script, no link and escaped text.

It is made for sharing, so it contains no held-out text, no credential and no absolute path.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from minillama.console import escape_control_characters, format_table
from minillama.data.summary import build_summary_tables
from minillama.errors import UserError
from minillama.evaluation.charts import (
    BACKGROUND_STYLE,
    LINE_STYLES,
    Curve,
    LineStyle,
    convert_to_inline_svg,
    get_line_style,
    render_chart,
)
from minillama.evaluation.comparison import compare_runs
from minillama.evaluation.comparison_tables import (
    build_comparison_notes,
    choose_time_unit,
    format_group_name,
    render_comparison_tables,
)
from minillama.evaluation.results import Table, extract_signatures, sample_evenly
from minillama.evaluation.run_history import Axis, RunHistory
from minillama.output_files import check_output, open_output

_METRIC_TITLES = {
    "val_bits_per_byte": "Validation bits per byte",
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Target tokens per second",
}
_LOSS_KEYS = ("val_bits_per_byte", "loss", "val_loss")
_CHARTS: list[tuple[str, Axis]] = [
    ("val_bits_per_byte", "tokens"),
    ("val_bits_per_byte", "elapsed_seconds"),
    ("loss", "tokens"),
    ("loss", "elapsed_seconds"),
    ("val_loss", "step"),
    ("lr", "step"),
    ("grad_norm", "step"),
    ("tokens_per_second", "step"),
]
_MAX_SAMPLES_PER_PROMPT = 12
_MAX_EXPANDED_RUNS = 2

_MARKER = "<!-- minillama report -->"
_REPORT_STARTS = [
    rf"<(!doctype html|\?xml[^>]*)>\s*{_MARKER}",
    # Releases up to 0.4.0 wrote no marker. These match their page, and their two kinds of SVG.
    r"<!doctype html>\s*<html lang=.en.>\s*(<meta [^>]*>\s*){3}<title>[^<]*</title>\s*<style>\s*"
    r":root \{ color-scheme: light dark; font: 15px/1\.45 system-ui, sans-serif \}",
    r"<svg [^>]*><rect [^>]*><text [^>]*>Loss in nats a token, by step</text>",
    r"<\?xml[^>]*>\s*<!DOCTYPE[^>]*>\s*<svg [^>]*width=.460\.8pt. height=.244\.8pt."
    r"(?s:.*)>Loss in nats per token, by step</text>",
]

_PAGE_TEMPLATE = """\
<!doctype html>
{marker}
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }}
body {{ max-width: 80rem; margin: 2rem auto; padding: 0 1rem }}
h1, h3 {{ overflow-wrap: anywhere }}
h2 {{ margin-top: 2.2rem }}
.charts {{ display: grid; gap: 1rem; grid-template-columns: 1fr 1fr }}
@media (max-width: 40rem) {{ .charts {{ grid-template-columns: 1fr }} }}
.legend span {{ display: inline-block; margin-right: 1.2rem }}
.legend i {{ display: inline-block; width: 1.6rem; vertical-align: middle }}
figure {{ margin: 0 }}
figcaption {{ font-weight: 600 }}
svg text {{ fill: currentColor }}
.scroll {{ overflow-x: auto; margin: 1rem 0 }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25rem .7rem; border-bottom: 1px solid #8884; text-align: left }}
td {{ vertical-align: top; white-space: nowrap }}
summary {{ font-weight: 600; cursor: pointer; overflow-wrap: anywhere }}
pre {{ margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }}
pre b {{ background: #8883 }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def write_report(
    runs: Sequence[RunHistory],
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report to `output`, by default report.html in the last run, and return its path.

    If `output` ends in .svg, write only the chart of the training and validation losses.
    An existing file is replaced if it is a report, or with `overwrite`.
    """
    target = Path(output).expanduser() if output else runs[-1].path / "report.html"
    if target.suffix.lower() not in (".html", ".htm", ".svg") or target.is_dir():
        raise UserError(f"{target}: name a file that ends in .html, or .svg for the loss curves")
    overwrite = overwrite or _is_report(target)
    check_output(target, overwrite)
    render = _render_loss_chart if target.suffix.lower() == ".svg" else _render_page
    text = render(runs, compare_runs(runs))
    with open_output(target, overwrite) as file:
        file.write(text.encode(errors="backslashreplace"))
    return target


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        start = file.read(1 << 22)
    return any(re.match(pattern, start) for pattern in _REPORT_STARTS)


def _render_loss_chart(runs: Sequence[RunHistory], comparison: Mapping[str, Any]) -> str:
    curves: list[Curve] = []
    for run, row in zip(runs, comparison["runs"], strict=True):
        for key in ("loss", "val_loss"):
            style, label = get_line_style(len(curves)), f"{run.name}: {_METRIC_TITLES[key].lower()}"
            label += _format_held_out_suffix(row, comparison) if key == "val_loss" else ""
            curves.append(Curve(run.get_series(key), style, label * (style in LINE_STYLES)))
    title = "Loss in nats per token, by step"
    title += "" if comparison["comparable"] else "\nDifferent held-out texts are not comparable"
    return render_chart(curves, title, is_loss=True).replace("?>", f"?>\n{_MARKER}", 1)


def _render_page(runs: Sequence[RunHistory], comparison: Mapping[str, Any]) -> str:
    title = ", ".join(run.name for run in runs) if len(runs) <= 6 else f"{len(runs):,} runs"
    tables = render_comparison_tables(comparison, "html")
    sections = [
        *(f'<div class="scroll">{table}</div>' for table in tables),
        *(f"<p>{note}</p>" for note in build_comparison_notes(comparison)),
        *_render_curves(runs, comparison),
        *_render_scores(runs),
        *_render_data(runs),
        "<h2>Samples by checkpoint</h2>",
    ]
    for run in runs:
        samples = "\n".join(_render_samples(run.read_public_samples()))
        if not samples and run.record["config"]["train"]["task"] != "pretrain":
            samples = "<p>Only samples of <code>samples.prompts</code> are shown: none yet.</p>"
        sections.append(_render_details([run], samples or "<p>None yet.</p>", len(runs)))
    return _PAGE_TEMPLATE.format(
        marker=_MARKER, title=_escape_html(title), body="\n".join(sections)
    )


def _render_curves(runs: Sequence[RunHistory], comparison: Mapping[str, Any]) -> Iterator[str]:
    """Yield the legend and the charts. The runs of a seed group have the same line style."""
    groups, runs_by_name = comparison["groups"], {run.name: run for run in runs}
    yield '<h2>Curves</h2><p class="legend">'
    for group, style in zip(groups, LINE_STYLES, strict=False):
        label = format_group_name(group) + _format_held_out_suffix(group, comparison)
        yield _render_legend_item(style, label)
    if len(groups) > len(LINE_STYLES):
        yield _render_legend_item(BACKGROUND_STYLE, "the other runs")
    if not comparison["comparable"]:
        yield "</p><p>Validation curves on different held-out texts are not comparable."
    yield '</p><div class="charts">'
    seconds_per_unit, time_unit = choose_time_unit(max(run.elapsed_seconds or 0 for run in runs))
    for key, axis in _CHARTS:
        is_time = axis == "elapsed_seconds"
        scale = [seconds_per_unit if is_time else 1, 1]
        curves = [
            Curve(points / scale, get_line_style(index))
            for index, group in enumerate(groups)
            for name in group["runs"]
            if len(points := runs_by_name[name].get_series(key, axis))
        ]
        if curves:
            title = f"{_METRIC_TITLES[key]}, by {f'time ({time_unit})' if is_time else axis}"
            svg = convert_to_inline_svg(render_chart(curves, is_loss=key in _LOSS_KEYS), title)
            yield f"<figure><figcaption>{title}</figcaption>{svg}</figure>"
    yield "</div>"


def _format_held_out_suffix(row: Mapping[str, Any], comparison: Mapping[str, Any]) -> str:
    is_shown = row["held_out_text"] and not comparison["comparable"]
    return f" (held-out text {row['held_out_text']})" if is_shown else ""


def _render_legend_item(style: LineStyle, label: str) -> str:
    border = f"3px {'dashed' if style.is_dashed else 'solid'} {style.colour}"
    return f'<span><i style="border-top: {border}"></i> {_escape_html(label)}</span>'


def _render_scores(runs: Sequence[RunHistory]) -> Iterator[str]:
    yield "<h2>Scores</h2>"
    if not any(run.scores for run in runs):
        yield "<p>None yet. <code>minillama eval</code> adds them.</p>"
    for kind in ("loss", "translation", "responses", "memorisation", "diversity"):
        table, signatures = extract_signatures(
            [{"run": run.name} | row for run in runs for row in run.scores.get(kind, {}).values()]
        )
        if table:
            yield f"<h3>{kind.capitalize()}</h3>{_render_table(table)}"
            yield from (f"<pre>{_escape_html(signature)}</pre>" for signature in signatures)


def _render_data(runs: Sequence[RunHistory]) -> Iterator[str]:
    yield "<h2>Data</h2>"
    runs_by_tables: dict[str, list[RunHistory]] = {}
    for run in runs:
        if run.summary:
            tables = "".join(map(_render_table, build_summary_tables(run.summary)))
            runs_by_tables.setdefault(tables, []).append(run)
    for tables, members in runs_by_tables.items():
        yield _render_details(members, tables, len(runs_by_tables))


def _render_details(runs: Sequence[RunHistory], body: str, section_count: int) -> str:
    names = _escape_html(", ".join(run.name for run in runs))
    attribute = " open" if section_count <= _MAX_EXPANDED_RUNS else ""
    return f"<details{attribute}><summary>{names}</summary>{body}</details>"


def _render_samples(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    samples_by_prompt: dict[str, list[Mapping[str, Any]]] = {}
    for entry in entries:
        samples_by_prompt.setdefault(entry["prompt"], []).append(entry)
    for prompt, samples in samples_by_prompt.items():
        yield '<div class="scroll"><table>'
        for index in [*sample_evenly(len(samples) - 1, _MAX_SAMPLES_PER_PROMPT - 1), -1]:
            step, text = samples[index]["step"], _escape_html(samples[index]["text"])
            cell = f"<pre><b>{_escape_html(prompt)}</b>{text}</pre>"
            yield f"<tr><th>step&nbsp;{step:,}</th><td>{cell}</td></tr>"
        yield "</table></div>"


def _render_table(table: Table) -> str:
    return f'<div class="scroll">{format_table(table, "html")}</div>'


def _escape_html(text: str) -> str:
    return escape(escape_control_characters(text))
