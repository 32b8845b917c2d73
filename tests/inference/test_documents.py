"""Every character of a document reaches the translator, and every loss is reported by line."""

import random
import re
from itertools import count, islice

import pytest
from support import SHARED_DATA_DIRECTORY, generate_random_text, needs_real_text

import minillama
from minillama.console import create_progress_bar, log_message
from minillama.inference.documents import _split_line
from minillama.inference.translation import Translation, Translator


@pytest.fixture(scope="module")
def model(translator_runs):
    return minillama.load(translator_runs[1], device="cpu")


@pytest.fixture
def echo(monkeypatch):
    """Make each translation its source in brackets, which shows how a document was split."""

    def echo_segments(self, segments, direction, on_progress):
        lengths = map(len, self.encode_prompts(segments, direction))
        assert max(lengths, default=0) < 0.6 * self.model.max_seq_len
        return [Translation(f"⟦{segment}⟧", True) for segment in segments]

    monkeypatch.setattr(Translator, "translate", echo_segments)


def assert_keeps_all_text(model, lines):
    for line, output in zip(lines, model.translate(lines, "en"), strict=True):
        assert "".join(output.replace("⟦", "").replace("⟧", "").split()) == "".join(line.split())


def test_lines_keep_their_indentation_and_split_at_sentences_then_clauses(model, echo):
    clause = " ".join(["red fox sees owl"] * 3)
    text = f'\t Mr. Fox. "Owl! Red?" he said.\n\n  \n{clause}, fox; {clause}'
    expected = f'\t ⟦Mr. Fox.⟧ ⟦"Owl!⟧ ⟦Red?" he said.⟧\n\n\n⟦{clause}, fox;⟧ ⟦{clause}⟧'
    assert model.translate(text, "en") == expected
    assert model.translate("Fox. Owl.", "en", split_sentences=False) == "⟦Fox. Owl.⟧"


def test_random_and_very_long_lines_keep_all_text(model, echo):
    rng = random.Random(0)
    lines = [generate_random_text(rng, 60).replace("\n", rng.choice('"(\r. ')) for _ in range(100)]
    assert_keeps_all_text(model, [*lines, "owl " * 5000, "x" * 3000])


@needs_real_text
def test_chapter_keeps_all_text(model, echo):
    book = (SHARED_DATA_DIRECTORY / "heldout" / "time_machine.txt").read_text("utf-8")
    assert_keeps_all_text(model, [p.replace("\n", " ") for p in book[:12_000].split("\n\n")])


def test_later_sentences_are_translated(model):
    sentences = ["빨간 여우! ", "작은 올빼미! ", "제빵사 그린다"]
    expected = " ".join(model.translate(sentences, "ko", "en"))
    assert model.translate("".join(sentences), "ko", "en") == expected
    assert expected.endswith("baker paints")


def test_input_is_read_as_the_output_is(model, echo):
    lines = (f"Fox {number}." for number in count())
    assert list(islice(model.translate_lazily(lines, "en"), 2)) == ["⟦Fox 0.⟧", "⟦Fox 1.⟧"]


def test_losses_are_reported_by_line(model, monkeypatch, capsys):
    outputs = {
        "A": ("", True),
        "B": ("no, no, no, no.", True),
        "C": ("the", False),
        "D": ("ok", True),
    }
    outputs["E"] = ("so", False, True)
    monkeypatch.setattr(
        Translator, "translate", lambda _, texts, *rest: [Translation(*outputs[t]) for t in texts]
    )
    monkeypatch.setattr("minillama.inference.documents._LINES_PER_CHUNK", 4)
    model.translate(["D", "A", "", "A", "B", "C", "E"], "en")
    assert re.findall("translation (.*)", capsys.readouterr().err) == [
        "is empty. Lines: 2, 4",
        "repeats itself. Lines: 5",
        "was truncated at the token limit. Lines: 6",
        "looped, and was cut after the first copy. Lines: 7",
    ]


def test_a_warning_leaves_no_progress_bar(capsys):
    with create_progress_bar("translating", total=1, leave=False, delay=600):
        log_message("warning")
    assert "translating" not in capsys.readouterr().err


def test_text_with_no_letters_is_copied_unless_lines_are_whole(model, echo):
    lines = ["\ufeffFox.", "\xa0\u2003* * *", "-" * 9, "$1,250.00", "=-" * 500]
    assert model.translate(lines, "en") == ["⟦Fox.⟧", *lines[1:]]
    assert model.translate("12", "en", split_sentences=False) == "⟦12⟧"


@pytest.mark.parametrize("line", ['"여우."라고 본다.', '"여우?" 하고 본다.'])
def test_a_korean_quotation_stays_with_its_verb(line):
    assert _split_line(f"{line} 여우.", "ko") == [f"{line} ", "여우."]
