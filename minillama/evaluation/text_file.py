"""Score a text file in constant memory: as a whole, or record by record."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, repeat, tee
from typing import Any, NamedTuple

import numpy as np

from minillama import unknown_text
from minillama.console import create_progress_bar, log_message
from minillama.data.saved_run import SavedRun
from minillama.data.tokenization import split_fragments
from minillama.errors import UserError
from minillama.evaluation.perplexity import Score
from minillama.evaluation.text_input import TextFile
from minillama.formats.locate import find_model
from minillama.inference.language_model import LanguageModel
from minillama.inference.loading import load
from minillama.text_files import batch_by_characters
from minillama.tokenizer import Tokenizer

_TOKENS_PER_UPDATE = 1 << 14  # of the progress bar
_CHARS_PER_ENCODE = 1 << 17


class _Fragment(NamedTuple):
    text: str
    ids: list[int]
    unknown_symbols: Sequence[str]
    is_continuation: bool  # of the previous fragment's document


def score_text_file(model: LanguageModel, text: TextFile | str | os.PathLike[str]) -> Score:
    """Score a file's documents in non-overlapping windows of the context length."""
    file = text if isinstance(text, TextFile) else TextFile(text)
    tokenizer, seq_len = model.tokenizer, model.model.max_seq_len
    unknown_nats = _check_unknown_text(file, tokenizer)
    chunk_size = seq_len * max(1, _TOKENS_PER_UPDATE // seq_len)
    nats, token_count, byte_count = 0.0, 0, 0

    def score_sequences(sequences: list[list[int]]) -> None:
        nonlocal nats, token_count
        arrays = list(map(np.array, sequences))
        log_probs = np.concatenate(model.scorer.compute_log_probs(arrays, stride=seq_len))
        loss_mask = ~np.isin(np.concatenate([ids[1:] for ids in arrays]), tokenizer.document_start)
        nats -= float(log_probs[loss_mask].sum(dtype=np.float64))
        token_count += int(loss_mask.sum())

    sequences: list[list[int]] = []  # not yet scored; the last may still grow
    pending_count = 0
    bar = create_progress_bar(
        "scoring", total=file.size, unit="char", unit_scale=True, leave=False, delay=2
    )
    with bar:
        for fragment in _encode_documents(file, tokenizer):
            if not fragment.is_continuation:
                if sequences and file.is_stream:
                    sequences[-1] += tokenizer.document_start
                else:
                    sequences.append(list(tokenizer.empty_prompt))
            sequences[-1] += fragment.ids
            pending_count += len(fragment.ids) + 1
            if pending_count > chunk_size:
                # The last target of the last complete window is the next window's first input.
                ids = sequences.pop()
                end = (len(ids) - 1) // seq_len * seq_len
                score_sequences([*sequences, ids[: end + 1]])
                sequences, pending_count = [ids[end:]], 0
            byte_count += len(fragment.text.encode())
            bar.update(len(fragment.text))
        score_sequences(sequences)
    return Score(nats, token_count, byte_count, unknown_nats)


def _check_unknown_text(file: TextFile, tokenizer: Tokenizer) -> float:
    """Return the cost in nats of the file's unknown text, or refuse the file unless it is rare."""
    if tokenizer.covers_all_text:
        return 0
    counts, symbol_count, unknown_byte_count, byte_count = Counter[str](), 0, 0, 0
    for fragment, _, symbols, _ in _encode_documents(file, tokenizer):
        counts.update(symbols)
        if len(counts) > 2 * unknown_text.MAX_COUNTED_SYMBOLS:
            counts = Counter(dict(counts.most_common(unknown_text.MAX_COUNTED_SYMBOLS)))
        symbol_count += len(symbols)
        unknown_byte_count += unknown_text.count_unknown_bytes(symbols)
        byte_count += len(fragment.encode())
    if counts:
        message = unknown_text.describe_unknown_text(
            file.name, counts, unknown_byte_count, byte_count
        )
        if not unknown_text.is_rare(unknown_byte_count, byte_count):
            raise UserError(f"{message}\nRemove them from the text, or score another model.")
        log_message(f"note: {message}")
    return unknown_text.compute_unknown_nats(unknown_byte_count, symbol_count)


def score_records(
    models: Sequence[str | os.PathLike[str] | None],
    text: str | os.PathLike[str],
    device: str = "auto",
    dtype: str = "fp32",
    run: SavedRun | None = None,  # its source settings select the fields
) -> Iterator[dict[str, Any]]:
    """Yield the scores of each record of the file `text`, in order, for one model after another."""
    directories, file = [find_model(name) for name in models], TextFile(text, run, per_record=True)
    for name, directory in zip(models, directories, strict=True):
        model = load(directory, device=device, dtype=dtype)
        records, texts = tee(file.read_records())
        scores = model.scorer.score_texts(record_text for _, record_text in texts)
        bar = create_progress_bar("scoring", total=file.size, unit="record", leave=False, delay=2)
        with bar:
            for (line_number, record_text), score in zip(records, scores, strict=True):
                bar.update()
                yield {
                    "model": str(name or directory),
                    "line": line_number,
                    "text": record_text,
                    "log_likelihood": score.log_likelihood,
                    "tokens": score.tokens,
                    "log_probs": score.log_probs,
                }


def _encode_documents(file: TextFile, tokenizer: Tokenizer) -> Iterator[_Fragment]:
    """Yield the documents in `encode_document`'s fragments, wherever their parts were cut."""

    def encode_fragments(texts: list[str], continuing: bool) -> Iterator[_Fragment]:
        for batch in batch_by_characters(texts, _CHARS_PER_ENCODE):
            ids, unknown = tokenizer.encode_checked(batch, continuing)
            yield from map(_Fragment, batch, ids, unknown, repeat(continuing))

    # The last fragment is held back, since the next part of its document may move its end.
    remainder, is_continuation = "", False
    for is_next_part, texts in chain(file.read_documents(), [(False, [])]):
        if is_next_part:
            texts = [remainder + texts[0]]
        else:
            yield from encode_fragments([remainder] if remainder else [], is_continuation)
            is_continuation = False
        documents = [list(split_fragments(text, tokenizer)) for text in texts]
        remainder = documents[-1].pop() if documents else ""
        heads = encode_fragments([parts[0] for parts in documents if parts], is_continuation)
        for parts, head in zip(documents, heads, strict=False):
            yield head
            yield from encode_fragments(parts[1:], True)
        is_continuation |= bool(documents and documents[-1])
