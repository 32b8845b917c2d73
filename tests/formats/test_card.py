import json
import random
import tarfile

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import ROOT, build_tiny_model, generate_story

from minillama.formats.base_model import describe_base_model
from minillama.formats.card import add_translation_scores
from minillama.formats.model_directory import save_model
from minillama.tokenizer import Tokenizer

BASE = {"base_model": {"base_model": "owner/story", "license": "apache-2.0"}}
SCORES = dict.fromkeys(["direction", "lines", "beams", "bleu", "chrf", "bleu_signature"], 77)


@pytest.fixture(scope="module")
def model_and_tokenizer():
    return build_tiny_model(vocab_size=300), Tokenizer.train([generate_story(0)], 300)


@pytest.fixture
def card_path(tmp_path):
    return tmp_path / "README.md"


@pytest.fixture
def save_step(model_and_tokenizer, card_path):
    def save(step, metadata=BASE, languages=("en",), **metrics):
        counts = [{"language": code, "read": 10 * step} for code in languages]
        metadata = metadata | {"training_data": {"counts": counts}}
        state = {"step": step, **metrics}
        save_model(card_path.parent, *model_and_tokenizer, state, metadata, previous_card=card_path)
        return card_path.read_bytes().decode(errors="replace")

    return save


def test_add_translation_scores_replaces_table_of_earlier_release(tmp_path):
    card_path, heading = tmp_path / "README.md", "## Translation of held-out pairs"
    card_path.write_text(f"Intro\n\n{heading}\n\n| bleu |\n| --- |\n| 1 |\n\nMy notes\n")
    scores = {"direction": "en-ko", "lines": 1200, "beams": 1, "bleu": 12.5, "chrf": 30.123456}
    add_translation_scores(card_path, [scores | {"bleu_signature": "nrefs:1|tok:char"}])
    intro, actual_heading, table, notes = card_path.read_text().split("\n\n")
    assert (intro, actual_heading, notes) == ("Intro", heading, "My notes\n")
    assert table.splitlines()[2:] == ["| en-ko | 1,200 | 1 | 12.5 | 30.1235 | nrefs:1 tok:char |"]


def test_card_names_base_model_and_license_through_chain(save_step, card_path):
    card = ModelCard(save_step(1))
    assert (card.data.base_model, card.data.license) == ("owner/story", "apache-2.0")
    assert "`owner/story`" in card.text
    assert "`apache-2.0`" in card.text
    assert describe_base_model(str(card_path.parent), card_path.parent) == BASE


@pytest.mark.parametrize(
    "license_text",
    ["a\n---\ntags: [b]", "`<img src=x>` [a](b) *c*", "no", "{} # \\1 é 🦙", "!!set"],
)
def test_foreign_license_stays_text(save_step, tmp_path, license_text):
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text(json.dumps({"base_model": {"license": license_text}}))
    metadata = describe_base_model(str(base), base)
    card = ModelCard(save_step(1, metadata))
    assert (card.data.license, card.data.tags) == (" ".join(license_text.split()), ["minillama"])
    sentence = MarkdownIt().parse(card.text)[-2]
    assert [token.type for token in sentence.children] == ["text", "code_inline", "text"]
    assert save_step(1, metadata) == save_step(1, metadata)


def test_edited_front_matter_survives_saves(save_step, card_path):
    text = save_step(1).replace("license: apache-2.0", "license: mit  # relicensed")
    text = text.replace("- minillama", "- minillama\n- fables").replace('- "en"', "- eng")
    card_path.write_bytes(f"\ufeff{text}".replace("\n", "\r\n").encode() + b"caf\xe9")
    for step in (2, 3):
        refreshed = save_step(step, languages=["en", "ko"])
        assert refreshed.split("---\n")[:2] == text.split("---\n")[:2]
        assert card_path.read_bytes().endswith(b"\ncaf\xe9\n")


def test_unedited_card_equals_new_card(save_step, card_path):
    save_step(1, val_loss=2.5, val_perplexity=12.2)
    add_translation_scores(card_path, [SCORES])
    refreshed = save_step(2, languages=["en", "ko"], val_loss=1.5)
    card_path.unlink()
    assert refreshed == save_step(2, languages=["en", "ko"], val_loss=1.5)


def test_text_added_between_any_paragraphs_survives_saves(save_step, card_path):
    rng = random.Random(0)
    notes = ["My note \\1 {0}.", "## Mine\n\nText", "| setting | value |\n|-|-|\n| dropout | 9 |"]
    for _ in range(6):
        card_path.unlink(missing_ok=True)
        save_step(1, val_loss=2.5)
        paragraphs = card_path.read_text().removesuffix("\n").split("\n\n")
        for note in notes:
            paragraphs.insert(rng.randint(1, len(paragraphs)), note)
        edited = "\n\n".join(paragraphs).replace("| 2.5 |", "| 2.5 |\n| hours | 3 |") + "\n"
        card_path.write_text(edited)
        for step in (2, 3):
            add_translation_scores(card_path, [SCORES])
            refreshed = save_step(step, val_loss=1.5)
        expected = edited.replace("| step | 1 |", "| step | 3 |").replace("| 2.5 |", "| 1.5 |")
        assert refreshed == expected.replace("| en | 10 |", "| en | 30 |")


def test_note_on_translation_scores_outlives_the_scores(save_step, card_path):
    save_step(1)
    add_translation_scores(card_path, [SCORES])
    text = card_path.read_text().replace("pairs\n", "pairs\n\nAbove.\n") + "\nBelow.\n"
    card_path.write_text(text)
    assert save_step(2).endswith("pairs\n\nAbove.\n\nBelow.\n")
    add_translation_scores(card_path, [SCORES])
    assert card_path.read_text().count("## Translation") == 1


@pytest.mark.parametrize("version", [1, 3, 4])
def test_released_card_keeps_edits_and_gains_figures(save_step, card_path, version):
    with tarfile.open(ROOT / "tests" / "released" / f"format-{version}.tar.xz") as archive:
        name = next(name for name in archive.getnames() if name.endswith("muon/model/README.md"))
        text = archive.extractfile(name).read().decode()
    card_path.write_text(text.replace("tags:", "license: mit\ntags:") + "\nMy notes\n")
    card = ModelCard(save_step(8, languages=[""], val_loss=1.5))
    assert (card.data.license, card.data.base_model) == ("mit", "owner/story")
    for expected in ["| step | 8 |", "| val_loss | 1.5 |", "| hidden_dim | 64 |", "| - | 80 |"]:
        assert expected in card.text
    assert (card.text.count("My notes"), card.text.count("## Training")) == (1, 1)
    assert not any(stale in card.text for stale in ["6,832", "| step | 6 |", "val_perplexity"])
