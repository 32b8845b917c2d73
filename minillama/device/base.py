"""What every back end provides, with defaults that suit any accelerator."""

import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minillama.console import log_message
from minillama.errors import UserError
from minillama.kernels.compilation import CompiledDecodeStep, Options
from minillama.modeling import AttentionKernel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class DeviceMismatchError(UserError):
    """A back end is installed, but for other hardware or for another release of torch."""


def get_accelerator_kind() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else ""


class Device:
    """A back end and the precision to compute in."""

    kind: str
    requirement = ""  # for the error when this back end is requested and absent
    min_flops_to_compile: float | None = None  # of a training run; None: never compile
    min_minutes_to_compile = 2
    compile_options: ClassVar[Options] = {}
    compiled_attention: type[AttentionKernel] | None = None
    eager_attention: type[AttentionKernel] | None = None  # for training
    compiled_decode_step: type[CompiledDecodeStep] | None = None
    dropout: type[nn.Dropout] | None = None
    loss_chunk_size = 4096  # tokens
    max_activation_bytes: float | None = None  # a larger micro-batch would be no faster
    fixed_shapes = False  # whether each new tensor shape costs a compilation
    captures_graphs = False
    fused_adamw = False
    eager_int8 = True  # whether int8 weights are fast without compiling
    sparse_gradients = False  # whether a sparse gradient is the faster way to add a few rows
    matmul_efficiency = 0.15  # a small model's speed in training, relative to large matmuls
    probe_matmul_size = 4096
    chip_count = 1  # the chips among which this one process shards each batch

    def __init__(self, precision: str = "auto") -> None:
        self.torch = torch.device(self.kind)
        self.set_precision(self.get_native_precisions()[0] if precision == "auto" else precision)

    def set_precision(self, precision: str) -> None:
        self.precision, self.dtype = precision, DTYPES[precision]

    def __str__(self) -> str:
        is_emulated = self.precision not in self.get_native_precisions()
        warning = " (not native here: expect it to be slower than fp32)" if is_emulated else ""
        return f"{self.kind} ({self.describe_hardware()}), {self.precision}{warning}"

    @staticmethod
    def is_available() -> bool:
        raise NotImplementedError

    @staticmethod
    def has_unused_hardware() -> bool:
        """Whether the hardware is present, and the software in `requirement` is not."""
        return False

    def describe_hardware(self) -> str:
        raise NotImplementedError

    def get_native_precisions(self) -> list[str]:
        """Return those that need no emulation, the best for training first."""
        raise NotImplementedError

    def can_compile(self) -> bool:
        """Answer a request to compile, with a note if it has no effect."""
        if self.min_flops_to_compile is None:
            log_message(f"note: compiling has no effect on {self.kind}")
        return self.min_flops_to_compile is not None

    def describe_compile_target(self) -> list[object]:
        """Return a cache key for compiled code. A home directory may serve several machines."""
        instruction_sets = np.show_config("dicts")["SIMD Extensions"]
        return [torch.__version__, platform.node(), instruction_sets, str(self)]

    @property
    def distributed_backend(self) -> str | None:
        """The back end for the gradients' all-reduce. None: train in one process."""
        if not torch.distributed.is_available():
            return None
        return torch.distributed.Backend.default_device_backend_map.get(self.kind)

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy one array of a batch to the device."""
        return torch.from_numpy(array).to(self.torch)

    def round_size(self, size: int) -> int:
        """With `fixed_shapes`, sizes are powers of two, so that there are few."""
        return 1 << (size - 1).bit_length() if self.fixed_shapes else size

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, replayed as a graph if `captures_graphs`. See GraphedFunction."""
        return function

    def mark_step(self) -> None:
        """End a unit of work, for a back end that traces before it executes."""

    def checkpoint(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Call `function` with activation checkpointing."""
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.kind, self.dtype)

    def no_grad(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def get_adamw_options(self) -> dict[str, Any]:
        return {"fused": True} if self.fused_adamw else {}

    def set_seed(self, seed: int) -> None:
        """Seed the generator that dropout draws from."""
        torch.get_device_module(self.kind).manual_seed(seed)

    def preserve_rng(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[self.torch.index or 0], device_type=self.kind)

    def configure_runtime(self, tf32: bool = False) -> AbstractContextManager[Any]:
        """Apply the process-wide settings for batched work, and restore them afterwards."""
        return nullcontext()

    def measure_training_flops(self, process_count: int = 1) -> float:
        """Estimate the FLOPs a second of training, from a tenth of a second of matmuls."""
        size, durations = self.probe_matmul_size, list[float]()
        matrix = torch.full((size, size), 1 / size, dtype=self.dtype, device=self.torch)
        while sum(durations[1:]) < 0.1:  # the first one may load or compile a kernel
            start = time.perf_counter()
            (matrix @ matrix @ matrix).sum().item()
            durations.append(time.perf_counter() - start)
        flops = 4 * size**3 / min(durations)
        return self.matmul_efficiency * flops * process_count * self.chip_count

    def get_peak_memory(self) -> int | None:
        """Return the most bytes that this process has held on the device, if that is known."""
        return None

    def is_attention_causal(self) -> bool:
        """Check that no token's output depends on a later token, in this precision."""
        generator = torch.Generator().manual_seed(0)
        for seq_len in (8, 200):  # kernels are selected by length
            qkv = torch.randn(3, 1, 2, seq_len, 64, generator=generator)
            q, k, v = qkv.to(self.torch, self.dtype)
            v[:, :, seq_len // 2 :] = 1000
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            if not output[:, :, : seq_len // 2].abs().max() < 10:
                return False
        return True
