"""Arguments and argument types that several commands share."""

import argparse
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from minillama.errors import UserError

_OVERRIDE = re.compile(r"\s*[\w.-]+\s*=")
_LENGTH_OVERRIDE = re.compile(r"train\.(steps|epochs|minutes)=")
MODEL_HELP = (
    "a run, checkpoint, model directory, GGUF file or Hugging Face name (default: newest in runs/)"
)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        default=[],
        metavar="PATH | KEY=VALUE",
        help="files, directories or globs of text, and settings such as train.lr=3e-4",
    )
    add("--config", metavar="FILE", help="instead of PATH: a TOML file, or a shipped config's name")
    add("--minutes", type=float, metavar="N", help="for the whole command (default with PATH: 3)")
    add("--languages", metavar="A,B", help="with PATH: train a translator on these sentence pairs")


def parse_config_arguments(args: argparse.Namespace) -> tuple[str | list[str], list[str]]:
    """Return the config, or else the paths of the text, and the overrides."""
    minutes = [] if args.minutes is None else [f"train.minutes={args.minutes}"]
    if args.config is not None:
        overrides, paths = args.inputs, []
    else:
        overrides = [x for x in args.inputs if _OVERRIDE.match(x) and not os.path.lexists(x)]
        paths = [x for x in args.inputs if x not in overrides]
    if args.config is None and not paths:
        raise UserError("give the text to train on, as in `minillama train book.txt`, or --config")
    if minutes and (lengths := [x for x in overrides if _LENGTH_OVERRIDE.match(x)]):
        raise UserError(f"--minutes and {lengths[0]} both set the run's length: give one")
    if args.languages is not None:
        languages = [language.strip() for language in args.languages.split(",")]
        if args.config is not None or len(languages) != 2:
            raise UserError("--languages takes two codes and a PATH: pairs.tsv --languages ko,en")
        overrides[:0] = ["train.task=translate", f"sources.text.languages={json.dumps(languages)}"]
    return paths or args.config, [*overrides, *minutes]


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="tpu, xla, cuda, mps, accelerator or cpu (default: auto)")
    parser.add_argument("--dtype", help="fp32, bf16, fp16 or int8 (default: fp32)")


def add_sampling_arguments(parser: argparse.ArgumentParser, default_max_new_tokens: int) -> None:
    """Add the model and the options that `generate` and `chat` share."""
    add = parser.add_argument
    # Omitted options are not passed on, so the defaults are defined only in the Python API.
    parser.argument_default = argparse.SUPPRESS
    add("--model", metavar="M", help=MODEL_HELP)
    limit_help = f"generate at most N tokens (default: {default_max_new_tokens})"
    add("--max-new-tokens", type=int, metavar="N", help=limit_help)
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="0 is greedy decoding; higher is more random (default: 0.8)",
    )
    add(
        "--top-k",
        type=int,
        metavar="K",
        help="sample from the K most probable tokens; 0 for all (default: 50)",
    )
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="nucleus sampling: keep the top tokens with cumulative probability P (default: 1)",
    )
    add(
        "--min-p",
        type=float,
        metavar="P",
        help="drop tokens below P times the highest probability (default: 0)",
    )
    add(
        "--repetition-penalty",
        type=float,
        metavar="R",
        help="above 1 penalises tokens that have already occurred (default: 1)",
    )
    add("--seed", type=int, metavar="S", help="random seed, for reproducible sampling")
    add(
        "--stop",
        action="append",
        type=decode_utf8,
        metavar="TEXT",
        help="stop sequence, excluded from the output; may be repeated",
    )
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default="cached",
        help="compile the decoding step (default: in fp32, use one that is already compiled)",
    )
    add_device_arguments(parser)


def add_direction_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="source", metavar="LANGUAGE", help="source, such as ko")
    parser.add_argument("--to", dest="target", metavar="LANGUAGE", help="target, such as en")


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", default=False, help="replace an existing output file"
    )


def list_model_files(directory: Path) -> list[Path]:
    """Return the files of a model or checkpoint, which no output may replace."""
    from minillama.formats.locate import CHECKPOINT_FILES, list_source_files

    patterns = [*CHECKPOINT_FILES, "*.safetensors", "modeling.py", "README.md"]
    files = [path for pattern in patterns for path in directory.glob(pattern)]
    return [*files, *list_source_files(directory)]


def parse_count(argument: str) -> int:
    with suppress(ValueError):
        if (count := int(argument)) >= 0:
            return count
    raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {argument!r}")


def decode_utf8(argument: str) -> str:
    """Decode the bytes of `argument` as UTF-8, regardless of the locale."""
    return os.fsencode(argument).decode(errors="surrogateescape")


def pop_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove and return the entries of `options` whose keys are in `names`."""
    return {name: options.pop(name) for name in names if name in options}
