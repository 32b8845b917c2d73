import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import read_log, run_command, run_script, write_config

import minillama
from minillama.cli import main


def test_scripts_handle_korean_paths_in_c_locale(config, text_file, tmp_path):
    text_file.rename(tmp_path / "이야기.txt")
    config["sources"]["story"]["files"] = "이야기.txt"
    env = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    path = write_config(config, tmp_path / "설정.toml")
    trained = run_script(
        "train.py", "run.dir=runs/실험", "--config", path, "train.steps=3", cwd=tmp_path, env=env
    )
    assert trained.stdout == "runs/실험/model\n".replace("/", os.sep), trained.stderr
    assert "cpu" in trained.stderr
    assert "tokens/s" in trained.stderr

    generated = run_script(
        "generate.py", "고양이", "--seed", 1, "--max-new-tokens", 9, cwd=tmp_path, env=env
    )
    expected = minillama.load(tmp_path / "runs" / "실험").generate(
        "고양이", seed=1, max_new_tokens=9
    )
    assert generated.stdout == f"고양이{expected}\n"
    assert "실험" in generated.stderr


def test_generate_uses_newest_run_unless_model_is_given(trained_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, mtime in [("a", 10), ("b", 30), ("c", 20)]:
        run = shutil.copytree(trained_run, tmp_path / "runs" / name)
        os.utime(run / "model" / "config.json", (mtime, mtime))
    options = ["generate", "The fox sees", "--temperature", "0", "--stop", "he", "--stop", "."]
    assert main(options) == 0
    out, err = capsys.readouterr()
    assert out == "The fox sees t\n"
    assert os.path.join("runs", "b") in err  # noqa: PTH118
    for model in ["runs/a", "runs/a/model", "runs/a/checkpoints/step-200"]:
        assert main([*options, "--model", model]) == 0
        assert capsys.readouterr().out == out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "x"], "no trained model under runs/"),
        (["generate", "x", "--model", "missing"], "missing is not a directory"),
        (["generate", "x", "--model", "."], "no model in ."),
        (["generate", "x", "--dtype", "int3"], "unknown dtype"),
        (["train", "--config", "missing.toml"], "no config file"),
        (["train", "--config", "quickstart", "train.lrr=1"], "did you mean train.lr?"),
        (["train", "--config", "quickstart", "sources.python.files=*.txt"], "nothing matches"),
        (["train", "--config", "quickstart", f"run.dir={os.devnull}/run"], os.devnull),
    ],
)
def test_user_error_exits_with_status_2_and_short_message(
    tmp_path, monkeypatch, capsys, args, message
):
    monkeypatch.chdir(tmp_path)
    assert main(args) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err
    assert len(err.splitlines()) < 5


@pytest.mark.slow
def test_train_without_compiler_falls_back_to_eager_mode(config, tmp_path):
    env = os.environ | {
        "CXX": str(tmp_path / "absent"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
    }
    process = run_script(
        "train.py",
        "--config",
        write_config(config, tmp_path / "c.toml"),
        "run.compile=true",
        env=env,
    )
    assert process.returncode == 0, process.stderr
    assert "training runs in eager mode" in process.stderr
    assert "C++ compiler" in process.stderr
    assert read_log(config["run"]["dir"])[-1]["step"] == 12


def test_prepare_prints_summary_and_sequences_without_importing_torch(config, tmp_path):
    path = write_config(config, tmp_path / "c.toml")
    overrides = ["sources.story.document=paragraph", "data.packing=documents"]
    command = [sys.executable, "-X", "importtime", "-m", "minillama", "prepare", "--config", path]
    process = subprocess.run(
        [*command, *overrides, "--show", "2"], capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    assert "torch" not in process.stderr
    assert process.stdout.split()[:3] == ["source", "language", "read"]
    for expected in ["tokens per word", "fill", "--- sequence 2: ", "The "]:
        assert expected in process.stdout


def test_out_of_memory_exits_with_status_2(trained_run, capsys, monkeypatch):
    monkeypatch.setattr(
        "minillama.inference.loading.optimize_for_inference",
        lambda *_, **__: torch.empty(2**50),
    )
    assert "out of memory" in run_command(capsys, "generate", "--model", trained_run, status=2).err


def test_generate_imports_neither_tabulate_nor_matplotlib(trained_run):
    command = [sys.executable, "-X", "importtime", "-m", "minillama", "generate"]
    process = subprocess.run([*command, "--model", trained_run], capture_output=True, check=True)
    assert not re.search(rb"\| +(tabulate|matplotlib)\b", process.stderr)


@pytest.mark.parametrize("value", ["-1", "many"])
def test_count_argument_rejects_invalid_value(capsys, value):
    with pytest.raises(SystemExit, match="2"):
        main(["eval", f"--limit={value}"])
    assert f"expected a non-negative integer, not {value!r}" in capsys.readouterr().err
