"""Resolution of a model argument (a run, a directory, a Hub name or None) to its directory."""

import os
import re
from contextlib import suppress
from pathlib import Path

from minillama.console import log_message
from minillama.errors import UserError
from minillama.formats.model_config import parse_model_config
from minillama.formats.run_files import RECORD_FILE

MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "added_tokens.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
]
ADAPTERS_FILE, FROZEN_FILE = "adapters.safetensors", "frozen.safetensors"  # of LoRA
CHECKPOINT_FILES = [*MODEL_FILES, "optimizer.safetensors", "state.json", ADAPTERS_FILE, FROZEN_FILE]
HUB_NAME = r"(?a)(\w[\w.-]*)/\w[\w.-]*"
_gguf_files: dict[Path, Path] = {}  # by the directory that each was unpacked into


def list_checkpoints(run: Path) -> list[Path]:
    """Return the checkpoint directories of `run`, in ascending order of step."""
    checkpoints = {
        int(match[1]): directory
        for directory in run.glob("checkpoints/step-*")
        if (match := re.fullmatch(r"step-(\d+)", directory.name)) and _is_checkpoint(directory)
    }
    return [checkpoints[step] for step in sorted(checkpoints)]


def _is_checkpoint(directory: Path) -> bool:
    # Either file suffices, so that a checkpoint that lacks the other is reported as corrupt.
    return any((directory / name).exists() for name in ("state.json", "optimizer.safetensors"))


def find_model(name: str | os.PathLike[str] | None) -> Path:
    if name is None:
        directories = list(filter(None, map(_find_model_directory, Path("runs").glob("*"))))
        if not directories:
            raise UserError(
                "no trained model under runs/. Name one with --model, "
                "or train one: minillama train --config quickstart"
            )
        newest = max(directories, key=lambda path: (path / "config.json").stat().st_mtime_ns)
        log_message(f"using {newest}")
        return newest
    path = Path(name).expanduser()
    if is_gguf(name):
        from minillama.formats.gguf_reader import unpack_gguf  # it imports torch

        _gguf_files[unpacked := unpack_gguf(path)] = path.resolve()
        return unpacked
    if is_hub_name(name):
        return _download_model(str(name), MODEL_FILES)
    if not path.is_dir():
        raise UserError(
            f"{path} is not a directory. Name a run, a checkpoint, a model directory, or a model "
            "on Hugging Face as owner/name."
        )
    directory = _find_model_directory(path)
    if directory is None:
        raise UserError(f"no model in {path}: it has no config.json, model/ or checkpoint")
    return directory


def find_checkpoint(name: str) -> Path:
    """Resolve `name`: a checkpoint, a run (its newest checkpoint) or a Hugging Face name."""
    path = _download_model(name, CHECKPOINT_FILES) if is_hub_name(name) else Path(name)
    if not path.is_dir():
        raise UserError(f"{path} is not a directory. Name a run or a checkpoint.")
    directory = [path, *list_checkpoints(path)][-1]
    if not _is_checkpoint(directory):
        raise UserError(
            f"{name} holds no checkpoint to resume. To start from its weights, set model.init."
        )
    return directory


def find_run_directory(model_directory: Path) -> Path | None:
    """Return the run that has `model_directory` as its model/, a checkpoint or a snapshot."""
    parent = model_directory.absolute().parent
    is_nested = parent.name in ("checkpoints", "snapshots")
    run = parent.parent if is_nested else parent
    is_run_layout = is_nested or model_directory.absolute().name == "model"
    return run if is_run_layout and (run / RECORD_FILE).exists() else None


def list_source_files(model_directory: Path) -> list[Path]:
    """Return the GGUF file that `model_directory` was unpacked from, if there is one."""
    return [_gguf_files[model_directory]] if model_directory in _gguf_files else []


def is_gguf(name: str | os.PathLike[str]) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    # To keep a mistyped path off the network, the owner must not be `runs` or an existing path.
    match = isinstance(name, str) and re.fullmatch(HUB_NAME, name)
    return bool(match and match[1] != "runs" and not Path(match[1]).exists())


def _find_model_directory(path: Path) -> Path | None:
    # A run that stopped before its first evaluation has checkpoints and no model/ yet.
    candidates = [path / "model", *reversed(list_checkpoints(path)), path]
    return next((entry for entry in candidates if (entry / "config.json").is_file()), None)


def _download_model(name: str, patterns: list[str]) -> Path:
    """Download the files that match `patterns`, and return their directory in the Hub cache."""
    from huggingface_hub import snapshot_download

    def download_files(allow_patterns: list[str], context: str) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=allow_patterns))
        except Exception as error:  # the exception types vary by release and HTTP client
            reason = " ".join(str(error).split())
            raise UserError(
                f"{context} download from Hugging Face failed: {reason:.300}\n"
                "For a private or gated model, run: hf auth login"
            ) from None

    missing_path = f"{name} does not exist: there is no such directory in {Path.cwd()}.\n"
    directory = download_files(["config.json"], f"{missing_path}Tried as a model name, its")
    if not (directory / "config.json").is_file():
        raise UserError(f"{missing_path}The model of that name on Hugging Face has no config.json.")
    parse_model_config(directory / "config.json")  # rejects a model before its weights arrive
    # The card holds the licence. Offline, a model that was cached without it must still load.
    with suppress(UserError):
        return download_files([*patterns, "README.md"], "")
    return download_files(patterns, f"{name}: its")
