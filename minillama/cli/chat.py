"""The command `chat`."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from minillama.cli.arguments import add_sampling_arguments, decode_utf8, pop_options
from minillama.errors import UserError

_EXIT_SECONDS = 1  # a second Ctrl-C within this time ends the command


def add_chat_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--system", type=decode_utf8, metavar="TEXT", help="the system prompt")
    parser.add_argument("--json", action="store_true", help="print an object for each turn")
    add_sampling_arguments(parser, default_max_new_tokens=512)


def run_chat(args: Namespace) -> None:
    """Talk to a model. Each line of stdin is a turn of yours."""
    from minillama.console import log_message, print_result
    from minillama.inference.loading import load
    from minillama.text_files import check_encodable, format_json_line

    options, is_terminal = vars(args), sys.stdin.isatty()
    as_json = options.pop("json")
    model = load(**pop_options(options, "model", "device", "dtype", "compile"))
    conversation = model.start_chat(**options)
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing)
        log_message(f"running on {model.device}. Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    else:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]

    def print_reply(prompt: str, pieces: Iterator[str]) -> None:
        text = ""
        try:
            for piece in pieces:
                text += piece
                if not as_json:
                    print_result(piece, end="")
        except KeyboardInterrupt:
            print_result(format_json_line({"prompt": prompt, "text": text}) if as_json else "")
            raise
        print_result(format_json_line({"prompt": prompt, "text": text}) if as_json else "")

    interrupt_time = -float(_EXIT_SECONDS)
    for number in count(1):
        try:
            prompt = input("> " if is_terminal and sys.stdout.isatty() else "").rstrip("\r")
            check_encodable(prompt, f"stdin, line {number:,}")
            if prompt.strip():
                print_reply(prompt, conversation.stream(prompt))
        except EOFError:
            return
        except UserError as error:
            if not is_terminal:
                raise
            log_message(f"error: {error}")
        except KeyboardInterrupt:
            if time.monotonic() - interrupt_time < _EXIT_SECONDS:
                raise
            interrupt_time = time.monotonic()
            log_message("\ninterrupted. To exit, press Ctrl-C twice, or Ctrl-D.")
