"""Hugging Face datasets, all of them local, and Python objects as sources."""

import itertools
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from support import decode_documents, generate_story, prepare_sources, snapshot_files

import minillama
from minillama import UserError
from minillama.config_loading import load_config
from minillama.data.discovery import Source
from minillama.data.saved_run import SavedRun
from minillama.training.resuming import inherit_recorded_settings, resolve_derived_defaults

TEXTS = [f"Record {number} is about a fox." for number in range(30)]
SPLITS = {"train": TEXTS[:20], "validation": TEXTS[20:25], "test": TEXTS[25:]}


@pytest.fixture(autouse=True)
def isolate_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf-cache")
    monkeypatch.chdir(tmp_path)


def build_dataset(texts):
    return datasets.Dataset.from_dict({"image": [b"\xff"] * len(texts), "text": texts})


def build_dataset_dict():
    return datasets.DatasetDict({split: build_dataset(texts) for split, texts in SPLITS.items()})


def read_source(source, split="train"):
    return decode_documents(prepare_sources(Path(), {"s": source}), split=split)


def write_repository(directory, texts_by_split):
    """Write a dataset repository with the subsets `lower` and `upper`."""
    configs = []
    for subset in ("lower", "upper"):
        (directory / subset).mkdir(parents=True, exist_ok=True)
        for split, texts in texts_by_split.items():
            lines = [json.dumps({"text": getattr(text, subset)()}) + "\n" for text in texts]
            (directory / subset / f"{split}.jsonl").write_text("".join(lines))
        files = [{"split": split, "path": f"{subset}/{split}.jsonl"} for split in texts_by_split]
        configs.append({"config_name": subset, "data_files": files})
    (directory / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


@pytest.mark.parametrize(
    "source",
    [
        {"files": "data/saved"},
        {"files": "data"},
        {"files": "data/saved/*"},
        {"dataset": "data/saved"},
    ],
)
def test_saved_dataset_is_read(source):
    build_dataset(TEXTS).save_to_disk("data/saved", num_shards=3)
    # `map` leaves such files beside the data.
    shutil.copy("data/saved/data-00000-of-00003.arrow", "data/saved/cache-0.arrow")
    assert read_source(source | {"deduplicate": False}) == TEXTS


def test_saved_dataset_dict_never_trains_on_its_other_splits(capsys):
    build_dataset_dict().save_to_disk("saved")
    for entry in ("saved", "saved/*", "saved/**"):
        assert read_source({"files": entry}) == SPLITS["train"]
        assert "of train, validation, test in saved" in capsys.readouterr().err
    assert read_source({"files": "saved", "test_files": "saved"}, "test") == SPLITS["test"]
    assert read_source({"files": "saved/test"}) == SPLITS["test"]
    assert read_source({"dataset": "saved", "split": "test"}) == SPLITS["test"]
    with pytest.raises(
        UserError, match=r"no split 'dev'\. Its splits are: train, validation, test"
    ):
        read_source({"dataset": "saved", "split": "dev"})


def test_damaged_saved_dataset_is_named():
    build_dataset(TEXTS).save_to_disk("saved")
    (path,) = Path("saved").glob("*.arrow")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UserError, match=r"00001\.arrow: cannot read it as an Arrow stream"):
        read_source({"files": "saved"})
    path.unlink()
    with pytest.raises(UserError, match=r"00001\.arrow is missing"):
        read_source({"files": "saved"})
    Path("saved/state.json").write_text("[]")
    with pytest.raises(UserError, match=r"cannot read saved.state\.json"):
        read_source({"files": "saved"})


def test_arrow_file_beside_text_is_still_skipped():
    Path("data").mkdir()
    Path("data/a.txt").write_bytes(b"Some text.\n")
    Path("data/a.arrow").write_bytes(b"\xff")
    assert read_source({"files": "data"}) == ["Some text.\n"]


def test_named_dataset_selects_subset_and_splits(monkeypatch):
    write_repository(Path("repository"), SPLITS)
    source, upper = {"dataset": "repository", "subset": "upper"}, [text.upper() for text in TEXTS]
    assert read_source(source) == upper[:20]
    assert read_source(source | {"split": "test[:2]"}) == upper[25:27]
    assert read_source(source | {"validation_files": "split:test"}, "validation") == upper[25:]
    limited = read_source(source | {"max_tokens": 60})
    assert 0 < len(limited) < 10 and limited == upper[: len(limited)]
    with pytest.raises(UserError, match=r"(?s)sources\.s\.dataset: cannot load .*lower.*upper"):
        read_source({"dataset": "repository"})
    with monkeypatch.context() as patch:
        patch.delattr(datasets, "load_dataset")
        assert read_source(source) == upper[:20]  # from the cache
    write_repository(Path("repository"), SPLITS | {"train": ["edited"]})
    assert read_source(source) == ["EDITED"]


@pytest.mark.parametrize(
    "build_source",
    [
        lambda: TEXTS,
        lambda: np.array(TEXTS),
        lambda: ({"text": text, "extra": object()} for text in TEXTS),
        lambda: build_dataset(TEXTS),
        lambda: build_dataset(TEXTS[::-1]).select(range(29, -1, -1)).with_format("numpy"),
        lambda: build_dataset(TEXTS).to_iterable_dataset(),
        lambda: datasets.DatasetDict({"test": build_dataset(["x"]), "train": build_dataset(TEXTS)}),
        lambda: pd.DataFrame({"id": range(30), "text": TEXTS}),
        lambda: {"dataset": [{"a": {"b": text}} for text in TEXTS], "columns": "a.b"},
    ],
)
def test_python_object_is_a_source(build_source):
    assert read_source(build_source()) == TEXTS


def test_moved_local_dataset_is_not_looked_up_by_name():
    Path("repository").mkdir()
    settings = {"sources": {"s": {"dataset": "repository"}}}
    recorded = resolve_derived_defaults(load_config(settings))
    Path("repository").rename("moved")
    resumed = inherit_recorded_settings(settings, recorded, True)
    for config in (load_config(recorded.model_dump()), resumed):
        with pytest.raises(UserError, match="neither a directory nor a dataset's name"):
            Source("s", config)


def test_python_splits_and_overrides():
    source = {"dataset": build_dataset_dict(), "validation_files": "split:validation"}
    assert read_source(source, "validation") == SPLITS["validation"]
    config = {"sources": {"s": {"files": "replaced.txt", "language": "en"}}}
    for overrides in [{"sources.s.dataset": iter(TEXTS)}, {"sources": {"s": TEXTS}}]:
        source = load_config(config, overrides).sources["s"]
        (path,) = map(Path, source.files)
        assert list(map(json.loads, path.read_text().splitlines())) == TEXTS
        assert source.language == "en"


def test_max_tokens_ends_an_endless_iterator():
    numbers = itertools.count()
    records = ({"text": f"Record {n}", "score": n % 10} for n in numbers)
    source = {"dataset": records, "max_tokens": 300, "min_scores": {"score": 9}}
    texts = read_source(source)
    assert len(texts) > 20 and texts == [f"Record {10 * n + 9}" for n in range(len(texts))]
    assert next(numbers) < 3000
    with pytest.raises(UserError, match="no column 'body'"):
        read_source({"dataset": records, "max_tokens": 300, "columns": "body"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([]), "has no records"),
        (["text", 5], "record 2: expected a string or a dict, got 5"),
        ([{"text": b"bytes"}], "line 1: expected text, got {'type': 'bytes'}"),
        ({"files": iter(TEXTS)}, "For records, set dataset"),
        ({"dataset": TEXTS, "files": "a.txt"}, "dataset excludes files"),
        ({"dataset": TEXTS, "split": "test"}, "no split 'test'"),
        ({"files": "a.txt", "split": "test"}, "require dataset"),
        ({"dataset": "./missing"}, "neither a directory nor a dataset's name"),
        ({"dataset": "https://user:secret@localhost/a"}, "For https://localhost/a, set files"),
    ],
)
def test_invalid_dataset_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        read_source(source)


def test_invalid_config_consumes_nothing():
    records = iter(TEXTS)
    with pytest.raises(UserError, match="unknown key"):
        load_config({"sources": {"s": records}, "train": {"step": 1}})
    assert list(records) == TEXTS
    with pytest.raises(UserError, match=r"belongs in sources\.s\.files"):
        load_config({}, ['sources.s=["a.txt"]'])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["iterator", "name"])
def test_dataset_run_resumes_evaluates_and_stores_no_location(config, tmp_path, kind):
    def train(texts, steps):
        config["sources"]["story"] = iter(texts)
        if kind == "name":
            write_repository(tmp_path / "private", {"train": texts})
            config["sources"]["story"] = {"dataset": str(tmp_path / "private"), "subset": "lower"}
        return minillama.train(config, {"train.steps": steps})

    texts = generate_story(0, 300).split("\n")
    run = train(texts, 2).run_dir
    with pytest.raises(UserError, match=r"has changed: .*(from Python differ|was edited)"):
        train(texts[10:], 3)
    shutil.rmtree(tmp_path / ".minillama-cache")
    assert train(texts, 3).steps == 3
    assert minillama.train(run / "config.toml", {"train.steps": 4}).steps == 4
    shutil.rmtree(tmp_path / ".minillama-cache" / "text")
    assert SavedRun(run).list_files(["train"])
    assert minillama.evaluate(run, memorisation=False)["loss"] > 0
    stored = b"".join(
        (snapshot_files(run / "checkpoints") | snapshot_files(run / "model")).values()
    )
    assert b"max_tokens" in stored
    assert tmp_path.name.encode() not in stored and b"python-records" not in stored
