"""A config that reuses the cached copy of a Python object."""

from pathlib import Path

import pytest
from support import run_command

from minillama import UserError
from minillama.config_loading import load_config
from minillama.data.discovery import Source
from minillama.evaluation.public_settings import redact_setting

TEXTS = [f"Record {number} is about a fox." for number in range(300)]


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store_records(records=TEXTS, **settings):
    return load_config({"sources": {"s": {"dataset": records, **settings}}})


def count_inputs(config, max_tokens):
    source = Source("s", load_config(config, {"sources.s.max_tokens": max_tokens}))
    return source.describe_files()["read"]["jsonl"]


def test_copy_that_was_cut_is_refused_for_a_higher_limit():
    config = store_records(max_tokens=100)
    assert count_inputs(config, 100) == count_inputs(config, 50) == 1
    for max_tokens in (101, None):
        with pytest.raises(UserError, match=r"max_tokens = 100, .*Pass the object .* again"):
            count_inputs(config, max_tokens)
    assert count_inputs(store_records(max_tokens=101), 101) == 1
    assert count_inputs(store_records(TEXTS[:40], max_tokens=100), None) == 1  # it was not cut


def test_clearing_the_cache_reports_the_loss_of_python_records(capsys):
    config = store_records()
    output = run_command(capsys, "cache", config.cache_dir, "--clear", "--keep-downloads")
    assert "warning" not in output.err
    assert count_inputs(config, None) == 1
    assert "copy of 1 Python" in run_command(capsys, "cache", config.cache_dir, "--clear").err
    with pytest.raises(UserError, match=r"passed from Python.*again, as sources\.s\.dataset"):
        count_inputs(config, None)


def test_unused_splits_are_noted(capsys):
    splits = {"train": TEXTS[:5], "validation": TEXTS[5:9]}
    store_records(splits)
    assert 'sources.s.validation_files="split:validation"' in capsys.readouterr().err
    store_records(splits, validation_files="split:validation")
    assert "note" not in capsys.readouterr().err


def test_shared_settings_have_a_short_label():
    for config in (store_records(), store_records(max_tokens=100)):
        files = config.sources["s"].files
        expected = f"Python records {Path(files[0]).parent.name[:8]}"
        assert redact_setting("sources.s.files", files) == [expected]
