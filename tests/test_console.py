import pytest

from minillama.console import escape_control_characters, format_table


def test_escape_control_characters_preserves_tab_and_newline():
    assert escape_control_characters("a\x1b[2J\r\x9b\tb\n한") == "a\\x1b[2J\\x0d\\x9b\tb\n한"


def test_format_table_aligns_numbers_right_and_marks_missing_cells():
    rows = [{"run": "base", "val_loss": 2.34567, "tokens": 12345}, {"run": "b", "tokens": 0}]
    assert format_table(rows).splitlines() == [
        "run   val loss  tokens",
        "base     2.346  12,345",
        "b            -       0",
    ]


@pytest.mark.parametrize("table_format", ["plain", "github", "html"])
@pytest.mark.parametrize("name", ["007", "1e3", "1.50", "nan", "True"])
def test_format_table_does_not_parse_strings_as_numbers(table_format, name):
    assert name in format_table([{"run": name}], table_format)


def test_format_table_escapes_html_and_control_characters():
    table = format_table([{"<i>": "<b>&\x1b[31m"}, {"<i>": "\x01"}], "html")
    for expected in ["&lt;i&gt;", "&lt;b&gt;&amp;\\x1b[31m", "\\x01"]:
        assert expected in table
