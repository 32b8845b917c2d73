"""Hardware peaks: the throughput of a workload that only compute or memory bandwidth limits."""

import numpy as np
import torch

from benchmarks.worker import Timer
from minillama.device import select_device


def time_matmul(device_name: str, flops_per_unit: float, timer: Timer) -> None:
    """Multiply large square matrices in the device's training precision."""
    device = select_device(device_name)
    size = 2048 if device.kind == "cpu" else 8192
    with device.configure_runtime():
        x = torch.randn(size, size).to(device.torch, device.dtype)
        timer.repeat_call(lambda: (x @ x)[0, 0].item(), 2 * size**3 / flops_per_unit)


def time_memory_read(device_name: str, bytes_per_unit: float, timer: Timer) -> None:
    """Sum a 1 GiB tensor, which is larger than any processor cache."""
    x = torch.from_numpy(np.ones(1 << 28, np.float32)).to(select_device(device_name).torch)
    timer.repeat_call(lambda: x.sum().item(), x.nbytes / bytes_per_unit)
