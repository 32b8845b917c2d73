import random
import unicodedata

import pytest
from support import SHARED_DATA_DIRECTORY, generate_random_text, generate_story, needs_real_text

from minillama import UserError, text_files
from minillama.config import SourceConfig
from minillama.data.discovery import InputFile
from minillama.data.readers import source_file
from minillama.data.readers import text as text_reader
from minillama.data.readers.source_file import SourceFile
from minillama.data.readers.text import PASSAGE_CHARS, read_plain_text


def read_passages(path, **settings):
    source = SourceConfig(files=[str(path)], **settings)
    file = SourceFile(InputFile(path.name, path, "text", False), "books", source)
    return [text for chunk in read_plain_text(file, lambda _: None) for text in chunk().texts[0]]


@pytest.mark.parametrize(
    ("encode", "encoding"),
    [
        (lambda text: text.encode("utf-8-sig"), "utf-8"),
        (lambda text: text.replace("\n", "\r\n").encode(), "utf-8"),
        (lambda text: text.rstrip("\n").encode(), "utf-8"),
        (lambda text: unicodedata.normalize("NFD", text).encode(), "utf-8"),
        (lambda text: text.encode("utf-16"), "utf-16"),
    ],
    ids=["bom", "crlf", "no-final-newline", "nfd", "utf-16"],
)
def test_file_variants_give_identical_passages(text_file, encode, encoding):
    expected = read_passages(text_file)
    assert "".join(expected) == generate_story(0)
    text_file.write_bytes(encode(generate_story(0)))
    assert read_passages(text_file, encoding=encoding) == expected


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 3), ("utf-16", 1), ("utf-16-le", 1)])
def test_encoding_error_reports_file_line_and_setting(text_file, encoding, line):
    text_file.write_bytes("one\ntwo\ncafé\n".encode(encoding))
    with pytest.raises(UserError, match=rf"story\.txt, line {line}: .*sources\.books\.encoding"):
        read_passages(text_file)


@pytest.mark.parametrize("drop_blank_lines", [False, True])
def test_passages_independent_of_block_size(text_file, monkeypatch, drop_blank_lines):
    rng = random.Random(0)
    for _ in range(8):
        text = f"\n \n{generate_random_text(rng, 9000)}end\n"
        text_file.write_bytes(unicodedata.normalize("NFD", text).encode())
        expected = read_passages(text_file, drop_blank_lines=drop_blank_lines)
        lines = text.split("\n")[:-1]
        assert "".join(expected) == "".join(
            f"{line}\n" for line in lines if line.strip() or not drop_blank_lines
        )
        with monkeypatch.context() as patch:
            patch.setattr(text_files, "BLOCK_CHARS", rng.randint(50, 5000))
            assert read_passages(text_file, drop_blank_lines=drop_blank_lines) == expected


@pytest.mark.parametrize("unit", ["word ", "字"])
def test_file_without_newlines_split_into_passages(text_file, unit):
    text_file.write_bytes((unit * 20_000).encode())
    passages = read_passages(text_file)
    assert "".join(passages) == unit * 20_000 + "\n"
    assert max(map(len, passages)) <= 3 * PASSAGE_CHARS


def test_file_without_gutenberg_marker_kept_without_warning(text_file, capsys):
    assert "".join(read_passages(text_file, strip_gutenberg=True)) == generate_story(0)
    assert not capsys.readouterr().err


@needs_real_text
def test_gutenberg_stripping_removes_licence_from_real_books():
    bodies = {}
    for path in SHARED_DATA_DIRECTORY.glob("gutenberg*/*.txt"):
        encoding = "latin-1" if path.stem == "candide" else "utf-8"
        body = bodies[path.stem] = "".join(
            read_passages(path, strip_gutenberg=True, encoding=encoding)
        )
        assert 0 < len(path.read_text(encoding)) - len(body) < 22_000, path
        for boilerplate in [
            "gutenberg-tm",
            "small print!",
            " ebook",
            "gutenberg.org",
            "\nproduced by j",
        ]:
            assert boilerplate not in "\n" + body.lower(), path
    assert len(bodies) == 14
    assert (
        bodies["time_machine"].strip()
        == (SHARED_DATA_DIRECTORY / "heldout/time_machine.txt").read_text().strip()
    )
    assert bodies["wizard_of_oz"].rstrip().endswith("I'm so glad to be at home again!\"")
    assert bodies["tom_sawyer"].startswith("THE ADVENTURES OF TOM SAWYER")


STORIES = [f"Story {number} begins.\nIt ends." for number in range(30)]


@pytest.mark.parametrize(
    "joiner", ["\n<|endoftext|>\n", "\r\n<|endoftext|>\r\n\r\n", "<|endoftext|>"]
)
def test_separator_ends_a_document(read_records, joiner):
    for text in (joiner.join(STORIES), joiner.join(["", *STORIES, STORIES[0], ""])):
        assert read_records("a.txt", text) == STORIES
        assert read_records.counts["changes"] == {"separators_removed": text.count("<|")}
    assert read_records("a.txt", text, document="paragraph") == STORIES
    assert len(read_records("a.txt", text, document="line", deduplicate=False)) == 62


def test_separator_can_be_changed_or_disabled(read_records):
    assert read_records("a.txt", "\n%\n".join(STORIES), document_separator="\n%\n") == STORIES
    text = "<|endoftext|>".join(STORIES) + "\n"
    assert read_records("a.txt", text, document_separator="") == [text]


def test_quoted_separator_is_source_code(read_records):
    code = "EOS = \"<|endoftext|>\"\nids = encode('<|endoftext|>')\n"
    assert read_records("a.py", code) == [code]


def test_separated_documents_independent_of_block_size(read_records, monkeypatch):
    rng = random.Random(0)
    for trial in range(4):
        texts = [generate_story(n + trial, rng.choice([1, 5, 300, 900])).strip() for n in range(12)]
        for module in (text_files, text_reader):
            monkeypatch.setattr(module, "BLOCK_CHARS", rng.randint(20, 9000))
        documents = read_records("a.txt", "\n<|endoftext|>\n".join(texts))
        assert [document.rstrip() for document in documents] == texts


def test_text_split_by_paragraph_and_line(read_records):
    text = "\r\nOne\r\nline two\r\n \r\n\r\nThree"
    assert read_records("a.txt", text, document="paragraph") == ["One\nline two", "Three"]
    assert read_records("a.txt", text, document="line") == ["One", "line two", "Three"]


@pytest.mark.parametrize("document", ["file", "paragraph", "line"])
def test_plain_text_has_no_size_limit(read_records, monkeypatch, document):
    monkeypatch.setattr(source_file, "MAX_RECORD_BYTES", 1000)
    text = " ".join(map(str, range(350_000)))
    assert " ".join(read_records("a.txt", text, document=document)).strip() == text


@pytest.fixture
def read_aligned(read_records, tmp_path):
    def read_aligned(korean, english):
        (tmp_path / "a.en").write_bytes(english.encode())
        files = [str(tmp_path / "a.ko"), str(tmp_path / "a.en")]
        return read_records("a.ko", korean, files=files, format="aligned", languages=["ko", "en"])

    return read_aligned


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85", "\f", "\r"])
def test_unicode_line_separators_preserve_alignment(read_aligned, separator):
    assert read_aligned(f"하{separator}나\r\n둘\r\n\r\n", "One\nTwo") == [
        (f"하{separator}나", "One"),
        ("둘", "Two"),
    ]


def test_aligned_blank_side_removes_only_its_pair(read_aligned, read_records):
    assert read_aligned("일\n\n삼\n사\n오\n", "1\n2\n3\n\n5\n") == [
        ("일", "1"),
        ("삼", "3"),
        ("오", "5"),
    ]
    assert read_records.counts["removed"]["empty"] == 2


def test_misaligned_files_report_both_line_counts(read_aligned):
    with pytest.raises(UserError, match=r"a\.ko has 2 lines and .*a\.en has 4"):
        read_aligned("일\n이\n", "1\n2\n3\n4\n")
