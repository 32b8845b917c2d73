"""Collect whatever would end a run, so that it can first save a checkpoint between two steps."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field
from typing import Any, TextIO

# A closed terminal, Ctrl-Break on Windows, and what job schedulers send before a time limit.
_OTHER_SIGNALS = ("SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@dataclass
class StopRequests:
    signals: list[int] = field(default_factory=list)
    errors: list[BaseException] = field(default_factory=list)  # to raise after the checkpoint

    @property
    def is_requested(self) -> bool:
        return bool(self.signals or self.errors)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record signals, and failures to write the log, instead of acting on them."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
                # Under nohup, SIGHUP stays ignored.
                fatal = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
                for number in (signal.SIGINT, signal.SIGTERM, *fatal):
                    stack.callback(signal.signal, number, signal.signal(number, self._add_signal))
            stack.enter_context(redirect_stderr(_GuardedStream(sys.stderr, self.errors)))
            yield

    def _add_signal(self, number: int, frame: object) -> None:
        self.signals.append(number)
        # Launchers such as `uv run` forward a Ctrl-C, so one press can arrive twice.
        if self.signals.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt


class _GuardedStream:
    def __init__(self, stream: TextIO, errors: list[BaseException]) -> None:
        self._stream, self._errors = stream, errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            self._errors.append(error)
        return len(text)

    def flush(self) -> None:
        pass
