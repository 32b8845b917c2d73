"""Run each implementation in its own process, and interleave their repetitions to cancel drift."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from unittest.mock import patch

import psutil

from benchmarks.worker import Timer, run_worker

type Implementation = Callable[[Timer], object]

_PEAK = "hardware peak"
_MIN_REPETITIONS, _REPEATING_SECONDS = 2, 30  # after both, no repetition begins


@dataclass
class Benchmark:
    name: str
    unit: str  # of throughput, such as "tokens/s"; or "s", to report seconds per iteration
    implementations: Mapping[str, Implementation]  # speedups are the first's over each other one
    hardware_peak: Implementation | None = None  # in the same unit
    interpreters: Mapping[str, str] = field(default_factory=dict)  # by implementation name


def start_process(
    function: Callable[..., object], *args: object, python: str | None = None
) -> BaseProcess:
    """Call `function(*args)` in a new process, under the interpreter `python` if it is given."""
    context, module_path = get_context("spawn"), sys.path
    if python:  # spawn copies sys.path to the child, which would hide that interpreter's packages
        command = [python, "-c", r"import sys; print(*sys.path, sep='\n')"]
        module_path = subprocess.check_output(command, text=True).splitlines()
    context.set_executable(python or sys.executable)
    process = context.Process(target=run_worker, args=(function, *args))
    with patch("sys.path", module_path):
        process.start()
    return process


class _Worker:
    def __init__(self, implementation: Implementation, python: str | None) -> None:
        self.connection, child_connection = get_context("spawn").Pipe()
        with child_connection:  # closed here, so that recv raises EOFError if the worker fails
            self.process = start_process(implementation, Timer(child_connection), python=python)
        self.throughputs: list[float] = []
        self.peak_bytes = 0  # GPU memory if it uses any, otherwise the RSS of its process tree

    def run_repetition(self) -> None:
        self.connection.send(True)
        while not self.connection.poll(0.25):  # more often, it would stall a worker's threads
            with suppress(psutil.Error):  # a process may exit between the two calls
                root = psutil.Process(self.process.pid)
                rss = sum(p.memory_info().rss for p in [root, *root.children(recursive=True)])
                self.peak_bytes = max(self.peak_bytes, rss)
        throughput, gpu_bytes = self.connection.recv()
        self.throughputs.append(throughput)
        self.peak_bytes = gpu_bytes or self.peak_bytes

    def stop_process(self) -> None:
        with suppress(OSError):
            self.connection.send(False)
        self.process.join(10)
        self.process.kill()


def run_benchmark(benchmark: Benchmark, max_repetitions: int) -> dict[str, str]:
    """Return a table's row, with a column for each implementation."""
    workers: dict[str, _Worker] = {}
    with ExitStack() as stack:
        for name, function in {**benchmark.implementations, _PEAK: benchmark.hardware_peak}.items():
            if function:
                print(f"{benchmark.name}: warming up {name}", file=sys.stderr)
                workers[name] = _Worker(function, benchmark.interpreters.get(name))
                stack.callback(workers[name].stop_process)
                workers[name].connection.recv()  # memory is not sampled during compilation
        deadline = time.monotonic() + _REPEATING_SECONDS
        for index in range(max_repetitions):
            if index < _MIN_REPETITIONS or time.monotonic() < deadline:
                for worker in workers.values():
                    worker.run_repetition()
    return _format_row(benchmark, workers)


def _format_row(benchmark: Benchmark, workers: dict[str, _Worker]) -> dict[str, str]:
    def compute_speedup(a: _Worker, b: _Worker) -> float:
        return statistics.median(x / y for x, y in zip(a.throughputs, b.throughputs, strict=True))

    peak, first = workers.pop(_PEAK, None), next(iter(workers.values()))
    in_seconds, row = benchmark.unit == "s", {benchmark.unit: benchmark.name}
    for name, worker in workers.items():
        values = [1 / x for x in worker.throughputs] if in_seconds else worker.throughputs
        median, low, high = (
            f"{statistic(values):,.{1 if in_seconds else 0}f}"
            for statistic in (statistics.median, min, max)
        )
        detail = f" ({low} to {high})"
        row[name] = median + (
            detail if worker is first else f", {compute_speedup(first, worker):.2f}x"
        )
    if peak:
        row[f"of {_PEAK}"] = f"{compute_speedup(first, peak):.0%}"
    return row | {"memory, GB": ", ".join(f"{w.peak_bytes / 1e9:.1f}" for w in workers.values())}
