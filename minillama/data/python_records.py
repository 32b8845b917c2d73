"""The name of the cached copy of a Python object, and the checks before a config reuses it."""

import re
from pathlib import Path

from minillama.errors import UserError

RECORDS_FILE = "python-records.jsonl"
_RECORDS_PATH = re.compile(
    rf"(?P<digest>[0-9a-f]{{32}})[/\\](?:(?P<max_tokens>\d+)-tokens\.)?{re.escape(RECORDS_FILE)}\Z"
)


def format_records_name(max_tokens: int | None) -> str:
    """`max_tokens` is the limit at which the object was cut, or None for a complete copy."""
    return f"{max_tokens}-tokens.{RECORDS_FILE}" if max_tokens else RECORDS_FILE


def get_records_label(path: str) -> str | None:
    match = _RECORDS_PATH.search(path)
    return f"Python records {match['digest'][:8]}" if match else None


def check_stored_records(path: str, key: str, max_tokens: int | None) -> None:
    """If `path` is the copy of a Python object, check that it exists and has `max_tokens`."""
    if not (match := _RECORDS_PATH.search(path)):
        return
    advice = f"Pass the object to minillama.train again, as {key.rpartition('.')[0]}.dataset."
    if not Path(path).expanduser().exists():
        raise UserError(
            f"{key}: these records were passed from Python, and their copy is no longer in the "
            f"cache ({path}). {advice}"
        )
    if (limit := int(match["max_tokens"] or 0)) and not (max_tokens and max_tokens <= limit):
        raise UserError(
            f"{key}: these records were passed from Python with max_tokens = {limit:,}, and the "
            f"rest were not stored. {advice}"
        )
