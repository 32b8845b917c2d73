"""The provenance of `model.init`: its Hugging Face name and its licence, but no local path."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minillama.formats.locate import HUB_NAME, is_hub_name
from minillama.formats.model_config import read_json_object

FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_MAX_VALUE_LENGTH, _MAX_VALUE_COUNT = 200, 16
_LICENSE = r"(?![~/\\]|\.+[/\\]|[A-Za-z]:[/\\]|file:|null$).+"  # neither a path nor YAML's null
_VALUE_PATTERNS = {
    "license": _LICENSE,
    "license_name": _LICENSE,
    # A relative link leads to a file of the base, and a user name or a query can be a credential.
    "license_link": r"https?://[^\s@?]+",
}


def describe_base_model(name: str, directory: Path) -> dict[str, Any]:
    """Return the metadata for a model that starts from `name`, which resolved to `directory`.

    Its `base_model` holds front matter for the card: `base_model`, which is the nearest ancestor
    that has a Hugging Face name, and the licence. The result is empty if neither is known.
    """
    card = _read_front_matter(directory / "README.md")
    recorded = read_json_object(directory / "config.json").get("base_model")
    recorded = recorded if isinstance(recorded, dict) else {}
    names = (
        list(filter(is_hub_name, [name]))
        or _find_cached_name(directory)
        or list(filter(is_hub_name, _select_strings(card.get("base_model"), HUB_NAME)))
        or _select_strings(recorded.get("base_model"), HUB_NAME)
    )
    fields = {"base_model": names} | (_select_license(card) or _select_license(recorded))
    known = {key: values if values[1:] else values[0] for key, values in fields.items() if values}
    return {"base_model": known} if known else {}


def _find_cached_name(directory: Path) -> list[str]:
    snapshot = re.search(r"/models--([^/]+)/snapshots/[^/]+$", directory.resolve().as_posix())
    return _select_strings(snapshot and snapshot[1].replace("--", "/"), HUB_NAME)


def _read_front_matter(path: Path) -> dict[str, Any]:
    """Return {} for a missing or invalid card, which does not prevent training."""
    import yaml

    match = FRONT_MATTER.match(path.read_text("utf-8-sig", "replace") if path.is_file() else "")
    try:
        fields = yaml.load(match[1] if match else "", yaml.BaseLoader)  # builds only strings
    except (yaml.YAMLError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _select_license(fields: Mapping[str, Any]) -> dict[str, list[str]]:
    values = {key: _select_strings(fields.get(key), rule) for key, rule in _VALUE_PATTERNS.items()}
    return values if any(values.values()) else {}


def _select_strings(value: Any, pattern: str) -> list[str]:
    """Return the strings in `value`, a string or a list, that match `pattern` as a single line."""
    items = value[:_MAX_VALUE_COUNT] if isinstance(value, list) else [value]
    lines = [" ".join(item.split()) for item in items if isinstance(item, str)]
    return [
        line
        for line in lines
        if len(line) <= _MAX_VALUE_LENGTH and line.isprintable() and re.fullmatch(pattern, line)
    ]
