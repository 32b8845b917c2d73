"""The worker process of a benchmark. It also runs in litgpt's environment: import only torch."""

import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

_MIN_REPETITION_SECONDS = 1.0


class Timer:
    """Measures throughput in a worker, and sends it to the parent after each repetition."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._unit_count, self._start_time = connection, 0.0, -float("inf")

    def record_iteration(self, unit_count: float) -> None:
        """Count an iteration that processed `unit_count` units. The first is an untimed warmup.

        Block between repetitions, and exit the process after the last.
        """
        uses_gpu = torch.cuda.is_initialized()
        if uses_gpu:
            torch.cuda.synchronize()
        self._unit_count += unit_count
        if (seconds := time.perf_counter() - self._start_time) >= _MIN_REPETITION_SECONDS:
            gpu_bytes = torch.cuda.max_memory_allocated() if uses_gpu else 0
            self._connection.send((self._unit_count / seconds, gpu_bytes))
            if not self._connection.recv():
                raise SystemExit
            self._unit_count, self._start_time = 0.0, time.perf_counter()

    def repeat_call(self, function: Callable[[], object], unit_count: float = 1) -> NoReturn:
        while True:
            function()
            self.record_iteration(unit_count)


def run_worker(function: Callable[..., object], *args: object) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is reserved for the results
    function(*args)
