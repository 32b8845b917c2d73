"""The command `report`."""

import json
from argparse import ArgumentParser, Namespace

from minillama.cli.arguments import add_overwrite_argument


def add_report_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run directory, finished or in progress")
    add(
        "--output",
        metavar="FILE",
        help="an .html file (default: report.html in the last run), or .svg for the loss curves",
    )
    add("--json", action="store_true", help="print JSON, and write a file only with --output")
    add_overwrite_argument(parser)


def run_report(args: Namespace) -> None:
    """Print a table that compares runs, and write an HTML report with their curves."""
    from minillama.console import log_message, print_result
    from minillama.evaluation.comparison import compare_runs
    from minillama.evaluation.comparison_tables import format_comparison
    from minillama.evaluation.run_history import read_runs

    runs = read_runs(args.runs)
    path = None
    if args.output or not args.json:
        from minillama.evaluation.report import write_report  # it imports matplotlib

        path = write_report(runs, args.output, args.overwrite)
    comparison = compare_runs(runs)
    if args.json:
        print_result(json.dumps(comparison, indent=2, ensure_ascii=False))
    elif len(runs) > 1:
        print_result(f"{format_comparison(comparison)}\n\n{path}")
    else:  # stdout has only the path, as for `open $(minillama report RUN)`
        log_message(format_comparison(comparison))
        print_result(str(path))
