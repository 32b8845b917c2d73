"""Write a corpus: samples for a stream of prompts, as records that an interrupted job continues."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minillama.atomic import checksum_file, compute_digest
from minillama.console import create_progress_bar, log_message, print_result
from minillama.errors import UserError
from minillama.formats.weight_headers import list_weight_files
from minillama.inference.language_model import LanguageModel
from minillama.inference.requests import Completion, GenerationOptions
from minillama.output_files import check_output, is_stream, write_lines
from minillama.text_files import format_json_line, stream_lines

type Record = dict[str, Any]

_ADDED_KEYS = (*Completion._fields, "sample", "job")
_ENDING = re.compile(rb'"sample": \d+, "job": "(?P<seed>-?\d{1,100}):\w+"}\n')


def read_prompts(path: str) -> Iterator[Record]:
    """Each line is a prompt; or in a .jsonl or .ndjson file, an object with a `prompt`."""
    if (suffix := Path(path).suffix.lower()) == ".json":
        raise UserError(f"{path}: prompts in JSON must be one on each line, in a .jsonl file")
    if suffix not in (".jsonl", ".ndjson"):
        yield from ({"prompt": line} for line in stream_lines(path))
        return
    for number, line in enumerate(stream_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number:,}: invalid JSON ({error!s:.100})") from None
        record = {"prompt": record} if isinstance(record, str) else record
        if not (isinstance(record, dict) and isinstance(record.get("prompt"), str)):
            raise UserError(f'{path}, line {number:,}: expected an object with a text in "prompt"')
        if used_keys := record.keys() & _ADDED_KEYS:
            raise UserError(
                f"{path}, line {number:,}: the output would replace the field {min(used_keys)!r}. "
                "Rename it."
            )
        yield record


class SampleJob:
    """Sample n depends only on the weights, the options, its prompt, the seed and n."""

    def __init__(
        self, model: LanguageModel, directory: Path, dtype: str, options: Mapping[str, Any]
    ) -> None:
        settings = GenerationOptions(**options)
        checksums = list(map(checksum_file, list_weight_files(directory)))
        self._digest = compute_digest([checksums, dtype, asdict(settings) | {"seed": None}])[:8]
        self._model, self._options, self._given_seed = model, options, settings.seed
        default_seed = 0 if settings.is_greedy else secrets.randbelow(2**32)
        self._seed = default_seed if settings.seed is None else settings.seed

    @property
    def name(self) -> str:
        return f"{self._seed}:{self._digest}"

    def write_samples(
        self,
        prompt: str,
        prompts: str | None,  # a file, instead of `prompt`
        num_samples: int | None,
        output: str | None,  # by default, stdout
        overwrite: bool,
        protected_files: list[Path],
    ) -> None:
        count = 1 if num_samples is None else num_samples
        records: Iterable[Record] = read_prompts(prompts) if prompts else [{"prompt": prompt}]
        total = None if prompts else count
        if prompts and Path(prompts).expanduser().is_file():  # this also checks all of it
            total = count * sum(1 for _ in read_prompts(prompts))
        repeated = (record for record in records for _ in range(count))
        if output is None:
            for line in self._generate_lines(repeated, total):
                print_result(line)
            return
        path = check_output(output, True, [*protected_files, *filter(None, [prompts])])
        if is_stream(path):
            write_lines(path, self._generate_lines(repeated, total), overwrite)
        else:
            self._append_to_file(path, repeated, total, overwrite)

    def _generate_lines(
        self, prompts: Iterable[Record], total: int | None, first_number: int = 0
    ) -> Iterator[str]:
        """`prompts` has a record for each sample, from `first_number` on."""
        waiting: dict[int, Record] = {}

        def iterate_texts() -> Iterator[str]:
            for number, record in enumerate(prompts, first_number):
                waiting[number] = record
                yield record["prompt"]

        options = {**self._options, "seed": self._seed}
        completions = self._model.complete(iterate_texts(), first_number, **options)
        bar_options = {"total": total, "initial": first_number, "leave": False, "delay": 1}
        with create_progress_bar("generating", unit="sample", **bar_options) as bar:
            for number, completion in enumerate(completions, first_number):
                added = completion._asdict() | {"sample": number, "job": self.name}
                yield format_json_line(waiting.pop(number) | added)
                bar.update()

    def _append_to_file(
        self, path: Path, prompts: Iterator[Record], total: int | None, overwrite: bool
    ) -> None:
        """Keep the samples of this job that the file has, and add the others as they are ready."""
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                FileLock(path.with_name(f".{path.name}.lock"), blocking=False),
                path.open("a+b") as file,
            ):
                file.seek(0)
                count, size, unfinished = self._match_lines(
                    [] if overwrite else file, prompts, path
                )
                if count:
                    log_message(f"{path} already has {count:,} samples of this job")
                lines = self._generate_lines(chain(unfinished, prompts), total, count)
                first_lines = list(islice(lines, 1))  # an invalid option must not empty the file
                file.truncate(size)
                for line in chain(first_lines, lines):
                    file.write(f"{line}\n".encode(errors="backslashreplace"))
                    file.flush()
        except Timeout:
            raise UserError(f"another command is writing {path}") from None

    def _match_lines(
        self, lines: Iterable[bytes], prompts: Iterator[Record], path: Path
    ) -> tuple[int, int, list[Record]]:
        """Consume a prompt for each line. Return the count and the size of the complete lines, and
        the prompt of a last one that was cut short.
        """
        count = size = 0
        for line in lines:
            record = next(prompts, None)
            if record is None and count:
                raise UserError(
                    f"{path} already has more than the {count:,} samples of this job. Name "
                    "another file, or add --overwrite."
                )
            start = format_json_line(record)[:-1].encode(errors="backslashreplace") + b', "text": '
            is_match = record is not None and line[: len(start)] == start[: len(line)]
            if record is not None and is_match and not line.endswith(b"\n"):
                return count, size, [record]
            ending = _ENDING.search(line)
            if ending and count == 0 and self._given_seed is None:
                self._seed = int(ending["seed"])
            if not (is_match and ending and ending[0].decode() == _format_ending(count, self.name)):
                raise UserError(
                    f"{path} already exists, and its line {count + 1:,} is not a sample with this "
                    "model, options and prompt. Name another file, or add --overwrite."
                )
            count, size = count + 1, size + len(line)
        return count, size, []


def _format_ending(number: int, job: str) -> str:
    return format_json_line({"sample": number, "job": job})[1:] + "\n"
