"""Linear layers for inference: int8 weights, and the CPU kernel that suits each shape and dtype."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from minillama.kernels.private_ops import cpu_has_native_bf16, find_private
from minillama.modeling import TiedHead

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_HAS_MKL = torch.backends.mkl.is_available()
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_STREAM_COUNT = 4
_MIN_MULTIPLIES_FOR_ONEDNN = 1 << 19  # below this, calling oneDNN costs more than it saves
_MAX_TOKENS_FOR_AVX2_ONEDNN = 128  # above this, packed weights gain nothing with AVX2
_UPCAST_CHUNK_SIZE = 1 << 20  # weights, few enough to stay in the CPU's cache
_MAX_TOKENS_FOR_INT8_KERNEL = 8
_MAX_SMALL_WEIGHTS, _MIN_MULTIPLIES_FOR_INTEGERS = 1 << 17, 1 << 23
_ZERO_POINT = 64  # activations have 7 bits: without VNNI, sums of 8-bit products saturate
_MAX_PEAK_RATIO = 12  # of a row's largest activation to its mean magnitude; above it, an outlier
_ERROR_GAIN = 2 * (_ZERO_POINT - 1)
_packed_weights = WeakTensorKeyDictionary()  # weight -> (checksum or version, packed copy)
_verified_weights: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("verified", default=None)


class PackedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        output, bias = compute_linear(x, self.weight), self.bias
        return output if bias is None else output + bias


class PackedHead(TiedHead):
    bias = None

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if torch.is_grad_enabled() else compute_linear(x, self.weight)


class Int8Linear(nn.Module):
    """Each output channel's weights are integers from -127 to 127, times one scale."""

    int8_weight: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        weight, self.bias = weight.detach(), bias
        self.out_features, self.in_features = weight.shape
        # The int8 kernel takes bf16 scales, so they are rounded before the weights are.
        scales = (weight.abs().amax(1).clamp(min=1e-30) / 127).bfloat16()
        integers = (weight / scales[:, None]).round_().clamp_(-127, 127)
        self.register_buffer("int8_weight", integers.to(torch.int8))
        self.register_buffer("scales", scales)

    @property
    def weight(self) -> Tensor:
        return self.int8_weight.float() * self.scales[:, None]

    def dequantize(self) -> nn.Linear:
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        linear.weight, linear.bias = nn.Parameter(self.weight), self.bias  # type: ignore[assignment]
        return linear

    def forward(self, x: Tensor) -> Tensor:
        weight, in_features = self.int8_weight, self.in_features
        is_compiling = torch.compiler.is_compiling()
        if (
            x.is_cpu
            and not is_compiling
            and 0 < x.numel() <= _MAX_TOKENS_FOR_INT8_KERNEL * in_features
            and in_features % 32 == 0
            and (int8_matmul := find_private("_weight_int8pack_mm"))
        ):
            # This kernel is fast only for a few tokens in bf16, and reads whole SIMD vectors.
            tokens = x.bfloat16().reshape(-1, in_features)
            output = int8_matmul(tokens, weight, self.scales.bfloat16()).view(*x.shape[:-1], -1)
        elif not is_compiling and (kernel := _find_int8_linear(x, weight)):
            output = self._multiply_integers(x, kernel)
        else:
            multiply = _multiply_and_sum if is_compiling else _compute_in_fp32
            output = multiply(x, weight) * self.scales
        return output.type_as(x) if self.bias is None else output + self.bias

    def _multiply_integers(self, x: Tensor, kernel: Any) -> Tensor:
        weight = self.int8_weight
        version = 0 if weight.is_inference() else weight._version  # load_state_dict raises it
        packed = _pack_if_changed(weight, version, find_private("ops.onednn.qlinear_prepack"))
        operands = packed, self.scales.float(), torch.zeros(self.out_features, dtype=torch.long)
        integers, steps, outlier_rows = _quantize_rows(x.float().reshape(-1, self.in_features))
        arguments: Any = (*operands, None, 1.0, 0, torch.float32, "none", [], "")
        # oneDNN generates code for each shape, so the row count is rounded up to one of a few.
        row_count = integers.size(0)
        padding = -row_count % max(8, 1 << max(0, row_count.bit_length() - 4))
        products = kernel(F.pad(integers, (0, 0, 0, padding)), 1.0, _ZERO_POINT, *arguments)
        products = products[:row_count].mul_(steps)
        output, corrections = products.tensor_split([row_count - outlier_rows.size(0)])
        return output.index_add_(0, outlier_rows, corrections).view(*x.shape[:-1], -1)


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return unsigned integers, each row's step, and the indices of the rows that have outliers.

    An outlier makes its row's step coarse, so that row's rounding errors follow as another row.
    """
    magnitudes = rows.abs()
    maxima = magnitudes.amax(1, keepdim=True)
    outlier_rows = (maxima > _MAX_PEAK_RATIO * magnitudes.mean(1, keepdim=True)).nonzero()[:, 0]
    steps = maxima.clamp_(min=1e-30).div_(_ZERO_POINT - 1)
    scaled = torch.div(rows, steps, out=magnitudes)
    if len(outlier_rows):
        errors = scaled[outlier_rows]
        scaled = torch.cat([scaled, errors.sub_(errors.add(0.5).floor_()).mul_(_ERROR_GAIN)])
        steps = torch.cat([steps, steps[outlier_rows] / _ERROR_GAIN])
    return scaled.add_(_ZERO_POINT + 0.5).to(torch.uint8), steps, outlier_rows


@contextmanager
def use_packed_weights() -> Iterator[None]:
    """Use a cached copy of each weight in oneDNN's layout. No weight may change meanwhile."""
    token = _verified_weights.set({})
    try:
        yield
    finally:
        _verified_weights.reset(token)


def compute_linear(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear(x, weight)."""
    if torch.is_grad_enabled():
        return F.linear(x, weight)
    is_one_token, dtype = x.numel() == x.size(-1), x.dtype
    if is_one_token and torch.compiler.is_compiling():
        return _multiply_and_sum(x, weight)
    is_autocast = dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    if not x.is_cpu or dtype != weight.dtype or is_autocast:
        return F.linear(x, weight)
    if is_one_token:
        if dtype != torch.float32:
            return _compute_without_onednn(x, weight)
        if weight.numel() <= _MAX_SMALL_WEIGHTS or x.ndim > 3 or not _HAS_MKL:
            return F.linear(x, weight)
        return _multiply_interleaved(x, weight)
    if dtype == torch.float16:  # torch has no fast kernel for several tokens
        return _compute_in_fp32(x, weight).half()
    is_small = x.numel() * len(weight) < _MIN_MULTIPLIES_FOR_ONEDNN
    is_large = _IS_AVX2 and x.numel() > _MAX_TOKENS_FOR_AVX2_ONEDNN * x.size(-1)
    if is_small or is_large or not _can_use_onednn(x):
        return F.linear(x, weight)
    return _compute_with_onednn(x, _get_packed_weight(weight))


def _get_packed_weight(weight: Tensor) -> Tensor:
    verified, pack = _verified_weights.get(), find_private("ops.mkldnn._reorder_linear_weight")
    if verified is None or pack is None:
        return weight
    if weight not in verified:
        # A write through `.data` bypasses the version counter, so compare a checksum.
        probe = torch.arange(1.0, weight.size(1) + 1).sin().to(weight.dtype)
        checksum = compute_linear(probe, weight).float().numpy().tobytes()
        verified[weight] = _pack_if_changed(weight, checksum, pack)
    return verified[weight]


def _pack_if_changed(weight: Tensor, version: int | bytes, pack: Any) -> Tensor:
    if weight not in _packed_weights or _packed_weights[weight][0] != version:
        _packed_weights[weight] = version, pack(weight, None)
    return _packed_weights[weight][1]


def _multiply_interleaved(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply one token as a batched matmul, which MKL divides among the threads.

    A matrix of the batch takes one row from each quarter of `weight`. So memory is read in four
    sequential streams, which the CPU prefetches better than short adjacent rows.
    """
    out_features, in_features = weight.shape
    if remainder := out_features % _STREAM_COUNT:
        rest = _multiply_interleaved(x, weight[remainder:])
        return torch.cat([F.linear(x, weight[:remainder]), rest], dim=-1)
    matrices = weight.reshape(_STREAM_COUNT, -1, in_features).permute(1, 2, 0)
    products = torch.bmm(x.expand(matrices.size(0), 1, -1), matrices)
    return products.permute(1, 2, 0).reshape(*x.shape[:-1], -1)


def _compute_in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Upcast the weights, on a CPU one chunk at a time."""
    if weight.numel() <= _MAX_SMALL_WEIGHTS:
        return F.linear(x.float(), weight.float())
    row_count = max(1, _UPCAST_CHUNK_SIZE // weight.size(1)) if x.is_cpu else len(weight)
    x, chunks = x.float(), weight.split(row_count)
    linear = _compute_with_onednn if _can_use_onednn(x) else F.linear
    return torch.cat([linear(x, chunk.float()) for chunk in chunks], dim=-1)


def _can_use_onednn(x: Tensor) -> bool:
    is_native = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and cpu_has_native_bf16())
    is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    is_supported = _HAS_ONEDNN and x.is_cpu and x.numel() > 0
    return is_supported and is_native and is_eager_inference and _find_onednn_linear()


def _find_int8_linear(x: Tensor, weight: Tensor) -> Any:
    """Return oneDNN's integer matmul, if it saves more than quantising `x` costs."""
    is_large = weight.numel() > _MAX_SMALL_WEIGHTS
    is_large = is_large and x.numel() * len(weight) >= _MIN_MULTIPLIES_FOR_INTEGERS
    return is_large and _can_use_onednn(x) and find_private("ops.onednn.qlinear_pointwise.default")


def _find_onednn_linear() -> Any:
    return find_private("ops.mkldnn._linear_pointwise.default")


def _compute_with_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return _find_onednn_linear()(x, weight, None, "none", [], "")


def _compute_without_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """For one token in 16 bits, torch's own kernel is twice as fast as oneDNN's, its default."""
    is_enabled, set_enabled = (
        find_private("_C._get_mkldnn_enabled"),
        find_private("_C._set_mkldnn_enabled"),
    )
    if not (is_enabled and set_enabled and is_enabled()):
        return F.linear(x, weight)
    set_enabled(False)
    try:
        return F.linear(x, weight)
    finally:
        set_enabled(True)


def _multiply_and_sum(x: Tensor, weight: Tensor) -> Tensor:
    """A matrix-vector product that compiles to one pass over the weights in their stored dtype."""
    # Two halves share one loop, so that neither accumulator waits for its previous addition.
    part_count = 2 if x.is_cpu and len(weight) % 2 == 0 else 1
    if weight.dtype == torch.int8 and x.is_cpu and _IS_AVX2 and weight.size(1) % 4 == 0:
        parts = weight.view(torch.int32).chunk(part_count)  # with AVX2, int8 loads are slow
        columns = materialize(x.unflatten(-1, (1, -1, 4)).movedim(-1, 0) * 2.0**-24)
        products = [_multiply_packed_bytes(columns, part) for part in parts]
    else:
        products = [part.float() * x[..., None, :] for part in weight.chunk(part_count)]
    return torch.cat([product.sum(-1) for product in products], dim=-1).to(x.dtype)


def _multiply_packed_bytes(columns: Tensor, words: Tensor) -> Tensor:
    """Each int32 holds four int8 weights. Shifted to its top byte, one is multiplied by 2^24."""
    first, *others = (
        ((words << 24 - 8 * index) & -(1 << 24)).float() * column
        for index, column in enumerate(columns)
    )
    return sum(others, first)


def materialize(x: Tensor) -> Tensor:
    """Make the compiler store `x` contiguously, instead of recomputing it where it is read."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())
