"""CUDA, MPS, and any other back end of torch.accelerator."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minillama.console import log_message
from minillama.device.base import Device, DeviceMismatchError, get_accelerator_kind
from minillama.errors import UserError, format_pip_command
from minillama.kernels.attention import FlexAttention
from minillama.kernels.compilation import JitDecodeStep
from minillama.kernels.cuda_graphs import GraphedFunction


class Accelerator(Device):
    """Any back end of torch.accelerator: fp32 by default, and not compiled."""

    kind = "accelerator"
    requirement = "it needs a back end that torch.accelerator offers, other than CUDA and MPS"

    def __init__(self, precision: str = "auto") -> None:
        if self.kind == Accelerator.kind:
            self.kind = get_accelerator_kind()
        super().__init__(precision)
        if "LOCAL_RANK" in os.environ:  # set by torchrun: each local process takes its own GPU
            index, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
            if index >= count:
                raise UserError(
                    f"this machine has {count} {self.kind} devices: lower --nproc-per-node"
                )
            torch.accelerator.set_device_index(index)
            self.torch = torch.device(self.kind, index)

    @staticmethod
    def is_available() -> bool:
        return get_accelerator_kind() not in ("", "cuda", "mps", "tpu", "xla")

    def describe_hardware(self) -> str:
        return "through torch.accelerator"

    def get_native_precisions(self) -> list[str]:
        return ["fp32", "bf16", "fp16"]


class Cuda(Accelerator):
    kind = "cuda"
    requirement = (
        "it needs an NVIDIA GPU, its driver, and a CUDA build of torch "
        f"(this is torch {torch.__version__}; see https://pytorch.org/get-started/)"
    )
    min_flops_to_compile = 1e16
    compiled_attention = FlexAttention
    compiled_decode_step = JitDecodeStep
    captures_graphs = True
    fused_adamw = True
    eager_int8 = False

    def __init__(self, precision: str = "auto") -> None:
        super().__init__(precision)
        if torch.version.cuda:  # None for ROCm, whose architectures have other names
            _check_cuda_build(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    @staticmethod
    def has_unused_hardware() -> bool:
        """PyPI's torch for Windows has no CUDA."""
        return not torch.backends.cuda.is_built() and bool(shutil.which("nvidia-smi"))

    @property
    def distributed_backend(self) -> str | None:
        return "nccl" if torch.distributed.is_nccl_available() else "gloo"  # Windows has no NCCL

    def describe_hardware(self) -> str:
        return torch.cuda.get_device_name()

    def get_native_precisions(self) -> list[str]:
        # is_bf16_supported() is also true for GPUs, such as the T4, that only emulate it.
        major, _ = torch.cuda.get_device_capability()
        return (
            ["bf16", "fp16", "fp32"] if major >= 8 else ["fp16", "fp32"] if major == 7 else ["fp32"]
        )

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return GraphedFunction(function, self._capture_stream) if self.captures_graphs else function

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch)  # only one, as cuBLAS keeps a workspace for each

    def get_adamw_options(self) -> dict[str, Any]:
        return super().get_adamw_options() | ({"capturable": True} if self.captures_graphs else {})

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        """cuDNN's attention builds a plan for each shape, and decoding has one for each token."""
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            with torch.inference_mode():
                yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)

    def get_peak_memory(self) -> int | None:
        return torch.cuda.max_memory_reserved(self.torch)

    @contextmanager
    def configure_runtime(self, tf32: bool = False) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul
        # Setting allow_tf32 sets both of torch's switches, but reading it fails if they differ.
        previous_precision, matmul.allow_tf32 = matmul.fp32_precision, tf32
        try:
            yield
        finally:
            matmul.allow_tf32 = previous_precision == "tf32"
            matmul.fp32_precision = previous_precision


def _check_cuda_build(capability: tuple[int, int], architectures: list[str]) -> None:
    """torch calls a GPU available even if it has no kernels for it. Machine code, such as sm_86,
    runs on later GPUs of its major version, and PTX, such as compute_86, on all later ones.
    """
    builds = [
        (kind, divmod(int(number), 10))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    ]
    if not builds or any(
        built <= capability and (kind == "compute" or built[0] == capability[0])
        for kind, built in builds
    ):
        return
    command = format_pip_command("--upgrade", "torch")
    if capability < min(built for _, built in builds):
        index_url = "https://download.pytorch.org/whl/cu126"  # the last with sm_50 to sm_70
        command = format_pip_command("--force-reinstall", "torch", "--index-url", index_url)
    raise DeviceMismatchError(
        f"torch {torch.__version__} has no kernels for this GPU's compute capability, "
        f"{capability[0]}.{capability[1]}: it has {', '.join(architectures)}.\n"
        f"Choose the device cpu, or install another build: {command}"
    )


class Mps(Device):
    kind = "mps"
    requirement = "it needs a Mac with Apple silicon and an arm64 build of Python"
    fixed_shapes = True  # it keeps a graph, and its memory, for each shape
    fused_adamw = True
    distributed_backend = None

    def __init__(self, precision: str = "auto") -> None:
        super().__init__(precision)
        if self.precision != "fp32" and not self.is_attention_causal():
            log_message(
                f"note: using fp32, because {precision} attention sees later tokens on this Mac"
            )
            self.set_precision("fp32")

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mps.is_available()

    def describe_hardware(self) -> str:
        return "Apple GPU"

    def get_peak_memory(self) -> int | None:
        return torch.mps.driver_allocated_memory()  # it includes the freed blocks that are cached

    def get_native_precisions(self) -> list[str]:
        # fp32 comes first: half-precision causal attention has been reported to see later tokens.
        return ["fp32", "fp16", "bf16"]

    def checkpoint(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Replay the dropout masks, which torch's own checkpointing has failed to do on MPS."""
        rng_state = torch.mps.get_rng_state()

        @contextmanager
        def replay_rng() -> Iterator[None]:
            with self.preserve_rng():
                torch.mps.set_rng_state(rng_state)
                yield

        kwargs |= {"preserve_rng_state": False, "context_fn": lambda: (nullcontext(), replay_rng())}
        return super().checkpoint(function, *args, **kwargs)
