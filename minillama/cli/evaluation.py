"""The command `eval`."""

import json
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from pathlib import Path

from minillama.cli.arguments import (
    MODEL_HELP,
    add_device_arguments,
    add_direction_arguments,
    add_overwrite_argument,
    list_model_files,
    parse_count,
    pop_options,
)


def add_eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="M", nargs="+", action="extend", help=f"{MODEL_HELP}; or several")
    add("--json", action="store_true", help="print a JSON object, or for several models a list")
    add(
        "--per-record",
        action="store_true",
        help="with --text: score each line, or each text field of a .jsonl file, as JSON Lines",
    )
    add("--output", metavar="FILE", help="the output file (default: stdout)")
    add_overwrite_argument(parser)
    parser.argument_default = SUPPRESS
    add("--text", metavar="FILE", help="evaluate on this file (default: the run's held-out split)")
    add(
        "--pairs",
        nargs=2,
        metavar=("SOURCES", "REFERENCES"),
        help="translate each line of SOURCES, and score it against REFERENCES",
    )
    add_direction_arguments(parser)
    add("--split", choices=["validation", "test"], help="(default: test, if the run has one)")
    add("--beams", type=int, metavar="N", help="beam width for translation (default: 1, greedy)")
    add("--limit", type=parse_count, metavar="N", help="generate only N outputs per direction")
    add("--show", type=parse_count, metavar="N", help="print N translations or responses")
    add(
        "--memorisation",
        action=BooleanOptionalAction,
        help="search the training data for generated text (default: for pretraining runs)",
    )
    add_device_arguments(parser)


def run_eval(args: Namespace) -> None:
    """Evaluate models: loss, bits per byte, BLEU, chrF, exact match and memorisation."""
    from minillama.console import print_result
    from minillama.evaluation.evaluate import evaluate, evaluate_records
    from minillama.evaluation.results import format_results
    from minillama.formats.locate import find_model
    from minillama.output_files import check_output, write_lines
    from minillama.text_files import format_json_line

    options = vars(args)
    names, as_json, per_record, output, overwrite = pop_options(
        options, "model", "json", "per_record", "output", "overwrite"
    ).values()
    inputs = [*options.get("pairs", []), *filter(None, [options.get("text")])]
    if output:
        directories = [find_model(name) for name in names or [None]]
        inputs += [path for directory in directories for path in list_model_files(directory)]
        check_output(output, overwrite, inputs)
        names = names or directories
    elif per_record and Path("/dev/fd/1").exists():
        check_output("/dev/fd/1", False, inputs)  # appending to the input would never end

    models = names or [None]
    if per_record:
        lines: Iterable[str] = map(format_json_line, evaluate_records(models, **options))
    elif as_json:
        lines = [json.dumps(evaluate(models, **options), indent=2, ensure_ascii=False)]
    else:
        results = evaluate(models, **options)
        lines = [format_results(results if len(models) > 1 else [results])]
    if output:
        write_lines(output, lines, overwrite)
    else:
        for line in lines:
            print_result(line)
