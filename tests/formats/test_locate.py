import os
import shutil

import huggingface_hub.constants
import pytest
from support import (
    assert_identical,
    find_last_checkpoint,
    load_final_weights,
    read_log,
    run_script,
    train_until,
    write_config,
)

import minillama
from minillama import UserError
from minillama.formats.locate import find_checkpoint, find_model, find_run_directory


def test_find_model_does_not_query_hub_for_mistyped_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in ("runs/typo", "models/typo", "./a/b", "typo"):
        with pytest.raises(UserError, match="Name a run"):
            find_model(name)


@pytest.fixture
def offline_hub_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.parametrize("find_directory", [find_model, find_checkpoint])
def test_mistyped_path_is_reported_before_hub_error(offline_hub_cache, find_directory):
    with pytest.raises(UserError) as raised:
        find_directory("models/base")
    local_error, hub_error = str(raised.value).splitlines()[:2]
    assert local_error.startswith("models/base does not exist")
    assert "Hugging Face" not in local_error
    assert "download from Hugging Face failed" in hub_error


def test_find_run_directory_knows_snapshots(tmp_path):
    assert find_run_directory(tmp_path / "snapshots" / "step-0") is None
    (tmp_path / "run.json").touch()
    for name in ("snapshots/step-0", "checkpoints/step-5", "model"):
        assert find_run_directory(tmp_path / name) == tmp_path


@pytest.mark.slow
def test_resume_from_hub_checkpoint_name(config, tmp_path):
    """The checkpoint is in huggingface_hub's cache, as it would be after a download."""
    train_until(5, config)
    repository, commit = tmp_path / "hub" / "models--someone--story", "0" * 40
    shutil.copytree(find_last_checkpoint(config["run"]["dir"]), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline_env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    args = ["--config", write_config(config, tmp_path / "c"), f"run.dir={tmp_path / 'resumed'}"]
    process = run_script("train.py", *args, "run.resume_from=someone/story", env=offline_env)
    assert process.returncode == 0, process.stderr
    assert read_log(tmp_path / "resumed")[0]["step"] == 6
    assert_identical(
        load_final_weights(tmp_path / "resumed"),
        load_final_weights(minillama.train(config).run_dir),
    )
    missing = run_script("generate.py", "--model", "someone/else", env=offline_env)
    assert (missing.returncode, "download from Hugging Face failed" in missing.stderr) == (2, True)
