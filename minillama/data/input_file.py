"""One input of a source: a local file, a URL, a named dataset or the copy of a Python object."""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minillama.data.directories import DirectoryWalker
from minillama.data.downloads import download_cached, receive_blocks


class _ResponseReader(io.RawIOBase):
    """A response as a file. Closing it closes the connection."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = blocks, io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        if data := self._block.read(size):
            return data
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.read(size)

    def close(self) -> None:
        self._blocks = iter(())  # frees the generator, which holds the response
        super().close()


class InputFile(NamedTuple):
    name: str  # the path, or the URL without its credentials; unique within a source
    path: Path
    format: str  # or "dataset", which is no file: `path` is its name
    is_inferred: bool = False  # `format` follows from the name, so the file may be of another type
    url: str | None = None  # set if it is downloaded only as far as it is read
    split: str | None = None  # of a dataset

    def compute_digest(self) -> str:
        digest = hashlib.sha256()  # hashlib.file_digest would clear 256 KB for each small file
        with self.path.open("rb", buffering=0) as stream:
            while block := stream.read(1 << 16):
                digest.update(block)
        return digest.hexdigest()

    def get_version(self) -> Any:
        """Return a value that changes when the file does, without reading the file."""
        if self.url or not self.path.exists():  # a remote input is assumed not to change
            return [self.name, self.path.name]
        paths = DirectoryWalker().list_files(self.path) if self.path.is_dir() else [self.path]
        statuses = map(Path.stat, filter(Path.exists, paths))
        return [self.name, [[s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in statuses]]

    def open_stream(self, key: str) -> Any:
        if self.url and not self.path.exists():
            return _ResponseReader(receive_blocks(self.url, key))
        return self.download(key).open("rb", buffering=0)

    def download(self, key: str) -> Path:
        return download_cached(self.url, key, self.path.parent) if self.url else self.path


type Input = tuple[InputFile, ...]  # one file, or an aligned pair
