import json

from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from minillama.training.preparation import prepare_run


def test_summary_reports_statistics_per_language(config, tmp_path):
    (tmp_path / "a.tsv").write_bytes("하나 둘\tOne two three\n".encode())
    config["sources"] = {"s": {"files": str(tmp_path / "a.tsv"), "languages": ["ko", "en"]}}
    overrides = ["data.validation=0", "tokenizer.vocab_size=258", "data.packing=documents"]
    summary = prepare_run(config, overrides).summary
    assert [list(stats.values()) for stats in summary["languages"]] == [
        ["ko", 10, 5, 1, 0],
        ["en", 13, 13 / 3, 1, 0],
    ]
    assert [stats["fill"] for stats in summary["rows"]] == [11 / 32, 14 / 32]
    assert json.loads((tmp_path / "run" / "data-summary.json").read_text()) == summary

    backend = Backend(models.WordLevel({"[UNK]": 0, "One": 1}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "t.json"))
    summary = prepare_run(config, [*overrides, f"tokenizer.path={tmp_path / 't.json'}"]).summary
    assert [stats["unknown"] for stats in summary["languages"]] == [2, 2]
