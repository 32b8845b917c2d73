import json

import pytest
from support import run_command


@pytest.fixture
def run_eval(capsys):
    """Return a function that runs `minillama eval --json` and parses its output."""
    return lambda *args: json.loads(run_command(capsys, "eval", "--json", *args).out)
