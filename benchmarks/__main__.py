"""Benchmark minillama against its baselines, and print Markdown tables. Use an idle machine.

    pip install -e ".[bench]" && python -m benchmarks [WORKLOAD ...] [--device cuda]

docs/performance.md describes the methods, and how to install litgpt.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import (
    bulk_generation,
    chat,
    commands,
    ctranslate,
    generation,
    preparation,
    pretraining,
    translation,
)
from benchmarks.harness import Benchmark, run_benchmark
from benchmarks.shapes import SHAPES
from minillama.device import select_device

WORKLOADS = {
    "pretrain": pretraining.build_benchmarks,
    "stream": generation.build_eager_benchmarks,
    "fastest": generation.build_compiled_benchmarks,
    "bulk": bulk_generation.build_benchmarks,
    "generate": commands.build_generate_benchmarks,
    "compile": commands.build_compile_benchmarks,
    "distil": pretraining.build_distillation_benchmarks,
    "prepare": preparation.build_benchmarks,
}
TRANSLATION_WORKLOADS = {
    "fine-tune": translation.build_fine_tuning_benchmarks,
    "translate": translation.build_translation_benchmarks,
    "ctranslate2": ctranslate.build_benchmarks,
    "score": translation.build_scoring_benchmarks,
}
CHAT_WORKLOADS = {"chat": chat.build_benchmarks}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, builders = parser.add_argument, WORKLOADS | TRANSLATION_WORKLOADS | CHAT_WORKLOADS
    add("workloads", nargs="*", help=f"any of {', '.join(builders)} (default: all that can run)")
    add("--device", default="auto")
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--without", nargs="+", default=[], metavar="BASELINE", help="skip these baselines")
    add("--litgpt-python", metavar="PATH", help="an interpreter with litgpt (default: skip litgpt)")
    add("--repetitions", "--turns", type=int, default=5, help="at most (default: 5)")
    add("--translator", default="runs/pairs-translate", help="(default: runs/pairs-translate)")
    add("--pairs", metavar="TSV", help="sentence pairs in the translator's first direction")
    add("--conversations", metavar="FILE", help="for chat: a few hundred or more")
    add("--bases", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], help="for chat")
    add("--records", type=int, default=500_000, help="record count for prepare (default: 500000)")
    args = parser.parse_args()
    available = WORKLOADS | (TRANSLATION_WORKLOADS if args.pairs else {})
    available |= CHAT_WORKLOADS if args.conversations else {}
    for name in set(args.workloads) - available.keys():
        option = "--conversations" if name in CHAT_WORKLOADS else "--pairs"
        parser.error(f"{name} needs {option}" if name in builders else f"unknown workload {name!r}")
    workloads = args.workloads or available
    if args.litgpt_python and not shutil.which(args.litgpt_python):
        parser.error(f"--litgpt-python {args.litgpt_python} is not an executable file")
    if "pretrain" in workloads and not args.litgpt_python and "litgpt" not in args.without:
        print("note: litgpt is skipped, because --litgpt-python is not set", file=sys.stderr)
        args.without.append("litgpt")

    print(f"{select_device(args.device)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as temp_directory:
        args.temp_directory = Path(temp_directory)
        failures = [name for key in workloads for name in _run_workload(key, builders[key], args)]
    if failures:
        sys.exit(f"error: these benchmarks failed: {'; '.join(failures)}")


def _run_workload(
    workload: str,
    build: Callable[[argparse.Namespace], Iterator[Benchmark]],
    args: argparse.Namespace,
) -> Iterator[str]:
    """Print its table, and yield the name of each benchmark that fails."""
    rows = []
    for benchmark in build(args):
        benchmark.implementations = {
            name: implementation
            for name, implementation in benchmark.implementations.items()
            if not name.startswith(tuple(args.without))
        }
        try:
            rows.append(run_benchmark(benchmark, args.repetitions))
            print(rows[-1], file=sys.stderr)
        except (EOFError, ConnectionError):  # a worker has exited, and has printed the cause
            yield f"{workload}, {benchmark.name}"
    print(f"\n{workload}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}", flush=True)


if __name__ == "__main__":
    main()
