"""Read the inputs that are not hashed in full: those under `max_tokens`, and named datasets.

Their records are cleaned until a budget is spent, and cached. A file's digest covers only the
records taken from it and ends with their size, so the same prefix can be taken with no tokenizer.
"""

import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain, compress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from minillama import atomic
from minillama.cache import ensure_cached
from minillama.config import Config, DataConfig
from minillama.console import create_progress_bar
from minillama.data.cleaning import (
    SEPARATOR,
    CleanedChunk,
    clean_and_split_chunk,
    number_documents,
    report_escapes,
)
from minillama.data.discovery import Input, Source
from minillama.data.readers import read_chunks
from minillama.data.readers.base import Records
from minillama.data.readers.source_file import SourceFile
from minillama.data.readers.text import PASSAGE_CHARS, TextChunk
from minillama.data.splitting import RecordStatus, SplitAssignment
from minillama.data.tokenization import split_fragments
from minillama.errors import UserError
from minillama.tokenizer import Tokenizer

_BYTES_PER_TOKEN = 3  # less than is usual, so that a new tokenizer sees no text past the limit
_MAX_EXACT_TOKENS = 10_000_000  # above this a sample is counted, as encoding twice would be slow
_SAMPLE_STRIDE = 7
_COUNT_BATCH_RECORDS = 1024


class Budget(NamedTuple):
    limit: float
    unit: str  # identifies `measure`, for the cache key
    measure: Callable[[Sequence[str]], Sequence[float]]  # the cost of each text
    record_cost: int = 0  # for each side: its EOS token


def create_byte_budget(limit: float) -> Budget:
    return Budget(limit, "bytes", lambda texts: [len(text.encode()) for text in texts])


def create_token_budget(limit: int | None, config: Config, tokenizer: Tokenizer | None) -> Budget:
    """Without a tokenizer, estimate: that gives the text on which to train one."""
    if limit is None:
        return create_byte_budget(math.inf)
    if tokenizer is None and config.tokenizer.kind == "char":
        return Budget(limit, "characters", lambda texts: list(map(len, texts)), 1)
    if tokenizer is None:
        return create_byte_budget(limit * _BYTES_PER_TOKEN)

    def count_tokens(texts: Sequence[str]) -> Sequence[float]:
        if limit <= _MAX_EXACT_TOKENS or len(texts) < 4 * _SAMPLE_STRIDE:
            return list(map(len, tokenizer.encode_batch(texts)))
        sample = texts[::_SAMPLE_STRIDE]
        rate = sum(map(len, tokenizer.encode_batch(sample))) / sum(map(len, sample))
        return [len(text) * rate for text in texts]

    return Budget(limit, tokenizer.fingerprint, count_tokens, len(tokenizer.document_start))


class Prefix(NamedTuple):
    source: str
    explicit_split: RecordStatus | None
    directory: Path
    digests: dict[str, str]  # by file name

    def read_chunks(self, document_ids: Iterator[int]) -> Iterator[CleanedChunk]:
        return number_documents(report_escapes(self._deserialise_chunks()), document_ids)

    def _deserialise_chunks(self) -> Iterator[CleanedChunk]:
        with (self.directory / "chunks").open("rb") as file:
            while line := file.readline():
                changes, escape_count = json.loads(line)
                batch_index, char_count, malformed_indices, sizes = json.loads(file.readline())
                hashes, statuses, *texts = map(file.read, sizes)
                assignment = SplitAssignment(
                    self.source,
                    self.explicit_split,
                    batch_index,
                    np.frombuffer(hashes, "<u8").reshape(-1, len(texts)),
                    np.frombuffer(statuses, np.uint8).reshape(-1, len(texts)).copy(),
                    char_count,
                )
                yield CleanedChunk(texts, assignment, malformed_indices, changes, escape_count)


def _serialise_chunk(chunk: CleanedChunk) -> tuple[bytes, bytes]:
    """Return the counts of edits, which may include text past the limit, and the records."""
    texts, assignment, malformed_indices, changes, escape_count = chunk
    arrays = [assignment.hashes.tobytes(), assignment.statuses.tobytes(), *texts]
    header = [assignment.document_id, assignment.char_count, malformed_indices, [*map(len, arrays)]]
    records = b"".join([json.dumps(header).encode(), b"\n", *arrays])
    return json.dumps([changes, escape_count]).encode() + b"\n", records


def sum_recorded_bytes(digests: Mapping[str, str]) -> int:
    """Return the byte budget that selects the prefix from which a source's `digests` were made."""
    return sum(int(digest.partition("-")[2] or 0) for digest in digests.values())


def prepare_prefixes(source: Source, config: Config, budget: Budget) -> list[Prefix]:
    """`budget` does not apply to an explicit validation or test split."""
    prefixes = []
    for split, inputs in source.streamed_inputs.items():
        split_budget = budget if split is None else create_byte_budget(math.inf)
        key = [
            [[file.get_version() for file in files] for files in inputs],
            [source.get_cleaning_settings(), source.has_one_input, config.data.character_map],
            [split, split_budget.limit, split_budget.unit, config.data.strict_splits],
        ]
        writer = _PrefixWriter(source, split, split_budget, config.data)
        directory = ensure_cached(config.cache_dir / "text", key, writer.write_entry)
        digests = json.loads((directory / "digests.json").read_bytes())
        prefixes.append(Prefix(source.name, split, directory, digests))
    return prefixes


class _PrefixWriter:
    def __init__(
        self,
        source: Source,
        split: RecordStatus | None,
        budget: Budget,
        data: DataConfig,
    ) -> None:
        self.source, self.split, self.budget, self.data = source, split, budget, data
        self.spent, self.is_complete = 0.0, False
        self.digests: dict[str, str] = {}

    def write_entry(self, directory: Path) -> None:
        directory.mkdir()
        bar = create_progress_bar(
            f"reading {self.source.name}", total=None, unit="B", unit_scale=True, leave=False
        )
        with bar, (directory / "chunks").open("wb") as output:
            for inputs in self.source.streamed_inputs[self.split]:
                if not self.is_complete:
                    self._write_input(output, inputs, bar.update)
        if self.is_complete and not sum_recorded_bytes(self.digests):
            name, max_tokens = self.source.name, self.source.settings.max_tokens
            raise UserError(f"sources.{name}.max_tokens: no record fits in {max_tokens:,} tokens")
        atomic.write_json(directory / "digests.json", self.digests)

    def _write_input(
        self, output: IO[bytes], inputs: Input, on_progress: Callable[[int], Any]
    ) -> None:
        source, digest, byte_count = self.source, hashlib.sha256(), 0
        files = [SourceFile(f, source.name, source.settings, defers_errors=True) for f in inputs]
        for chunk in self._clean_chunks(files):
            if self.budget.limit < math.inf:
                chunk = self._spend_budget(chunk)
                byte_count += sum(map(len, iterate_kept_texts(chunk)))
            counts, records = _serialise_chunk(chunk)
            digest.update(records)
            on_progress(output.write(counts + records))
            if self.is_complete:
                break
        for file in inputs:
            self.digests[file.name], byte_count = f"{digest.hexdigest()}-{byte_count}", 0

    def _clean_chunks(self, files: Sequence[SourceFile]) -> Iterator[CleanedChunk]:
        """A malformed record raises its error only after the records before it are consumed."""
        for chunk in read_chunks(files, lambda _: None, self.source.has_one_input):
            error = None
            if not isinstance(chunk, TextChunk):
                records = chunk()
                chunk, error = partial(Records, *records), records.error
            yield from clean_and_split_chunk(files[0], self.split, self.data, chunk)
            if error:
                raise error

    def _spend_budget(self, chunk: CleanedChunk) -> CleanedChunk:
        """Return the part of `chunk` that fits in the budget. A filtered record costs nothing."""
        assignment, budget = chunk.assignment, self.budget
        is_kept = assignment.get_mask(RecordStatus.TRAIN)
        sides = [text.decode().split(SEPARATOR) for text in chunk.texts]
        costs = np.zeros(len(is_kept))
        for indices in batched(np.flatnonzero(is_kept).tolist(), _COUNT_BATCH_RECORDS):
            if self.spent + costs.sum() <= budget.limit:
                counts = [_count_records([texts[i] for i in indices], budget) for texts in sides]
                costs[list(indices)] = sum(counts)
        totals = self.spent + np.append(0, costs.cumsum())
        count = int(np.searchsorted(totals, budget.limit, "right")) - 1
        self.spent = totals[count]
        if count == len(is_kept):
            return chunk

        self.is_complete = True
        malformed_indices = [index for index in chunk.malformed_indices if index <= count]
        last_text, sides = sides[0][count], [texts[:count] for texts in sides]
        is_long = assignment.document_id is not None or len(last_text) > PASSAGE_CHARS
        allowance = budget.limit - self.spent - budget.record_cost
        if len(sides) == 1 and is_long and (text := _truncate_text(last_text, allowance, budget)):
            sides[0].append(text)  # it keeps its hash, and so its split
            count += 1
        assignment = replace(
            assignment,
            hashes=assignment.hashes[:count],
            statuses=assignment.statuses[:count],
            char_count=sum(map(len, chain(*sides))),
        )
        texts_by_side = [SEPARATOR.join(texts).encode() for texts in sides]
        return chunk._replace(
            texts=texts_by_side, assignment=assignment, malformed_indices=malformed_indices
        )


def iterate_kept_texts(chunk: CleanedChunk) -> Iterator[bytes]:
    is_kept = chunk.assignment.get_mask(RecordStatus.TRAIN).tolist()
    return chain(*(compress(text.split(SEPARATOR.encode()), is_kept) for text in chunk.texts))


def _count_records(texts: Sequence[str], budget: Budget) -> np.ndarray:
    if max(map(len, texts)) <= PASSAGE_CHARS:
        return np.array(budget.measure(texts)) + budget.record_cost
    fragments = [list(split_fragments(text)) for text in texts]
    starts = np.cumsum([0, *map(len, fragments[:-1])])
    return np.add.reduceat(budget.measure(list(chain(*fragments))), starts) + budget.record_cost


def _truncate_text(text: str, allowance: float, budget: Budget) -> str:
    """Return the longest proper prefix of `text` that costs at most `allowance`."""
    fragments = list(split_fragments(text[:-1]))
    totals = np.cumsum([0, *budget.measure(fragments[:-1])])
    index = max(0, int(np.searchsorted(totals, allowance, "right")) - 1)
    last = fragments[index]
    length = bisect_right(
        range(1, len(last) + 1),
        allowance - totals[index],
        key=lambda n: budget.measure([last[:n]])[0],
    )
    return ("".join(fragments[:index]) + last[:length]).rstrip()
