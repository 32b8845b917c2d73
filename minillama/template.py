"""Prompt templates and text normalisation, shared by fine-tuning and inference."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from string import Formatter
from typing import Literal, Self

from pydantic import BaseModel, model_validator

from minillama.errors import UserError

Direction = tuple[str, str]  # (source language, target language)

# Between the fields of a prompt in clean text. Unicode reserves this noncharacter for internal use.
FIELD_SEPARATOR = "\ufdd0"

DEFAULT_TEMPLATES = {
    "sft": "{prompt}\n",
    "chat": "",  # the tokenizer has its template
    "translate": "{source}\n{source_language}-{target_language}\n",
}


def normalise_text(text: str, character_map: Mapping[str, str]) -> str:
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
    for old, new in character_map.items():
        text = text.replace(old, new)
    return text


def join_fields(values: Sequence[str]) -> str:
    """Return one text for the values of a template's fields, which `format_prompt` accepts."""
    if len(values) == 1 or not any(values):
        return values[0]
    return FIELD_SEPARATOR.join([value.replace(FIELD_SEPARATOR, "") for value in values])


class Template(BaseModel, frozen=True):
    task: Literal["sft", "chat", "translate"]
    text: str
    directions: list[Direction] = []
    character_map: dict[str, str] = {}

    @model_validator(mode="after")
    def check_fields(self) -> Self:
        if self.task == "chat":
            return self
        # Plain names only: a downloaded model's template must not access attributes or items.
        fields, allowed = _parse_fields(self.text), _parse_fields(DEFAULT_TEMPLATES[self.task])
        description, required = ", ".join(sorted(allowed)), {"{source}"}
        if self.task == "sft":
            description, required = "{prompt} and other plain names", set() if fields else allowed
            allowed = {field for field in fields if field[1:-1].isidentifier()}
        if not fields <= allowed:
            raise ValueError(
                f"the template may contain {description}, but not "
                f"{min(fields - allowed)}. Escape a literal brace by doubling it."
            )
        # The target language is implied unless some source language has several.
        if len({source for source, _ in self.directions}) < len(self.directions):
            required.add("{target_language}")
        if not required <= fields:
            raise ValueError(f"the template must contain {min(required - fields)}")
        return self

    @cached_property
    def field_names(self) -> list[str]:
        """The fields that a record or a caller fills: `prompt` first, then in order of use."""
        if self.task == "translate":
            return ["source"]
        names = dict.fromkeys(name for _, name, _, _ in Formatter().parse(self.text) if name)
        return sorted(names, key=lambda name: name != "prompt")

    def merge_fields(self, prompt: str, fields: Mapping[str, str]) -> str:
        """Return the text for `format_prompt`. `prompt` fills the first field not in `fields`."""
        if unknown := fields.keys() - self.field_names:
            names = ", ".join(self.field_names)
            raise UserError(f"the template has no field {min(unknown)!r}, only {names:.300}")
        omitted = [name for name in self.field_names if name not in fields]
        if prompt and not omitted:
            raise UserError("fields fills the whole template, so the prompt must be empty")
        values = dict.fromkeys(omitted[:1], prompt) | dict(fields)
        return join_fields([str(values.get(name, "")) for name in self.field_names])

    def format_prompt(self, text: str, direction: Direction = ("", "")) -> str:
        """`text` is the first field, which leaves the others empty, or is from `join_fields`."""
        if self.task == "chat":  # it is the user's message
            return text
        names = self.field_names
        values = dict.fromkeys(names, "")
        if self.task == "translate":
            values["source_language"], values["target_language"] = direction
        for name, value in zip(names, text.split(FIELD_SEPARATOR, len(names) - 1), strict=False):
            values[name] = normalise_text(value, self.character_map).strip()
        return self.text.format_map(values)


def _parse_fields(text: str) -> set[str]:
    return {
        f"{{{name}{f'!{conversion}' if conversion else ''}{f':{spec}' if spec else ''}}}"
        for _, name, spec, conversion in Formatter().parse(text)
        if name is not None
    }
