"""Terminal output: results on stdout, messages and progress bars on stderr, and tables."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from tqdm.auto import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_suppressed = ContextVar("suppressed", default=False)
_logged_messages: ContextVar[set[str] | None] = ContextVar("logged_messages", default=None)


def escape_control_characters(text: str) -> str:
    """Replace the control characters that a terminal would interpret with hex escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Disable messages and progress bars, as on every rank except the main one."""
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


@contextmanager
def deduplicate_messages() -> Iterator[None]:
    """Log each distinct message once, during work that reads its input more than once."""
    token = _logged_messages.set(set())
    try:
        yield
    finally:
        _logged_messages.reset(token)


def log_message(message: str) -> None:
    logged = _logged_messages.get()
    if not _suppressed.get() and message not in (logged or ()):
        tqdm.write(escape_control_characters(message), file=sys.stderr)
    if logged is not None:
        logged.add(message)


def print_result(result: str, end: str = "\n") -> None:
    """Print `result` to stdout, escaping control characters only if stdout is a terminal."""
    print(escape_control_characters(result) if sys.stdout.isatty() else result, end=end, flush=True)


class _ProgressBar(tqdm):
    def refresh(self, *args: Any, **kwargs: Any) -> Any:
        """A message redraws every bar, but tqdm erases only one that has outlasted its delay."""
        if not self.disable and self.delay:
            if self.format_dict["elapsed"] < self.delay:
                return None
            self.delay = 0
        return super().refresh(*args, **kwargs)


def create_progress_bar(description: str, **options: Any) -> tqdm:
    # A log file keeps every redraw, so redraw less often there.
    interval = 0.2 if sys.stderr.isatty() else 5
    options |= {"mininterval": interval, "dynamic_ncols": True, "disable": _suppressed.get()}
    return _ProgressBar(desc=escape_control_characters(description), **options)


def format_table(
    rows: Sequence[Mapping[str, object]],
    table_format: Literal["plain", "github", "html"] = "plain",
    significant_digits: int = 4,
) -> str:
    """Render `rows` with one column for each key, as plain text, Markdown or escaped HTML."""
    from tabulate import tabulate  # imported on use, to keep the startup of `generate` fast

    keys = list(dict.fromkeys(key for row in rows for key in row))
    header = [key.replace("_", " ") for key in keys]
    body = [[_format_cell(row.get(key), significant_digits) for key in keys] for row in rows]
    alignments = [
        "right" if any(cell[0].isdigit() for cell in column) else "left"
        for column in zip(*body, strict=True)
    ]
    if table_format == "github":  # tabulate does not escape Markdown's column separator
        body = [[cell.replace("|", " ") for cell in cells] for cells in body]
    return tabulate(
        [header, *body],
        headers=() if table_format == "plain" else "firstrow",  # a header widens each column
        tablefmt=table_format,
        disable_numparse=True,  # a run named 007 or 1e3 is text
        stralign=None,
        colalign=None if table_format == "github" else alignments,
    )


def _format_cell(value: object, significant_digits: int) -> str:
    if isinstance(value, float):
        is_small = abs(value) < 10 ** (significant_digits - 1)
        return f"{value:,.{significant_digits}g}" if is_small else f"{value:,.0f}"
    if type(value) is int:
        return f"{value:,}"
    return "-" if value in (None, "") else escape_control_characters(str(value))
