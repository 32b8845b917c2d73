"""Access to torch's private functions. Any of them may be absent, so each has a public fallback."""

import platform
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn


@cache
def find_private(path: str) -> Any:
    """Return the attribute of torch at a dotted `path`, or None if this release lacks it."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


def apply_foreach(method: str, tensors: Sequence[Tensor], *args: Any) -> list[Tensor]:
    """Call a Tensor method on each of `tensors`, in one kernel. A list in `args` is zipped."""
    if batched_op := find_private(f"_foreach_{method}"):
        return batched_op(tensors, *args)
    return [
        getattr(tensor, method)(*(arg[index] if isinstance(arg, list) else arg for arg in args))
        for index, tensor in enumerate(tensors)
    ]


@cache
def cpu_has_native_bf16() -> bool:
    # On x86, oneDNN's check is also true for processors that only emulate bf16.
    is_arm = platform.machine() == "aarch64"
    path = "ops.mkldnn._is_mkldnn_bf16_supported" if is_arm else "cpu._is_avx512_bf16_supported"
    if check := find_private(path):
        return check()
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("bf16" if is_arm else "avx512_bf16"))


def may_have_forward_hooks(model: nn.Module) -> bool:
    """A compiled or captured graph would not call them."""
    return any(
        getattr(module, registry, True)
        for module in model.modules()
        for registry in ("_forward_hooks", "_forward_pre_hooks")
    )
