import json

import pytest

from minillama.formats.base_model import describe_base_model


def write_base(directory, front_matter=None, **config):
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    if front_matter is not None:
        (directory / "README.md").write_bytes(f"\ufeff---\r\n{front_matter}\r\n---\r\n".encode())
    return directory


def test_hub_name_and_cached_snapshot_name_the_base_itself(tmp_path):
    snapshot = tmp_path / "models--owner--story-1.5" / "snapshots" / ("0" * 40)
    write_base(snapshot, "license: mit\nbase_model: owner/ancestor")
    expected = {"base_model": {"base_model": "owner/story-1.5", "license": "mit"}}
    for name in ("owner/story-1.5", str(snapshot)):
        assert describe_base_model(name, snapshot) == expected


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        (
            "base_model:\n- a/b\nlicense: [mit, 2.0]",
            {"base_model": "a/b", "license": ["mit", "2.0"]},
        ),
        (
            "license: other\nlicense_name: mine\nlicense_link: https://a.example/terms",
            {"license": "other", "license_name": "mine", "license_link": "https://a.example/terms"},
        ),
        ("license: mit\nlicense_link: https://a.example/terms?token=1", {"license": "mit"}),
        ("base_model: [/home/me/base, ./base, runs/base]\nlicense: /home/me/LICENSE", None),
        ("license: null\nbase_model: {a: b}", None),
        (f"license: {'x' * 1000}", None),
        ("license: [", None),
        ("- a list", None),
        (None, None),
    ],
    ids=range(9),
)
def test_local_base_is_described_by_its_card_without_paths(tmp_path, front_matter, expected):
    directory = write_base(tmp_path / "base", front_matter)
    assert describe_base_model(str(directory), directory).get("base_model") == expected


def test_fine_tuned_base_passes_on_its_record_unless_its_card_overrides_it(tmp_path):
    recorded = {"base_model": "owner/story", "license": "other", "license_name": "mine"}
    directory = write_base(tmp_path / "a", base_model=recorded)
    assert describe_base_model("runs/a", directory) == {"base_model": recorded}
    directory = write_base(tmp_path / "b", "license: mit", base_model=recorded)
    expected = {"base_model": "owner/story", "license": "mit"}
    assert describe_base_model("runs/b", directory) == {"base_model": expected}


@pytest.mark.slow
def test_downloaded_model_has_its_license(smollm):
    expected = {"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "license": "apache-2.0"}
    assert describe_base_model(str(smollm), smollm) == {"base_model": expected}
