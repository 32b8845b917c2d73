"""Parse and validate the JSON files of a model or a run, which may come from anywhere."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from minillama.errors import UserError

MAX_JSON_DEPTH = 64


def parse_json_object(path: Path) -> dict[str, Any]:
    """Raise OSError if `path` cannot be read, and UserError if its content is invalid."""
    try:
        record = json.loads(path.read_bytes())
        is_too_deep = _exceeds_max_depth(record)
    except OSError as error:  # only a failure to open names the path
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    except ValueError as error:
        raise UserError(f"cannot read {path}: {error}") from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise UserError(f"cannot read {path}: it is nested more than {MAX_JSON_DEPTH} levels deep")
    if not isinstance(record, dict):
        raise UserError(f"cannot read {path}: it is not a JSON object")
    return record


def _exceeds_max_depth(record: Any) -> bool:
    """The parser accepts depths at which a later copy, comparison or repr overflows the stack."""
    level = [record]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        level = [v for node in containers for v in (node.values() if type(node) is dict else node)]
    return bool(containers)


def validate_fields[T: BaseModel](schema: type[T], fields: Any, path: Path, table: str = "") -> T:
    """Validate `fields`, from the key `table` of `path`. The error names the first invalid key."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(str(part) for part in (table, *problem["loc"]) if part != "")
    if problem["type"] == "missing":
        raise UserError(f"{path} has no {key}")
    reason = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    reason = reason.partition(" or instance of ")[0]  # the name of a private class
    raise UserError(f"{path} has {key:.100} = {problem['input']!r:.80}: {reason:.200}")
