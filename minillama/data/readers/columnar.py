"""Parquet files, Arrow files and Hugging Face datasets: batches of Arrow columns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from minillama.data.huggingface import stream_dataset
from minillama.data.readers.base import Chunk, parse_in_chunks
from minillama.data.readers.fields import FieldSelector, MissingFieldError
from minillama.data.readers.source_file import ProgressCallback, SourceFile
from minillama.errors import import_extra

_BATCH_RECORDS = 256


def read_parquet(file: SourceFile, on_progress: ProgressCallback) -> Iterator[Chunk]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    path = file.input.download(file.format_key("files"))
    with (
        _check_reading(file, "Parquet"),
        parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table,
    ):
        columns = _select_columns(file, table.schema_arrow.names)
        batches = table.iter_batches(_BATCH_RECORDS, columns=columns, use_threads=False)
        byte_count, record_count = path.stat().st_size, max(1, table.metadata.num_rows)
        for chunk in _parse_batches(file, batches):
            on_progress(byte_count * len(chunk().texts[0]) // record_count)
            yield chunk


def read_arrow(file: SourceFile, on_progress: ProgressCallback) -> Iterator[Chunk]:
    """Read the streaming format that `save_to_disk` writes. A memory map would stay resident."""
    arrow = import_extra("pyarrow", "parquet")
    path, offset = file.input.download(file.format_key("files")), 0
    with _check_reading(file, "an Arrow stream"), arrow.OSFile(str(path)) as stream:
        for chunk in _parse_batches(file, arrow.ipc.open_stream(stream)):
            on_progress(stream.tell() - offset)
            offset = stream.tell()
            yield chunk


def read_dataset(file: SourceFile) -> Iterator[Chunk]:
    key = file.format_key("dataset")
    return _parse_batches(file, stream_dataset(file.settings, file.input.split, key))


@contextmanager
def _check_reading(file: SourceFile, description: str) -> Iterator[None]:
    """Name the file in Arrow's errors, and check that it has not changed since it was hashed."""
    arrow, path = import_extra("pyarrow", "parquet"), file.input.path
    change_time = path.stat().st_ctime_ns  # it reveals a file that was edited and then restored
    try:
        yield
    except (arrow.ArrowException, UnicodeError, OSError) as error:
        raise file.build_error(f"cannot read it as {description}: {error}") from None
    if file.digest:
        digest = file.input.compute_digest()
        file.check_digest(digest if path.stat().st_ctime_ns == change_time else None)


def _select_columns(file: SourceFile, names: Sequence[str]) -> Sequence[str]:
    """Return the required columns, or all if a field is missing or is given by index."""
    selector = FieldSelector(file)
    if all(isinstance(field, str) for field in selector.fields):
        with suppress(MissingFieldError):
            return [names[i] for i in sorted({*selector.resolve_columns(tuple(names)).indices})]
    return names


def _parse_batches(file: SourceFile, batches: Iterable[Any]) -> Iterator[Chunk]:
    def iterate_records() -> Iterator[dict[str, Any]]:
        for batch in batches:
            selected = batch.select(_select_columns(file, batch.schema.names))
            for start in range(0, len(selected), _BATCH_RECORDS):
                yield from selected.slice(start, _BATCH_RECORDS).to_pylist()

    return parse_in_chunks(file, enumerate(iterate_records(), 1), FieldSelector(file).select_fields)
