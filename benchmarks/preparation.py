"""`minillama prepare` on synthetic records, against batch encoding alone with `tokenizers`.

Records average 67 bytes of random Latin and Hangul words, so 30M of them are 2 GB. The temporary
directory needs four times their size.
"""

import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.harness import Benchmark
from benchmarks.worker import Timer
from minillama.training.preparation import prepare_run

_BATCH_SIZE = 10_000


def generate_records(record_count: int) -> Iterator[list[str]]:
    """Yield batches of sentences whose words follow Zipf's law; every third batch is Hangul."""
    rng = np.random.default_rng(0)
    latin = [c + v for c in "bdfgklmnprstv" for v in "aeiou"]
    hangul = [chr(0xAC00 + 28 * index) for index in range(300)]
    lexicons = [
        np.array(
            ["".join(rng.choice(syllables, rng.integers(1, limit + 1))) for _ in range(200_000)],
            object,
        )
        for syllables, limit in [(latin, 4), (latin, 4), (hangul, 3)]
    ]
    for batch_index, start in enumerate(range(0, record_count, _BATCH_SIZE)):
        ends = rng.integers(4, 17, min(_BATCH_SIZE, record_count - start)).cumsum().tolist()
        word_indices = (200_000 ** rng.random(ends[-1])).astype(int) - 1
        words = lexicons[batch_index % 3][word_indices].tolist()
        yield [" ".join(words[i:j]) + "." for i, j in zip([0, *ends], ends, strict=False)]


def build_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    records_file = args.temp_directory / "records.txt"
    single_line_file = args.temp_directory / "one-line.txt"
    for path, separator in [(records_file, "\n"), (single_line_file, " ")]:
        with path.open("w", encoding="utf-8") as file:
            for batch in generate_records(args.records):
                file.write(separator.join([*batch, ""]))
    config = {
        "run": {"dir": args.temp_directory / "records"},
        "sources": {"text": {"files": str(records_file), "document": "line"}},
        "tokenizer": {"vocab_size": 48_000},
    }
    tokenizer_file = args.temp_directory / "tokenizer.json"
    tokenizer_file.write_bytes(prepare_run(config).corpus.tokenizer.definition.encode())
    overrides = ["sources.text.document=line", "data.packing=documents"]
    near_duplicates = "data.near_duplicate_threshold=0.8"
    implementations = {
        "encoding only": partial(_time_encoding, tokenizer_file, records_file),
        "prepare, as records": partial(_time_prepare, tokenizer_file, records_file, overrides),
        "prepare, without near-duplicates": partial(
            _time_prepare, tokenizer_file, records_file, [*overrides, near_duplicates]
        ),
        "prepare, as one line": partial(_time_prepare, tokenizer_file, single_line_file, []),
    }
    yield Benchmark(f"prepare {args.records:,} records", "s", implementations)


def _time_prepare(
    tokenizer_file: Path, text_file: Path, overrides: list[str], timer: Timer
) -> None:
    """Time the command with an empty token cache."""
    directory = text_file.parent
    (directory / "empty.toml").touch()
    command = [sys.executable, "-m", "minillama", "prepare", "--config", "empty.toml", *overrides]
    command += [f"sources.text.files={text_file}", f"tokenizer.path={tokenizer_file}"]

    def run_prepare() -> None:
        subprocess.run([*command, "data.cache_dir=new"], cwd=directory, check=True)
        shutil.rmtree(directory / "new")

    timer.record_iteration(0)
    timer.repeat_call(run_prepare)


def _time_encoding(tokenizer_file: Path, text_file: Path, timer: Timer) -> None:
    """Time `encode_batch_fast` on lines streamed from `text_file`, and discard the token ids."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))

    def encode_file() -> None:
        with text_file.open(encoding="utf-8") as file:
            while batch := [line[:-1] for line in islice(file, _BATCH_SIZE)]:
                tokenizer.encode_batch_fast(batch, add_special_tokens=False)

    timer.record_iteration(0)
    timer.repeat_call(encode_file)
