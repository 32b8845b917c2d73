"""The two ways to a TPU: TorchTPU, and the older torch_xla."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minillama.device.base import Device, DeviceMismatchError, get_accelerator_kind
from minillama.errors import UserError, format_install_command

# Google's other PCI devices share the vendor id, so the device id must be a TPU's too.
_TPU_PCI_IDS = {("0x1ae0", f"0x{chip:04x}") for chip in (0x27, 0x5E, 0x63, 0x6F, 0x76)}
_PCI_DIRECTORY = Path("/sys/bus/pci/devices")


def has_tpu() -> bool:
    return any(
        (vendor.read_text().strip(), vendor.with_name("device").read_text().strip()) in _TPU_PCI_IDS
        for vendor in _PCI_DIRECTORY.glob("*/vendor")
    )


class _TracingDevice(Device):
    """What both back ends share: each traces a program, and compiles it for each shape."""

    fixed_shapes = True
    distributed_backend = None

    def set_precision(self, precision: str) -> None:
        if precision == "fp16":
            raise UserError(
                f"{self.kind} does not compute in fp16: set run.precision to bf16 or fp32"
            )
        super().set_precision(precision)
        if precision == "fp32":  # or a TPU would multiply in bf16
            self._use_highest_matmul_precision()

    def _use_highest_matmul_precision(self) -> None:
        raise NotImplementedError

    def no_grad(self) -> AbstractContextManager[Any]:
        return torch.no_grad()  # inference_mode fails under torch_xla

    def get_adamw_options(self) -> dict[str, Any]:
        return {"capturable": True}  # the step count stays a tensor, so steps share one program


class Tpu(_TracingDevice):
    """TorchTPU, on one chip. It compiles for each shape, whether or not torch.compile is used."""

    kind = "tpu"
    requirement = (
        "it needs a TPU, and either TorchTPU (the extra tpu) or, on Python 3.12 or 3.13, torch_xla "
        "(the extra xla, and the device xla)"
    )
    min_flops_to_compile = 1e14  # TorchTPU makes its own compiler torch.compile's default

    def _use_highest_matmul_precision(self) -> None:
        torch.set_float32_matmul_precision("highest")

    @staticmethod
    def is_available() -> bool:
        return get_accelerator_kind() == Tpu.kind

    @staticmethod
    def has_unused_hardware() -> bool:
        return has_tpu()

    def describe_hardware(self) -> str:
        return "one chip, through TorchTPU"

    def get_native_precisions(self) -> list[str]:
        return ["bf16", "fp32"]

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Pass floats, such as the learning rate, as tensors, so that no program contains them."""

        def convert(arg: Any) -> Any:
            return torch.tensor(arg).to(self.torch) if isinstance(arg, float) else arg

        return lambda *args: function(*map(convert, args))


class Xla(_TracingDevice):
    kind = "xla"
    requirement = (
        "it needs torch_xla (the extra xla, on Python 3.12 or 3.13) and either a TPU or "
        "PJRT_DEVICE in the environment. On a later Python, use TorchTPU (the extra tpu, and the "
        "device tpu)"
    )

    def __init__(self, precision: str = "auto") -> None:
        # Imported only once selected, because importing it patches torch and logging.
        try:
            import torch_xla
            import torch_xla.backends
            import torch_xla.distributed.spmd
            import torch_xla.utils.checkpoint
        except ImportError as error:
            raise DeviceMismatchError(
                f"torch_xla does not load beside torch {torch.__version__}: {error}\n"
                f"Choose the device cpu, or install torch, torch_xla and libtpu that match: "
                f"{format_install_command('xla')}"
            ) from None
        self.xla = torch_xla
        super().__init__(precision)
        self.chip_count = torch_xla.runtime.global_runtime_device_count()
        if self.chip_count > 1:  # SPMD: one program, with the batch dimension sharded
            if not torch_xla.runtime.is_spmd():
                torch_xla.runtime.use_spmd()
            self._mesh = torch_xla.distributed.spmd.get_1d_mesh("batch")
            self.loss_chunk_size = 1 << 40  # a chunk of tokens would lie on one chip
        self.torch = torch_xla.device()

    def _use_highest_matmul_precision(self) -> None:
        if self.xla.backends.get_mat_mul_precision() != "highest":
            self.xla.backends.set_mat_mul_precision("highest")

    @staticmethod
    def is_available() -> bool:
        # With no TPU, torch_xla would silently return a CPU device, so check the hardware first.
        return bool(
            find_spec("torch_xla")
            and (os.environ.get("PJRT_DEVICE") or (find_spec("libtpu") and has_tpu()))
        )

    def describe_hardware(self) -> str:
        return f"{self.chip_count} x {self.xla.runtime.device_type()}"

    def get_native_precisions(self) -> list[str]:
        return ["bf16", "fp32"] if self.xla.runtime.device_type() == "TPU" else ["fp32"]

    def upload(self, array: np.ndarray) -> Tensor:
        tensor = super().upload(array)
        if self.chip_count > 1:
            self.xla.distributed.spmd.mark_sharding(tensor, self._mesh, ("batch", None))
        return tensor

    def mark_step(self) -> None:
        self.xla.sync()

    def checkpoint(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return self.xla.utils.checkpoint.checkpoint(lambda *a: function(*a, **kwargs), *args)

    def set_seed(self, seed: int) -> None:
        self.xla.core.xla_model.set_rng_state(seed)

    def preserve_rng(self) -> AbstractContextManager[Any]:
        return self.xla.core.xla_model.fork_rng()
