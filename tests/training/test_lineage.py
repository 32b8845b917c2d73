"""A model is scored only on text that neither it nor its base models have trained on."""

import random
import re
import shutil
import string
import textwrap
from pathlib import Path

import pytest
from support import (
    assert_matches_uninterrupted_run,
    build_fine_tuning_config,
    build_pairs_config,
    decode_documents,
    run_command,
    train_until,
)

import minillama
from minillama import UserError
from minillama.training.preparation import prepare_run


def generate_book(seed, word_count=4000):
    """Every word is unique, so a word identifies its passage."""
    rng = random.Random(seed)
    words = ("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(word_count))
    return textwrap.fill(" ".join(words), 70) + "\n"


def get_words(corpus, split):
    return set(" ".join(decode_documents(corpus, split=split)).split())


@pytest.fixture
def books(config, tmp_path):
    (tmp_path / "books").mkdir()
    (tmp_path / "books" / "a.txt").write_text(generate_book(0))
    config["sources"] = {"books": {"files": str(tmp_path / "books")}}
    config["train"] |= {"steps": 2, "warmup_steps": 0}
    return tmp_path / "books"


@pytest.mark.parametrize("edit", ["added book", "rewrapped book with a preface"])
def test_added_text_keeps_held_out_text_held_out(config, books, tmp_path, edit):
    base, before = minillama.train(config).run_dir, prepare_run(config).corpus
    (books / "b.txt").write_text(generate_book(1))
    if edit != "added book":
        (books / "a.txt").write_text(generate_book(2, 77) + textwrap.fill(generate_book(0), 55))
    with pytest.raises(UserError, match=r"b\.txt was added(?s:.*)model\.init="):
        minillama.train(config)
    shutil.rmtree(tmp_path / ".minillama-cache") if edit == "added book" else None
    config["model"], config["run"]["dir"] = {"init": str(base)}, str(tmp_path / "more")
    after = prepare_run(config).corpus
    assert after.tokenizer.fingerprint == before.tokenizer.fingerprint
    assert get_words(before, "validation") <= get_words(after, "validation")
    assert len(get_words(before, "train") & get_words(after, "validation")) < 12
    assert not get_words(after, "train") & get_words(after, "validation")
    assert after.counts[0]["validation"] == len(decode_documents(after, split="validation"))
    assert len(get_words(after, "train")) > 1.7 * len(get_words(before, "train"))

    train_until(1, config)
    base.rename(tmp_path / "hidden")  # the run has recorded what it needs of its base
    minillama.train(config)
    (tmp_path / "hidden").rename(base)
    assert_matches_uninterrupted_run(config)


def test_held_out_records_stay_out_of_an_added_file_of_lines(config, books, tmp_path):
    lines = generate_book(0, 2000).splitlines()
    (books / "a.txt").write_text("\n".join(lines[:150]))
    config["sources"]["books"]["document"] = "line"
    base, before = minillama.train(config).run_dir, prepare_run(config).corpus
    (tmp_path / "more.txt").write_text("\n".join(random.Random(0).sample(lines, len(lines))))
    overrides = {"model.init": base, "run.dir": tmp_path / "more"}
    after = prepare_run(config, overrides | {"sources.more.files": tmp_path / "more.txt"}).corpus
    assert get_words(before, "validation") <= get_words(after, "validation")
    assert not get_words(before, "validation") & get_words(after, "train")
    assert not get_words(before, "train") & get_words(after, "validation")
    assert len(get_words(after, "train")) > 1.5 * len(get_words(before, "train"))


def test_model_that_trained_on_everything_has_no_held_out_score(config, books, tmp_path, capsys):
    clean = minillama.train(config)
    base = minillama.train(config, {"run.dir": tmp_path / "base", "data.validation": 0}).run_dir
    for runs in ([base, clean.run_dir], [clean.run_dir, base]):
        scores = dict(zip(runs, minillama.evaluate(runs, memorisation=False), strict=True))
        assert "loss" not in scores[base] and str(base) in scores[base]["note"]
        assert scores[clean.run_dir]["loss"] == pytest.approx(clean.best["val_loss"], rel=1e-5)
    assert "no held-out score" in run_command(capsys, "eval", "--model", base, clean.run_dir).out

    for init, name in [(base, "child"), (tmp_path / "child", "grandchild")]:
        result = minillama.train(config, {"run.dir": tmp_path / name, "model.init": init})
        assert "val_loss" not in result.best
        assert re.search(f"{re.escape(str(base))} .* no held-out score", capsys.readouterr().err)


def test_compared_models_share_the_text_that_neither_trained_on(config, books, tmp_path):
    small = minillama.train(config, {"run.dir": tmp_path / "small"}).run_dir
    large = minillama.train(config, {"data.validation": 0.5}).run_dir
    both = minillama.evaluate([small, large], memorisation=False)
    alone = [minillama.evaluate(run, memorisation=False) for run in (small, large)]
    assert both[0]["bytes"] == both[1]["bytes"] == alone[0]["bytes"] < alone[1]["bytes"]


def test_fine_tuning_is_not_scored_on_pairs_that_pretraining_saw(tmp_path):
    base = build_pairs_config(tmp_path, 600)
    minillama.train(base, {"train.steps": 1, "data.test": 0})
    pretraining = prepare_run(base).corpus
    overrides = {"data.validation": 0.2, "data.test": 0}
    corpus = prepare_run(build_fine_tuning_config(base), overrides).corpus
    held_out = {
        text
        for part in corpus.parts["validation"]
        for p in part.examples.pairs.read()
        for text in p
    }
    assert held_out == set(decode_documents(pretraining, split="validation"))


def test_run_is_scored_on_its_own_held_out_text_after_its_files_change(config, books, tmp_path):
    result = minillama.train(config)
    expected = minillama.evaluate(result.run_dir)
    (books / "b.txt").write_text(generate_book(1))
    for path in (tmp_path / ".minillama-cache", result.run_dir / ".held-out"):  # as in format 4
        shutil.move(path, tmp_path / f"old{path.name}")
    assert minillama.evaluate(result.run_dir) == expected
    (tmp_path / "old.held-out").rename(result.run_dir / ".held-out")
    for path in (tmp_path / ".minillama-cache", books):
        shutil.rmtree(path)
    del expected["memorisation"], expected["diversity"]
    assert minillama.evaluate(result.run_dir) == expected


@pytest.mark.parametrize("setting", ["vocab_size=260", "kind=sentencepiece", "split=gpt-2"])
def test_tokenizer_setting_with_init_is_refused(config, trained_run, setting):
    config["model"] = {"init": str(trained_run)}
    with pytest.raises(UserError, match=rf"tokenizer\.{setting.partition('=')[0]} is .* model"):
        minillama.train(config, [f"tokenizer.{setting}"])
    assert not Path(config["run"]["dir"], "run.json").exists()


def test_run_with_a_symbol_list_starts_another_from_its_own_config(config, text_file, tmp_path):
    (tmp_path / "symbols.txt").write_bytes("\n".join(set(text_file.read_text("utf-8"))).encode())
    config["tokenizer"] = {"path": str(tmp_path / "symbols.txt")}
    base = minillama.train(config, {"train.steps": 1}).run_dir
    assert minillama.train(base, {"model.init": base, "run.dir": tmp_path / "more"}).steps == 1


def test_card_names_the_base_licence_and_keeps_edits(config, trained_run, tmp_path):
    base = shutil.copytree(trained_run / "model", tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: mit\nbase_model: owner/name\n---\n")
    config["model"], config["data"]["validation"] = {"init": str(base)}, 0
    card = minillama.train(config).model_dir / "README.md"
    edited = card.read_text().replace("tags:", "datasets: [stories]\ntags:") + "\nMy notes.\n"
    card.write_text(edited)
    shutil.rmtree(base)
    minillama.train(config, {"train.steps": 13})
    for line in ("license: mit", "owner/name", "datasets: [stories]", "My notes.", " 13 |"):
        assert line in card.read_text()


def test_config_of_a_fine_tuned_run_starts_another_run(config, trained_run, tmp_path):
    config["model"], config["tokenizer"] = {"init": str(trained_run)}, {}
    first = minillama.train(config, {"train.steps": 3})
    second = minillama.train(first.run_dir / "config.toml", {"run.dir": tmp_path / "again"})
    assert second.best == first.best
