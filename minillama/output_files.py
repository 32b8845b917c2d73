"""Output files that the user names. An existing file is replaced only on request."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import IO

from minillama.atomic import atomic_write
from minillama.errors import UserError

type PathArgument = str | os.PathLike[str]

_MAX_SYMLINK_DEPTH = 40


def check_output(path: PathArgument, overwrite: bool, inputs: Iterable[PathArgument] = ()) -> Path:
    """Return the expanded path, or raise if it cannot be written. Call it before any long work.

    `inputs` are the files that the command reads, with "-" for stdin. None may be the output.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise UserError(f"{target} is a directory. Name a file.")
    if target.is_file() and any(_is_same_file(target, source) for source in inputs):
        raise UserError(f"{target} is also an input of this command. Name another file.")
    if (descriptor := _find_descriptor(target)) is not None:
        with _name_path_in_errors(target):
            os.write(descriptor, b"")  # fails if the descriptor is closed or read-only
    elif not _is_special_file(target):
        if target.exists() and not overwrite:
            raise UserError(f"{target} already exists. Name another file, or add --overwrite.")
        ancestor = next(parent for parent in target.resolve().parents if parent.exists())
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise UserError(f"cannot write {target}: {ancestor} is not a writable directory")
    return target


@contextmanager
def open_output(path: PathArgument, overwrite: bool) -> Iterator[IO[bytes]]:
    """Write a device, pipe or open descriptor directly, and a regular file atomically."""
    target = check_output(path, overwrite)
    descriptor = _find_descriptor(target)
    with _name_path_in_errors(target):
        if descriptor is not None:
            sys.stdout.flush()
            # Reopening the path would give a second file offset, and truncate a redirected file.
            with open(descriptor, "wb", closefd=False) as stream:
                yield stream
        elif _is_special_file(target):
            with target.open("wb") as stream:
                yield stream
        else:
            resolved = target.resolve()
            resolved.parent.mkdir(parents=True, exist_ok=True)
            # The file has no name, so a kill leaves nothing and two commands cannot share it.
            with TemporaryFile(dir=resolved.parent) as content:
                yield content
                _commit_output(content, resolved, overwrite)


def write_lines(path: PathArgument, lines: Iterable[str], overwrite: bool) -> None:
    with open_output(path, overwrite) as file:
        for line in lines:
            file.write(f"{line}\n".encode())
            file.flush()  # the reader of a pipe gets each line when it is ready


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which cannot be read back."""
    return _find_descriptor(path) is not None or _is_special_file(path)


def is_stdout(path: PathArgument) -> bool:
    """Whether anything that the command prints would be mixed into the output at `path`."""
    return _is_same_file(Path(path).expanduser(), 1)


def _commit_output(content: IO[bytes], target: Path, overwrite: bool) -> None:
    content.seek(0)
    if target.exists() and not overwrite:
        with NamedTemporaryFile(dir=target.parent, prefix=f"{target.name}.", delete=False) as file:
            shutil.copyfileobj(content, file)
        raise UserError(
            f"{target} was created while this command ran, and is replaced only with "
            f"--overwrite. The output is in {file.name}."
        )
    with atomic_write(target) as temporary_path, temporary_path.open("wb") as destination:
        shutil.copyfileobj(content, destination)


def _find_descriptor(path: Path) -> int | None:
    """Return N if `path` is /dev/fd/N or a symlink to it, as /dev/stdout is."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise UserError(f"{path} is a symlink loop. Name another file.")


def _is_special_file(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _is_same_file(path: Path, other: PathArgument | int) -> bool:
    file = 0 if other == "-" else other if isinstance(other, int) else Path(other).expanduser()
    with suppress(OSError):  # either may not exist
        return os.path.samestat(path.stat(), os.stat(file))  # noqa: PTH116
    return False


@contextmanager
def _name_path_in_errors(path: Path) -> Iterator[None]:
    """A failed write, such as on a full disk, does not name its file."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
