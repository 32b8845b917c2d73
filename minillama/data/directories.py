"""List directories and expand globs. Unlike `glob`, this prunes directories and ends on a loop."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

HIDDEN = "hidden"
_WILDCARD = re.compile(r"[*?[]")


def has_wildcard(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


class DirectoryWalker:
    """`find_exclusion` returns the reason not to enter a subdirectory, or None."""

    def __init__(self, find_exclusion: Callable[[Path], str | None] = lambda _: None) -> None:
        self.find_exclusion = find_exclusion
        self.skipped: dict[Path, str] = {}  # the reason for each
        self._listed: set[Path] = set()

    def list_files(self, root: Path) -> list[Path]:
        """Return the files under `root`, except those in a directory that was listed before."""
        return sorted((f for _, files in self._walk(root, self._listed) for f in files), key=str)

    def expand_glob(self, pattern: str) -> list[Path]:
        path = Path(pattern)
        parts = path.parts[bool(path.anchor) :]
        matches = sorted(set(self._match_parts(Path(path.anchor), parts)) if parts else (), key=str)
        # By convention, a glob does not match hidden files; and bytecode is never what it is for.
        self.skipped = {
            path: reason
            for path, reason in self.skipped.items()
            if not path.name.startswith((".", "__pycache__"))
        }
        return list(filter(Path.is_dir, matches)) if pattern.endswith(("/", os.sep)) else matches

    def _match_parts(self, base: Path, parts: Sequence[str]) -> Iterator[Path]:
        if not parts:
            yield base
        elif parts[0] == "**":
            for directory, files in self._walk(base, set()) if base.is_dir() else ():
                yield from self._match_parts(directory, parts[1:]) if parts[1:] else [base, *files]
        else:
            for path in map(base.joinpath, glob.glob(parts[0], root_dir=base)):  # noqa: PTH207
                if not (has_wildcard(parts[0]) and path.is_dir() and self._is_excluded(path)):
                    yield from self._match_parts(path, parts[1:])

    def _walk(self, root: Path, visited: set[Path]) -> Iterator[tuple[Path, list[Path]]]:
        """Yield each directory once, with its files. A link to a parent of `root` is a loop too."""
        pending, parents = [root], set(root.resolve().parents)
        while pending:
            directory, files = pending.pop(), []
            if (real_path := directory.resolve()) in visited or real_path in parents:
                continue
            visited.add(real_path)
            try:
                names = [entry.name for entry in os.scandir(directory)]
            except OSError:
                self.skipped[directory] = "unreadable"
                continue
            for name in sorted(names, key=lambda name: name + os.sep, reverse=True):
                path = directory / name
                if name.startswith("."):
                    self.skipped[path] = HIDDEN
                elif not os.path.isdir(path):  # noqa: PTH112 (never raises)
                    files.append(path)
                elif not self._is_excluded(path):
                    pending.append(path)
            yield directory, files

    def _is_excluded(self, directory: Path) -> bool:
        if reason := self.find_exclusion(directory):
            self.skipped[directory] = reason
        return bool(reason)
