import random
from itertools import pairwise

import pytest

from minillama import UserError
from minillama.text_files import iterate_lines, read_lines, split_line_blocks, zip_aligned_lines


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", []),
        ("\n", [""]),
        ("\ufeffa\r\n\r\nb", ["a", "", "b"]),
        ("a\u2028b\rc\n", ["a\u2028b\rc"]),
        ("a\nb\rc\rd\re\rf\rg\n", ["a", "b\rc\rd\re\rf\rg"]),
        ("one\rtwo\r", ["one", "two"]),
        ("a\r\rb\rc\n", ["a", "", "b", "c"]),
    ],
)
def test_read_lines_splits_at_cr_only_if_it_is_the_line_ending(tmp_path, content, expected):
    (tmp_path / "a.txt").write_bytes(content.encode())
    assert read_lines(tmp_path / "a.txt") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\ncaf\xe9\n", "line 2: not UTF-8"),
        (b"one\ntwo\nthree\0\n", "line 3: not UTF-8"),
        (b"one\rtwo\rcaf\xe9\r", "line 3: not UTF-8"),
    ],
)
def test_read_lines_error_reports_file_and_cause(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.txt.*{message}"):
        read_lines(tmp_path / "a.txt")


def test_zip_aligned_lines_ignores_only_trailing_blank_lines():
    assert list(zip_aligned_lines([["a", "", " "], ["b"]], ["x", "y"])) == [["a", "b"]]
    with pytest.raises(UserError, match="x has 1 lines and y has 4"):
        list(zip_aligned_lines([["a"], ["b", "", "c", ""]], ["x", "y"]))


def test_lines_do_not_depend_on_block_boundaries():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["a", "bc", "\n", "\r\n"], k=20)) + "z"
        cuts = [0, *sorted(rng.choices(range(len(text)), k=8)), len(text)]
        blocks = [text[start:end] for start, end in pairwise(cuts)]
        assert list(iterate_lines(split_line_blocks(blocks, "a.txt"))) == text.splitlines()


def test_cr_lines_do_not_depend_on_block_boundaries():
    rng = random.Random(0)
    for _ in range(200):
        text = "a\rb\rc" + "".join(rng.choices(["a", "bc", "\r", "\r\n"], k=20))
        cuts = [0, *sorted(rng.choices(range(5, 9), k=1) + rng.sample(range(9, 25), 6)), len(text)]
        blocks = [text[:5], *(text[max(5, start) : end] for start, end in pairwise(cuts))]
        assert list(iterate_lines(split_line_blocks(blocks, "a.txt"))) == text.splitlines()
