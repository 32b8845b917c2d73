import json
import random
import re
import shutil
import tarfile
import warnings
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from support import ROOT, read_log, run_command

import minillama
from minillama.evaluation import report
from minillama.evaluation.run_history import read_runs


def write_report(directories, output=None):
    return report.write_report(read_runs(directories), output)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def count_curve_points(path):
    """Return the vertex count of each curve, which has matplotlib's default line width."""
    curves = re.findall(r'<path d="([^"]*)"[^>]*stroke-width: 1.5;', path.read_text("utf-8"))
    return [len(re.findall("[ML]", curve)) for curve in curves]


def test_report_compares_runs(translator_runs, tmp_path, capsys, run_eval):
    scores = run_eval("--model", translator_runs[1], "--limit", 3)
    run_command(capsys, "report", *translator_runs, "--output", tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    chart_count = 8 if "elapsed_seconds" in read_log(translator_runs[1])[0] else 6
    assert page.tags.count("svg") == chart_count
    assert len(count_curve_points(tmp_path / "page.html")) == 2 * chart_count
    assert not page.attributes & {"src", "href", "xlink:href", "id"}
    assert "://" not in (tmp_path / "page.html").read_text("utf-8")
    for expected in ["over the context", scores["translation"][0]["chrf_signature"], "finished"]:
        assert expected in page.text
    assert re.search(r"finished\s*350\s", page.text)
    assert read_log(translator_runs[0], "samples.jsonl")[-1]["text"] in page.text
    for sample in read_log(translator_runs[1], "samples.jsonl"):  # their prompts are held out
        assert sample["prompt"] not in page.text


def test_report_svg_plots_training_and_validation_loss(trained_run, tmp_path, capsys):
    run = shutil.copytree(trained_run, tmp_path / "a & b")
    run_command(capsys, "report", run, "--output", tmp_path / "loss.svg")
    svg = ElementTree.parse(tmp_path / "loss.svg")
    point_counts = count_curve_points(tmp_path / "loss.svg")[:2]  # the rest are the legend's
    assert point_counts == [len(read_log(run, required_key=key)) for key in ("loss", "val_loss")]
    assert "a & b: validation loss" in [text.text for text in svg.findall(".//{*}text")]


@pytest.mark.parametrize(
    "name", ["_baseline", r"$\frac$ and $x$", "실험 ភាសា", "<b>007", "x" * 200], ids=len
)
def test_report_keeps_run_name_as_text(trained_run, tmp_path, name):
    run = shutil.copytree(trained_run, tmp_path / name)
    with warnings.catch_warnings(action="error"):
        svg = ElementTree.parse(write_report([run], tmp_path / "loss.svg"))
        page = ParsedPage(write_report([run]))
    assert f"{name}: training loss" in [text.text for text in svg.findall(".//{*}text")]
    assert name in page.text


def test_report_downsamples_long_run(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    rng, keys = (
        random.Random(0),
        ["loss", "val_loss", "val_bits_per_byte", "lr", "grad_norm", "tokens_per_second"],
    )
    entries = (
        dict.fromkeys(["step", "tokens", "elapsed_seconds"], step)
        | dict.fromkeys(keys, rng.random())
        for step in range(1, 20_001)
    )
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    path = write_report([run])
    assert count_curve_points(path) == [400] * 8
    assert path.stat().st_size < 100_000 * 8 / 6


def test_report_before_first_step_has_no_curves(trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run", ignore=lambda *_: ["metrics.jsonl"])
    assert "svg" not in ParsedPage(write_report([run])).tags
    assert (
        ElementTree.parse(write_report([run], tmp_path / "loss.svg")).getroot().tag.endswith("svg")
    )


def test_report_ignores_and_preserves_matplotlib_settings(trained_run, tmp_path):
    expected = write_report([trained_run], tmp_path / "a.svg").read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        settings = matplotlib.rcParams.copy()
        assert write_report([trained_run], tmp_path / "b.svg").read_bytes() == expected
        assert matplotlib.rcParams.copy() == settings


def test_report_escapes_user_text_during_training(config, tmp_path, capsys):
    markup = "</pre><script>alert(1)</script><img src=x>"
    config["samples"]["prompts"] = [markup]
    config["sources"] = {markup: config["sources"]["story"]}
    run, pages = tmp_path / "run", []

    def render_page(entry):
        with (run / "metrics.jsonl").open("r+") as log:
            size = log.seek(0, 2)
            log.write('{"step": 9')  # a partially written line
            log.flush()
            run_command(capsys, "report", run)
            log.truncate(size)
        pages.append(ParsedPage(run / "report.html"))

    minillama.train(config, ["train.steps=3"], callbacks=[render_page])
    assert "not finished" in pages[0].text
    assert pages[-1].text.count(markup) == 3
    assert not {"script", "img"} & set(pages[-1].tags)


def test_report_omits_held_out_prompts_logged_before_samples_prompts_was_set(
    translator_runs, tmp_path
):
    run = shutil.copytree(translator_runs[1], tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["config"]["samples"]["prompts"] = ["public"]
    (run / "run.json").write_text(json.dumps(record))
    sample = {"step": 350, "prompt": minillama.load(run).format_prompt("public", False, "ko", "en")}
    with (run / "samples.jsonl").open("a") as log:
        print(json.dumps(sample | {"text": "response"}), file=log)
    (history,) = read_runs([run])
    assert history.read_public_samples() == [sample | {"text": "response"}]


@pytest.mark.parametrize("name", ["index.html", "logo.svg"])
def test_report_replaces_only_reports_without_overwrite(trained_run, tmp_path, capsys, name):
    path = tmp_path / name
    original = f"<!doctype html><p>Mine: {(ROOT / 'docs' / 'losses.svg').read_text()}"
    path.write_text(original)
    command = ["report", trained_run, "--output", path]
    assert "--overwrite" in run_command(capsys, *command, status=2).err
    assert path.read_text() == original
    run_command(capsys, *command, "--overwrite")
    assert "Mine" not in path.read_text("utf-8")
    assert report._is_report(path)


def test_report_replaces_reports_of_earlier_releases(trained_run, tmp_path):
    with tarfile.open(Path(__file__).with_name("released-reports.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    paths = sorted(tmp_path.iterdir())
    assert [report._is_report(path) for path in paths] == [True] * 4
    assert "minillama report" in write_report([trained_run], paths[-1]).read_text("utf-8")


def test_svg_marks_different_held_out_texts(translator_runs, trained_run, tmp_path):
    svg = ElementTree.parse(write_report([trained_run, translator_runs[0]], tmp_path / "a.svg"))
    text = " ".join(text.text for text in svg.findall(".//{*}text"))
    assert "not comparable" in text
    assert "base: validation loss (held-out text B)" in text
