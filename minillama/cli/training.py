"""The commands `train`, `prepare` and `configs`."""

import os
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from minillama.cli.arguments import (
    add_config_arguments,
    add_overwrite_argument,
    parse_config_arguments,
    parse_count,
)


def add_train_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the settings, time and memory, and do not train",
    )


def run_train(args: Namespace) -> None:
    """Train a model, or resume or continue its run."""
    start_time, (config, overrides) = time.monotonic(), parse_config_arguments(args)
    from minillama.config_loading import read_settings
    from minillama.training.dry_run import describe_run
    from minillama.training.session import train_from_settings

    settings = read_settings(config, overrides)
    if args.dry_run:
        for section in describe_run(settings, start_time):
            print(section, flush=True)
    else:
        model_directory = train_from_settings(settings, start_time).model_dir
        if os.environ.get("RANK", "0") == "0":
            print(model_directory)


def add_prepare_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--show", type=parse_count, metavar="N", help="print the first N training sequences"
    )


def run_prepare(args: Namespace) -> None:
    """Clean, split and tokenize a config's sources, and print their statistics."""
    from minillama.console import print_result
    from minillama.data.summary import format_preview, format_summary
    from minillama.training.preparation import prepare_run

    prepared = prepare_run(*parse_config_arguments(args))
    print_result(format_summary(prepared.summary))
    if args.show:
        print_result(f"\n{format_preview(prepared.mixture, prepared.corpus.tokenizer, args.show)}")


def add_configs_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="the config to copy (default: list all configs)")
    parser.add_argument("file", nargs="?", type=Path, help="the destination (default: NAME.toml)")
    add_overwrite_argument(parser)


def run_configs(args: Namespace) -> None:
    """List the shipped configs, or copy one for editing."""
    from minillama.config_loading import copy_shipped_config, summarise_shipped_configs

    if args.name is None:
        for name, summary in summarise_shipped_configs().items():
            print(f"{name:<18}{summary}")
    else:
        print(copy_shipped_config(args.name, args.file or Path(), args.overwrite))
