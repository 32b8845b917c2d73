"""Read any format as a stream of chunks, each of which a worker process can parse into records."""

from collections.abc import Iterator, Sequence

from minillama.data.readers.base import Chunk
from minillama.data.readers.columnar import read_arrow, read_dataset, read_parquet
from minillama.data.readers.source_file import ProgressCallback, SourceFile
from minillama.data.readers.structured import read_json, read_json_lines
from minillama.data.readers.tables import read_table
from minillama.data.readers.text import read_aligned, read_plain_text
from minillama.data.readers.tmx import read_tmx


def read_chunks(
    files: Sequence[SourceFile], on_progress: ProgressCallback, is_only_file: bool
) -> Iterator[Chunk]:
    """Read one file, or an aligned pair."""
    file = files[0]
    match file.input.format:
        case "text":
            return read_plain_text(file, on_progress, is_only_file)
        case "aligned":
            return read_aligned(files, on_progress)
        case "jsonl":
            return read_json_lines(file, on_progress)
        case "json":
            return read_json(file, on_progress)
        case "parquet":
            return read_parquet(file, on_progress)
        case "arrow":
            return read_arrow(file, on_progress)
        case "tmx":
            return read_tmx(file, on_progress)
        case "dataset":
            return read_dataset(file)
    return read_table(file, on_progress)
