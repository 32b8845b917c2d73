"""The fields of a fine-tuning record that reach its prompt."""

import json
from pathlib import Path

import pandas
import pytest
from data.helpers import parse_file
from support import prepare_sources

from minillama import UserError
from minillama.config_loading import load_config
from minillama.formats.migrations import upgrade_record
from minillama.template import Template

CASES = Path(__file__).parents[2] / "cases"
RECORDS = [
    {"system": "Be brief.", "instruction": "Add.", "input": "1 and {2}", "output": 3},
    {"system": "", "instruction": "Count.", "input": "", "output": 1},
]
WRITERS = {
    "json": lambda frame: frame.to_json(orient="records"),
    "jsonl": lambda frame: frame.to_json(orient="records", lines=True),
    "csv": lambda frame: frame.to_csv(),
    "tsv": lambda frame: frame.to_csv(sep="\t"),
    "parquet": lambda frame: frame.to_parquet(),
}


def read_examples(path, records, template="{prompt}", **settings):
    content = WRITERS[path.suffix[1:]](pandas.DataFrame(records))
    examples = parse_file(path, content, train={"task": "sft", "template": template}, **settings)
    return [(Template(task="sft", text=template).format_prompt(p), r) for p, r in examples]


@pytest.mark.parametrize("columns", [{}, {"columns": ["instruction", "output"]}])
@pytest.mark.parametrize("name", ["tasks.json", "one-instruction.json"])
def test_alpaca_prompts_have_instruction_and_input(tmp_path, name, columns):
    path = CASES / "alpaca-input" / name
    corpus = prepare_sources(tmp_path, {"s": {"files": str(path), **columns}}, "train.task=sft")
    expected = [
        (f"{record['instruction']}\n\n{record['input']}", record["output"])
        for record in json.loads(path.read_bytes())
    ]
    assert len(expected) == 30 and list(corpus.parts["train"][0].examples.pairs.read()) == expected


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("template", "settings", "prompts"),
    [
        ("{prompt}", {}, ["Add.\n\n1 and {2}", "Count."]),
        ("{prompt}", {"append_input": False}, ["Add.", "Count."]),
        (
            "{prompt}",
            {"columns": ["system", "instruction", "output"]},
            ["Be brief.\n\nAdd.", "Count."],
        ),
        ("{input}|{prompt}", {}, ["1 and {2}|Add.", "|Count."]),
        ("{system} {instruction} {input} ", {}, ["Be brief. Add. 1 and {2} ", " Count.  "]),
    ],
)
def test_prompt_fields_in_every_format(tmp_path, suffix, template, settings, prompts):
    examples = read_examples(tmp_path / f"a.{suffix}", RECORDS, template, **settings)
    assert examples == list(zip(prompts, "31", strict=True))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("prompt", "field"),
    [
        ("instruction", "context"),
        ("question", "context"),
        ("input", "context"),
        ("prompt", "input"),
    ],
)
def test_input_field_follows_any_default_prompt(tmp_path, suffix, prompt, field):
    records = [{field: "Ann ran.", prompt: "Who?", "response": "Ann", "category": "qa"}]
    path = tmp_path / f"a.{suffix}"
    for settings in ({}, {"columns": [prompt, "response"]}):
        assert read_examples(path, records, **settings) == [("Who?\n\nAnn ran.", "Ann")]
        assert read_examples(path, records, append_input=False, **settings) == [("Who?", "Ann")]


def test_context_that_is_not_text_names_append_input(tmp_path):
    records = [{"question": "Who?", "context": {"title": "Ann"}, "answer": "Ann"}]
    with pytest.raises(UserError, match=r"expected text.*sources\.s\.append_input=false"):
        read_examples(tmp_path / "a.jsonl", records)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{prompt} {topic}", "no column 'topic' among .*'system'.*train.template"),
        ("{prompt} {response}", "omit {response}"),
        ("{prompt} {output}", "no column 'response'"),
        ("no field", "must contain {prompt}"),
        *((text, "plain names") for text in ["{a.b}", "{a[0]}", "{a!r}", "{a:>9}", "{0}", "{}"]),
    ],
)
def test_invalid_template_field_is_rejected(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        read_examples(tmp_path / "a.jsonl", RECORDS, template)


def test_earlier_run_keeps_its_prompts(tmp_path):
    source = {"files": ["a.json"], "columns": ["instruction", "output"]}
    record = {"format_version": 4, "config": {"sources": {"s": source}, "train": {"task": "sft"}}}
    settings = load_config(upgrade_record(record, tmp_path)["config"]).sources["s"]
    settings = settings.model_dump(exclude={"files"})
    assert read_examples(tmp_path / "a.json", RECORDS, **settings)[0] == ("Add.", "3")
