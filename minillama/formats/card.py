"""The model card, README.md: numbers and language codes, but no training text or file paths.

The first save renders a card. Later saves refresh its figures in place, which preserves edits.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minillama.architecture import get_architecture
from minillama.atomic import atomic_write
from minillama.console import format_table
from minillama.formats.base_model import FRONT_MATTER
from minillama.modeling import TextGenerationModel
from minillama.template import Template

_CARD_TEMPLATE = """\
---
library_name: {library}
pipeline_tag: text-generation
{languages}tags:
- minillama
---

# {title} of {parameters:,} parameters

Trained with minillama{purpose}.

## Usage

Run the examples in the model directory.

{transformers_usage}

With torch and the included `modeling.py`:

```python
import json

from modeling import TextGenerationModel
from safetensors.torch import load_file

model = TextGenerationModel(**json.load(open("config.json"))["model_config"]).eval()
model.load_state_dict(load_file("model.safetensors"))
```

## Architecture

{architecture}

## Training

{training}
"""

_NOT_LLAMA = "Its architecture is not a Llama, so transformers and llama.cpp cannot run it."
_BASE_HEADING = "## Base model"
_BASE_SENTENCES = {
    "base_model": "The weights derive from {}.",
    "license": "The base model's licence is {}.",
    "license_name": "The name of the base model's licence is {}.",
    "license_link": "The base model's terms are at {}.",
}
_SCORES_HEADING = "## Translation of held-out pairs"
_SCORES_SECTION = re.compile(rf"\n({_SCORES_HEADING}\n)((?:[^|#\n].*\n|\n)*)((?:\|.*\n)*)")
_TABLE = re.compile(r"(?m)(?:^\|.*\n)+")
_PARAMETER_COUNT = re.compile(r"(?m)(?<= model of )[\d,]+(?= parameters$)")

_COMPLETION_EXAMPLE = """\
from transformers import pipeline

print(pipeline("text-generation", model=".")("The", max_new_tokens=20)[0]["generated_text"])"""

_CHAT_EXAMPLE = """\
from transformers import pipeline

messages = [{"role": "user", "content": "Hello."}]
output = pipeline("text-generation", model=".")(messages, max_new_tokens=40)
print(output[0]["generated_text"][-1]["content"])"""

_TEMPLATE_EXAMPLE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
# Training inputs were NFC-normalised, stripped of outer whitespace and put in this template.
prompt = model.config.prompt_template["text"].format({fields})
inputs = tokenizer(prompt, return_tensors="pt")
output = model.generate(**inputs, max_length=model.config.max_position_embeddings)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))"""


def write_model_card(
    path: Path,
    model: TextGenerationModel,
    training_state: Mapping[str, Any],
    metadata: Mapping[str, Any],
    previous_card: Path | None = None,
    arguments: Mapping[str, Any] | None = None,  # as saved; by default, model.config
) -> None:
    text = _render_card(model, arguments or model.config, training_state, metadata)
    if previous_card and previous_card.exists() and (previous := _read_card(previous_card)).strip():
        text = _refresh_card(previous, text)
    _write_card(path, _add_base_model(text, metadata.get("base_model", {})))


def _render_card(
    model: TextGenerationModel,
    arguments: Mapping[str, Any],
    training_state: Mapping[str, Any],
    metadata: Mapping[str, Any],
) -> str:
    template = metadata.get("prompt_template")
    counts = metadata.get("training_data", {}).get("counts", [])
    purpose, usage = "", _COMPLETION_EXAMPLE
    if template and template["task"] == "sft":
        names = Template.model_validate(template).field_names  # identifiers, but perhaps keywords
        values = dict.fromkeys(names, "") | {names[0]: "Hello."}
        fields = 'prompt="Hello."' if names == ["prompt"] else f"**{values}"
        purpose, usage = " to respond to prompts", _TEMPLATE_EXAMPLE.format(fields=fields)
    elif template and template["task"] == "chat":
        purpose, usage = " to chat", _CHAT_EXAMPLE
    elif template:
        directions = template["directions"]
        purpose = f" to translate {', '.join(f'`{a}` to `{b}`' for a, b in directions)}"
        source, target = next((pair for pair in directions if pair[0] == "en"), directions[0])
        languages = f'source_language="{source}", target_language="{target}"'
        usage = _TEMPLATE_EXAMPLE.format(fields=f'\n    source="Hello.", {languages}\n')
    sections = [_render_table([{"state": k, "value": v} for k, v in training_state.items()])]
    if any(key.startswith("val_") for key in training_state):
        sections.append("The `val_` metrics are measured on the validation split.")
    if counts:
        sections += ["Record counts:", _render_table(counts)]
    is_llama = get_architecture(model).is_llama
    return _CARD_TEMPLATE.format(
        library="transformers" if is_llama else "minillama",
        title="A Llama-style model" if is_llama else "A custom model",
        languages=_render_languages([row["language"] for row in counts]),
        parameters=model.num_parameters,
        purpose=purpose,
        transformers_usage=f"With transformers:\n\n```python\n{usage}\n```"
        if is_llama
        else _NOT_LLAMA,
        architecture=_render_table([{"setting": k, "value": v} for k, v in arguments.items()]),
        training="\n\n".join(sections),
    )


def _render_languages(languages: Sequence[str]) -> str:
    codes = [code for code in languages if code not in ("", "-", "prompt", "response")]
    return "language:\n" * bool(codes) + "".join(f'- "{code}"\n' for code in codes)


def _refresh_card(previous: str, generated: str) -> str:
    """Return `previous` with the figures of `generated`."""
    text = _PARAMETER_COUNT.sub(_PARAMETER_COUNT.findall(generated)[0], previous, count=1)
    text = _replace_scores(text, "")  # they measured earlier weights
    for table in _TABLE.findall(generated):
        text = _refresh_table(text, table)
    if not FRONT_MATTER.match(text):
        return f"{generated.partition('\n\n')[0]}\n\n{text}"
    # Added text can add a language. A list that differs from the record counts was edited.
    old, new = (_render_languages(_list_counted_languages(card)) for card in (previous, generated))
    is_unedited = f"\n{old}tags:" in text if old else not re.search(r"(?m)^language *:", text)
    return text.replace(f"\n{old}tags:", f"\n{new}tags:", 1) if is_unedited else text


def _list_counted_languages(text: str) -> list[str]:
    table = re.search(r"(?m)^\| *language *\| *read *\|.*\n(?:\|.*\n)+", text)
    return _list_row_keys(table[0]) if table else []


def _refresh_table(text: str, table: str) -> str:
    """Replace the table that has the header of `table` and most of its keys. Keep added rows."""
    header, keys = _split_cells(table.splitlines()[0])[:2], set(_list_row_keys(table))
    candidates = [m for m in _TABLE.finditer(text) if _split_cells(m[0])[:2] == header]
    match = max(candidates, key=lambda m: len(keys & {*_list_row_keys(m[0])}), default=None)
    if match is None:
        return text
    added_rows = [
        row
        for row in match[0].splitlines(keepends=True)[2:]
        if (key := _split_cells(row)[0]) not in keys and not key.startswith("val_")
    ]
    return text[: match.start()] + table + "".join(added_rows) + text[match.end() :]


def _list_row_keys(table: str) -> list[str]:
    return [_split_cells(row)[0] for row in table.splitlines()[2:]]


def _split_cells(row: str) -> list[str]:
    return [cell.strip() for cell in row.removeprefix("|").split("|")]


def _add_base_model(text: str, base: Mapping[str, Any]) -> str:
    """Add the fields of `base` that the front matter lacks, and a section that names them."""
    if not base:
        return text
    import yaml

    front_matter = FRONT_MATTER.match(text)
    assert front_matter is not None
    # license, license_name and license_link belong together, so one of them overrides all.
    present = re.findall(
        r"(?m)^['\"]?(license|base_model)(?:_name|_link)?['\"]? *:", front_matter[1]
    )
    missing = {key: value for key, value in base.items() if not key.startswith(tuple(present))}
    head, body = text[: front_matter.end(1)], text[front_matter.end(1) :]
    lines = yaml.safe_dump(missing, allow_unicode=True, width=1000) if missing else ""
    values = {key: _render_code_spans(base[key]) for key in _BASE_SENTENCES if key in base}
    if _BASE_HEADING not in body and not any(value in body for value in values.values()):
        sentences = [_BASE_SENTENCES[key].format(value) for key, value in values.items()]
        body += f"\n{_BASE_HEADING}\n\n{'\n'.join(sentences)}\n"
    return head + lines + body


def _render_code_spans(value: str | list[str]) -> str:
    """Markdown interprets nothing in a code span, except the backtick that ends it."""
    items = [value] if isinstance(value, str) else value
    return ", ".join(f"`{item.replace('`', "'")}`" for item in items)


def add_translation_scores(card_path: Path, scores: Sequence[Mapping[str, Any]]) -> None:
    """Add or replace the card's table of translation scores, and preserve its other text."""
    columns = ("direction", "lines", "beams", "bleu", "chrf", "bleu_signature")
    table = _render_table([{key: row[key] for key in columns} for row in scores])
    text = _read_card(card_path)
    if not _SCORES_SECTION.search(text):
        text += f"\n{_SCORES_HEADING}\n"
    _write_card(card_path, _replace_scores(text, f"{table}\n"))


def _replace_scores(text: str, table: str) -> str:
    """Put `table` under the heading of the scores. An empty section loses its heading."""

    def render_section(match: re.Match[str]) -> str:
        heading, notes, old_table = match.groups()
        content = "".join(f"\n{part.strip('\n')}\n" for part in (notes, table) if part.strip())
        separator = "" if old_table or match.end() == len(text) else "\n"
        return (f"\n{heading}{content}" if content else "") + separator

    return _SCORES_SECTION.sub(render_section, text, count=1)


def _read_card(path: Path) -> str:
    # surrogateescape preserves the bytes that an editor saved in another encoding.
    return path.read_text("utf-8-sig", "surrogateescape").removesuffix("\n") + "\n"


def _write_card(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(text.encode(errors="surrogateescape"))


def _render_table(rows: Sequence[Mapping[str, Any]]) -> str:
    return format_table(rows, "github", significant_digits=6)
