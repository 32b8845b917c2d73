import errno
import os
import signal
import stat
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from minillama.atomic import atomic_write, write_text
from minillama.formats.tensors import save_tensors

resource = pytest.importorskip("resource")


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(40_000)),
        lambda path: np.zeros(10_000).tofile(path),
        lambda path: save_tensors(path, {"weight": torch.zeros(10_000)}),
        lambda path: write_text(path / "nested.txt", "a" * 40_000),
        lambda path: (path.mkdir(), np.save(path / "nested.npy", np.zeros(10_000))),
    ],
    ids=["python", "numpy", "safetensors", "nested", "numpy-in-directory"],
)
def test_failed_write_names_target_and_cause(tmp_path, write):
    target = tmp_path / "output"
    with pytest.raises(OSError) as error, limit_file_size(9000), atomic_write(target) as path:
        write(path)
    assert str(error.value) == f"cannot write {target}: File too large"
    assert error.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == []


def test_error_in_parent_directory_names_target(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write .*file/sub/output: Not a directory"):
        write_text(tmp_path / "file" / "sub" / "output", "text")


def test_error_about_another_file_is_unchanged_and_target_is_kept(tmp_path):
    write_text(target := tmp_path / "output", "old")
    with pytest.raises(FileNotFoundError, match="input"), atomic_write(target) as path:
        path.write_bytes((tmp_path / "input").read_bytes())
    assert target.read_text() == "old"


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_replaced_file_keeps_mode(tmp_path, mode):
    write_text(target := tmp_path / "model" / "file", "old")
    target.chmod(mode)
    with atomic_write(target) as path:
        path.write_text("new")
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", mode)
    with atomic_write(target.parent) as path:
        write_text(path / "file", "newer")
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("newer", mode)


def test_symlink_is_followed(tmp_path):
    (link := tmp_path / "link").symlink_to("elsewhere/file")
    for text in ("created", "replaced"):
        write_text(link, text)
        assert link.is_symlink()
        assert (tmp_path / "elsewhere" / "file").read_text() == text


def test_pipe_behind_symlink_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(tmp_path / "link", "text")
        assert reader.read() == "text"
    assert pipe.is_fifo()
