"""The commands that run or export a trained model: `generate`, `translate` and `export`."""

import gc
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from itertools import chain
from pathlib import Path

from minillama.cli.arguments import (
    MODEL_HELP,
    add_device_arguments,
    add_direction_arguments,
    add_overwrite_argument,
    add_sampling_arguments,
    decode_utf8,
    list_model_files,
    parse_count,
    pop_options,
)
from minillama.errors import UserError


def add_generate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "prompt",
        nargs="?",
        default="",
        type=decode_utf8,
        help="the text to continue (default: empty, which starts a new document)",
    )
    add(
        "--prompts",
        metavar="FILE",
        help="continue each line of FILE (- for stdin) or record of a .jsonl; print JSON Lines",
    )
    add("--num-samples", type=parse_count, metavar="N", help="for each prompt; print JSON Lines")
    add("--output", metavar="FILE", help="write the JSON Lines here; the same command resumes")
    add_overwrite_argument(parser)
    add_sampling_arguments(parser, default_max_new_tokens=200)
    add(
        "--field",
        action="append",
        type=decode_utf8,
        metavar="NAME=TEXT",
        help="another field of the prompt template (default: empty); may be repeated",
    )
    add("--raw", action="store_true", help="do not apply a fine-tuned model's prompt template")
    add_direction_arguments(parser)


def run_generate(args: Namespace) -> None:
    """Print a prompt and the model's continuation of it."""
    gc.disable()  # imports allocate many objects and no garbage, so collection only slows startup
    from minillama.console import log_message, print_result
    from minillama.inference.loading import load

    gc.freeze()
    gc.enable()

    options = vars(args)
    job_options = pop_options(options, "prompts", "num_samples", "output", "overwrite")
    if (prompt := options.pop("prompt")) and job_options["prompts"]:
        raise UserError("give a prompt or --prompts, not both")
    if assignments := options.pop("field", []):
        if not all("=" in assignment for assignment in assignments):
            raise UserError("--field takes NAME=TEXT, such as --field 'input=The cat sleeps.'")
        options["fields"] = dict(assignment.split("=", 1) for assignment in assignments)
    dtype = options.get("dtype", "fp32")
    quantisation_note = " with int8 weights" if dtype == "int8" else ""
    model = load(**pop_options(options, "model", "device", "dtype", "compile"))
    template_options = pop_options(options, "raw", "source", "target", "fields")
    if model.template and len(model.template.directions) > 1 and not template_options:
        log_message("note: this model translates. Without --from and --to, no template is applied.")
    if any(job_options[key] is not None for key in ("prompts", "num_samples", "output")):
        from minillama.inference.sample_jobs import SampleJob

        directory = model.directory
        assert directory
        job = SampleJob(model, directory, dtype, template_options | options)
        return job.write_samples(prompt, **job_options, protected_files=list_model_files(directory))
    chunks = model.stream(prompt, **template_options, **options)
    log_message(f"running on {model.device}{quantisation_note}")
    is_raw, task = template_options.get("raw"), model.template and model.template.task
    if model.tokenizer.chat_template and not (task or is_raw):
        log_message("note: this continues the text. For the model's reply, use `minillama chat`.")
    separator = "\n" if task == "chat" and not is_raw else ""
    for chunk in chain(
        [model.format_prompt(prompt, **template_options), separator], chunks, ["\n"]
    ):
        print_result(chunk, end="")


def add_translate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=decode_utf8, help="the source text (default: --input, or stdin)")
    add("--input", metavar="FILE", help="a UTF-8 file")
    add("--output", metavar="FILE", type=Path, help="the output file (default: stdout)")
    add_overwrite_argument(parser)
    parser.argument_default = SUPPRESS
    add("--model", metavar="M", help=MODEL_HELP)
    add_direction_arguments(parser)
    add("--beams", type=int, metavar="N", help="beam width (default: 1, greedy decoding)")
    add(
        "--whole-lines",
        dest="split_sentences",
        action="store_false",
        help="do not split lines into sentences",
    )
    add(
        "--length-penalty",
        type=float,
        metavar="A",
        help="beams are ranked by log-probability / length^A (default: 1)",
    )
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="generate at most N tokens per sentence (default: 32 + 1.5 per source byte)",
    )
    add_device_arguments(parser)


def run_translate(args: Namespace) -> None:
    """Translate a text, a file or stdin: one output line per input line."""
    from minillama.console import log_message, print_result
    from minillama.formats.locate import find_model
    from minillama.inference.loading import load
    from minillama.output_files import check_output, write_lines
    from minillama.text_files import stream_lines

    options = vars(args)
    text, input_file, output_path = pop_options(options, "text", "input", "output").values()
    if text is not None and input_file:
        raise UserError("give a sentence or --input, not both")
    overwrite, model_directory = options.pop("overwrite"), find_model(options.pop("model", None))
    if output_path:
        sources = [input_file or "-"] if text is None else []
        check_output(output_path, overwrite, [*sources, *list_model_files(model_directory)])
    model = load(model_directory, **pop_options(options, "device", "dtype"))
    model.translate([], **options)  # validates the options before stdin is read

    if text is None and not input_file and not output_path and sys.stdin.isatty():
        log_message("type a line to translate, and end with Ctrl-D")
        for line in sys.stdin:
            print_result(model.translate(line.rstrip("\n"), **options))
        return
    if input_file and Path(input_file).expanduser().is_file():  # this also checks its encoding
        options["line_count"] = sum(1 for _ in stream_lines(input_file))
    lines = stream_lines(input_file or "-") if text is None else text.split("\n")
    translations = model.translate_lazily(lines, **options)
    if output_path:
        write_lines(output_path, translations, overwrite)
    else:
        for line in translations:
            print_result(line)


def add_export_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="M", help=MODEL_HELP)
    add("--gguf", metavar="FILE", required=True, help="the output file")
    add("--dtype", choices=["f32", "f16", "q8_0", "q4_0"], default="f16", help="(default: f16)")
    add_overwrite_argument(parser)


def run_export(args: Namespace) -> None:
    """Export a model as a GGUF file, for llama.cpp."""
    from minillama.formats.gguf_file import export_gguf
    from minillama.output_files import is_stdout

    path = export_gguf(args.model, args.gguf, args.dtype, overwrite=args.overwrite)
    if not is_stdout(path):
        print(path)
