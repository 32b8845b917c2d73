"""The CPU."""

import platform
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from minillama.device.base import Device
from minillama.kernels.attention import BlockedAttention
from minillama.kernels.compilation import AotDecodeStep, get_cpu_options
from minillama.kernels.dropout import MaskDropout
from minillama.kernels.malloc import disable_malloc_trim
from minillama.kernels.private_ops import cpu_has_native_bf16


class Cpu(Device):
    kind = "cpu"
    compile_options = get_cpu_options()
    compiled_attention = BlockedAttention
    compiled_decode_step = AotDecodeStep
    dropout = MaskDropout
    loss_chunk_size = 512
    max_activation_bytes = 1.3e9
    sparse_gradients = True
    fused_adamw = True
    matmul_efficiency = 0.6
    probe_matmul_size = 512

    def set_precision(self, precision: str) -> None:
        super().set_precision(precision)
        # Compiling chiefly fuses casts. fp32 has none, and gains under a tenth on a small model.
        is_fp32 = precision == "fp32"
        self.min_flops_to_compile = 6e13 if is_fp32 else 1.5e13
        self.min_minutes_to_compile = 15 if is_fp32 else 2
        self.eager_attention = BlockedAttention if is_fp32 else None

    @staticmethod
    def is_available() -> bool:
        return True

    def describe_hardware(self) -> str:
        return f"{platform.machine()}, {torch.get_num_threads()} threads"

    def get_native_precisions(self) -> list[str]:
        return ["bf16", "fp32"] if cpu_has_native_bf16() else ["fp32"]

    def set_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def preserve_rng(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[])

    def configure_runtime(self, tf32: bool = False) -> AbstractContextManager[Any]:
        return disable_malloc_trim()

    def get_peak_memory(self) -> int | None:
        if sys.platform == "linux":  # where ru_maxrss starts at the parent process's
            status = Path("/proc/self/status").read_bytes()
            return 1024 * int(status.partition(b"VmHWM:")[2].split()[0])
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return None
