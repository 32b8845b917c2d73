"""A run can be moved, and its checkpoints published."""

import json
import shutil
from pathlib import Path

import pytest
from support import read_log, snapshot_files, train_until

import minillama
from minillama import UserError
from minillama.formats.run_paths import remove_locations


@pytest.mark.parametrize("destination", ["runs/b", "archive/2026/b"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_own_config_resumes_a_moved_run(config, tmp_path, monkeypatch, destination, is_inside):
    monkeypatch.chdir(tmp_path)
    train_until(5, config, "run.dir=runs/a", "sources.story.files=st*.txt")
    run = tmp_path / destination
    run.parent.mkdir(parents=True, exist_ok=True)
    Path("runs/a").rename(run)
    monkeypatch.chdir(run if is_inside else tmp_path)
    steps = []
    path = "config.toml" if is_inside else f"{destination}/config.toml"
    result = minillama.train(path, callbacks=[lambda entry: steps.append(entry["step"])])
    assert (result.run_dir.resolve(), min(steps), read_log(run)[-1]["step"]) == (run, 6, 12)
    assert not (tmp_path / "runs/a").exists() and not (run / "runs").exists()
    monkeypatch.chdir(tmp_path.parent)
    assert minillama.train(run, {"train.steps": 13}).steps == 13


def test_published_files_hold_no_path_and_resume_elsewhere(config, trained_run, tmp_path):
    config["model"] = {"init": str(trained_run)}
    config["data"]["cache_dir"] = str(tmp_path / "cache")
    train_until(5, config)
    published = shutil.copytree(tmp_path / "run/checkpoints/step-5", tmp_path / "published")
    for data in (snapshot_files(published) | snapshot_files(tmp_path / "run/model")).values():
        assert tmp_path.parent.name.encode() not in data and b"story.txt" not in data
    overrides = {"run.dir": tmp_path / "other", "run.resume_from": published}
    assert minillama.train(config, overrides).best == minillama.train(config).best


def test_checkpoint_record_has_no_credential_and_does_not_grow_with_the_files(trained_run):
    record = json.loads((trained_run / "run.json").read_text())
    urls = [f"https://me:secret@localhost/{index}.txt?token=secret" for index in range(1000)]
    record["config"]["sources"]["story"]["files"] = urls
    record["file_digests"]["story"] = dict.fromkeys(urls, "0" * 64)
    stored = json.dumps(remove_locations(record))
    assert "secret" not in stored and len(stored) < 5000


@pytest.mark.parametrize("text", ["a = " + "[" * 5000 + "]" * 5000, "a = " + "{b = " * 5000])
def test_deeply_nested_config_is_a_short_error(tmp_path, text):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UserError, match=r"c\.toml is not"):
        minillama.train(tmp_path / "c.toml")
