import shlex
import sys

import pytest
from support import ROOT

from minillama import UserError, errors

PIP_INSTALL = [sys.executable, "-m", "pip", "install"]
WHEEL_METADATA = """\
Metadata-Version: 2.4
Name: minillama
Version: 1.0
Requires-Dist: torch>=2.9; python_version < '3.14'
Requires-Dist: protobuf>=7; extra == 'all'
Requires-Dist: protobuf>=7; extra == 'sentencepiece'
Requires-Dist: sentencepiece<1,>=0.2; extra == "sentencepiece"
Requires-Dist: torch-xla==2.9.*; extra == 'xla'
"""


def parse_install_command(extra):
    return [
        argument.strip("\"'")
        for argument in shlex.split(errors.format_install_command(extra), posix=False)
    ]


def test_install_command_in_clone_names_clone_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_install_command("gguf") == [*PIP_INSTALL, "-e", f"{ROOT}[gguf]"]
    monkeypatch.setattr(errors, "__file__", str(tmp_path / "my clone" / "minillama" / "errors.py"))
    assert parse_install_command("xla") == [*PIP_INSTALL, "-e", f"{tmp_path / 'my clone'}[xla]"]


def test_install_command_for_wheel_names_requirements_of_extra(tmp_path, monkeypatch):
    (tmp_path / "minillama-1.0.dist-info").mkdir()
    (tmp_path / "minillama-1.0.dist-info" / "METADATA").write_text(WHEEL_METADATA)
    monkeypatch.setattr(errors, "__file__", str(tmp_path / "minillama" / "errors.py"))
    expected = [*PIP_INSTALL, "protobuf>=7", "sentencepiece<1,>=0.2"]
    assert parse_install_command("sentencepiece") == expected
    assert parse_install_command("xla") == [*PIP_INSTALL, "torch-xla==2.9.*"]
    assert " protobuf>" not in errors.format_install_command("sentencepiece")  # > must be quoted


def test_import_extra_error_contains_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="gguf is not installed") as raised:
        errors.import_extra("gguf", "gguf")
    assert str(raised.value).endswith(errors.format_install_command("gguf"))
