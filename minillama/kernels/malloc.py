"""Avoid page faults and TLB misses on a CPU.

On Linux, NumPy requests huge pages for any large array. Both functions obtain them that way.
"""

import ctypes
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_ALIGNMENT = 64
_trim_lock = threading.Lock()


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Make glibc reuse the pages of freed tensors. Nested calls have no effect."""
    if platform.libc_ver()[0] != "glibc" or not _trim_lock.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        with suppress(MemoryError):
            np.empty(4 << 30, np.uint8)  # freed untouched, so that tensors inherit its huge pages
        yield
    finally:
        # glibc's settings cannot be read. These are the values that its dynamic thresholds reach
        # in a process that frees large tensors.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
        _trim_lock.release()


@torch.no_grad()
def move_to_huge_pages(tensors: Sequence[Tensor]) -> None:
    """Copy the data of CPU tensors into one array."""
    free = np.empty(sum(tensor.nbytes + _ALIGNMENT for tensor in tensors), np.uint8)
    for tensor in filter(Tensor.numel, tensors):
        start = -free.ctypes.data % _ALIGNMENT
        _, memory, free = np.split(free, [start, start + tensor.nbytes])
        tensor.data = torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor)
