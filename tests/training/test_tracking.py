"""TensorBoard, and the manual's Weights & Biases callback."""

import json
import os
import re
import struct
import subprocess
import sys

import pytest
from support import ROOT, read_log, train_until, write_config
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

import minillama
from minillama.config_loading import load_config
from minillama.training.tensorboard import open_tensorboard_log


def test_tensorboard_logs_metrics_across_resume(config, tmp_path):
    config["run"]["tensorboard"] = True
    train_until(5, config)
    run = minillama.train(config).run_dir
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    logged = [
        (entry["step"], pytest.approx(entry["loss"]))
        for entry in read_log(run, required_key="loss")
    ]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == logged
    assert "val_bits_per_byte" in events.Tags()["scalars"]


@pytest.mark.parametrize("resumed_step", [-1, 1])
def test_tensorboard_shows_latest_settings_with_validation_metrics(config, tmp_path, resumed_step):
    config["sources"]["story"]["files"] = ["https://user:secret@localhost/a.txt?token=secret"]
    directory = tmp_path / "run" / "tensorboard"
    for step, steps in [(-1, 1), (resumed_step, 2)]:
        settings = load_config(config, [f"train.steps={steps}"]).model_dump()
        with open_tensorboard_log(directory, step, settings) as log_entry:
            log_entry({"step": steps, "val_bits_per_byte": 1 / steps})

    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    (run,) = multiplexer.Runs()
    text = multiplexer.Tensors(run, "settings/text_summary")[-1].tensor_proto.string_val[0]
    assert b"    train.steps = 2\n" in text
    provider = MultiplexerDataProvider(multiplexer, str(tmp_path))
    route = HParamsPlugin(TBContext(data_provider=provider)).get_plugin_apps()["/session_groups"]
    query = {"sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN"]}
    (group,) = Client(route).post(json=query).json["sessionGroups"]
    assert group["hparams"]["train.steps"] == 2
    assert group["hparams"]["sources.story.files"] == '["a.txt"]'
    assert [(m["name"]["tag"], m["value"]) for m in group["metricValues"]] == [
        ("val_bits_per_byte", 0.5)
    ]
    events = b"".join(path.read_bytes() for path in directory.iterdir())
    assert b"secret" not in events
    assert os.fsencode(tmp_path) not in events


def read_wandb_records(path):
    """Parse a .wandb file: a 7-byte header, then LevelDB's log format in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), 7, b""
    while offset < len(data):
        if (padding := -offset % 32768) < 7:
            offset += padding
        _, size, kind = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


@pytest.mark.slow
def test_wandb_example_logs_metrics_and_no_held_out_prompts(config, tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    records = ({"prompt": f"private {index}", "response": str(index)} for index in range(100))
    pairs.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    config["sources"], config["train"]["task"] = {"pairs": {"files": str(pairs)}}, "sft"
    del config["samples"]["prompts"]
    write_config(config, tmp_path / "my-config.toml")
    page = (ROOT / "docs" / "tracking.md").read_text("utf-8")
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("WANDB_")}
    environment |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    # With these, wandb opens no network connection: no upload, telemetry or cloud metadata query.
    environment |= {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_META": "true",
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)

    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(path))
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for record in records
        if (items := record.history.item)
    ]
    for key in ("loss", "val_bits_per_byte"):
        expected = [(e["step"], e[key]) for e in read_log(tmp_path / "run", required_key=key)]
        assert [(entry["step"], entry[key]) for entry in history if key in entry] == expected != []
    settings = {i.key: i.value_json for record in records for i in record.run.config.update}
    assert settings["train.lr"] == "0.003"
    assert "private" in read_log(tmp_path / "run", "samples.jsonl")[0]["prompt"]
    for file in filter(os.path.isfile, path.parent.rglob("*")):
        assert not re.search(rb"private \d", file.read_bytes()), file
