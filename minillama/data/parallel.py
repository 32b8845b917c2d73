"""Run jobs concurrently, with ordered results, bounded memory and a prompt exit on Ctrl-C."""

import operator
import os
import pickle
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import batched, chain, cycle
from pathlib import Path
from typing import IO, Any, Self, cast

from minillama.errors import UserError

type Job[Result] = Callable[[], Result]


def run_in_threads[Result](jobs: Iterable[Job[Result]], thread_count: int) -> Iterator[Result]:
    """Yield the results in order, submitting at most `thread_count` jobs beyond the current one."""
    executor, pending = ThreadPoolExecutor(thread_count), deque[Future[Result]]()
    try:
        for job in jobs:
            pending.append(executor.submit(job))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from map(Future.result, pending)
    finally:
        executor.shutdown(cancel_futures=True)


def run_in_processes[Result](jobs: Iterable[Job[Result]], process_count: int) -> Iterator[Result]:
    """Yield the results of picklable jobs in order. Each process has one job at a time."""
    with ExitStack() as stack:
        run_jobs, busy_workers = partial(map, operator.call), deque[_Worker]()
        workers = [stack.enter_context(_Worker(run_jobs)) for _ in range(process_count)]
        for job, worker in zip(jobs, cycle(workers)):
            is_busy = len(busy_workers) == process_count
            results = [busy_workers.popleft().receive()] if is_busy else []
            worker.send(job)
            busy_workers.append(worker)
            yield from results
        yield from map(_Worker.receive, busy_workers)


def call_in_process[Item, Result](
    function: Callable[[Iterator[Item]], Result], items: Iterable[Item]
) -> Result:
    """Return `function(items)` from a worker process. Ctrl-C cannot interrupt native code here."""
    with _Worker(partial(_call_with_batches, function)) as worker:
        for batch in batched(items, 256):
            worker.send(batch)
        worker.close_input()
        return worker.receive()


def _call_with_batches(function: Callable[[Any], Any], batches: Iterator[Any]) -> list[Any]:
    return [function(chain.from_iterable(batches))]


class _Worker:
    """A process that passes the values sent to it to `transform`, and returns what that yields.

    Unlike multiprocessing's, it does not re-run the caller's script, and it starts outside the
    terminal's process group: only the parent receives Ctrl-C, and then kills it. If the parent is
    killed, the worker exits when it finds its pipes closed.
    """

    def __init__(self, transform: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        search_path = os.pathsep.join(map(str, [*sys.path, Path(__file__).parents[2]]))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": search_path},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)
        self.send(transform)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self.close_input()
        self._output.close()

    def send(self, value: object) -> None:
        with suppress(OSError):  # the worker has exited, and `receive` reports why
            pickle.dump(value, self._input)
            self._input.flush()

    def close_input(self) -> None:
        with suppress(OSError):
            self._input.close()

    def receive(self) -> Any:
        try:
            result = pickle.load(self._output)
        except (EOFError, pickle.UnpicklingError):
            raise UserError(
                f"a worker process exited with status {self._process.wait()}. Status -9 usually "
                "means that the system ran out of memory."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result


def _serve_parent() -> None:
    def receive_values() -> Iterator[Any]:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(sys.stdin.buffer)

    def compute_results() -> Iterator[Any]:
        try:
            for transform in (values := receive_values()):  # the first value consumes the others
                yield from transform(values)
        except Exception as error:
            error.add_note(
                f"In a worker process:\n{''.join(traceback.format_tb(error.__traceback__))}"
            )
            yield error

    with suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # so that a library's messages do not corrupt the results
        for result in compute_results():
            pickle.dump(result, output)
            output.flush()


if __name__ == "__main__":
    _serve_parent()
